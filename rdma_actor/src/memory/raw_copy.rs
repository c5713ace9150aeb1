//! Copies that may race with other copies.
//!
//! Regions are shared between threads, and their safe methods write, so two threads may touch the
//! same bytes at once. With `ptr::copy` that is a data race, which is undefined behaviour, and Rust
//! has no atomic memcpy. A loop over atomic bytes is defined, but many times slower.
//!
//! So the copies here are inline assembly. The compiler can't look into it, and must allow for
//! anything that Rust code could have done in its place. What it does is what a series of relaxed
//! atomic loads and stores could do:
//!
//! - Each byte that is loaded is one that some write stored in that place.
//! - Each byte that is stored is one that was loaded from the matching place in the source.
//! - The bytes go in no particular order, and some may go twice.
//!
//! The processor keeps this true of a byte whose word is under a 64-bit atomic operation as well.
#![allow(unsafe_code)]

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::__m256i;

/// Copies `len` bytes between ranges that may overlap, and that others may be copying to or from.
///
/// It calls the C library's `memmove`, which is tuned for the processor at every length. A call
/// from Rust would not do, since the compiler knows that function and assumes that it has no race.
///
/// # Safety
///
/// `from` is valid for reads of `len` bytes, and `to` for writes. Whatever accesses those bytes
/// meanwhile in a way that conflicts is atomic, is a copy of this module, or is outside Rust.
#[inline]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller vouches for the ranges. The call follows the C convention, and without
    // `nostack` the stack is aligned for it.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        asm!(
            "call {memmove}",
            memmove = in(reg) libc::memmove as *const (),
            in("rdi") to,
            in("rsi") from,
            in("rdx") len,
            clobber_abi("C"),
        );
    }

    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        asm!(
            "blr {memmove}",
            memmove = in(reg) libc::memmove as *const (),
            in("x0") to,
            in("x1") from,
            in("x2") len,
            clobber_abi("C"),
        );
    }

    // SAFETY: the caller's promise.
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    unsafe {
        copy_atomic_bytes(from, to, len);
    }
}

/// The portable and slow form of [`copy`].
///
/// # Safety
///
/// As for [`copy`].
#[cfg(any(test, not(any(target_arch = "x86_64", target_arch = "aarch64"))))]
unsafe fn copy_atomic_bytes(from: *const u8, to: *mut u8, len: usize) {
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

    // If the ranges overlap, each byte must be loaded before it is overwritten.
    let goes_forwards = to.addr() < from.addr();

    for step in 0..len {
        let index = if goes_forwards { step } else { len - 1 - step };
        // SAFETY: `index` is within both ranges. A relaxed load is allowed on read-only memory.
        unsafe {
            let byte = (*from.add(index).cast::<AtomicU8>()).load(Relaxed);
            (*to.add(index).cast::<AtomicU8>()).store(byte, Relaxed);
        }
    }
}

/// The bytes that one round of [`stream`] copies.
#[cfg(target_arch = "x86_64")]
pub(super) const STREAM_BLOCK: usize = 256;

/// The address to prefetch while reading the cache line at `address`, in a long run.
///
/// The processor's own prefetch stops at each page's end, and one run of misses leaves memory idle
/// much of the time. So while four pages are read in order, the next four are fetched side by side.
#[cfg(target_arch = "x86_64")]
#[inline]
pub(super) fn prefetched_with(address: usize) -> usize {
    const LINE: usize = 64;
    const PAGE: usize = 4096;
    const PAGES: usize = 4;

    let line = address % (PAGES * PAGE) / LINE;
    let next_pages = (address | (PAGES * PAGE - 1)).wrapping_add(1);
    next_pages + line % PAGES * PAGE + line / PAGES * LINE
}

/// Reads 64 bytes.
///
/// # Safety
///
/// As for the source of [`copy`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline]
pub(super) unsafe fn load_line(from: *const u8) -> [u8; 64] {
    let low: __m256i;
    let high: __m256i;
    // SAFETY: the caller's promise.
    unsafe {
        asm!(
            "vmovdqu {low}, [{from}]",
            "vmovdqu {high}, [{from} + 32]",
            from = in(reg) from,
            low = out(ymm_reg) low,
            high = out(ymm_reg) high,
            options(nostack, readonly, preserves_flags),
        );
    }
    bytemuck::cast([low, high])
}

/// Writes a cache line past the cache.
///
/// # Safety
///
/// As for the destination of [`copy`]. Also, `to` is aligned to 64, and this thread makes an
/// `sfence` before it tells another of the write.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline]
pub(super) unsafe fn stream_line(to: *mut u8, line: [u8; 64]) {
    let [low, high]: [__m256i; 2] = bytemuck::cast(line);
    // SAFETY: the caller's promise.
    unsafe {
        asm!(
            "vmovntdq [{to}], {low}",
            "vmovntdq [{to} + 32], {high}",
            to = in(reg) to,
            low = in(ymm_reg) low,
            high = in(ymm_reg) high,
            options(nostack, preserves_flags),
        );
    }
}

/// Like [`copy`], but with non-temporal stores, which bypass the cache.
///
/// # Safety
///
/// As for [`copy`]. Also, the processor has AVX2, the ranges don't overlap, `to` is aligned to 32,
/// and `len` is a multiple of [`STREAM_BLOCK`] and is not zero.
#[cfg(target_arch = "x86_64")]
pub(super) unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise. All registers that it uses are declared as clobbered.
    unsafe {
        asm!(
            "2:",
            // What `prefetched_with` gives for this block's four lines. A prefetch never faults.
            "mov eax, esi",
            "and eax, 0x3f00",
            "shr eax, 2",
            "mov rcx, rsi",
            "or rcx, 0x3fff",
            ".irp page, 0, 0x1000, 0x2000, 0x3000",
            r"prefetcht1 [rcx + rax + \page + 1]",
            ".endr",
            ".irp at, 0, 32, 64, 96, 128, 160, 192, 224",
            r"vmovdqu ymm0, [rsi + \at]",
            r"vmovntdq [rdi + \at], ymm0",
            ".endr",
            "add rsi, {block}",
            "add rdi, {block}",
            "sub rdx, {block}",
            "jnz 2b",
            // Non-temporal stores are not ordered with the store that will announce them.
            "sfence",
            // SSE code would be slow after this if the upper halves were left in use.
            "vzeroupper",
            block = const STREAM_BLOCK,
            inout("rdi") to => _,
            inout("rsi") from => _,
            inout("rdx") len => _,
            clobber_abi("C"),
            options(nostack),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_copy_overlapping_ranges_as_memmove_does() {
        let original: Vec<u8> = (0..20_000).map(|_| fastrand::u8(..)).collect();

        for form in [copy, copy_atomic_bytes] {
            for len in [0, 1, 7, 64, 1000, 9999] {
                for (from, to) in [(0, 3), (3, 0), (5, 5), (1, 10_000)] {
                    let mut expected = original.clone();
                    expected.copy_within(from..from + len, to);

                    let mut bytes = original.clone();
                    let start = bytes.as_mut_ptr();
                    // SAFETY: both ranges are within `bytes`.
                    unsafe { form(start.add(from), start.add(to), len) };

                    assert!(bytes == expected, "{len} bytes from {from} to {to}");
                }
            }
        }
    }
}
