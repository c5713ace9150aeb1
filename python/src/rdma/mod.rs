//! `actix_mesh.rdma`, in Rust all the way so that a small read crosses no Python code.

mod action;
mod buffer;
mod exposures;

use actix_mesh::Proc;
use actix_rdma::{Rdma, Transport};
use pyo3::prelude::*;

use crate::{
    convert::counters,
    error::OrRaise,
    future::block_on,
    process::{self, rdma_client},
};

/// The transports that are allowed and present here. Asking doesn't start this process's proc, so
/// `join` still can.
#[pyfunction]
fn transports(py: Python<'_>) -> PyResult<Vec<&'static str>> {
    let proc = match process::started() {
        Some(proc) => proc.clone(),
        None => {
            let temporary = Proc::builder().bind("127.0.0.1:0").plugin(Rdma::default());
            block_on(temporary.start()).or_raise(py)?
        }
    };

    let Ok(rdma) = Rdma::of(&proc) else {
        return Ok(Vec::new());
    };
    Ok(rdma.transports().into_iter().map(Transport::name).collect())
}

#[pyfunction]
fn rdma_stats(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    counters(py, &rdma_client(py)?.stats())
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<action::Action>()?;
    module.add_class::<buffer::RdmaBuffer>()?;
    module.add_class::<exposures::Update>()?;
    module.add_function(wrap_pyfunction!(exposures::drop_exposures, module)?)?;
    module.add_function(wrap_pyfunction!(rdma_stats, module)?)?;
    module.add_function(wrap_pyfunction!(transports, module)?)
}
