//! A tokio runtime that is safe to drop anywhere.

use std::{io, panic::AssertUnwindSafe};

use tokio::runtime::{Builder, Runtime};

use crate::fork::Birthplace;

/// A runtime that may be dropped on any thread, its own too, and in a fork, which has none of its threads.
pub struct Threads(Option<Runtime>, Birthplace);

impl Threads {
    /// Builds it, with timers and I/O.
    pub fn start(builder: &mut Builder) -> io::Result<Self> {
        // Tokio panics if it can't start a worker.
        let built = std::panic::catch_unwind(AssertUnwindSafe(|| builder.enable_all().build()));
        let runtime =
            built.map_err(|_| io::Error::other("the system refused another thread"))??;
        Ok(Self(Some(runtime), Birthplace::here()))
    }

    /// The runtime. `None` in a fork.
    #[inline]
    pub fn get(&self) -> Option<&Runtime> {
        self.0.as_ref().filter(|_| !self.1.is_forked())
    }

    pub(crate) fn take(&mut self) -> Option<Runtime> {
        self.0.take()
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        match self.0.take() {
            Some(runtime) if !self.1.is_forked() => runtime.shutdown_background(),
            inherited => std::mem::forget(inherited),
        }
    }
}
