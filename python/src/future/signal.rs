//! The waker of a Python future: it passes each wake on to the threads and tasks that wait.
//!
//! Wakes are counted. A waiter reads the count, polls, and then listens for the count to pass what
//! it read, so a wake that comes between its poll and its sleep is not lost.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::Duration,
};

use parking_lot::Mutex;
use pyo3::prelude::*;

use super::loop_waker::LoopWaker;

/// A thread or an asyncio task that waits for the next wake.
pub(super) enum Listener {
    Thread(Thread),
    Task {
        waker: Py<LoopWaker>,
        waiter: Py<PyAny>,
    },
}

impl Listener {
    fn notify(self) {
        match self {
            Self::Thread(thread) => thread.unpark(),
            Self::Task { waker, waiter } => waker.get().wake(waiter),
        }
    }

    fn is_thread(&self, thread: &Thread) -> bool {
        matches!(self, Self::Thread(listening) if listening.id() == thread.id())
    }
}

#[derive(Default)]
pub(super) struct Signal {
    wakes: AtomicU64,
    listeners: Mutex<Vec<Listener>>,
}

impl Signal {
    /// Read this before a poll: if it has changed, another poll is due.
    pub fn wakes(&self) -> u64 {
        self.wakes.load(SeqCst)
    }

    /// Notifies `listener` once there are more wakes than `seen`.
    pub fn listen(&self, seen: u64, listener: Listener) {
        let mut listeners = self.listeners.lock();
        if self.wakes() == seen {
            listeners.push(listener);
        } else {
            listener.notify();
        }
    }

    /// Sleeps until there are more wakes than `seen`, or for `limit` at most.
    pub fn sleep(&self, seen: u64, limit: Duration) {
        let this = thread::current();
        self.listen(seen, Listener::Thread(this.clone()));
        thread::park_timeout(limit);

        // If the time ran out, this thread is still listed.
        let mut listeners = self.listeners.lock();
        listeners.retain(|listener| !listener.is_thread(&this));
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.wakes.fetch_add(1, SeqCst);

        let listeners = std::mem::take(&mut *self.listeners.lock());
        for listener in listeners {
            listener.notify();
        }
    }
}

/// Runs a short future to its end. It neither releases the GIL nor heeds Ctrl-C.
///
/// Unlike the runtime crate's `block_on`, it builds no tokio runtime, so it is cheap enough for
/// every exposure and every commit.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    let signal = Arc::new(Signal::default());
    let waker = Waker::from(signal.clone());

    loop {
        let seen = signal.wakes();
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => signal.sleep(seen, Duration::from_secs(60)),
        }
    }
}
