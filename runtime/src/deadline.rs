//! The time by which something must have happened.

use std::time::{Duration, Instant};

use tokio::{runtime::Handle, time::Timeout};

/// Long enough to mean "never", and short enough to add to a clock.
const LONGEST: Duration = Duration::from_secs(1 << 28);

/// A point in time, with the limit that it came from, which an error can then quote.
#[derive(Debug, Clone, Copy)]
pub struct Deadline {
    at: Instant,
    limit: Duration,
}

impl Deadline {
    /// The deadline that is `limit` from now. Any limit is allowed, up to `Duration::MAX`.
    pub fn after(limit: Duration) -> Self {
        Self {
            at: Instant::now() + limit.min(LONGEST),
            limit,
        }
    }

    /// When it passes.
    pub fn at(&self) -> Instant {
        self.at
    }

    /// The limit that it was made with.
    pub fn limit(&self) -> Duration {
        self.limit
    }

    /// The time that is left, which is zero once it has passed.
    pub fn left(&self) -> Duration {
        self.at.saturating_duration_since(Instant::now())
    }

    /// Whether no time is left.
    pub fn has_passed(&self) -> bool {
        self.left().is_zero()
    }

    /// Waits until it has passed. This must be polled within a tokio runtime.
    pub async fn passed(self) {
        tokio::time::sleep_until(self.at.into()).await;
    }

    /// Gives the future's output, or `None` if the deadline passes first. This must be polled
    /// within a tokio runtime.
    pub async fn run<F: Future>(self, future: F) -> Option<F::Output> {
        tokio::time::timeout_at(self.at.into(), future).await.ok()
    }

    /// Like [`run`](Self::run), but the timer belongs to `runtime`, so any executor can poll it.
    pub async fn run_with<F: Future>(self, runtime: &Handle, future: F) -> Option<F::Output> {
        self.timeout_on(runtime, future).await.ok()
    }

    fn timeout_on<F: Future>(self, runtime: &Handle, future: F) -> Timeout<F> {
        let _timers = runtime.enter();
        tokio::time::timeout_at(self.at.into(), future)
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use super::*;
    use crate::block_on;

    #[test]
    fn the_longest_limit_means_never() {
        let deadline = Deadline::after(Duration::MAX);

        assert!(!deadline.has_passed());
        assert_eq!(deadline.limit(), Duration::MAX);
        assert_eq!(block_on(deadline.run(ready(7))).unwrap(), Some(7));
    }

    #[test]
    fn a_passed_deadline_ends_a_wait_but_takes_what_is_ready() {
        let deadline = Deadline::after(Duration::ZERO);

        assert!(deadline.has_passed());
        assert_eq!(block_on(deadline.run(pending::<u8>())).unwrap(), None);
        assert_eq!(block_on(deadline.run(ready(7))).unwrap(), Some(7));
    }
}
