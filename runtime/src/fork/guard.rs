//! Values that belong to the process that made them.

use std::{fmt, mem};

use super::handler;

/// The error for using, in a forked child, something that its parent made.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("this process is a fork, and this belongs to its parent; make a new one here")]
pub struct Forked;

/// Tells the process that made it from that process's forks, with no system call.
#[derive(Debug, Clone, Copy)]
pub struct ForkGuard {
    forks: u32,
}

impl ForkGuard {
    /// A guard for the running process.
    pub fn new() -> Self {
        handler::install();
        Self {
            forks: handler::forks(),
        }
    }

    /// True in a fork of the process that made this guard.
    #[inline]
    pub fn is_forked(&self) -> bool {
        self.forks != handler::forks()
    }

    /// Fails in a fork of the process that made this guard.
    #[inline]
    pub fn check(&self) -> Result<(), Forked> {
        if self.is_forked() {
            return Err(Forked);
        }
        Ok(())
    }
}

impl Default for ForkGuard {
    fn default() -> Self {
        Self::new()
    }
}

/// A value that a forked child can neither reach nor drop.
///
/// Prefer this to a bare [`ForkGuard`]: the check can't be forgotten, in a destructor least of all.
pub struct ForkGuarded<T> {
    /// `None` only while this is being dropped.
    value: Option<T>,
    guard: ForkGuard,
}

impl<T> ForkGuarded<T> {
    /// Ties `value` to the running process.
    pub fn new(value: T) -> Self {
        Self {
            value: Some(value),
            guard: ForkGuard::new(),
        }
    }

    /// The value, unless this is a fork.
    #[inline]
    pub fn get(&self) -> Result<&T, Forked> {
        self.guard.check()?;
        self.value.as_ref().ok_or(Forked)
    }

    /// The value, unless this is a fork.
    #[inline]
    pub fn get_mut(&mut self) -> Result<&mut T, Forked> {
        self.guard.check()?;
        self.value.as_mut().ok_or(Forked)
    }

    /// Gives the value up, unless this is a fork.
    pub fn into_inner(mut self) -> Result<T, Forked> {
        self.guard.check()?;
        self.value.take().ok_or(Forked)
    }
}

impl<T> Drop for ForkGuarded<T> {
    fn drop(&mut self) {
        if self.guard.is_forked() {
            mem::forget(self.value.take());
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for ForkGuarded<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.get() {
            Ok(value) => value.fmt(f),
            Err(Forked) => f.write_str("(the parent process's)"),
        }
    }
}
