//! A multi-threaded tokio runtime.

use std::{cell::Cell, io, panic::AssertUnwindSafe};

use tokio::runtime::{Builder, Handle, Runtime};

use crate::{ForkGuarded, Forked};

thread_local!(static IS_IN_POOL: Cell<bool> = const { Cell::new(false) });

/// Threads that run tasks, with timers and I/O.
///
/// Unlike a bare tokio runtime, it may be dropped anywhere: on its own threads, within another
/// runtime, or in a fork. Dropping it doesn't wait for the threads to end.
pub struct ThreadPool(ForkGuarded<Workers>);

struct Workers {
    /// `None` only while this is being dropped.
    runtime: Option<Runtime>,
    handle: Handle,
}

impl ThreadPool {
    /// Starts `threads` threads, all called `name`.
    pub fn start(name: &str, threads: usize) -> io::Result<Self> {
        let mut builder = Builder::new_multi_thread();
        builder
            .enable_all()
            .thread_name(name)
            .worker_threads(threads)
            .on_thread_start(|| IS_IN_POOL.set(true))
            // A task may copy memory for a millisecond, so sockets are looked at often.
            .event_interval(2);

        // Tokio panics if it can't start a worker.
        let Ok(built) = std::panic::catch_unwind(AssertUnwindSafe(|| builder.build())) else {
            return Err(io::Error::other("the system refused another thread"));
        };
        let runtime = built?;

        Ok(Self(ForkGuarded::new(Workers {
            handle: runtime.handle().clone(),
            runtime: Some(runtime),
        })))
    }

    /// Where to spawn tasks. A fork has none of the threads, so there this fails.
    #[inline]
    pub fn handle(&self) -> Result<&Handle, Forked> {
        Ok(&self.0.get()?.handle)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// Makes a call that may block for long. A thread of a [`ThreadPool`] first hands its other work
/// to a new thread. Any other thread just makes the call.
pub fn blocking<T>(call: impl FnOnce() -> T) -> T {
    if IS_IN_POOL.get() {
        tokio::task::block_in_place(call)
    } else {
        call()
    }
}
