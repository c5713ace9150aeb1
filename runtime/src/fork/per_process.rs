//! A `static` of which each process has its own.
//!
//! It has no lock, since a fork would inherit one that another thread held, and wait for ever.
#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    ptr,
    sync::atomic::{AtomicPtr, Ordering::SeqCst},
};

use super::guard::ForkGuarded;

/// A `static` of which each process has its own. A fork starts with none.
///
/// A value that is set is never dropped, so that references to it last.
pub struct PerProcess<T: 'static> {
    /// Null, or a box that is never freed or changed.
    stored: AtomicPtr<ForkGuarded<T>>,
    /// Threads share the value, so it must be `Sync` for this to be.
    shared: PhantomData<&'static T>,
}

impl<T> PerProcess<T> {
    /// An empty one.
    pub const fn new() -> Self {
        Self {
            stored: AtomicPtr::new(ptr::null_mut()),
            shared: PhantomData,
        }
    }

    /// This process's value, if it has set one.
    pub fn get(&self) -> Option<&'static T> {
        // SAFETY: the pointer comes from `stored`.
        unsafe { Self::own(self.stored.load(SeqCst)) }
    }

    /// Makes `value` this process's.
    pub fn set(&self, value: T) -> &'static T {
        let new = Box::into_raw(Box::new(ForkGuarded::new(value)));
        self.stored.store(new, SeqCst);

        // SAFETY: the pointer has been put in `stored`.
        unsafe { Self::own(new) }.expect("this process made it")
    }

    /// Leaves this process without a value.
    pub fn take(&self) -> Option<&'static T> {
        // SAFETY: the pointer comes from `stored`.
        unsafe { Self::own(self.stored.swap(ptr::null_mut(), SeqCst)) }
    }

    /// This process's value, which `create` makes if there is none. If threads race, each may run
    /// `create`, and all get the first one's value.
    pub fn get_or_init(&self, create: impl FnOnce() -> T) -> &'static T {
        if let Some(value) = self.get() {
            return value;
        }

        let new = Box::into_raw(Box::new(ForkGuarded::new(create())));
        let unless_set = |current| {
            // SAFETY: the pointer comes from `stored`.
            unsafe { Self::own(current) }.is_none().then_some(new)
        };

        let kept = match self.stored.fetch_update(SeqCst, SeqCst, unless_set) {
            Ok(_) => new,
            Err(first) => {
                // SAFETY: the box was not stored, so nothing else points to it.
                drop(unsafe { Box::from_raw(new) });
                first
            }
        };
        // SAFETY: the pointer comes from `stored`, or has been put there.
        unsafe { Self::own(kept) }.expect("this process made it")
    }

    /// The value, unless there is none or it is a parent's.
    ///
    /// # Safety
    ///
    /// The field `stored` must have held the pointer at some time.
    unsafe fn own(stored: *mut ForkGuarded<T>) -> Option<&'static T> {
        // SAFETY: it is null, or a box that is never freed or changed.
        unsafe { stored.as_ref() }?.get().ok()
    }
}

impl<T> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}
