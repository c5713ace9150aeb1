//! The waker of a Python future: it passes each wake on to the threads and tasks that wait.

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

use super::doorbell::Doorbell;

pub(super) enum Listener {
    Thread(Thread),
    Task(Py<Doorbell>, Py<PyAny>),
}

impl Listener {
    fn notify(self) {
        match self {
            Self::Thread(thread) => thread.unpark(),
            Self::Task(doorbell, waiter) => doorbell.get().ring(waiter),
        }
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
            listeners.push(listener)
        } else {
            listener.notify()
        }
    }

    /// Sleeps until there are more wakes than `seen`, or for `limit` at most.
    pub fn sleep(&self, seen: u64, limit: Duration) {
        let this = thread::current();
        self.listen(seen, Listener::Thread(this.clone()));
        thread::park_timeout(limit);
        self.listeners.lock().retain(
            |listener| !matches!(listener, Listener::Thread(other) if other.id() == this.id()),
        );
    }
}

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.wakes.fetch_add(1, SeqCst);
        let listeners = std::mem::take(&mut *self.listeners.lock());
        listeners.into_iter().for_each(Listener::notify);
    }
}

/// Runs a short future to its end. It neither releases the GIL nor heeds Ctrl-C.
pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    let (mut future, signal) = (pin!(future), Arc::new(Signal::default()));
    let waker = Waker::from(signal.clone());
    loop {
        let seen = signal.wakes();
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => signal.sleep(seen, Duration::from_secs(60)),
        }
    }
}
