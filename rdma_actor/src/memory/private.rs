//! The process's ordinary heap: memory that no other process maps, and that a fork gets a copy of.
#![allow(unsafe_code)]

use rustix::mm::{self, Advice};

const ALIGN: usize = 64;
const HUGE_PAGE: usize = 2 << 20;

/// Zeroed bytes, and the offset from which `len` of them are aligned. `None` if there is no room.
pub(super) fn zeroed(len: usize) -> Option<(Vec<u8>, usize)> {
    let mut bytes: Vec<u8> = bytemuck::allocation::try_zeroed_vec(len.checked_add(ALIGN)?).ok()?;
    let start = bytes.as_mut_ptr();

    // Touching fresh memory in small pages takes longer than filling it, so ask for huge ones.
    let head = start.align_offset(HUGE_PAGE);
    let huge_len = len.saturating_sub(head) / HUGE_PAGE * HUGE_PAGE;
    if huge_len > 0 {
        // A kernel that refuses is only slower.
        // SAFETY: the range lies within the vector, and the advice changes no contents.
        let _ = unsafe { mm::madvise(start.add(head).cast(), huge_len, Advice::LinuxHugepage) };
    }

    Some((bytes, start.align_offset(ALIGN)))
}

/// Has the allocator give its free pages back to the system. By itself, glibc keeps those between
/// live allocations.
pub(crate) fn release_free_pages() {
    // SAFETY: it has no preconditions, and touches no live allocation.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
