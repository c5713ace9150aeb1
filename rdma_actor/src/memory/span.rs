//! Bytes that others may change at any moment: other threads, other processes, or a NIC.
//!
//! Invariants:
//!
//! - A span's bytes are never lent as a slice.
//! - They are touched only in ways that are defined under a race: by [`raw_copy`], by an atomic
//!   operation, or by the kernel. The one exception is [`Span::zero`].
#![allow(unsafe_code)]

use std::{
    io,
    marker::PhantomData,
    os::fd::{AsRawFd, BorrowedFd},
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

use rustix::process::Pid;
use serde::{Deserialize, Serialize};

use super::raw_copy;

/// A shorter copy gains nothing from bypassing the cache.
#[cfg(target_arch = "x86_64")]
const SHORTEST_STREAM: usize = 4096;
#[cfg(target_arch = "x86_64")]
const CACHE_LINE: usize = 64;

/// An operation on one 64-bit word.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Atomic {
    Add(u64),
    CompareAndSwap { expected: u64, new: u64 },
}

/// Memory that stays mapped for `'a`. Its methods check bounds and rights, and panic on a caller's
/// mistake.
///
/// A span of device memory may go only to the driver or a NIC.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    start: *mut u8,
    len: usize,
    writable: bool,
    memory: PhantomData<&'a [u8]>,
}

// SAFETY: a span assumes nothing about who else reads or writes its bytes, so the thread makes no
// difference.
unsafe impl Send for Span<'_> {}
// SAFETY: as for Send.
unsafe impl Sync for Span<'_> {}

impl<'a> From<&'a [u8]> for Span<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self {
            start: bytes.as_ptr().cast_mut(),
            len: bytes.len(),
            writable: false,
            memory: PhantomData,
        }
    }
}

impl<'a> From<&'a mut [u8]> for Span<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self {
            start: bytes.as_mut_ptr(),
            len: bytes.len(),
            writable: true,
            memory: PhantomData,
        }
    }
}

/// The result of a system call that returns a count of bytes.
fn counted(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

impl Span<'_> {
    /// # Safety
    ///
    /// For the span's lifetime the bytes must be readable and, if `writable`, writable. While the
    /// span is used to write, no Rust reference to them may exist; while it is used to read, no
    /// mutable one.
    pub unsafe fn new(start: *mut u8, len: usize, writable: bool) -> Self {
        Self {
            start,
            len,
            writable,
            memory: PhantomData,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// Drivers and other processes may reach the memory through this number.
    pub fn address(&self) -> usize {
        self.start.expose_provenance()
    }

    /// For the copies of this folder, which keep to the invariants above.
    #[cfg(target_arch = "x86_64")]
    pub(super) fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// A part of it, or `None` if that is out of bounds.
    #[inline]
    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        if offset.checked_add(len)? > self.len {
            return None;
        }

        Some(Self {
            start: self.start.wrapping_add(offset),
            len,
            ..self
        })
    }

    #[inline]
    pub fn slice(self, offset: usize, len: usize) -> Self {
        self.get(offset, len)
            .expect("ranges are checked before a transfer starts")
    }

    /// All but its first `count` bytes.
    pub fn skip(self, count: usize) -> Self {
        self.slice(count, self.len - count)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.address() < other.address() + other.len && other.address() < self.address() + self.len
    }

    /// Copies `source`, which has the same length and may overlap. If others write either span
    /// meanwhile, each byte is one that some write stored.
    #[inline]
    pub fn copy_from(self, source: Span<'_>) {
        assert!(self.writable && self.len == source.len);

        // SAFETY: both are valid for `len` bytes, and this one for writes. No reference conflicts
        // with a span, so whatever races with this goes through another span, or is outside Rust.
        unsafe { raw_copy::copy(source.start, self.start, self.len) }
    }

    /// Like [`copy_from`](Self::copy_from), but past the cache, which is faster for a transfer that
    /// is too large to stay in it.
    pub fn stream_from(self, source: Span<'_>) {
        #[cfg(target_arch = "x86_64")]
        if self.len >= SHORTEST_STREAM
            && is_x86_feature_detected!("avx2")
            && !self.overlaps(&source)
        {
            assert!(self.writable && self.len == source.len);

            // Only aligned, whole blocks can be streamed. The ends are copied in the usual way.
            let head = self.start.align_offset(CACHE_LINE);
            let body = (self.len - head) / raw_copy::STREAM_BLOCK * raw_copy::STREAM_BLOCK;

            self.slice(0, head).copy_from(source.slice(0, head));
            // SAFETY: as in `copy_from`, for the `body` bytes after `head`, which are some whole
            // blocks and are aligned in this span. AVX2 is there, and the spans are apart.
            unsafe { raw_copy::stream(source.start.add(head), self.start.add(head), body) };
            self.skip(head + body).copy_from(source.skip(head + body));
            return;
        }

        self.copy_from(source);
    }

    /// Adds a copy of it to `bytes`.
    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);

        // SAFETY: as in `copy_from`. The vector has room for `len` more bytes, which the copy
        // fills.
        unsafe {
            raw_copy::copy(self.start, bytes.as_mut_ptr().add(bytes.len()), self.len);
            bytes.set_len(bytes.len() + self.len);
        }
    }

    /// Fills it with zeros, by plain stores. It is for a block that the heap has yet to hand out.
    pub(super) fn zero(self) {
        assert!(self.writable);

        // SAFETY: it is valid for writes of `len` bytes, and no other thread has a span of them.
        unsafe { self.start.write_bytes(0, self.len) }
    }

    /// Applies `op` to the first eight bytes and returns what they held. `None` if they are not an
    /// aligned word that may be written.
    pub fn apply(self, op: Atomic) -> Option<u64> {
        let word = self.get(0, size_of::<u64>())?.start.cast::<u64>();
        if !self.writable || !word.is_aligned() {
            return None;
        }

        // SAFETY: the word is in bounds, writable and aligned, and the reference ends with this
        // call.
        let word = unsafe { AtomicU64::from_ptr(word) };
        let old = match op {
            Atomic::Add(amount) => word.fetch_add(amount, SeqCst),
            Atomic::CompareAndSwap { expected, new } => {
                match word.compare_exchange(expected, new, SeqCst, SeqCst) {
                    Ok(old) | Err(old) => old,
                }
            }
        };
        Some(old)
    }
}

