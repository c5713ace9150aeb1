//! The binding to libibverbs, which is loaded at run time so that one binary serves hosts with and without it.
//!
//! `abi` and `library` mirror the C interface, and the other modules wrap it in owners that free what they hold.
//! Nothing here imports the rest of the crate: `integration/verbs-check` compiles this folder on its own.
#![allow(unsafe_code)]

pub mod abi;
mod device;
mod library;
mod memory;
mod queue;

use std::{
    ffi::c_int,
    io,
    os::fd::{AsRawFd, RawFd},
    ptr::NonNull,
    sync::Arc,
};

pub use device::{Device, open_devices};
#[cfg(test)]
pub use memory::recording;
pub use memory::{Domain, MemoryRegion, numa_node_of};
pub use queue::{Chain, CompletionQueue, QueuePair, WorkRequest};
use tokio::io::{Interest, unix::AsyncFd};

/// Calls that make an object return null and set `errno`.
fn made<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// Other calls return an error number, or -1 and set `errno`.
fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// Registers a [`Device`] or a [`CompletionQueue`] with the current runtime.
fn readable<T: AsRawFd>(owner: Arc<T>) -> io::Result<AsyncFd<Arc<T>>> {
    // SAFETY: each of the two has one descriptor, which it keeps open until it is dropped.
    unsafe { AsyncFd::register_with_interest(owner, Interest::READABLE) }
        .map_err(|error| error.into_parts().1)
}

fn set_nonblocking(fd: RawFd) -> io::Result<()> {
    // SAFETY: getting and setting status flags touches no memory.
    check(unsafe {
        match libc::fcntl(fd, libc::F_GETFL) {
            -1 => -1,
            flags => libc::fcntl(fd, libc::F_SETFL, flags | libc::O_NONBLOCK),
        }
    })
}
