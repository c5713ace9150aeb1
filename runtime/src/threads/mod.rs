//! Every way in which actix-mesh starts a thread. None of them panics if the system refuses one.

mod parallel;
mod pool;
mod shared;
mod single;
mod yielding;

pub use self::{
    parallel::in_parallel,
    pool::{ThreadPool, blocking},
    shared::SharedThread,
    single::{block_on, spawn_system, spawn_thread},
    yielding::yield_now,
};
