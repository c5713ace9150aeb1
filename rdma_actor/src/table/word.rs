//! The atomics that slots and leases are made of. The model checker gives them loom's as well.

use std::sync::atomic::{
    self, AtomicU64,
    Ordering::{self, Relaxed, SeqCst},
};

/// An atomic word.
pub(crate) trait Word {
    fn get(&self, order: Ordering) -> u64;
    fn set(&self, value: u64, order: Ordering);
    /// A `SeqCst` compare-and-swap. True if it swapped.
    fn replace_if(&self, expected: u64, new: u64) -> bool;
    fn fence(order: Ordering);
}

impl Word for AtomicU64 {
    #[inline]
    fn get(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline]
    fn set(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    #[inline]
    fn replace_if(&self, expected: u64, new: u64) -> bool {
        self.compare_exchange(expected, new, SeqCst, Relaxed)
            .is_ok()
    }

    #[inline]
    fn fence(order: Ordering) {
        atomic::fence(order);
    }
}
