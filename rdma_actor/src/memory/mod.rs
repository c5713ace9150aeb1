//! Local memory: who owns it, and the only code that touches it through raw pointers.

mod buffer;
mod changes;
pub(crate) mod cuda;
mod device;
mod device_copy;
mod extents;
mod foreign;
mod heap;
mod limit;
mod mapping;
mod pending;
mod private;
mod raw_copy;
mod region;
mod span;

use std::ops::{Bound, Range, RangeBounds};

pub use self::{buffer::Buffer, device::Location, limit::HostMemory, region::Region};
pub(crate) use self::{
    changes::{Change, Ending, Versioned},
    device::{DeviceMemory, Import, Importer, IpcHandle},
    device_copy::{DeviceCopy, copy_each, pin_for_device},
    heap::{Heap, MAX_ARENAS},
    mapping::{Mapping, punch, sealed_file},
    pending::PendingWork,
    private::release_free_pages,
    span::{Atomic, Span},
};
use crate::{Error, ErrorKind};

/// Memory that ops and exposures take: a [`Buffer`], a [`DeviceBuffer`](crate::cuda::DeviceBuffer) or a [`Region`].
///
/// A borrow is not among them, since forgetting the op would end the borrow but not the op:
///
/// ```compile_fail,E0277
/// # fn read(rdma: actix_rdma::RdmaClient, handle: actix_rdma::Handle, mut buffer: actix_rdma::Buffer) {
/// rdma.read(&handle, &mut buffer);
/// # }
/// ```
pub trait Memory: sealed::Sealed + Send + Sync + Unpin + 'static {}

pub(crate) mod sealed {
    /// Only this crate can make one, so only it can get at a `Buffer`'s region.
    pub struct Key(pub(crate) ());

    pub trait Sealed {
        fn region(&self, key: Key) -> &super::Region;
    }
}

pub(crate) fn region_of(memory: &impl Memory) -> &Region {
    memory.region(sealed::Key(()))
}

pub(crate) fn resolve(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>, Error> {
    let start = match range.start_bound() {
        Bound::Included(start) => *start,
        Bound::Excluded(start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(end) => end.saturating_add(1),
        Bound::Excluded(end) => *end,
        Bound::Unbounded => len,
    };
    if start <= end && end <= len {
        return Ok(start..end);
    }
    Err(ErrorKind::Range(format!(
        "the range {start}..{end} is not within {len} bytes"
    ))
    .into())
}
