//! What every target checks besides its own properties: that no length in the input decides how
//! much memory is used.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

/// Far above what any target builds from one input, and far below what a header can claim.
const LIMIT: usize = 8 << 20;

static LARGEST: AtomicUsize = AtomicUsize::new(0);
static LARGEST_ZEROED: AtomicUsize = AtomicUsize::new(0);

struct Watched;

// SAFETY: every call goes to the system's allocator as it came.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.fetch_max(layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        LARGEST_ZEROED.fetch_max(layout.size(), Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watched = Watched;

/// Runs a target on one input. Leaks are left to libFuzzer's limit on resident memory.
pub fn in_bounded_memory(target: fn(&[u8]), input: &[u8]) {
    target(input);
    let (largest, zeroed) = (LARGEST.swap(0, Relaxed), LARGEST_ZEROED.swap(0, Relaxed));
    assert!(largest <= LIMIT, "{largest} bytes were allocated");
    // bincode reserves a string's claimed length, up to its limit, but touches none of it unless
    // the bytes are there.
    assert!(
        zeroed <= actix_mesh::MAX_MESSAGE_SIZE,
        "{zeroed} bytes were reserved"
    );
}
