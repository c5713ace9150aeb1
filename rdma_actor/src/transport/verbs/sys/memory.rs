//! Protection domains, and the memory regions that are registered in them.

use std::{
    ffi::{c_int, c_void},
    io,
    os::fd::{AsRawFd, BorrowedFd},
    ptr::NonNull,
    sync::Arc,
};

use super::{
    abi::MrHead,
    device::Device,
    library::{DmabufCalls, MemoryCalls},
    os::{check, check_pointer},
};

/// How a memory region looks to work requests.
#[derive(Clone, Copy)]
pub struct Extent {
    /// The address at which they find it. It agrees with the real one within a page.
    pub iova: u64,
    pub len: usize,
    /// What they may do with it, as `ACCESS_` flags.
    pub access: u32,
}

/// A device's protection domain, in which memory is registered.
pub struct Domain {
    pd: NonNull<c_void>,
    memory: MemoryCalls,
    dmabuf: Option<DmabufCalls>,
    /// Keeps the device open. Tests have none.
    _device: Arc<dyn Send + Sync>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for Domain {}
// SAFETY: as above.
unsafe impl Sync for Domain {}

impl Domain {
    pub fn of(device: &Arc<Device>) -> Arc<Self> {
        let library = device.library;
        Arc::new(Self {
            pd: device.pd,
            memory: library.memory,
            dmabuf: library.dmabuf,
            _device: device.clone(),
        })
    }

    /// A domain whose calls are a test's.
    #[cfg(test)]
    pub(super) fn with_calls(memory: MemoryCalls, dmabuf: DmabufCalls) -> Arc<Self> {
        Arc::new(Self {
            pd: NonNull::dangling(),
            memory,
            dmabuf: Some(dmabuf),
            _device: Arc::new(()),
        })
    }

    /// Pins and registers the bytes at `address`.
    ///
    /// # Safety
    /// If the extent has remote rights, the bytes stay allocated until the region is closed. Until
    /// then they may be read at any time, and with write rights, changed.
    pub unsafe fn register(
        self: &Arc<Self>,
        address: usize,
        extent: Extent,
    ) -> io::Result<MemoryRegion> {
        let register = self.memory.ibv_reg_mr_iova2;
        let Extent { iova, len, access } = extent;

        // SAFETY: the kernel checks the range, and the caller answers for the NIC's use of it.
        let mr = unsafe { register(self.pd.as_ptr(), address as *mut c_void, len, iova, access) };
        self.own(mr)
    }

    /// Like [`register`](Self::register), for the bytes at `offset` in a dmabuf.
    ///
    /// # Safety
    /// As for `register`.
    pub unsafe fn register_dmabuf(
        self: &Arc<Self>,
        dmabuf: BorrowedFd<'_>,
        offset: u64,
        extent: Extent,
    ) -> io::Result<MemoryRegion> {
        let calls = self.dmabuf.ok_or(io::ErrorKind::Unsupported)?;
        let register = calls.ibv_reg_dmabuf_mr;
        let Extent { iova, len, access } = extent;
        let fd = dmabuf.as_raw_fd();

        // SAFETY: as in `register`.
        let mr = unsafe { register(self.pd.as_ptr(), offset, len, iova, fd, access as c_int) };
        self.own(mr)
    }

    /// Wraps what a call to register has returned.
    fn own(self: &Arc<Self>, mr: *mut MrHead) -> io::Result<MemoryRegion> {
        let mr = check_pointer(mr)?;
        // SAFETY: the region was just made.
        let &MrHead { lkey, rkey, .. } = unsafe { mr.as_ref() };

        Ok(MemoryRegion {
            mr: Some(mr),
            lkey,
            rkey,
            domain: self.clone(),
        })
    }
}

/// Registered memory. Dropping it deregisters.
pub struct MemoryRegion {
    /// `None` once it is closed.
    mr: Option<NonNull<MrHead>>,
    /// The key for this host's work requests.
    pub lkey: u32,
    /// The key for a peer's.
    pub rkey: u32,
    domain: Arc<Domain>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for MemoryRegion {}
// SAFETY: as above.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// Deregisters. After success the NIC no longer reaches the memory.
    pub fn close(&mut self) -> io::Result<()> {
        let Some(mr) = self.mr.take() else {
            return Ok(());
        };

        // SAFETY: `take` lets this happen once.
        check(unsafe { (self.domain.memory.ibv_dereg_mr)(mr.as_ptr()) })
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        _ = self.close();
    }
}
