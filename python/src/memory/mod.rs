//! Python objects as local memory, with no copy.
//!
//! An object lends its memory in one of three ways: the buffer protocol, as a torch tensor, or
//! DLPack. Each gives a description of the memory, and a Python object that keeps it in place.
//! [`Local`] makes a region of the two, which the engine can use on any thread.
//!
//! Invariants:
//!
//! - The memory stays valid, and can't be resized, while any clone of the region lives.
//! - Each region is made for one call, and waits for the stream that was current in it.
//! - The object is released only with the GIL. A region that is dropped on another thread lets go
//!   of it at Python's next call into this extension.

mod allocation;
mod buffer;
mod buffer_abi;
mod dlpack;
mod layout;
mod local;
mod producer;
mod registrations;
mod strided;
mod torch;

use pyo3::prelude::*;

pub(crate) use self::{
    allocation::lend,
    local::Local,
    producer::{Producer, follow_current_streams},
    registrations::note_transports,
    strided::Staged,
};

/// Lets go of the objects whose regions were dropped on other threads. Any call into this extension
/// does that first, so this one has nothing more to do.
#[pyfunction]
fn release_dropped() {}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<registrations::Registrations>()?;
    module.add_function(wrap_pyfunction!(release_dropped, module)?)?;
    module.add_function(wrap_pyfunction!(allocation::alloc, module)?)
}
