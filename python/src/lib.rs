//! `actix_mesh._native`: the Rust half of the Python package.
//!
//! No thread of the mesh ever takes the GIL, so busy Python code delays no heartbeat and no
//! transfer. Python threads call in, and convert results themselves once a `Future` has them.
//!
//! Each row imports only from the rows below it:
//!
//! | Modules | Job |
//! |---|---|
//! | `actor`, `groups`, `metrics`, `rdma`, `status`, `store` | what the package's public modules call |
//! | `memory`, `procs`, `deaths` | Python objects as memory, meshes of procs, and their ends |
//! | `process` | the process's own proc |
//! | `hosting` | the receiving side of Python actors |
//! | `future` | Rust futures as Python futures |
//! | `logging`, `watching` | records for Python's `logging`; stacks and running calls for a status |
//! | the rest | small helpers |

mod activity;
mod actor;
mod background;
mod callback;
mod convert;
mod deaths;
mod error;
mod event;
mod future;
mod groups;
mod hosting;
mod logging;
mod memory;
mod metrics;
mod pickle;
mod process;
mod procs;
mod rdma;
mod status;
mod store;
mod watching;

use pyo3::prelude::*;

/// Runs `rdma-doctor`, and gives its exit status.
#[pyfunction]
fn doctor(py: Python<'_>, arguments: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| rdma_doctor::run(arguments))
}

/// Runs `serve` or `status`, and gives its exit status.
#[pyfunction]
fn store_command(py: Python<'_>, arguments: Vec<std::ffi::OsString>) -> PyResult<u8> {
    logging::start_logging()?;
    Ok(py.detach(|| actix_mesh_store::run("actix_mesh", arguments)))
}

#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<future::Future>()?;
    module.add_class::<future::Promise>()?;
    module.add_function(wrap_pyfunction!(doctor, module)?)?;
    module.add_function(wrap_pyfunction!(status::mesh_status, module)?)?;
    module.add_function(wrap_pyfunction!(store_command, module)?)?;

    actor::register(module)?;
    deaths::register(module)?;
    groups::register(module)?;
    hosting::register(module)?;
    logging::register(module)?;
    memory::register(module)?;
    metrics::register(module)?;
    rdma::register(module)?;
    process::register(module)?;
    procs::register(module)?;
    store::register(module)?;
    watching::prepare(module.py())
}
