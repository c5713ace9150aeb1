//! What the process's own proc is made of, and its start and end.

use std::{ffi::OsString, sync::Arc};

use actix_mesh::{BoxError, Plugin, Proc, ProcBuilder};
use actix_mesh_runtime::PerProcess;
use actix_rdma::{Rdma, RdmaClient};
use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use pyo3::prelude::*;

use super::{
    environments::Environments,
    origin::{Origin, Settings},
};
use crate::{
    convert::counters,
    error::{OrRaise, exception},
    future::{Future, block_on},
    hosting::Hosting,
    logging::start_logging,
    watching::Watching,
};

/// What a child runs. It looks for modules where its owner does, and that includes this package.
const BOOTSTRAP: &str = "import os, sys; \
                         sys.path[:] = os.environ.pop('ACTIX_MESH_SYS_PATH').split(os.pathsep); \
                         from actix_mesh._child import main; main()";

pub(super) static OWN: PerProcess<Arc<Proc>> = PerProcess::new();
static SPARE: PerProcess<Mutex<Option<Arc<Proc>>>> = PerProcess::new();
/// It is set while `join` waits for the other ranks.
pub(super) static JOINING: PerProcess<()> = PerProcess::new();

/// Makes a proc the process's own before any peer can reach it.
pub(super) struct Adopt;

impl Plugin for Adopt {
    async fn start(&self, proc: Proc) -> Result<(), BoxError> {
        OWN.set(Arc::new(proc));
        Ok(())
    }
}

/// Describes every proc that can host Python actors. [`Adopt`] goes after all other plugins.
pub(super) fn builder(py: Python<'_>) -> PyResult<ProcBuilder> {
    start_logging()?;
    let interpreter: OsString = py.import("sys")?.getattr("executable")?.extract()?;

    Ok(Proc::builder()
        .user_secret()
        .command(interpreter, ["-u", "-c", BOOTSTRAP])
        .actor::<actix_tensor_store::Volume>()
        .plugin(Watching)
        .plugin(Rdma::default())
        .plugin(Hosting { may_host: is_own }))
}

fn is_own(proc: &Proc) -> bool {
    OWN.get()
        .is_some_and(|own| own.id().is_same_proc(proc.id()))
}

/// This process's proc, which the first use starts.
pub(crate) fn proc(py: Python<'_>) -> PyResult<&'static Proc> {
    proc_for(py, None)
}

/// The same. If this starts it, it listens where the store at `address` reaches it.
pub(crate) fn proc_for(py: Python<'_>, address: Option<&str>) -> PyResult<&'static Proc> {
    if let Some(proc) = OWN.get() {
        return Ok(proc);
    }
    if JOINING.get().is_some() {
        let reason = "this process is still joining its launcher's mesh; wait for join()";
        return Err(exception(py, "MeshError", reason));
    }

    // The spare's stop is registered already. Doing that again would move it ahead of its groups'
    // own exit handlers. It listens where its groups need it, which a store may not reach.
    let settings = Settings::now();
    if let Some(spare) = take_spare()
        && address.is_none()
        && !settings.names_store()
        && Origin::current_secret_id(&spare).is_some()
    {
        return Ok(OWN.set(spare));
    }

    // The GIL is kept for this moment, so that no other thread starts a second proc.
    let mut builder = builder(py)?.plugin(Adopt);
    if let Some(address) = address {
        builder = builder.client_of(address);
    }
    let started = block_on(builder.start()).or_raise(py)?;
    settings.into_origin().record(&started);

    let proc = OWN.set(Arc::new(started));
    stop_at_exit(py)?;
    Ok(proc)
}

/// This process's proc, if it has been started.
pub(crate) fn started() -> Option<&'static Proc> {
    Some(OWN.get()?)
}

/// The same, but not while a join that may yet fail is in progress.
pub(crate) fn settled_proc() -> Option<Arc<Proc>> {
    match JOINING.get() {
        Some(()) => None,
        None => OWN.get().cloned(),
    }
}

pub(crate) fn has_no_proc() -> bool {
    OWN.get().is_none() && JOINING.get().is_none()
}

/// Starts a spare. An earlier one is left to its groups.
pub(crate) fn start_spare(
    py: Python<'_>,
    configure: impl FnOnce(ProcBuilder) -> ProcBuilder,
) -> PyResult<Arc<Proc>> {
    let builder = configure(builder(py)?);
    let spare = Arc::new(block_on(builder.start()).or_raise(py)?);

    let slot = SPARE.get_or_init(Mutex::default);
    let _earlier = slot.lock().replace(spare.clone());
    stop_at_exit(py)?;
    Ok(spare)
}

pub(super) fn take_spare() -> Option<Arc<Proc>> {
    SPARE.get()?.lock().take()
}

/// The client of this process's proc.
pub(crate) fn rdma_client(py: Python<'_>) -> PyResult<&'static RdmaClient> {
    static CLIENT: PerProcess<RdmaClient> = PerProcess::new();

    if let Some(client) = CLIENT.get() {
        return Ok(client);
    }
    let client = Rdma::of(proc(py)?).or_raise(py)?;
    Ok(CLIENT.set(client))
}

pub(super) fn stop_at_exit(py: Python<'_>) -> PyResult<()> {
    py.import("actix_mesh._exit")?
        .call_method0("stop_at_exit")?;
    Ok(())
}

/// In a spawned child, serves until the proc stops, and gives the exit status. Elsewhere it gives
/// `None`.
///
/// `secret_id` is the owner's, or `None` if the child's variables ask for other settings than those
/// that it takes from its owner. Its groups then get a proc that follows the variables.
#[pyfunction]
pub(super) fn serve_as_child(py: Python<'_>, secret_id: Option<String>) -> PyResult<Option<i32>> {
    let mut builder = builder(py)?;
    if let Some(secret_id) = secret_id {
        builder = builder.plugin(Origin::now(secret_id));
    }

    let builder = builder.plugin(Environments).plugin(Adopt);
    Ok(py.detach(|| builder.serve_if_child()))
}

/// Stops this process's proc, or else its spare, in good order.
#[pyfunction]
pub(super) fn stop_own_proc() -> Future {
    let proc = OWN.get().cloned().or_else(take_spare);
    let stopping = proc.map(|proc| proc.stop());
    Future::after(OptionFuture::from(stopping))
}

/// The id of the proc's secret, unless the settings have changed since its start.
#[pyfunction]
pub(super) fn own_secret_id(py: Python<'_>) -> PyResult<Option<String>> {
    Ok(Origin::current_secret_id(proc(py)?))
}

/// The proc's `gpus` coordinate or local rank. This starts no proc.
#[pyfunction]
pub(super) fn own_gpu() -> Option<u32> {
    started()?.gpu()
}

/// How many GPUs this process sees. It starts CUDA, if there is a driver.
#[pyfunction]
pub(super) fn visible_gpus(py: Python<'_>) -> usize {
    py.detach(|| actix_rdma::cuda::probe().map_or(0, |driver| driver.gpus.len()))
}

#[pyfunction]
pub(super) fn own_proc_id(py: Python<'_>) -> PyResult<String> {
    Ok(proc(py)?.id().to_string())
}

#[pyfunction]
pub(super) fn proc_stats(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    counters(py, &proc(py)?.stats())
}
