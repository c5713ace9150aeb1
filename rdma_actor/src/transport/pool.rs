//! A bounded set of connections, each used by one run at a time.
//!
//! A run that fails or is cancelled just drops its connection, in whatever state that is. So no
//! run's failure disturbs another, and the pool holds only connections that are between requests.

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

/// The pool makes no connections itself. It only limits their number, and keeps the idle ones.
pub(crate) struct Pool<T> {
    permits: Semaphore,
    /// The one that was used last is taken first.
    idle: Mutex<Vec<T>>,
}

impl<T> Pool<T> {
    /// An empty pool that allows `size` connections at once.
    pub fn new(size: usize) -> Self {
        Self {
            permits: Semaphore::new(size),
            idle: Mutex::default(),
        }
    }

    /// Waits for a permit, first come first served. With no idle connection, the caller makes one.
    pub async fn take(&self) -> (Permit<'_, T>, Option<T>) {
        let acquired = self.permits.acquire().await;
        let permit = Permit {
            pool: self,
            _permit: acquired.expect("the semaphore is never closed"),
        };

        let idle = self.idle.lock().pop();
        (permit, idle)
    }

    /// Drops the idle connections: what broke one has likely broken all.
    pub fn clear(&self) {
        self.idle.lock().clear();
    }
}

/// The right to hold one connection. If it is just dropped, a later run makes a new connection.
pub(crate) struct Permit<'a, T> {
    pool: &'a Pool<T>,
    _permit: SemaphorePermit<'a>,
}

impl<T> Permit<'_, T> {
    /// Leaves a sound connection to the next run.
    pub fn give_back(self, connection: T) {
        self.pool.idle.lock().push(connection);
    }
}
