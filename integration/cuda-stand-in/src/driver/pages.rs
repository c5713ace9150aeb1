//! Where the bytes of an allocation really are: in a shared file, which other processes can map.
//!
//! Each allocation has a header page there, and then its bytes. That range is mapped twice. The
//! stand-in copies through one mapping. The user gets addresses in the other, which for device
//! memory allows no access.

use std::{
    ffi::c_void,
    fs::File,
    os::fd::{AsRawFd, FromRawFd},
    sync::atomic::{AtomicU32, Ordering::SeqCst},
};

use super::abi::{Code, Result, require};

/// Smaller allocations start in the middle of a page, as they may on a GPU.
const SMALL: usize = 1 << 20;
/// How far into their page they start.
const SKEW: usize = 512;
/// In place of a process id, this marks a free place among the importers.
const NOBODY: u32 = 0;

pub fn page_size() -> usize {
    // SAFETY: it only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// A new sparse file in memory.
pub fn memfd(name: &str, len: usize) -> Result<File> {
    let name = format!("{name}\0");
    // SAFETY: the name ends in NUL.
    let fd = unsafe { libc::memfd_create(name.as_ptr().cast(), libc::MFD_CLOEXEC) };
    require(fd >= 0, Code::OutOfMemory)?;

    // SAFETY: the descriptor is new and ours.
    let file = unsafe { File::from_raw_fd(fd) };
    file.set_len(len as u64).map_err(|_| Code::OutOfMemory)?;
    Ok(file)
}

struct Mapping {
    address: usize,
    len: usize,
}

impl Mapping {
    fn new(file: &File, offset: usize, len: usize, protection: i32) -> Result<Self> {
        // SAFETY: a fresh mapping disturbs no other.
        let address = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                len,
                protection,
                libc::MAP_SHARED,
                file.as_raw_fd(),
                offset as i64,
            )
        };
        require(address != libc::MAP_FAILED, Code::OutOfMemory)?;

        Ok(Self {
            address: address as usize,
            len,
        })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        unsafe { libc::munmap(self.address as *mut c_void, self.len) };
    }
}

/// What all processes that map an allocation know of it.
#[repr(C)]
struct Header {
    /// 1 once an IPC handle has been made for it.
    is_exported: AtomicU32,
    /// The processes that have it open.
    importers: [AtomicU32; 255],
}

/// One allocation's range of the file.
pub struct Pages {
    /// Where the range starts in the file.
    pub offset: usize,
    /// Where the allocation's bytes start in the range.
    start: usize,
    real: Mapping,
    visible: Mapping,
}

impl Pages {
    /// Maps the allocation of `len` bytes whose range starts at `offset`.
    pub fn map(file: &File, offset: usize, len: usize, host_may_access: bool) -> Result<Self> {
        let skew = if len < SMALL { SKEW } else { 0 };
        let start = page_size() + skew;
        let range_len = (start + len).next_multiple_of(page_size());

        let read_write = libc::PROT_READ | libc::PROT_WRITE;
        let users_rights = if host_may_access {
            read_write
        } else {
            libc::PROT_NONE
        };

        Ok(Self {
            offset,
            start,
            real: Mapping::new(file, offset, range_len, read_write)?,
            visible: Mapping::new(file, offset, range_len, users_rights)?,
        })
    }

    /// The allocation's address for the user.
    pub fn visible_address(&self) -> usize {
        self.visible.address + self.start
    }

    /// Its address for the stand-in's own copies.
    pub fn real_address(&self) -> usize {
        self.real.address + self.start
    }

    /// Where the range ends in the file.
    pub fn end(&self) -> usize {
        self.offset + self.real.len
    }

    /// Gives the range's memory back to the system, in every process.
    pub fn free(self) {
        let start = self.real.address as *mut c_void;
        // SAFETY: the range is ours, and nothing uses it any more.
        unsafe { libc::madvise(start, self.real.len, libc::MADV_REMOVE) };
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping starts with a page that holds only these atomics.
        unsafe { &*(self.real.address as *const Header) }
    }

    pub fn mark_exported(&self) {
        self.header().is_exported.store(1, SeqCst);
    }

    /// False again once the allocation has been freed.
    pub fn is_exported(&self) -> bool {
        self.header().is_exported.load(SeqCst) == 1
    }

    /// Lists this process as an importer. False if the list is full.
    pub fn add_importer(&self) -> bool {
        self.replace_importer(NOBODY, std::process::id())
    }

    pub fn remove_importer(&self) {
        self.replace_importer(std::process::id(), NOBODY);
    }

    fn replace_importer(&self, old: u32, new: u32) -> bool {
        let mut places = self.header().importers.iter();
        places.any(|place| place.compare_exchange(old, new, SeqCst, SeqCst).is_ok())
    }

    /// Whether a process that still runs has it open.
    pub fn has_live_importer(&self) -> bool {
        self.header().importers.iter().any(|place| {
            let process = place.load(SeqCst);
            process != NOBODY && has_mappings(process)
        })
    }
}

/// A dying process loses its mappings before it closes its sockets. So an owner that has seen an
/// importer's socket close finds this false.
fn has_mappings(process: u32) -> bool {
    let maps = std::fs::read_to_string(format!("/proc/{process}/maps"));
    maps.is_ok_and(|maps| !maps.is_empty())
}
