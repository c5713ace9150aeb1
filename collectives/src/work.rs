//! An op in progress.

use std::{
    fmt,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use crate::{Error, limit::Stop};

/// A small op ends sooner than a sleeping thread wakes, so a blocking wait stays awake this long.
const STAY_AWAKE: Duration = Duration::from_micros(200);

struct Slot<T> {
    result: Option<Result<T, Error>>,
    waker: Option<Waker>,
}

pub(crate) struct Outcome<T> {
    done: AtomicBool,
    slot: Mutex<Slot<T>>,
    settled: Condvar,
}

impl<T> Outcome<T> {
    pub fn settle(&self, result: Result<T, Error>) {
        let mut slot = self.slot.lock();
        slot.result = Some(result);
        let waker = slot.waker.take();
        self.done.store(true, SeqCst);
        drop(slot);
        self.settled.notify_all();
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}

/// An op that has begun. It goes on by itself; await it on any executor, block on it, or just look now and then.
///
/// Once it has ended, well or not, neither this proc nor a peer touches its memory any more.
///
/// # Cancel safety
///
/// Dropping it [cancels](Self::cancel) the op, unless it was [detached](Self::detach).
///
/// ```
/// # use actix_collectives::{Array, Error, Group};
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(actix_rdma::Rdma::default()).start().await?;
/// # let group = Group::join(&proc, &[proc.id()], "alone").await?;
/// let receive = group.recv(0, 7, Array::from_slice(&[0u8; 4]));
/// assert!(!receive.is_done());
/// receive.cancel();
/// assert!(matches!(receive.await, Err(Error::Cancelled { .. })));
/// # Ok(()) }
/// ```
#[must_use = "dropping it cancels the op"]
pub struct Work<T> {
    outcome: Arc<Outcome<T>>,
    stop: Option<Arc<Stop>>,
    rank: usize,
}

impl<T> Work<T> {
    pub(crate) fn new(rank: usize, stop: Arc<Stop>) -> (Self, Arc<Outcome<T>>) {
        let slot = Mutex::new(Slot {
            result: None,
            waker: None,
        });
        let outcome = Arc::new(Outcome {
            done: false.into(),
            slot,
            settled: Condvar::new(),
        });
        (
            Self {
                outcome: outcome.clone(),
                stop: Some(stop),
                rank,
            },
            outcome,
        )
    }

    /// True once the op has ended, well or not.
    pub fn is_done(&self) -> bool {
        self.outcome.done.load(SeqCst)
    }

    /// Asks the op to give up. An op that is too far along ends as it would have: wait for it to learn which.
    ///
    /// A receive that has not matched takes no message. A cancelled collective fails on every rank.
    pub fn cancel(&self) {
        if let Some(stop) = self.stop.as_ref().filter(|_| !self.is_done()) {
            stop.pull(Error::Cancelled { rank: self.rank });
        }
    }

    /// Lets the op run to its end with nobody waiting.
    pub fn detach(mut self) {
        self.stop = None;
    }
}

impl<T: Clone> Work<T> {
    /// Blocks this thread until the op has ended.
    pub fn wait(&self) -> Result<T, Error> {
        loop {
            if let Some(result) = self.wait_for(Duration::from_secs(3600)) {
                return result;
            }
        }
    }

    /// Blocks this thread for at most `patience`. `None` means that the op goes on.
    pub fn wait_for(&self, patience: Duration) -> Option<Result<T, Error>> {
        let began = Instant::now();
        while !self.is_done() && began.elapsed() < patience.min(STAY_AWAKE) {
            std::thread::yield_now();
        }
        let (mut slot, left) = (
            self.outcome.slot.lock(),
            patience.saturating_sub(began.elapsed()),
        );
        self.outcome
            .settled
            .wait_while_for(&mut slot, |slot| slot.result.is_none(), left);
        slot.result.clone()
    }
}

impl<T: Clone> Future for Work<T> {
    type Output = Result<T, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut slot = self.outcome.slot.lock();
        slot.result.clone().map(Poll::Ready).unwrap_or_else(|| {
            slot.waker = Some(cx.waker().clone());
            Poll::Pending
        })
    }
}

impl<T> Drop for Work<T> {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl<T> fmt::Debug for Work<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Work")
            .field("done", &self.is_done())
            .finish_non_exhaustive()
    }
}
