//! What every crate of actix-mesh, and any plugin, needs in order to run work.
//!
//! | To | Use |
//! |---|---|
//! | start threads | [`ThreadPool`], [`SharedThread`], [`spawn_system`], [`spawn_thread`] |
//! | run an operation that callers await, block on or cancel | [`Op`] |
//! | bound a wait | [`Deadline`] |
//! | poll for a moment before sleeping | [`spin`] |
//! | stay harmless in a forked child | [`ForkGuard`], [`ForkGuarded`], [`PerProcess`], [`CloseOnFork`] |
//!
//! Nothing here knows of procs, messages or memory.

mod deadline;
mod fork;
mod op;
mod panic;
pub mod spin;
mod threads;

pub use self::{
    deadline::Deadline,
    fork::{CloseOnFork, ForkGuard, ForkGuarded, Forked, PerProcess},
    op::{Aborted, Cancel, Op, Start},
    panic::panic_message,
    threads::{
        SharedThread, ThreadPool, block_on, blocking, in_parallel, spawn_system, spawn_thread,
        yield_now,
    },
};
