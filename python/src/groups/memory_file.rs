//! `os.memfd_create`, which Python lacks where it was built for an old C library.

use std::{io, os::fd::IntoRawFd};

use pyo3::prelude::*;
use rustix::fs::{MemfdFlags, memfd_create};

/// Gives the descriptor of a new memfd, which the caller must close.
#[pyfunction]
pub(super) fn memory_file(name: &str) -> io::Result<i32> {
    Ok(memfd_create(name, MemfdFlags::CLOEXEC)?.into_raw_fd())
}
