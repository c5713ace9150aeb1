//! The one proc of a Python process, which its actors, buffers, store and groups share.
//!
//! A process gets it in one of three ways: the first use starts it, a spawned child is given it, or
//! `join` starts it as one of a launcher's ranks. It lasts until the interpreter exits. A fork has
//! none, and may start its own.
//!
//! A torch group that comes before all of these starts a *spare*, which the first use then takes in
//! place of starting another. Until then the process counts as having no proc: the spare hosts no
//! actors, and `join`, or a change of the settings, still has its effect. The spare is then left to
//! its groups.

mod environments;
mod join;
mod origin;
mod own;
mod spawn;
mod threads;

use pyo3::prelude::*;

pub(crate) use self::{
    origin::Origin,
    own::{has_no_proc, proc, proc_for, rdma_client, settled_proc, start_spare, started},
};

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(join::join, module)?)?;
    module.add_function(wrap_pyfunction!(spawn::spawn_procs, module)?)?;
    module.add_function(wrap_pyfunction!(spawn::spawn_on_hosts, module)?)?;
    module.add_function(wrap_pyfunction!(spawn::spawned_procs, module)?)?;
    module.add_function(wrap_pyfunction!(spawn::usable_cores, module)?)?;
    module.add_function(wrap_pyfunction!(own::serve_as_child, module)?)?;
    module.add_function(wrap_pyfunction!(own::stop_own_proc, module)?)?;
    module.add_function(wrap_pyfunction!(threads::profile_other_threads, module)?)?;
    module.add_function(wrap_pyfunction!(own::own_gpu, module)?)?;
    module.add_function(wrap_pyfunction!(own::visible_gpus, module)?)?;
    module.add_function(wrap_pyfunction!(own::own_proc_id, module)?)?;
    module.add_function(wrap_pyfunction!(own::own_secret_id, module)?)?;
    module.add_function(wrap_pyfunction!(own::proc_stats, module)?)
}
