//! Keeps a forked child from harming its parent.
//!
//! A child of `fork` has a copy of its parent's memory and descriptors, but none of its threads.
//! Python's `multiprocessing` and torch's data loaders make such children all the time. Three rules
//! make that safe:
//!
//! - The child never uses what it inherited, since it would wait for threads that don't exist. A
//!   [`ForkGuard`] turns the attempt into the error [`Forked`].
//! - The child never cleans up what it inherited, since sockets, shared memory and devices are
//!   still the parent's. [`ForkGuarded`] skips its value's destructor there.
//! - The child doesn't keep the parent's sockets open, which would hide the parent's death.
//!   [`CloseOnFork`] sees to that.
//!
//! All three rest on one `pthread_atfork` handler, which counts forks.

mod descriptors;
mod guard;
mod handler;
mod per_process;

pub use self::{
    descriptors::CloseOnFork,
    guard::{ForkGuard, ForkGuarded, Forked},
    per_process::PerProcess,
};
