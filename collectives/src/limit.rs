//! What ends an op early: its deadline, a cancel, or a failure elsewhere.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::Error;

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// Tells an op to give up. The first reason stands.
#[derive(Default)]
pub(crate) struct Stop {
    reason: OnceLock<Error>,
    pulled: CancellationToken,
}

impl Stop {
    pub fn pull(&self, reason: Error) {
        if self.reason.set(reason).is_ok() {
            self.pulled.cancel();
        }
    }

    pub fn check(&self) -> Result<(), Error> {
        self.reason.get().cloned().map_or(Ok(()), Err)
    }
}

/// An op heeds this wherever it waits. It is never dropped midway, so its memory is quiet when it ends.
pub(crate) struct Limit {
    pub stop: Arc<Stop>,
    rank: usize,
    timeout: Duration,
    deadline: Instant,
}

impl Limit {
    pub fn new(rank: usize, timeout: Duration, stop: Arc<Stop>) -> Self {
        // Long enough to mean "never", and short enough to add to a clock.
        let deadline = Instant::now() + timeout.min(Duration::from_secs(1 << 28));
        Self {
            stop,
            rank,
            timeout,
            deadline,
        }
    }

    /// For the rest of an op that is too far along to give up: no abort reaches it, and no short timeout.
    pub fn committed(&self) -> Self {
        Self::new(self.rank, self.timeout.max(DEFAULT_TIMEOUT), Arc::default())
    }

    pub fn left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    pub fn timed_out(&self, awaited: Vec<usize>) -> Error {
        Error::Timeout {
            rank: self.rank,
            awaited,
            limit: self.timeout,
        }
    }

    /// Fails if the op should do no more for `peer`.
    pub fn check(&self, peer: usize) -> Result<(), Error> {
        self.stop.check()?;
        if self.left().is_zero() {
            Err(self.timed_out(vec![peer]))
        } else {
            Ok(())
        }
    }

    /// Waits for `event`, which depends on the ranks that `awaited` lists.
    pub async fn wait<T>(
        &self,
        event: impl Future<Output = T>,
        awaited: impl FnOnce() -> Vec<usize>,
    ) -> Result<T, Error> {
        tokio::select! {
            biased;
            value = event => Ok(value),
            () = self.stop.pulled.cancelled() => Err(self.stop.check().expect_err("the reason is set first")),
            () = async { sleep_until(self.deadline).await } => Err(self.timed_out(awaited())),
        }
    }
}
