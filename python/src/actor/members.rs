//! The addresses behind an actor mesh, which change when a rank is replaced.

use std::sync::Arc;

use actix_mesh::{ActorMesh, RemoteAddr, SendError};
use actix_mesh_runtime::ForkGuarded;
use futures_util::future::join_all;
use parking_lot::Mutex;
use pyo3::prelude::*;

use super::{error::CallError, places::Places};
use crate::{error::OrRaise, future::Future, hosting::PythonActor, procs::Procs};

/// The actors of one name on some procs.
#[pyclass(frozen, weakref, module = "actix_mesh._native")]
pub(super) struct Actors(ForkGuarded<Mutex<Arc<Members>>>);

/// Those actors, as they are at one moment.
pub(super) struct Members {
    pub mesh: ActorMesh<PythonActor>,
    pub places: Arc<Places>,
}

impl Members {
    /// The addresses in rank order.
    pub fn addrs(&self) -> &[RemoteAddr<PythonActor>] {
        self.mesh.values()
    }

    /// The error for a message to `endpoint`. The actor is looked for, unless its index is given.
    pub fn failed(&self, endpoint: &str, index: Option<usize>, error: SendError) -> CallError {
        let is_failed = |addr: &RemoteAddr<_>| addr.id() == error.actor();
        let index = index.or_else(|| self.addrs().iter().position(is_failed));

        CallError::Send {
            actor: error.actor().clone(),
            error,
            endpoint: endpoint.to_owned(),
            place: index.and_then(|index| self.places.get(index)),
        }
    }
}

impl Actors {
    /// It fails in a fork.
    pub fn members(&self, py: Python<'_>) -> PyResult<Arc<Members>> {
        Ok(self.0.get().or_raise(py)?.lock().clone())
    }
}

#[pymethods]
impl Actors {
    /// `dimensions` and `ranks` are those of the mesh that the actors were spawned on.
    #[new]
    fn new(
        py: Python<'_>,
        procs: &Procs,
        name: &str,
        dimensions: Vec<(String, usize)>,
        ranks: Vec<usize>,
    ) -> PyResult<Self> {
        let members = Members {
            mesh: procs.mesh(py)?.actors(name),
            places: Places::new(py, name, dimensions, ranks)?,
        };
        Ok(Self(ForkGuarded::new(Mutex::new(Arc::new(members)))))
    }

    /// Sends later calls to the actors of the same name on `procs`.
    fn move_to(&self, py: Python<'_>, procs: &Procs) -> PyResult<()> {
        let places = self.members(py)?.places.clone();
        let mesh = procs.mesh(py)?.actors(places.name());

        *self.0.get().or_raise(py)?.lock() = Arc::new(Members { mesh, places });
        Ok(())
    }

    fn stop(&self, py: Python<'_>) -> PyResult<Future> {
        let members = self.members(py)?;
        let stops = members.addrs().iter().map(RemoteAddr::stop);
        Ok(Future::after(join_all(stops)))
    }
}
