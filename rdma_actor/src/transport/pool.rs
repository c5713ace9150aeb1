//! A bounded set of connections, each used by one run at a time, so that no run's failure disturbs another.

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

pub(crate) struct Pool<T> {
    permits: Semaphore,
    idle: Mutex<Vec<T>>,
}

/// The right to hold one connection. Whatever isn't given back is gone.
pub(crate) struct Permit<'a, T> {
    pool: &'a Pool<T>,
    _permit: SemaphorePermit<'a>,
}

impl<T> Pool<T> {
    pub fn new(size: usize) -> Self {
        Self {
            permits: Semaphore::new(size),
            idle: Mutex::default(),
        }
    }

    /// Waits for a permit, first come first served. With no idle connection, the caller makes one.
    pub async fn take(&self) -> (Permit<'_, T>, Option<T>) {
        let permit = self.permits.acquire().await.expect("it is never closed");
        (
            Permit {
                pool: self,
                _permit: permit,
            },
            self.idle.lock().pop(),
        )
    }

    /// Drops the idle connections: what broke one has likely broken all.
    pub fn clear(&self) {
        self.idle.lock().clear();
    }
}

impl<T> Permit<'_, T> {
    pub fn give_back(self, connection: T) {
        self.pool.idle.lock().push(connection);
    }
}
