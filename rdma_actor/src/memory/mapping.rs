//! Anonymous files, mapped into several processes.
#![allow(unsafe_code)]

use std::{
    io,
    ops::Range,
    os::fd::{AsFd, OwnedFd},
    ptr::null_mut,
    sync::atomic::AtomicU64,
};

use rustix::{
    fs::{self, FallocateFlags, MemfdFlags, SealFlags},
    mm::{self, MapFlags, ProtFlags},
    process::{Resource, getrlimit},
};

use super::span::Span;

/// A sparse file of zeros whose size nobody can change, so that no mapping of it can lose its end.
pub(crate) fn sealed_file(name: &str, len: usize) -> io::Result<OwnedFd> {
    // Past this limit, the kernel would answer with a signal that ends the process.
    if let Some(limit) = getrlimit(Resource::Fsize).current
        && len as u64 > limit
    {
        return Err(io::Error::other(format!(
            "shared memory needs a file of {len} bytes, which ulimit -f forbids"
        )));
    }

    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&file, len as u64)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Frees a range of such a file in every process that maps it. It reads as zeros afterwards.
pub(crate) fn punch(file: impl AsFd, range: Range<usize>) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    fs::fallocate(file, flags, range.start as u64, range.len() as u64)?;
    Ok(())
}

/// The whole of a sealed file, shared and writable.
pub(crate) struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: it only hands out atomics and spans, which any thread may use.
unsafe impl Send for Mapping {}
// SAFETY: as for Send.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        // If its sender could shrink the file, touching the lost end would raise SIGBUS here.
        if !fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("a shared file is not sealed"));
        }

        let len = fs::fstat(&file)?.st_size as usize;
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs no other.
        let start = unsafe { mm::mmap(null_mut(), len, protection, MapFlags::SHARED, file, 0) }?;

        // A core dump would fill in every hole of the file. Failing to prevent that harms nothing
        // else.
        // SAFETY: the advice changes no contents.
        let _ = unsafe { mm::madvise(start, len, mm::Advice::LinuxDontDump) };

        Ok(Self {
            start: start.cast(),
            len,
        })
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    /// For a mapping of data. The caller picks a range that is exposed, or that it has allocated.
    pub fn span(&self) -> Span<'_> {
        // SAFETY: mapped for as long as `self` lives. The only references into a heap are those of
        // buffers, and a buffer is written through spans only while it is moved into an op.
        unsafe { Span::new(self.start, self.len, true) }
    }

    /// For a mapping of control words, which is never used through `span`.
    pub fn words(&self) -> &[AtomicU64] {
        let count = self.len / size_of::<AtomicU64>();
        // SAFETY: page-aligned, mapped for as long as `self` lives, and accessed only atomically by
        // every process.
        unsafe { std::slice::from_raw_parts(self.start.cast(), count) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `of`, and all that borrowed it has ended.
        let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
    }
}
