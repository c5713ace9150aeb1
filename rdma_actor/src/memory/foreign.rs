//! Memory that something else owns, and that may turn out to be a device's.
#![allow(unsafe_code)]

use super::{
    cuda,
    device::DeviceMemory,
    region::{Ownership, Region},
};

/// Asks each kind of driver that this process has started whether it knows the address.
fn recognise(address: usize) -> Option<Box<dyn DeviceMemory>> {
    if let Ok(Some(allocation)) = cuda::Allocation::recognise(address) {
        return Some(Box::new(allocation));
    }
    None
}

impl Region {
    /// Wraps memory that something else owns, with no copy.
    ///
    /// If this process has started CUDA, the driver is asked whether it is device or pinned memory.
    /// This never starts it. If the driver can't say, it is taken for host memory, so give device
    /// pointers to [`from_cuda`](Self::from_cuda).
    ///
    /// # Safety
    ///
    /// Until `keep_alive` is dropped, which may be on any thread and after every clone is gone, the
    /// `len` bytes at `start` must stay mapped for the host and initialised, and writable if
    /// `writable` says so. No Rust reference to them may be used while an op, a peer or
    /// [`write_at`](Self::write_at) may write them, nor a mutable one while one may read.
    pub unsafe fn from_raw(
        start: *mut u8,
        len: usize,
        writable: bool,
        keep_alive: impl Send + Sync + 'static,
    ) -> Self {
        let ownership = Ownership::Foreign { writable };
        let region = Self::new(start, len, ownership, Box::new(keep_alive));

        match recognise(start.addr()) {
            Some(memory) if len > 0 => region.with_driver(memory),
            _ => region,
        }
    }
}