/// Copies that the kernel makes.
impl Span<'_> {
    /// Sends what fits now.
    pub fn send_to(self, socket: BorrowedFd<'_>) -> io::Result<usize> {
        let socket = socket.as_raw_fd();
        // SAFETY: the kernel reads at most `len` bytes, which are valid.
        counted(unsafe { libc::send(socket, self.start.cast(), self.len, libc::MSG_NOSIGNAL) })
    }

    /// Puts references to as many of its pages as fit in a pipe. Whoever drains it reads them as
    /// they are by then.
    pub fn lend_pages_to(self, pipe: &io::PipeWriter) -> io::Result<usize> {
        let bytes = libc::iovec {
            iov_base: self.start.cast(),
            iov_len: self.len,
        };

        // SAFETY: the range is valid now, and the kernel keeps its pages alive for as long as it
        // needs them. It never writes to them, since this is the pipe's writing end.
        counted(unsafe { libc::vmsplice(pipe.as_raw_fd(), &bytes, 1, libc::SPLICE_F_NONBLOCK) })
    }

    /// Receives what has arrived.
    pub fn receive_from(self, socket: BorrowedFd<'_>) -> io::Result<usize> {
        assert!(self.writable);
        // SAFETY: the kernel writes at most `len` bytes, which are valid for writes.
        counted(unsafe { libc::recv(socket.as_raw_fd(), self.start.cast(), self.len, 0) })
    }

    /// Fills the span from an address in another process.
    pub fn read_process(self, process: Pid, address: usize) -> io::Result<()> {
        assert!(self.writable);
        // SAFETY: the kernel writes only within this span, and checks the remote range itself.
        unsafe { self.copy_across(libc::process_vm_readv, process, address) }
    }

    /// Copies the span to an address in another process.
    ///
    /// # Safety
    ///
    /// The process may be this one. The range must be memory that it has exposed for writing, and
    /// can't reuse meanwhile.
    pub unsafe fn write_process(self, process: Pid, address: usize) -> io::Result<()> {
        // SAFETY: the kernel only reads this span, and the caller answers for the remote range.
        unsafe { self.copy_across(libc::process_vm_writev, process, address) }
    }

    /// Repeats `call` until all of the span has moved.
    ///
    /// # Safety
    ///
    /// Whichever of the two ranges `call` writes may be written.
    unsafe fn copy_across(self, call: ProcessCopy, process: Pid, address: usize) -> io::Result<()> {
        let mut done = 0;
        while done < self.len {
            let local = libc::iovec {
                iov_base: self.skip(done).start.cast(),
                iov_len: self.len - done,
            };
            let remote = libc::iovec {
                iov_base: std::ptr::without_provenance_mut(address + done),
                ..local
            };

            // SAFETY: each list is one live iovec; the callers answer for what they point to.
            match counted(unsafe { call(process.as_raw_pid(), &local, 1, &remote, 1, 0) })? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => done += count,
            }
        }
        Ok(())
    }
}

/// `process_vm_readv` or `process_vm_writev`.
type ProcessCopy = unsafe extern "C" fn(
    libc::pid_t,
    *const libc::iovec,
    libc::c_ulong,
    *const libc::iovec,
    libc::c_ulong,
    libc::c_ulong,
) -> isize;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streaming_copies_any_alignment_exactly() {
        let source: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(1..))
            .take(10_000)
            .collect();

        for (offset, len) in [(0, 8192), (1, 4096), (63, 4097), (17, 9001), (5, 100)] {
            let mut target = vec![0; 10_000];
            Span::from(&mut target[offset..offset + len]).stream_from(source[3..3 + len].into());

            assert_eq!(target[offset..offset + len], source[3..3 + len]);
            assert_eq!(target.iter().filter(|byte| **byte != 0).count(), len);
        }
    }
}
