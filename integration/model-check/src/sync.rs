//! loom's primitives, in the shapes that the protocols ask for.

use std::{
    cell::Cell,
    pin::pin,
    sync::atomic::Ordering::{self, AcqRel, Relaxed, SeqCst},
    task::{Context, Waker},
};

pub use loom::sync::atomic::{AtomicBool, AtomicUsize};
use loom::sync::{Condvar, Mutex, atomic::AtomicU64};

use crate::word::Word;

impl Word for AtomicU64 {
    fn get(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    fn set(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    fn replace_if(&self, expected: u64, new: u64) -> bool {
        self.compare_exchange(expected, new, SeqCst, Relaxed)
            .is_ok()
    }

    fn fence(order: Ordering) {
        loom::sync::atomic::fence(order);
    }
}

thread_local! {
    /// All threads of a model run on its test's thread, so this holds for one test.
    pub static IS_PIN_FENCE_WEAKENED: Cell<bool> = const { Cell::new(false) };
}

/// The fence of `pins.rs`.
pub fn fence(order: Ordering) {
    let order = if IS_PIN_FENCE_WEAKENED.get() {
        AcqRel
    } else {
        order
    };
    loom::sync::atomic::fence(order);
}

/// What the pins need of tokio's `Notify`: a notification wakes the futures that were made before
/// it, and leaves nothing behind for later ones.
#[derive(Default)]
pub struct Notify {
    notifications: Mutex<u64>,
    changed: Condvar,
}

impl Notify {
    /// The future blocks its thread, so that loom reports a lost wake-up as a deadlock.
    pub fn notified(&self) -> impl Future<Output = ()> {
        let before = *self.notifications.lock().unwrap();

        async move {
            let mut notifications = self.notifications.lock().unwrap();
            while *notifications == before {
                notifications = self.changed.wait(notifications).unwrap();
            }
        }
    }

    pub fn notify_waiters(&self) {
        *self.notifications.lock().unwrap() += 1;
        self.changed.notify_all();
    }
}

/// Runs a future that waits for nothing but a [`Notify`], and so needs only one poll.
pub fn block_on(future: impl Future<Output = ()>) {
    let mut context = Context::from_waker(Waker::noop());
    assert!(pin!(future).poll(&mut context).is_ready());
}
