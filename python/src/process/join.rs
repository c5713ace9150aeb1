//! Starts the process's proc as one of a launcher's ranks.

use std::sync::Arc;

use actix_mesh::{Error, Proc, ProcMesh};
use pyo3::prelude::*;

use super::{
    environments::Environments,
    origin::Settings,
    own::{Adopt, JOINING, OWN, builder, has_no_proc, stop_at_exit, take_spare},
};
use crate::{convert::printed_ids, error::exception, future::Future};

/// A join in progress. One that fails or is cancelled leaves the process without a proc.
struct Attempt {
    has_succeeded: bool,
}

impl Attempt {
    fn begin() -> Self {
        JOINING.set(());
        Self {
            has_succeeded: false,
        }
    }

    fn succeed(mut self, proc: Proc) {
        OWN.set(Arc::new(proc));
        self.has_succeeded = true;
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        if !self.has_succeeded {
            let _stopping = OWN.take().map(|proc| proc.stop());
        }
        JOINING.take();
    }
}

/// Joins a launcher's ranks. The result is the mesh's dimensions, its procs, and this one's rank.
#[pyfunction]
pub(super) fn join(py: Python<'_>) -> PyResult<Future> {
    if !has_no_proc() {
        let reason =
            "this process has a proc already; call join() once, before any other use of actix_mesh";
        return Err(exception(py, "SpawnError", reason));
    }
    // Another rank may have this one spawn procs before its own join has returned.
    let origin = Settings::now().into_origin();
    let builder = builder(py)?
        .plugin(origin)
        .plugin(Environments)
        .plugin(Adopt);
    stop_at_exit(py)?;

    // A spare can't join: a rank's address, secret and GPU come from the launcher, and are settled
    // when its proc starts.
    drop(take_spare());

    let attempt = Attempt::begin();
    let joined = async move {
        let (proc, world) = builder.join().await?;
        attempt.succeed(proc);
        Ok::<_, Error>(world)
    };

    Future::spawn(py, joined, |_, world| {
        Ok((dimensions(&world), printed_ids(&world), world.own_rank()))
    })
}

fn dimensions(mesh: &ProcMesh) -> Vec<(String, usize)> {
    let dimensions = mesh.shape().dimensions();
    dimensions
        .map(|(name, size)| (name.to_owned(), size))
        .collect()
}
