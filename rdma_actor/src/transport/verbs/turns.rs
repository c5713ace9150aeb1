//! Keeps two threads from registering the same memory, while neither waits for any other memory.

use std::hash::Hash;

use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use tokio::sync::Notify;

pub struct Turns<K> {
    taken: Mutex<FxHashSet<K>>,
    ended: Notify,
}

pub struct Turn<'a, K: Hash + Eq>(&'a Turns<K>, K);

impl<K: Hash + Eq + Copy> Turns<K> {
    pub fn new() -> Self {
        Self {
            taken: Mutex::default(),
            ended: Notify::new(),
        }
    }

    /// Waits until nobody has the turn for `key`. The future may be dropped.
    pub async fn take(&self, key: K) -> Turn<'_, K> {
        loop {
            let ended = self.ended.notified();
            if self.taken.lock().insert(key) {
                return Turn(self, key);
            }
            ended.await;
        }
    }
}

impl<K: Hash + Eq> Drop for Turn<'_, K> {
    fn drop(&mut self) {
        self.0.taken.lock().remove(&self.1);
        self.0.ended.notify_waiters();
    }
}
