//! A task that both the engine's threads and its owner may poll.
//!
//! Handing a small op to another thread and back takes longer than the op. So its owner takes the first step, and
//! polls a little while for the end; the engine's threads take any step that is woken.

use std::{
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use actix_mesh_runtime::spin::keep_polling;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::{Mutex, MutexGuard};
use tokio::runtime;
use tokio_util::sync::CancellationToken;

use crate::transport::Fences;

/// About one round trip on a fast network.
const SPIN: Duration = Duration::from_micros(120);

struct End<T> {
    output: Option<std::thread::Result<T>>,
    is_done: bool,
    waiter: Option<Waker>,
    /// Owners whose later writes are waiting for this cancelled task to end.
    winding_up: Vec<Arc<Fences>>,
}

struct Task<T> {
    future: Mutex<Option<BoxFuture<'static, T>>>,
    end: Mutex<End<T>>,
    is_scheduled: AtomicBool,
    runtime: runtime::Handle,
}

impl<T: Send + 'static> Task<T> {
    fn step(self: &Arc<Self>, mut future: MutexGuard<'_, Option<BoxFuture<'static, T>>>) {
        let waker = Waker::from(self.clone());
        let Some(running) = future.as_mut() else {
            return;
        };
        // A caller's budget must not hold the op up, since that caller may never poll again.
        let mut running = tokio::task::unconstrained(AssertUnwindSafe(running).catch_unwind());
        let Poll::Ready(output) = running.poll_unpin(&mut Context::from_waker(&waker)) else {
            return;
        };
        // It lets go of the op's memory before anyone hears of the end. That can run the memory's owner's code.
        let output = catch_unwind(AssertUnwindSafe(|| *future = None)).and(output);
        let mut end = self.end.lock();
        (end.output, end.is_done) = (Some(output), true);
        end.winding_up
            .drain(..)
            .for_each(|fences| fences.end_winding_up());
        let waiter = end.waiter.take();
        drop((end, future));
        waiter.into_iter().for_each(Waker::wake);
    }

    fn step_here(self: &Arc<Self>) {
        if let Some(future) = self.future.try_lock() {
            let _runtime = self.runtime.enter();
            self.step(future);
        }
    }
}

impl<T: Send + 'static> Wake for Task<T> {
    fn wake(self: Arc<Self>) {
        if !self.is_scheduled.swap(true, SeqCst) {
            self.runtime.clone().spawn(async move {
                let future = self.future.lock();
                self.is_scheduled.store(false, SeqCst);
                self.step(future);
            });
        }
    }
}

/// Where a task starts.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Start {
    OnEngine,
    Here,
    HereAndSpin,
}

/// A started task, which runs to its end whether or not this is polled. Dropping this cancels it.
pub(crate) struct Running<T> {
    task: Arc<Task<T>>,
    cancel: CancellationToken,
    writes_to: Vec<Arc<Fences>>,
    spin_until: Option<Instant>,
}

impl<T: Send + 'static> Running<T> {
    pub(super) fn start(
        runtime: &runtime::Handle,
        start: Start,
        cancel: CancellationToken,
        writes_to: Vec<Arc<Fences>>,
        future: BoxFuture<'static, T>,
    ) -> Self {
        let end = Mutex::new(End {
            output: None,
            is_done: false,
            waiter: None,
            winding_up: Vec::new(),
        });
        let task = Arc::new(Task {
            future: Mutex::new(Some(future)),
            end,
            is_scheduled: false.into(),
            runtime: runtime.clone(),
        });
        if start == Start::OnEngine {
            task.wake_by_ref()
        } else {
            task.step_here()
        }
        Self {
            task,
            cancel,
            writes_to,
            spin_until: (start == Start::HereAndSpin).then(|| Instant::now() + SPIN),
        }
    }
}

impl<T> Running<T> {
    /// From now until it has ended, later writes to its owners wait.
    pub fn cancel(&self) {
        let mut end = self.task.end.lock();
        if !end.is_done && end.winding_up.is_empty() {
            self.writes_to
                .iter()
                .for_each(|fences| fences.begin_winding_up());
            end.winding_up.clone_from(&self.writes_to);
            drop(end);
            self.cancel.cancel();
        }
    }
}

impl<T: Send + 'static> Future for Running<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let is_done = self.task.end.lock().is_done;
        let is_spinning = !is_done && self.spin_until.is_some_and(keep_polling);
        if is_spinning {
            self.task.step_here();
        }
        let mut end = self.task.end.lock();
        if let Some(output) = end.output.take() {
            return Poll::Ready(output.unwrap_or_else(|panic| resume_unwind(panic)));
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

impl<T> Drop for Running<T> {
    fn drop(&mut self) {
        self.cancel();
    }
}
