//! What ends an op early: its deadline, a cancel, or a failure elsewhere.
//!
//! An op's future is never dropped midway. Instead it does all its waiting through its
//! [`OpContext`], gets an error from there, and cleans up. So by the time an op has ended, nothing
//! touches its memory.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use actix_mesh_runtime::Deadline;
use actix_rdma::PendingWork;
use tokio_util::sync::CancellationToken;

use crate::{Error, observe::Moved};

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// Tells an op to give up, and why. The first reason stands.
#[derive(Default)]
pub(crate) struct AbortSignal {
    reason: OnceLock<Error>,
    /// Cancelled after `reason` is set.
    aborted: CancellationToken,
}

impl AbortSignal {
    pub fn abort(&self, reason: Error) {
        if self.reason.set(reason).is_ok() {
            self.aborted.cancel();
        }
    }

    /// Fails with the reason, if the op has been aborted.
    pub fn check(&self) -> Result<(), Error> {
        match self.reason.get() {
            Some(reason) => Err(reason.clone()),
            None => Ok(()),
        }
    }

    /// Waits until the op is aborted, and gives the reason.
    async fn aborted(&self) -> Error {
        self.aborted.cancelled().await;
        self.check().expect_err("the reason is set first")
    }
}

/// One op's abort signal and deadline.
pub(crate) struct OpContext {
    pub signal: Arc<AbortSignal>,
    pub deadline: Deadline,
    pub moved: Arc<Moved>,
    /// This proc's rank, for errors to name.
    rank: usize,
}

impl OpContext {
    pub fn new(rank: usize, timeout: Duration, signal: Arc<AbortSignal>) -> Self {
        Self {
            signal,
            deadline: Deadline::after(timeout),
            moved: Arc::default(),
            rank,
        }
    }

    /// For the rest of an op that is too far along to give up: no abort reaches it, and no short
    /// timeout.
    pub fn committed(&self) -> Self {
        let timeout = self.deadline.limit().max(DEFAULT_TIMEOUT);
        Self {
            signal: Arc::default(),
            deadline: Deadline::after(timeout),
            moved: self.moved.clone(),
            rank: self.rank,
        }
    }

    /// The error for having waited in vain for these ranks.
    pub fn timed_out(&self, awaited: Vec<usize>) -> Error {
        Error::Timeout {
            rank: self.rank,
            awaited,
            limit: self.deadline.limit(),
        }
    }

    /// Fails if the op should do no more for `peer`.
    pub fn check(&self, peer: usize) -> Result<(), Error> {
        self.signal.check()?;

        if self.deadline.has_passed() {
            return Err(self.timed_out(vec![peer]));
        }
        Ok(())
    }

    /// Waits for the work that the caller had queued on the streams of the op's memory.
    pub async fn wait_for_streams(&self, pending: PendingWork) -> Result<(), Error> {
        if pending.is_empty() {
            return Ok(());
        }

        let finished = self.wait(pending.finished(), || vec![self.rank]).await?;
        finished.map_err(Error::transfer(self.rank))
    }

    /// Waits for `event`, which depends on the ranks that `awaited` lists. An event that is ready
    /// wins over an abort and over the deadline.
    pub async fn wait<T>(
        &self,
        event: impl Future<Output = T>,
        awaited: impl FnOnce() -> Vec<usize>,
    ) -> Result<T, Error> {
        tokio::select! {
            biased;
            value = event => Ok(value),
            reason = self.signal.aborted() => Err(reason),
            () = self.deadline.passed() => Err(self.timed_out(awaited())),
        }
    }
}
