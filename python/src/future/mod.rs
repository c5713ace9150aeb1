//! Rust futures as Python futures, to await or to block on.
//!
//! The thread that waits does the polling, so a result takes no detour through a helper thread. A
//! [`Future`] holds an `Operation`, which is the Rust future and later its outcome. The operation's
//! waker is a `Signal`. That passes each wake on to the threads that block in `get`, and through a
//! `LoopWaker` to the asyncio tasks that await.
//!
//! Invariants:
//!
//! - Waking never needs the GIL. Only a thread that holds the GIL makes a result a Python object.
//! - No Python code runs under a lock, since it can let in a thread that wants the same lock.
//! - An operation has one outcome, which every wait gives.
//! - Dropping a `Future` cancels nothing: the background thread takes the operation over.

mod cancel;
mod class;
mod ending;
mod loop_waker;
mod operation;
mod promise;
mod signal;

pub(crate) use self::{
    cancel::cancellable,
    class::{Future, SIGNAL_CHECK},
    promise::Promise,
    signal::block_on,
};
