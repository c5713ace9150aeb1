//! Small values on their way between Python and Rust: timeouts, proc ids and counters.

use std::time::Duration;

use actix_mesh::{ProcId, ProcMesh};
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::error::exception;

/// A `timeout` argument. Infinity is as good as for ever.
pub(crate) fn seconds(timeout: Option<f64>) -> PyResult<Option<Duration>> {
    const LONGEST: f64 = 1e9;

    match timeout {
        None => Ok(None),
        Some(seconds) if seconds >= 0.0 => Ok(Some(Duration::from_secs_f64(seconds.min(LONGEST)))),
        Some(negative_or_nan) => Err(PyValueError::new_err(format!(
            "a timeout is zero or more seconds, or None, but not {negative_or_nan}"
        ))),
    }
}

/// Python knows a proc by its printed id.
pub(crate) fn parse_id(id: &str) -> PyResult<ProcId> {
    id.parse::<ProcId>()
        .map_err(|error| PyValueError::new_err(error.to_string()))
}

pub(crate) fn parse_ids(ids: &[String]) -> PyResult<Vec<ProcId>> {
    ids.iter().map(|id| parse_id(id)).collect()
}

/// The ids of a mesh's procs, in rank order.
pub(crate) fn printed_ids(mesh: &ProcMesh) -> Vec<String> {
    mesh.values().iter().map(ToString::to_string).collect()
}

/// A struct of counters as a dict.
pub(crate) fn counters<'py>(
    py: Python<'py>,
    stats: &impl serde::Serialize,
) -> PyResult<Bound<'py, PyAny>> {
    let json = serde_json::to_string(stats).map_err(|error| exception(py, "MeshError", error))?;
    py.import("json")?.call_method1("loads", (json,))
}

/// The conversion for a future whose value is of no interest.
pub(crate) fn none<T>(py: Python<'_>, _value: T) -> PyResult<Py<PyAny>> {
    Ok(py.None())
}
