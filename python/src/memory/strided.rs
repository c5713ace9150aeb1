//! Copies between strided memory and the dense stand-in that a transfer uses.
#![allow(unsafe_code)]

use actix_rdma::Region;

use super::Local;

/// Strided memory, and a dense region for as many of its first bytes as that holds.
pub(crate) struct Staged {
    local: Local,
    staging: Region,
}

impl Staged {
    pub(super) fn new(local: Local, staging: Region) -> Self {
        assert!(staging.len() <= local.layout.nbytes() && staging.is_writable());
        Self { local, staging }
    }

    /// Copies into the stand-in.
    pub fn gather(&self) {
        // SAFETY: see `runs`. The stand-in is writable.
        self.runs(|strided, dense, len| unsafe { copy(strided, dense, len) });
    }

    /// Copies out of the stand-in.
    pub fn scatter(&self) {
        assert!(self.local.writable);
        // SAFETY: see `runs`. The memory is writable.
        self.runs(|strided, dense, len| unsafe { copy(dense, strided, len) });
    }

    /// Visits each run of adjacent bytes. Both pointers are good for `len` bytes: the span covers every element, and
    /// the walk ends with the stand-in.
    fn runs(&self, visit: impl Fn(*mut u8, *mut u8, usize)) {
        let Local { span, first, layout, .. } = &self.local;
        let (run, outer) = layout.run();
        let (mut strided, mut index) = (span.as_ptr().wrapping_add(*first), vec![0; outer]);
        for done in (0..self.staging.len()).step_by(run.max(1)) {
            visit(strided, self.staging.as_ptr().wrapping_add(done), run.min(self.staging.len() - done));
            for dimension in (0..outer).rev() {
                let (size, stride) = (layout.shape[dimension], layout.strides[dimension]);
                index[dimension] += 1;
                strided = strided.wrapping_offset(stride);
                if index[dimension] < size {
                    break;
                }
                index[dimension] = 0;
                strided = strided.wrapping_offset(-stride * size as isize);
            }
        }
    }
}

/// # Safety
///
/// As for `ptr::copy_nonoverlapping`.
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise. A length that is a constant compiles to one move.
    unsafe {
        match len {
            2 => from.copy_to_nonoverlapping(to, 2),
            4 => from.copy_to_nonoverlapping(to, 4),
            8 => from.copy_to_nonoverlapping(to, 8),
            _ => from.copy_to_nonoverlapping(to, len),
        }
    }
}
