//! The Rust half of the `torch.distributed` backend.
//!
//! `actix_mesh/torch/_rendezvous.py` has the ranks agree on a [`GroupProc`](proc::GroupProc) each.
//! Joining on that gives a [`Group`](group::Group), whose ops each give a [`Work`](work::Work).

mod arrays;
mod error;
mod group;
mod key_exchange;
mod proc;
mod work;

use pyo3::prelude::*;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<proc::GroupProc>()?;
    module.add_class::<group::Group>()?;
    module.add_class::<work::Work>()?;
    key_exchange::register(module)
}
