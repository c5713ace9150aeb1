//! A lock for each key. It keeps two threads from registering the same memory, while neither waits
//! for any other memory.

use std::hash::Hash;

use dashmap::DashSet;
use rustc_hash::FxBuildHasher;
use tokio::sync::Notify;

pub struct KeyedLock<K> {
    locked: DashSet<K, FxBuildHasher>,
    unlocked: Notify,
}

/// Holds one key of a [`KeyedLock`] until it is dropped.
pub struct KeyGuard<'a, K: Hash + Eq> {
    lock: &'a KeyedLock<K>,
    key: K,
}

impl<K: Hash + Eq + Copy> KeyedLock<K> {
    pub fn new() -> Self {
        Self {
            locked: DashSet::default(),
            unlocked: Notify::new(),
        }
    }

    /// Waits until nobody holds `key`, and takes it. The future may be dropped.
    pub async fn lock(&self, key: K) -> KeyGuard<'_, K> {
        loop {
            // Listening before the attempt means that no unlock is missed.
            let unlocked = self.unlocked.notified();
            if self.locked.insert(key) {
                return KeyGuard { lock: self, key };
            }
            unlocked.await;
        }
    }
}

impl<K: Hash + Eq> Drop for KeyGuard<'_, K> {
    fn drop(&mut self) {
        self.lock.locked.remove(&self.key);
        self.lock.unlocked.notify_waiters();
    }
}
