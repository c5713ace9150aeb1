//! Memory regions.

use std::{
    ffi::{c_int, c_void},
    io,
    os::fd::{AsRawFd, BorrowedFd},
    ptr::NonNull,
    sync::Arc,
};

use super::{
    Device,
    abi::MrHead,
    check,
    library::{DmabufCalls, MemoryCalls},
    made,
};

/// A device's protection domain, in which memory is registered.
pub struct Domain {
    pd: NonNull<c_void>,
    memory: MemoryCalls,
    dmabuf: Option<DmabufCalls>,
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

    /// Pins `len` bytes at `address`, which work requests then find at `iova`. The two agree within a page.
    ///
    /// # Safety
    /// If `access` has remote rights, the bytes stay allocated until the region is closed, and may be read (with
    /// write rights, changed) at any time until then.
    pub unsafe fn register(
        self: &Arc<Self>,
        address: usize,
        len: usize,
        iova: u64,
        access: u32,
    ) -> io::Result<MemoryRegion> {
        // SAFETY: the kernel checks the range, and the caller answers for what the NIC does with it.
        let mr = unsafe {
            (self.memory.ibv_reg_mr_iova2)(
                self.pd.as_ptr(),
                address as *mut c_void,
                len,
                iova,
                access,
            )
        };
        self.own(mr)
    }

    /// Like [`register`](Self::register), for `len` bytes at `offset` in a dmabuf.
    ///
    /// # Safety
    /// As for `register`.
    pub unsafe fn register_dmabuf(
        self: &Arc<Self>,
        fd: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        iova: u64,
        access: u32,
    ) -> io::Result<MemoryRegion> {
        let register = self
            .dmabuf
            .ok_or(io::ErrorKind::Unsupported)?
            .ibv_reg_dmabuf_mr;
        // SAFETY: as in `register`.
        self.own(unsafe {
            register(
                self.pd.as_ptr(),
                offset,
                len,
                iova,
                fd.as_raw_fd(),
                access as c_int,
            )
        })
    }

    fn own(self: &Arc<Self>, mr: *mut MrHead) -> io::Result<MemoryRegion> {
        let mr = made(mr)?;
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
    mr: Option<NonNull<MrHead>>,
    pub lkey: u32,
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
        self.mr.take().map_or(Ok(()), |mr| {
            // SAFETY: `take` lets this happen once.
            check(unsafe { (self.domain.memory.ibv_dereg_mr)(mr.as_ptr()) })
        })
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        _ = self.close();
    }
}

/// The NUMA node of the page at `address`, where the kernel tells.
pub fn numa_node_of(address: usize) -> Option<u32> {
    const MPOL_F_NODE_AND_ADDR: libc::c_ulong = 1 | 2;
    let mut node: c_int = -1;
    // SAFETY: the kernel writes `node` alone, and checks `address`.
    unsafe {
        libc::syscall(
            libc::SYS_get_mempolicy,
            &raw mut node,
            0usize,
            0usize,
            address,
            MPOL_F_NODE_AND_ADDR,
        )
    };
    node.try_into().ok()
}

/// A domain with no device, which notes each registration, so that its arguments can be checked without hardware.
#[cfg(test)]
pub mod recording {
    use std::{
        cell::{Cell, RefCell},
        os::fd::OwnedFd,
    };

    use super::*;

    #[derive(Debug)]
    pub struct Call {
        pub dmabuf: Option<OwnedFd>,
        /// The address, or the offset in the dmabuf.
        pub start: u64,
        pub len: usize,
        pub iova: u64,
        pub access: u32,
    }

    thread_local! {
        pub static CALLS: RefCell<Vec<Call>> = const { RefCell::new(Vec::new()) };
        /// Whether dmabufs, and addresses, are accepted.
        pub static ACCEPTS: Cell<(bool, bool)> = const { Cell::new((true, true)) };
    }

    fn answer(call: Call, accepted: bool) -> *mut MrHead {
        CALLS.with_borrow_mut(|calls| calls.push(call));
        if !accepted {
            // SAFETY: the pointer is to this thread's `errno`.
            unsafe { *libc::__errno_location() = libc::EOPNOTSUPP };
            return std::ptr::null_mut();
        }
        Box::into_raw(Box::new(MrHead {
            _owners: [0; 4],
            _handle: 0,
            lkey: 1,
            rkey: 2,
        }))
    }

    extern "C" fn by_address(
        _: *mut c_void,
        address: *mut c_void,
        len: usize,
        iova: u64,
        access: u32,
    ) -> *mut MrHead {
        answer(
            Call {
                dmabuf: None,
                start: address as u64,
                len,
                iova,
                access,
            },
            ACCEPTS.get().1,
        )
    }

    unsafe extern "C" fn by_dmabuf(
        _: *mut c_void,
        start: u64,
        len: usize,
        iova: u64,
        fd: c_int,
        access: c_int,
    ) -> *mut MrHead {
        // SAFETY: the caller has it open.
        let dmabuf = unsafe { BorrowedFd::borrow_raw(fd) }
            .try_clone_to_owned()
            .ok();
        answer(
            Call {
                dmabuf,
                start,
                len,
                iova,
                access: access as u32,
            },
            ACCEPTS.get().0,
        )
    }

    unsafe extern "C" fn deregister(mr: *mut MrHead) -> c_int {
        // SAFETY: it came from `answer`, and is closed once.
        drop(unsafe { Box::from_raw(mr) });
        0
    }

    pub fn domain() -> Arc<Domain> {
        let memory = MemoryCalls {
            ibv_reg_mr_iova2: by_address,
            ibv_dereg_mr: deregister,
        };
        let dmabuf = Some(DmabufCalls {
            ibv_reg_dmabuf_mr: by_dmabuf,
        });
        Arc::new(Domain {
            pd: NonNull::dangling(),
            memory,
            dmabuf,
            _device: Arc::new(()),
        })
    }
}
