//! Other procs, as this process reaches them.

use actix_mesh::{Error, JoinError, ProcMesh, Shape, ValueMesh};
use actix_mesh_runtime::ForkGuarded;
use futures_util::{StreamExt, stream::FuturesUnordered};
use pyo3::prelude::*;

use crate::{
    convert::{none, parse_ids, printed_ids},
    error::OrRaise,
    future::Future,
    process::{has_no_proc, proc},
};

/// Some procs, in rank order, as this process reaches them. Python's `ProcMesh` adds the
/// dimensions.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(crate) struct Procs(ForkGuarded<ProcMesh>);

impl Procs {
    /// The procs along one dimension, `ranks`.
    pub fn mesh(&self, py: Python<'_>) -> PyResult<&ProcMesh> {
        self.0.get().or_raise(py)
    }
}

#[pymethods]
impl Procs {
    #[new]
    fn new(py: Python<'_>, ids: Vec<String>) -> PyResult<Self> {
        let ids = parse_ids(&ids)?;
        let proc = proc(py)?;

        let laid_out = Shape::new([("ranks", ids.len())])
            .and_then(|shape| ValueMesh::new(shape, ids))
            .map_err(Error::from)
            .or_raise(py)?;
        Ok(Self(ForkGuarded::new(ProcMesh::new(proc, laid_out))))
    }

    fn ids(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.mesh(py).map(printed_ids)
    }

    fn stop(&self, py: Python<'_>) -> PyResult<Future> {
        let mesh = self.mesh(py)?.clone();
        let stop = async move { Ok::<_, Error>(mesh.stop().await) };
        Future::spawn(py, stop, none)
    }
}

/// Gives the ids of a launcher's ranks as they are now, and the mesh's dimensions.
#[pyfunction]
fn world(py: Python<'_>) -> PyResult<Future> {
    // Starting a proc here would rule out a later `join`.
    if has_no_proc() {
        return Err(Error::from(JoinError::NotJoined)).or_raise(py);
    }

    Future::spawn(py, proc(py)?.world(), |_, world| {
        let dimensions = world.shape().dimensions();
        let dimensions = Vec::from_iter(dimensions.map(|(name, size)| (name.to_owned(), size)));
        Ok((printed_ids(&world), dimensions))
    })
}

/// Ends as soon as one of the procs has.
#[pyfunction]
fn any_ended(py: Python<'_>, ids: Vec<String>) -> PyResult<Future> {
    let proc = proc(py)?;
    let ids = parse_ids(&ids)?;

    let mut ends: FuturesUnordered<_> = ids.into_iter().map(|id| proc.ended(id)).collect();
    Ok(Future::after(async move { ends.next().await }))
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Procs>()?;
    module.add_function(wrap_pyfunction!(world, module)?)?;
    module.add_function(wrap_pyfunction!(any_ended, module)?)
}
