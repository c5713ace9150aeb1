//! An operation that starts on its caller's thread, and goes on by itself.
//!
//! Handing a small op to another thread and back takes longer than the op. So the caller takes
//! the first step, which usually sends a request, and may poll a little while for the end. Any
//! step that is woken is taken by the runtime's threads, so the op ends even if nobody looks again.
//!
//! Invariants:
//!
//! - The future is never dropped midway. Cancelling only asks it to end, so an op that lends
//!   memory to the kernel or a device can take it back first.
//! - The future has been dropped before anyone hears of the end, so what it held is free by then.
//! - A panic in a step, or in the future's destructor, ends the op as [`Aborted::Panicked`].
//! - One thread takes a step at a time: the one that holds `Task::future`. That lock comes before
//!   `Task::end`, and waiters take only the latter, so they never wait for a step.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::runtime::Handle;

use crate::{Deadline, ForkGuarded, Forked, panic_message, spin};

/// Where an op takes its first step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    /// On the runtime's threads. This suits an op whose first step is long.
    OnRuntime,
    /// On the caller's thread, before [`Op::start`] returns.
    Inline,
    /// Likewise, and for about one round trip a task that awaits the op polls it and doesn't sleep.
    InlineAndSpin,
}

/// Why an op has no output.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Aborted {
    /// Its future panicked, with this message.
    #[error("the op panicked: {0}")]
    Panicked(String),
    /// This is a fork of the process in which it runs.
    #[error(transparent)]
    Forked(#[from] Forked),
}

/// How an op's future is asked to end early.
pub trait Cancel {
    /// Asks for that, and doesn't wait. It may be called more than once.
    ///
    /// The op keeps what this returns until it has ended, so a guard can mark the time in which
    /// the op is cancelled but may still act. Return `()` if that is of no interest.
    fn cancel(&self) -> impl Send + 'static + use<Self>;
}

/// A started operation. Await it on any executor, block on it, or just look now and then.
///
/// # Cancel safety
///
/// Dropping it [cancels](Self::cancel) the operation, unless it was [detached](Self::detach).
///
/// ```
/// use actix_mesh_runtime::{Cancel, Op, Start, ThreadPool};
/// use tokio_util::sync::CancellationToken;
///
/// struct Stop(CancellationToken);
///
/// impl Cancel for Stop {
///     fn cancel(&self) -> impl Send + use<> {
///         self.0.cancel();
///     }
/// }
///
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let pool = ThreadPool::start("example", 1)?;
/// let stop = CancellationToken::new();
/// let op = Op::start(pool.handle()?, Start::Inline, Stop(stop.clone()), async move {
///     stop.cancelled().await;
///     "stopped"
/// });
///
/// assert!(!op.is_done());
/// op.cancel();
/// assert_eq!(op.wait()?, "stopped");
/// # Ok(()) }
/// ```
#[must_use = "dropping it cancels the op"]
pub struct Op<T, C: Cancel> {
    task: ForkGuarded<Arc<Task<T>>>,
    /// `None` once it is detached.
    cancel: Option<ForkGuarded<C>>,
    spin_until: Option<Instant>,
}

struct Task<T> {
    /// `None` once it has ended.
    future: Mutex<Option<BoxFuture<'static, T>>>,
    /// Whether the runtime already has a step to take.
    is_scheduled: AtomicBool,
    runtime: Handle,

    /// Set while `end` is locked, so that it can be read with or without the lock.
    is_done: AtomicBool,
    end: Mutex<End<T>>,
    ended: Condvar,
}

struct End<T> {
    output: Option<Result<T, Aborted>>,
    waiter: Option<Waker>,
    /// What the first [`Cancel::cancel`] returned.
    cancel_guard: Option<Box<dyn Send>>,
}

impl<T: Send + 'static> Task<T> {
    /// Polls the future once.
    fn step(self: &Arc<Self>, mut locked: MutexGuard<'_, Option<BoxFuture<'static, T>>>) {
        let Some(future) = locked.as_mut() else {
            return;
        };

        // The budget of a calling tokio task must not hold the op up: it may never poll again.
        let mut future = tokio::task::unconstrained(AssertUnwindSafe(future).catch_unwind());
        let waker = Waker::from(self.clone());
        let Poll::Ready(output) = future.poll_unpin(&mut Context::from_waker(&waker)) else {
            return;
        };

        // This can run anybody's destructors, such as those of memory that the op held.
        let dropped = catch_unwind(AssertUnwindSafe(|| *locked = None));
        drop(locked);

        self.finish(match (output, dropped) {
            (Ok(output), Ok(())) => Ok(output),
            (Err(panic), _) | (_, Err(panic)) => {
                Err(Aborted::Panicked(panic_message(&*panic).to_owned()))
            }
        });
    }

    /// Takes a step on the caller's thread, unless another thread is taking one.
    fn step_inline(self: &Arc<Self>) {
        if let Some(locked) = self.future.try_lock() {
            let _timers_and_sockets = self.runtime.enter();
            self.step(locked);
        }
    }

    fn finish(&self, output: Result<T, Aborted>) {
        let mut end = self.end.lock();
        // The output stands even if the guard's destructor panics.
        let _ = catch_unwind(AssertUnwindSafe(|| end.cancel_guard = None));
        end.output = Some(output);
        self.is_done.store(true, SeqCst);
        let waiter = end.waiter.take();
        drop(end);

        self.ended.notify_all();
        if let Some(waiter) = waiter {
            waiter.wake();
        }
    }
}

