//! Asks a mesh for its status.

use actix_mesh::{BoxError, Error};
use actix_mesh_store::{Query, Report, Target};
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::{convert::seconds, future::Future, process::proc};

/// Gives what `status --json` prints. With no target, it starts at this process's proc.
#[pyfunction]
pub(crate) fn mesh_status(
    py: Python<'_>,
    target: Option<&str>,
    all_stacks: bool,
    timeout: f64,
) -> PyResult<Future> {
    let query = Query {
        timeout: seconds(Some(timeout))?.unwrap_or_default(),
        all_stacks,
    };
    let convert = |_: Python<'_>, report: Report| Ok(report.json().to_string());

    let Some(target) = target else {
        let proc = proc(py)?;
        let ask = async move { query.run_on(proc).await.map_err(as_mesh_error) };
        return Future::spawn(py, ask, convert);
    };

    let target = target.parse::<Target>();
    let target = target.map_err(|error| PyValueError::new_err(error.to_string()))?;

    let ask = async move { query.run(&target).await.map_err(as_mesh_error) };
    Future::spawn(py, ask, convert)
}

fn as_mesh_error(error: BoxError) -> Error {
    error.downcast().map_or_else(Error::Plugin, |error| *error)
}
