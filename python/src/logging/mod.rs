//! Takes Rust's `tracing` events to Python's `logging`, and to stderr.
//!
//! The thread that logs never waits for the GIL. It makes a [record](record::Record) and puts that
//! in a bounded [queue], from which Python's threads take it. The package's `_records.py` is the
//! Python half, and reports each change of its loggers' [levels]. An event that neither those nor
//! `ACTIX_MESH_LOG` ask for is switched off at its call site.
//!
//! What `ACTIX_MESH_LOG` asks for is also written to stderr at once, so it shows in a process that
//! hangs or crashes.

mod actor;
mod layer;
mod levels;
mod queue;
mod record;

use actix_mesh::plugin::setting;
use pyo3::{exceptions::PyValueError, prelude::*};
use tracing_subscriber::{Registry, layer::SubscriberExt};

pub(crate) use self::actor::{for_this_actor, log_for_actor};
use crate::callback::call;

/// Reads `ACTIX_MESH_LOG`, and starts taking events. It runs no Python code.
pub(crate) fn start_logging() -> PyResult<()> {
    let expected = "off, error, warn, info, debug or trace";
    let level = setting("ACTIX_MESH_LOG", expected, levels::parse)
        .map_err(|error| PyValueError::new_err(error.to_string()))?;

    // Only the first call that succeeds in a process has any effect.
    if queue::open() {
        levels::set_for_stderr(level);
        let subscriber = Registry::default().with(layer::ToPython);
        let _set_before_a_fork = tracing::subscriber::set_global_default(subscriber);
    }
    Ok(())
}

/// Starts the Python thread that takes records, unless that has been done.
pub(crate) fn forward_records(py: Python<'_>) -> PyResult<()> {
    call_records(py, "forward")
}

/// Hands Python the records that wait, so that an operation's come before its result.
#[inline]
pub(crate) fn flush_records(py: Python<'_>) -> PyResult<()> {
    if queue::has_unhandled() {
        call_records(py, "flush")?;
    }
    Ok(())
}

#[cold]
fn call_records(py: Python<'_>, function: &str) -> PyResult<()> {
    let function = py.import("actix_mesh._records")?.getattr(function)?;
    call(&function, ()).map(drop)
}

/// [`start_logging`], for a process that may have no proc of its own.
#[pyfunction]
fn open_records() -> PyResult<()> {
    start_logging()
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("LOGGERS", levels::LOGGERS.map(|(name, _)| name))?;
    module.add_function(wrap_pyfunction!(open_records, module)?)?;
    module.add_function(wrap_pyfunction!(actor::log_for_actor, module)?)?;
    module.add_function(wrap_pyfunction!(levels::set_log_levels, module)?)?;
    module.add_function(wrap_pyfunction!(levels::stderr_log_level, module)?)?;
    module.add_function(wrap_pyfunction!(queue::wait_for_records, module)?)?;
    module.add_function(wrap_pyfunction!(queue::waiting_records, module)?)?;
    module.add_function(wrap_pyfunction!(queue::next_record, module)?)?;
    module.add_function(wrap_pyfunction!(queue::close_records, module)?)
}
