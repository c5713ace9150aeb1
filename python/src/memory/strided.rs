//! Copies between strided memory and the dense staging region that a transfer uses in its place.
#![allow(unsafe_code)]

use actix_rdma::{Error, Region};
use pyo3::prelude::*;

use super::local::Local;
use crate::{error::OrRaise, process::rdma_client};

impl Local {
    /// The elements in row-major order, as one region. For strided ones that is a staging region
    /// for their first `len` bytes, which the caller must gather into or scatter from.
    pub fn dense(self, py: Python<'_>, len: usize) -> PyResult<(Region, Option<Staged>)> {
        if self.layout.is_contiguous() {
            return Ok((self.span, None));
        }

        let len = len.min(self.layout.nbytes());
        let staging = Region::from(rdma_client(py)?.alloc(len).or_raise(py)?);
        Ok((staging.clone(), Some(Staged::new(self, staging))))
    }

    /// The elements in row-major order, as a source: strided ones are copied now.
    pub fn gathered(self, py: Python<'_>) -> PyResult<Region> {
        let (region, staged) = self.dense(py, usize::MAX)?;
        if let Some(staged) = &staged {
            py.detach(|| staged.gather()).or_raise(py)?;
        }
        Ok(region)
    }
}

/// Strided memory, and a dense region for as many of its first bytes as that holds.
pub(crate) struct Staged {
    local: Local,
    staging: Region,
}

impl Staged {
    fn new(local: Local, staging: Region) -> Self {
        assert!(staging.len() <= local.layout.nbytes() && staging.is_writable());
        Self { local, staging }
    }

    /// Copies into the staging region.
    pub fn gather(&self) -> Result<(), Error> {
        let span = &self.local.span;
        let staging = &self.staging;

        if let Some(mirror) = self.host_mirror() {
            mirror.local.span.copy_from(span)?;
            return mirror.gather();
        }
        if span.is_on_device() {
            return self.for_each_run(|strided, dense, len| {
                let run = span.slice(strided..strided + len)?;
                staging.slice(dense..)?.copy_from(&run)
            });
        }

        span.synchronize()?;
        let from = span.as_ptr();
        let to = staging.as_ptr();
        self.for_each_run(|strided, dense, len| {
            // SAFETY: a run lies within both regions, which are host memory. Staging is writable.
            unsafe { copy(from.add(strided), to.add(dense), len) };
            Ok(())
        })
    }

    /// Copies out of the staging region.
    pub fn scatter(&self) -> Result<(), Error> {
        assert!(self.local.writable);
        let span = &self.local.span;
        let staging = &self.staging;

        if let Some(mirror) = self.host_mirror() {
            mirror.scatter()?;
            return span.copy_from(&mirror.local.span);
        }
        if span.is_on_device() {
            return self.for_each_run(|strided, dense, len| {
                let run = staging.slice(dense..dense + len)?;
                span.slice(strided..)?.copy_from(&run)
            });
        }

        span.synchronize()?;
        let from = staging.as_ptr();
        let to = span.as_ptr();
        self.for_each_run(|strided, dense, len| {
            // SAFETY: a run lies within both regions, which are host memory. The span is writable.
            unsafe { copy(from.add(dense), to.add(strided), len) };
            Ok(())
        })
    }

    /// Host memory of the same layout, for GPU memory that has no gaps, such as a transposed
    /// tensor's. That crosses the bus in one copy, and its elements are then reordered on the host.
    fn host_mirror(&self) -> Option<Self> {
        let Self { local, staging } = self;
        let is_worthwhile = local.span.is_on_device()
            && local.layout.is_gapless()
            && staging.len() == local.span.len();
        if !is_worthwhile {
            return None;
        }

        Some(Self {
            local: Local {
                span: vec![0; staging.len()].into(),
                ..local.clone()
            },
            staging: staging.clone(),
        })
    }

    /// Visits each run of adjacent bytes: with its offset in the span, its offset in the staging
    /// region, and its length.
    fn for_each_run(
        &self,
        visit: impl Fn(usize, usize, usize) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let layout = &self.local.layout;
        let run = layout.run();
        let total = self.staging.len();

        let mut strided = self.local.first;
        let mut index = vec![0; run.outer_dimensions];
        for dense in (0..total).step_by(run.bytes.max(1)) {
            visit(strided, dense, run.bytes.min(total - dense))?;

            // Count the index up like an odometer: a dimension that wraps carries into the next.
            for dimension in (0..run.outer_dimensions).rev() {
                let size = layout.shape[dimension];
                let stride = layout.strides[dimension];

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
