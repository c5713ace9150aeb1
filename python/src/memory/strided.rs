//! Copies between strided memory and the dense stand-in that a transfer uses.
#![allow(unsafe_code)]

use actix_rdma::{Error, Region};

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
    pub fn gather(&self) -> Result<(), Error> {
        let Self {
            local: Local { span, .. },
            staging,
        } = self;
        if let Some(mirror) = self.mirror() {
            mirror.local.span.copy_from(span)?;
            mirror.gather()
        } else if span.is_on_device() {
            self.runs(|at, dense, len| {
                staging
                    .slice(dense..)?
                    .copy_from(&span.slice(at..at + len)?)
            })
        } else {
            let (from, to) = (span.as_ptr(), staging.as_ptr());
            span.synchronize()?;
            // SAFETY: `runs` stays within both regions, which are host memory. The stand-in is writable.
            self.runs(|at, dense, len| unsafe { copy(from.add(at), to.add(dense), len) })
        }
    }

    /// Copies out of the stand-in.
    pub fn scatter(&self) -> Result<(), Error> {
        let Self {
            local: Local { span, writable, .. },
            staging,
        } = self;
        assert!(writable);
        if let Some(mirror) = self.mirror() {
            mirror.scatter()?;
            span.copy_from(&mirror.local.span)
        } else if span.is_on_device() {
            self.runs(|at, dense, len| {
                span.slice(at..)?
                    .copy_from(&staging.slice(dense..dense + len)?)
            })
        } else {
            let (from, to) = (staging.as_ptr(), span.as_ptr());
            span.synchronize()?;
            // SAFETY: `runs` stays within both regions, which are host memory. The span is writable.
            self.runs(|at, dense, len| unsafe { copy(from.add(dense), to.add(at), len) })
        }
    }

    /// A host twin for GPU memory that has no gaps, such as a transposed tensor's, so that it crosses in one copy.
    fn mirror(&self) -> Option<Self> {
        let Self { local, staging } = self;
        (local.span.is_on_device()
            && local.layout.is_gapless()
            && staging.len() == local.span.len())
        .then(|| Self {
            local: Local {
                span: vec![0; staging.len()].into(),
                ..local.clone()
            },
            staging: staging.clone(),
        })
    }

    /// Visits each run of adjacent bytes: where it is in the span, where in the stand-in, and its length.
    fn runs(&self, visit: impl Fn(usize, usize, usize) -> Result<(), Error>) -> Result<(), Error> {
        let Local { first, layout, .. } = &self.local;
        let (run, outer) = layout.run();
        let (mut strided, mut index) = (*first, vec![0; outer]);
        for done in (0..self.staging.len()).step_by(run.max(1)) {
            visit(strided, done, run.min(self.staging.len() - done))?;
            for dimension in (0..outer).rev() {
                let (size, stride) = (layout.shape[dimension], layout.strides[dimension]);
                index[dimension] += 1;
                strided = strided.wrapping_add_signed(stride);
                if index[dimension] < size {
                    break;
                }
                index[dimension] = 0;
                strided = strided.wrapping_add_signed(-stride * size as isize);
            }
        }
        Ok(())
    }
}

/// # Safety
///
/// As for `ptr::copy_nonoverlapping`.
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) -> Result<(), Error> {
    // SAFETY: the caller's promise. A length that is a constant compiles to one move.
    unsafe {
        match len {
            2 => from.copy_to_nonoverlapping(to, 2),
            4 => from.copy_to_nonoverlapping(to, 4),
            8 => from.copy_to_nonoverlapping(to, 8),
            _ => from.copy_to_nonoverlapping(to, len),
        }
    }
    Ok(())
}
