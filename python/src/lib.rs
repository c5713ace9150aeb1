//! `actix_mesh._native`: the Rust half of the Python package.
//!
//! No thread of the mesh ever takes the GIL, so busy Python code delays no heartbeat and no transfer. Python threads
//! call in, and convert results themselves once a [`future::Future`] has them.

mod actor;
mod error;
mod future;
mod memory;
mod pickle;
mod process;
mod procs;
mod rdma;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<future::Future>()?;
    actor::register(module)?;
    memory::register(module)?;
    rdma::register(module)?;
    process::register(module)?;
    procs::register(module)?;
    Ok(())
}
