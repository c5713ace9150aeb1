//! Spawns and stops other procs. Python knows a proc by its printed id.

use std::{
    collections::HashMap,
    ffi::OsString,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use actix_mesh::{Error, ProcId, ProcMesh, Shape, ValueMesh};
use actix_mesh_runtime::ForkGuard;
use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::{
    error::{OrRaise, forked},
    future::Future,
    process::{PerProcess, proc},
};

/// Some procs, in rank order, as this process reaches them.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(crate) struct Procs {
    mesh: ProcMesh,
    fork_guard: ForkGuard,
}

impl Procs {
    /// The procs along one dimension, `ranks`. A Python `ProcMesh` keeps its `Procs` in `_procs`.
    pub fn mesh(&self, py: Python<'_>) -> PyResult<&ProcMesh> {
        if self.fork_guard.is_forked() {
            Err(forked(py))
        } else {
            Ok(&self.mesh)
        }
    }
}

#[pymethods]
impl Procs {
    #[new]
    fn new(py: Python<'_>, ids: Vec<String>) -> PyResult<Self> {
        let ids = ids
            .iter()
            .map(|id| parse_id(id))
            .collect::<PyResult<Vec<_>>>()?;
        let laid_out =
            Shape::new([("ranks", ids.len())]).and_then(|shape| ValueMesh::new(shape, ids));
        let mesh = ProcMesh::new(proc(py)?, laid_out.map_err(Error::from).or_raise(py)?);
        Ok(Self {
            mesh,
            fork_guard: ForkGuard::new(),
        })
    }

    fn ids(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.mesh(py).map(printed)
    }

    fn stop(&self, py: Python<'_>) -> PyResult<Future> {
        let mesh = self.mesh(py)?.clone();
        Ok(Future::spawn(
            py,
            async move { Ok::<_, Error>(mesh.stop().await) },
            |py, _| Ok(py.None()),
        ))
    }
}

pub(crate) fn parse_id(id: &str) -> PyResult<ProcId> {
    id.parse()
        .map_err(|error: actix_mesh::ParseProcIdError| PyValueError::new_err(error.to_string()))
}

pub(crate) fn printed(mesh: &ProcMesh) -> Vec<String> {
    mesh.values().iter().map(ToString::to_string).collect()
}

static STARTING: PerProcess<AtomicUsize> = PerProcess::new();

/// Counts so many procs as starting, until it is dropped.
struct Starting(&'static AtomicUsize, usize);

impl Drop for Starting {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, SeqCst);
    }
}

/// The procs that this one has running or starting. Those of a spawn that is half done may count twice.
#[pyfunction]
fn spawned_procs(py: Python<'_>) -> PyResult<usize> {
    let starting = STARTING.get().map_or(0, |starting| starting.load(SeqCst));
    Ok(starting + proc(py)?.stats().children)
}

#[pyfunction]
fn spawn_procs(
    py: Python<'_>,
    dimensions: Vec<(String, usize)>,
    env: HashMap<OsString, OsString>,
    actor: Option<&str>,
) -> PyResult<Future> {
    let count = Shape::new(dimensions.clone()).map_or(0, |shape| shape.points().count());
    let starting = Starting(STARTING.get_or_init(py, AtomicUsize::default), count);
    starting.0.fetch_add(count, SeqCst);

    let mut spawn = proc(py)?.spawn(dimensions);
    for (name, value) in env {
        spawn = spawn.env(name, value);
    }
    if let Some(actor) = actor {
        spawn = spawn.owned_by(actor);
    }
    let spawned = async move {
        let _starting = starting;
        spawn.await
    };
    Ok(Future::spawn(py, spawned, |_, mesh| Ok(printed(&mesh))))
}

/// The cores that this process may use, by its affinity and its container's quota.
#[pyfunction]
fn usable_cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Ends as soon as one of the procs has.
#[pyfunction]
fn any_ended(py: Python<'_>, ids: Vec<String>) -> PyResult<Future> {
    let proc = proc(py)?;
    let ends: FuturesUnordered<_> = ids
        .iter()
        .map(|id| Ok(proc.ended(parse_id(id)?)))
        .collect::<PyResult<_>>()?;
    Ok(Future::after(StreamExt::into_future(ends).map(drop)))
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Procs>()?;
    module.add_function(wrap_pyfunction!(spawned_procs, module)?)?;
    module.add_function(wrap_pyfunction!(usable_cores, module)?)?;
    module.add_function(wrap_pyfunction!(any_ended, module)?)?;
    module.add_function(wrap_pyfunction!(spawn_procs, module)?)
}
