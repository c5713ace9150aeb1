//! The C conventions that the wrappers share: error codes, and descriptors.

use std::{
    ffi::c_int,
    io,
    os::fd::{AsRawFd, RawFd},
    ptr::NonNull,
    sync::Arc,
};

use tokio::io::{Interest, unix::AsyncFd};

/// Checks a call that makes an object. On failure, it returns null and sets `errno`.
pub fn check_pointer<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// Checks any other call. On failure, it returns an error number, or returns -1 and sets `errno`.
pub fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        code => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// Registers a device or a completion queue with the current runtime.
pub fn readable<T: AsRawFd>(owner: Arc<T>) -> io::Result<AsyncFd<Arc<T>>> {
    // SAFETY: each of the two has one descriptor, which it keeps open until it is dropped.
    unsafe { AsyncFd::register_with_interest(owner, Interest::READABLE) }
        .map_err(|error| error.into_parts().1)
}

pub fn set_nonblocking(fd: RawFd) -> io::Result<()> {
    // SAFETY: getting status flags touches no memory.
    let flags = unsafe { libc::fcntl(fd, libc::F_GETFL) };
    if flags == -1 {
        return Err(io::Error::last_os_error());
    }

    // SAFETY: nor does setting them.
    check(unsafe { libc::fcntl(fd, libc::F_SETFL, flags | libc::O_NONBLOCK) })
}
