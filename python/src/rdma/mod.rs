//! `actix_mesh.rdma`, in Rust all the way so that a small read crosses no Python code.

mod action;
mod buffer;
mod exposures;

use actix_mesh::{Cause, Proc};
use actix_rdma::{BatchFailed, Error, ErrorKind, Failed, Rdma, RdmaClient, Region, Transport};
use pyo3::{
    exceptions::{PyMemoryError, PyValueError},
    prelude::*,
};

use crate::{
    error::{OrRaise, Raise, exception, forked},
    future::block_on,
    process::{self, PerProcess, counters},
};

/// This process's client.
pub(crate) fn client(py: Python<'_>) -> PyResult<&'static RdmaClient> {
    static CLIENT: PerProcess<RdmaClient> = PerProcess::new();
    match CLIENT.get() {
        Some(client) => Ok(client),
        None => Ok(CLIENT.set(Rdma::of(process::proc(py)?).or_raise(py)?)),
    }
}

impl Raise for Error {
    fn raise(&self, py: Python<'_>) -> PyErr {
        let class = match self.kind() {
            ErrorKind::NotRunning(Cause::Forked) => return forked(py),
            ErrorKind::Range(_) | ErrorKind::Invalid(_) => {
                return PyValueError::new_err(self.to_string());
            }
            ErrorKind::Exhausted(_) => return PyMemoryError::new_err(self.to_string()),
            ErrorKind::Revoked => "RevokedError",
            ErrorKind::Stale => "StaleError",
            ErrorKind::ReadOnly | ErrorKind::NotOwner => "AccessError",
            ErrorKind::OwnerGone(_) => "OwnerGoneError",
            ErrorKind::Timeout(_) => "DeadlineError",
            _ => "RdmaError",
        };
        exception(py, class, self)
    }
}

impl Raise for Failed<Region> {
    fn raise(&self, py: Python<'_>) -> PyErr {
        self.error.raise(py)
    }
}

impl Raise for BatchFailed {
    fn raise(&self, py: Python<'_>) -> PyErr {
        let outcomes = || self.report.outcomes().enumerate();
        let failed: Vec<_> = outcomes()
            .filter(|(_, outcome)| outcome.is_err())
            .map(|(index, _)| index)
            .collect();
        let note = format!(
            "{} of the action's {} ops failed; .failed_ops lists them",
            failed.len(),
            outcomes().len()
        );
        let error = self.error.raise(py);
        let value = error.value(py);
        value
            .setattr("failed_ops", failed)
            .and_then(|()| value.call_method1("add_note", (note,)))
            .err()
            .unwrap_or(error)
    }
}

/// The transports that are allowed and present here. Asking doesn't start this process's proc, so `join` still can.
#[pyfunction]
fn transports(py: Python<'_>) -> PyResult<Vec<&'static str>> {
    let proc = match process::started() {
        Some(proc) => proc.clone(),
        None => block_on(
            Proc::builder()
                .bind("127.0.0.1:0")
                .plugin(Rdma::default())
                .start(),
        )
        .or_raise(py)?,
    };
    Ok(Rdma::of(&proc)
        .iter()
        .flat_map(RdmaClient::transports)
        .map(Transport::name)
        .collect())
}

#[pyfunction]
fn rdma_stats(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    counters(py, &client(py)?.stats())
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<action::Action>()?;
    module.add_class::<buffer::RdmaBuffer>()?;
    module.add_class::<exposures::Update>()?;
    module.add_function(wrap_pyfunction!(exposures::drop_exposures, module)?)?;
    module.add_function(wrap_pyfunction!(rdma_stats, module)?)?;
    module.add_function(wrap_pyfunction!(transports, module)?)
}
