//! The thread that drives the futures on which no Python thread is waiting.
//!
//! What it runs may take the GIL, so it is kept apart from the thread that the proc's plugins
//! share, which must never wait for Python.

use actix_mesh_runtime::{PerProcess, ThreadPool};
use pyo3::prelude::*;
use tokio::runtime::Handle;

use crate::error::{OrRaise, exception};

static THREAD: PerProcess<ThreadPool> = PerProcess::new();

/// Where to spawn such futures. The first call starts the thread.
pub(crate) fn background(py: Python<'_>) -> PyResult<&'static Handle> {
    if let Some(running) = THREAD.get() {
        return running.handle().or_raise(py);
    }

    // The GIL is held from the look above until here, so no other thread starts a second one.
    match ThreadPool::start("mesh-python", 1) {
        Ok(started) => THREAD.set(started).handle().or_raise(py),
        Err(error) => {
            let reason = format!("can't start the background thread: {error}");
            Err(exception(py, "MeshError", reason))
        }
    }
}
