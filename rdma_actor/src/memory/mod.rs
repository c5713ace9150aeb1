//! Local memory: who owns it, and the only code that touches it through raw pointers.
//!
//! | Type | What it is |
//! |---|---|
//! | [`Region`] | a shared view of an allocation of any kind, which copies in and out |
//! | [`Buffer`] | a region of host memory with one owner, which can therefore lend slices |
//! | [`Span`] | borrowed bytes of a region or a mapping, which is what transports copy |
//! | [`Heap`] | the allocator of memory that peers on this host can map |
//! | [`DeviceMemory`] | what a device's driver can do with a region that it knows |
//!
//! Invariants:
//!
//! - No Rust reference exists to bytes that anyone else may write.
//! - Every safe write to a region is a [`Change`] of the read-only exposures of those bytes.

mod access;
mod buffer;
mod changes;
pub(crate) mod cuda;
mod device;
mod device_copy;
mod extents;
mod foreign;
mod heap;
mod kept;
mod limit;
mod listing;
mod mapping;
mod pending;
mod private;
mod range;
mod raw_copy;
mod region;
mod registrations;
mod rows;
mod sealed;
mod span;
mod strided;

pub use self::{
    buffer::Buffer,
    device::Location,
    kept::can_watch_pages,
    limit::HostMemory,
    pending::PendingWork,
    region::Region,
    registrations::Registrations,
    rows::{Conversion, Pitched, RowSource, Rows},
    sealed::Memory,
    strided::{Float, Planes, Strided},
};
pub(crate) use self::{
    changes::Change,
    device::{DeviceMemory, End, Export, Import, Importer, Origin, Shared, SpanCopy},
    device_copy::{DeviceCopy, Runs, copy_each, pin_for_device},
    heap::{Heap, LARGE_BLOCK, MAX_ARENAS},
    kept::{invalidations, revalidate},
    listing::{Ending, Versioned},
    mapping::{Mapping, punch, sealed_file},
    private::release_free_pages,
    range::resolve,
    rows::Lend,
    sealed::region_of,
    span::{Atomic, Span},
};
