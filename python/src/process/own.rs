//! What the process's own proc is made of, and its start and end.

use std::ffi::OsString;

use actix_mesh::{BoxError, Plugin, Proc, ProcBuilder};
use actix_mesh_runtime::PerProcess;
use actix_rdma::{Rdma, RdmaClient};
use futures_util::future::OptionFuture;
use pyo3::prelude::*;

use crate::{
    convert::counters,
    error::{OrRaise, exception},
    future::{Future, block_on},
    hosting::Hosting,
    logging::start_logging,
};

/// What a child runs. It looks for modules where its owner does, and that includes this package.
const BOOTSTRAP: &str = "import os, sys; \
                         sys.path[:] = os.environ.pop('ACTIX_MESH_SYS_PATH').split(os.pathsep); \
                         from actix_mesh._child import main; main()";

pub(super) static OWN: PerProcess<Proc> = PerProcess::new();
/// It is set while `join` waits for the other ranks.
pub(super) static JOINING: PerProcess<()> = PerProcess::new();

/// Makes a proc the process's own before any peer can reach it.
struct Adopt;

impl Plugin for Adopt {
    async fn start(&self, proc: Proc) -> Result<(), BoxError> {
        OWN.set(proc);
        Ok(())
    }
}

/// Describes every Python proc. Plugins and Rust actor types go here, ahead of `Adopt`.
pub(super) fn builder(py: Python<'_>) -> PyResult<ProcBuilder> {
    start_logging()?;
    let interpreter: OsString = py.import("sys")?.getattr("executable")?.extract()?;

    Ok(Proc::builder()
        .command(interpreter, ["-u", "-c", BOOTSTRAP])
        .actor::<actix_tensor_store::Volume>()
        .plugin(Rdma::default())
        .plugin(Hosting)
        .plugin(Adopt))
}

/// This process's proc, which the first use starts.
pub(crate) fn proc(py: Python<'_>) -> PyResult<&'static Proc> {
    if let Some(proc) = OWN.get() {
        return Ok(proc);
    }
    if JOINING.get().is_some() {
        let reason = "this process is still joining its launcher's mesh; wait for join()";
        return Err(exception(py, "MeshError", reason));
    }

    // The GIL is kept for this moment, so that no other thread starts a second proc.
    let started = block_on(builder(py)?.start()).or_raise(py)?;
    let proc = OWN.set(started);
    stop_at_exit(py)?;
    Ok(proc)
}

/// This process's proc, if it has been started.
pub(crate) fn started() -> Option<&'static Proc> {
    OWN.get()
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
#[pyfunction]
pub(super) fn serve_as_child(py: Python<'_>) -> PyResult<Option<i32>> {
    let builder = builder(py)?;
    Ok(py.detach(|| builder.serve_if_child()))
}

/// Stops this process's proc in good order, if it has one.
#[pyfunction]
pub(super) fn stop_own_proc() -> Future {
    let stopping = OWN.get().map(Proc::stop);
    Future::after(OptionFuture::from(stopping))
}

#[pyfunction]
pub(super) fn own_proc_id(py: Python<'_>) -> PyResult<String> {
    Ok(proc(py)?.id().to_string())
}

#[pyfunction]
pub(super) fn proc_stats(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    counters(py, &proc(py)?.stats())
}
