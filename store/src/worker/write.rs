//! Work that writes to a caller's memory, as gets and pulls do.
//!
//! Once the caller's future has been dropped, nothing more may land in that memory. The work can't
//! just be aborted, since its transfers would go on for a moment. So the drop asks the work to
//! stop, and blocks its thread until the work has ended.
//!
//! Invariants:
//!
//! - Work that is asked to stop ends soon, whatever other procs do.
//! - The caller is never on the shared thread, where it would block the work that it waits for.

use std::{convert::Infallible, sync::mpsc};

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{Worker, join};
use crate::error::{Error, Result};

impl Worker {
    /// Runs the future that `work` makes, which must end soon after its token is cancelled.
    pub async fn write<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        work: impl FnOnce(CancellationToken) -> F,
    ) -> Result<T> {
        self.check_caller_may_block()?;

        let cancel = CancellationToken::new();
        let work = work(cancel.clone()).in_current_span();

        let (running, ended) = mpsc::channel();
        let writing = self.writing.token();
        let task = self.detach(async move {
            let _writing = writing;
            let _running = running;
            work.await
        })?;

        let _stop = StopOnDrop {
            worker: self,
            cancel,
            ended,
        };
        join(task).await
    }

    /// Waits until no work is writing.
    pub async fn idle(&self) {
        self.writing.wait().await;
    }

    /// The store never calls [`write`](Self::write) on the shared thread, but another plugin could.
    fn check_caller_may_block(&self) -> Result<()> {
        let shared = self.runtime()?.id();
        if Handle::try_current().is_ok_and(|current| current.id() == shared) {
            return Err(Error::invalid(
                "a get or a pull can't be awaited on the proc's shared thread, since dropping it \
                 would block that thread; await it on any other",
            ));
        }
        Ok(())
    }
}

/// Stops the work, and waits for that, when the caller of [`Worker::write`] is dropped.
struct StopOnDrop<'a> {
    worker: &'a Worker,
    cancel: CancellationToken,
    /// Nothing is sent on it. It closes when the work has ended.
    ended: mpsc::Receiver<Infallible>,
}

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        // In a fork, the work is not running.
        if self.worker.runtime().is_ok() {
            self.cancel.cancel();
            let _ = self.ended.recv();
        }
    }
}