impl<T: Send + 'static> Wake for Task<T> {
    fn wake(self: Arc<Self>) {
        if self.is_scheduled.swap(true, SeqCst) {
            return;
        }

        self.runtime.clone().spawn(async move {
            let locked = self.future.lock();
            self.is_scheduled.store(false, SeqCst);
            self.step(locked);
        });
    }
}

impl<T: Send + 'static, C: Cancel> Op<T, C> {
    /// Starts `future`, which must end soon after `cancel` is called.
    ///
    /// `runtime` must run for as long as the op does. Have the future hold what keeps it running.
    pub fn start(
        runtime: &Handle,
        start: Start,
        cancel: C,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Self {
        let task = Arc::new(Task {
            future: Mutex::new(Some(future.boxed())),
            is_scheduled: AtomicBool::new(false),
            runtime: runtime.clone(),
            is_done: AtomicBool::new(false),
            end: Mutex::new(End {
                output: None,
                waiter: None,
                cancel_guard: None,
            }),
            ended: Condvar::new(),
        });

        match start {
            Start::OnRuntime => task.wake_by_ref(),
            Start::Inline | Start::InlineAndSpin => task.step_inline(),
        }
        let spin_until = match start {
            Start::InlineAndSpin => Some(Instant::now() + spin::ROUND_TRIP),
            Start::OnRuntime | Start::Inline => None,
        };

        Self {
            task: ForkGuarded::new(task),
            cancel: Some(ForkGuarded::new(cancel)),
            spin_until,
        }
    }

    /// Polls for the end. Once that has come, `read` takes or copies the output.
    fn poll_output(
        &self,
        cx: &mut Context<'_>,
        read: impl FnOnce(&mut Option<Result<T, Aborted>>) -> Option<Result<T, Aborted>>,
    ) -> Poll<Result<T, Aborted>> {
        let task = self.task.get()?;

        let is_spinning =
            !task.is_done.load(SeqCst) && self.spin_until.is_some_and(spin::keep_polling);
        if is_spinning {
            task.step_inline();
        }

        let mut end = task.end.lock();
        if task.is_done.load(SeqCst) {
            let output = read(&mut end.output);
            return Poll::Ready(output.expect("an op was awaited after its output was taken"));
        }

        if is_spinning {
            drop(end);
            cx.waker().wake_by_ref();
        } else {
            end.waiter = Some(cx.waker().clone());
        }
        Poll::Pending
    }
}

impl<T, C: Cancel> Op<T, C> {
    /// True once there is nothing to wait for: the op has ended, or this is a fork.
    pub fn is_done(&self) -> bool {
        match self.task.get() {
            Ok(task) => task.is_done.load(SeqCst),
            Err(Forked) => true,
        }
    }

    /// Asks the op to end soon. Wait for it to learn how it did end.
    pub fn cancel(&self) {
        let cancel = self.cancel.as_ref().map(ForkGuarded::get);
        let (Ok(task), Some(Ok(cancel))) = (self.task.get(), cancel) else {
            return;
        };
        if task.is_done.load(SeqCst) {
            return;
        }

        let guard = cancel.cancel();

        let mut end = task.end.lock();
        if !task.is_done.load(SeqCst) && end.cancel_guard.is_none() {
            end.cancel_guard = Some(Box::new(guard));
        }
    }

    /// Lets the op run to its end with nobody waiting.
    pub fn detach(mut self) {
        self.cancel = None;
    }
}

/// These leave the output in place, so any number of threads may wait, any number of times.
impl<T: Clone + Send + 'static, C: Cancel> Op<T, C> {
    /// Blocks this thread until the op has ended.
    pub fn wait(&self) -> Result<T, Aborted> {
        loop {
            if let Some(output) = self.wait_for(Duration::MAX) {
                return output;
            }
        }
    }

    /// Blocks this thread for at most `limit`. `None` means that the op goes on.
    pub fn wait_for(&self, limit: Duration) -> Option<Result<T, Aborted>> {
        let task = match self.task.get() {
            Ok(task) => task,
            Err(forked) => return Some(Err(forked.into())),
        };

        let deadline = Deadline::after(limit);
        spin::briefly(|| task.is_done.load(SeqCst) || deadline.has_passed());

        let mut end = task.end.lock();
        let is_running = |_: &mut End<T>| !task.is_done.load(SeqCst);
        task.ended
            .wait_while_until(&mut end, is_running, deadline.at());

        if !task.is_done.load(SeqCst) {
            return None;
        }
        let output = end.output.clone();
        Some(output.expect("an op was waited for after its output was taken"))
    }

    /// Polls as awaiting does, but gives a copy of the output.
    ///
    /// Only the task that polled last is woken, so no two may wait in this way at once.
    pub fn poll_cloned(&self, cx: &mut Context<'_>) -> Poll<Result<T, Aborted>> {
        self.poll_output(cx, |output| output.clone())
    }
}

impl<T: Send + 'static, C: Cancel> Future for Op<T, C> {
    type Output = Result<T, Aborted>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_output(cx, Option::take)
    }
}

impl<T, C: Cancel> Drop for Op<T, C> {
    fn drop(&mut self) {
        self.cancel();
    }
}
