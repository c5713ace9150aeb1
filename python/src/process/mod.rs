//! The one proc of a Python process, which its actors, buffers and store share.
//!
//! A process gets it in one of three ways: the first use starts it, a spawned child is given it, or
//! `join` starts it as one of a launcher's ranks. It lasts until the interpreter exits. A fork has
//! none, and may start its own.

mod join;
mod own;

use pyo3::prelude::*;

pub(crate) use self::own::{proc, rdma_client, started};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(join::join, module)?)?;
    module.add_function(wrap_pyfunction!(own::serve_as_child, module)?)?;
    module.add_function(wrap_pyfunction!(own::stop_own_proc, module)?)?;
    module.add_function(wrap_pyfunction!(own::own_proc_id, module)?)?;
    module.add_function(wrap_pyfunction!(own::proc_stats, module)?)
}
