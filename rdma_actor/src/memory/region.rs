//! Memory with several owners.
//!
//! A region is a range of one allocation, which lives until its last region is dropped. This file
//! has that sharing. The copies in and out are in `access.rs`.
#![allow(unsafe_code)]

use std::{
    fmt,
    ops::{Range, RangeBounds},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use super::{
    device::{DeviceMemory, Location},
    heap::Heap,
    kept::Kept,
    listing::Listing,
    private,
    range::resolve,
    registrations::{Attachments, Outlasting, attached_to},
    span::Span,
};
use crate::{Error, ErrorKind};

/// Whose an allocation is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ownership {
    /// Nothing outside this crate can reach them, so their last region may become a `Buffer`.
    Exclusive,
    /// Something else owns them.
    Foreign { writable: bool },
}

/// One allocation, and what keeps it alive.
struct Backing {
    /// What transports have tied to the memory, such as registrations. Declared first, so dropped
    /// before the memory.
    attachments: Attachments,
    /// Takes their place for what may outlive the memory.
    outlasting: Option<Outlasting>,
    start: *mut u8,
    len: usize,
    writable: bool,
    is_exclusive: bool,
    /// Set for device, managed and pinned memory.
    known_to_driver: Option<Box<dyn DeviceMemory>>,
    /// Kept here as well, since every op asks.
    location: Location,
    /// The [`pages_id`](Region::pages_id) that the attachments were made for.
    attached_pages: AtomicU64,
    listing: Listing,
    _keep_alive: Box<dyn Send + Sync>,
}

// SAFETY: the pointer is used only through spans, or by the one `Buffer` that owns the memory.
unsafe impl Send for Backing {}
// SAFETY: as for Send.
unsafe impl Sync for Backing {}

/// A cloneable view of memory that others may read and write at any time. It copies in and out, and
/// never lends a slice.
///
/// ```
/// let region = actix_rdma::Region::from(vec![0; 8]);
/// region.slice(4..)?.write_at(0, b"mesh")?;
/// assert_eq!(region.to_vec()?, b"\0\0\0\0mesh");
/// # Ok::<(), actix_rdma::Error>(())
/// ```
///
/// # Races
///
/// Threads, ops and peers may read and write the same bytes at once, and that is never undefined
/// behaviour. A copy acts as if it were made of relaxed atomic loads and stores of single bytes:
///
/// - Each byte that is read is one that some write stored in that place.
/// - There is no order among the bytes. A read that races with a write may give any mix of old and
///   new bytes, even within a word, and two writes that race may leave any mix of theirs.
///
/// A copy synchronizes nothing. To see all of a write, learn that it has ended, as by a message, a
/// lock or awaiting its op. To read whole versions, read through a read-only exposure.
#[derive(Clone)]
pub struct Region {
    backing: Arc<Backing>,
    offset: usize,
    len: usize,
    /// The work on its stream has been waited for, and is not looked at again.
    is_settled: bool,
}

impl Region {
    /// A region of all of an allocation, which must stay valid until `keep_alive` is dropped.
    pub(super) fn new(
        start: *mut u8,
        len: usize,
        ownership: Ownership,
        keep_alive: Box<dyn Send + Sync>,
    ) -> Self {
        // Empty memory may have a null address, which not even an empty slice may.
        let start = if len == 0 {
            std::ptr::dangling_mut()
        } else {
            start
        };
        let writable = match ownership {
            Ownership::Exclusive => true,
            Ownership::Foreign { writable } => writable,
        };

        let backing = Backing {
            attachments: Attachments::default(),
            outlasting: None,
            start,
            len,
            writable,
            is_exclusive: ownership == Ownership::Exclusive,
            known_to_driver: None,
            location: Location::Host,
            attached_pages: AtomicU64::new(0),
            listing: Listing::default(),
            _keep_alive: keep_alive,
        };
        Self {
            backing: Arc::new(backing),
            offset: 0,
            len,
            is_settled: false,
        }
    }

    /// Zeroed memory that peers on this host can map.
    pub(super) fn alloc(heap: &Arc<Heap>, len: usize) -> Result<Self, Error> {
        let block = heap.alloc(len).map_err(|error| {
            ErrorKind::Exhausted(format!(
                "can't allocate {len} bytes: {error}; see ulimit -v and -n"
            ))
        })?;

        let start = block.start();
        Ok(Self::new(start, len, Ownership::Exclusive, Box::new(block)))
    }

    /// Zeroed memory of which a fork gets its own copy.
    pub(super) fn alloc_private(len: usize) -> Result<Self, Error> {
        let Some((bytes, start)) = private::zeroed(len) else {
            let reason = format!("can't allocate {len} bytes; free memory, or see ulimit -v");
            return Err(ErrorKind::Exhausted(reason).into());
        };

        Self::from(bytes).slice(start..start + len)
    }

    /// Records that a device's driver knows the memory. To be called on a region that was just
    /// made.
    pub(super) fn with_driver(mut self, memory: Box<dyn DeviceMemory>) -> Self {
        let backing = Arc::get_mut(&mut self.backing).expect("it has no clone yet");
        backing.location = memory.location();
        backing.known_to_driver = Some(memory);
        self
    }

    /// To be called on a region that was just made.
    pub(super) fn with_outlasting(mut self, outlasting: Outlasting) -> Self {
        let backing = Arc::get_mut(&mut self.backing).expect("it has no clone yet");
        backing.outlasting = Some(outlasting);
        self
    }

    /// Set for host memory that [keeps its registrations](Self::keeping_registrations).
    #[inline]
    pub(super) fn kept(&self) -> Option<&Kept> {
        match &self.backing.outlasting {
            Some(Outlasting::Host(kept)) => Some(kept),
            _ => None,
        }
    }

    /// The driver's view of it, if it is on a device or is pinned host memory.
    #[inline]
    pub(super) fn known_to_driver(&self) -> Option<&dyn DeviceMemory> {
        self.backing.known_to_driver.as_deref()
    }

    /// The driver's view of it, if it is on a device.
    #[inline]
    pub(crate) fn device(&self) -> Option<&dyn DeviceMemory> {
        self.known_to_driver().filter(|_| self.is_on_device())
    }

    /// Whether its user may have work for it queued on a device's stream.
    #[inline]
    pub(crate) fn has_stream(&self) -> bool {
        self.known_to_driver().is_some()
    }

    /// Where its memory is.
    pub fn location(&self) -> Location {
        self.backing.location
    }

    /// Whether it is on a GPU, where the processor must not follow [`as_ptr`](Self::as_ptr).
    #[inline]
    pub fn is_on_device(&self) -> bool {
        !matches!(self.backing.location, Location::Host | Location::Pinned)
    }

    /// Blocks until the work that is on its stream now has finished.
    #[inline]
    pub fn synchronize(&self) -> Result<(), Error> {
        if let Some(memory) = self.with_work()
            && let Some(mark) = memory.mark()?
        {
            mark.wait()?;
        }
        Ok(())
    }

    /// The driver's view of it, if there may be work on its stream to wait for.
    #[inline]
    pub(super) fn with_work(&self) -> Option<&dyn DeviceMemory> {
        self.known_to_driver().filter(|_| !self.is_settled)
    }

    /// A view whose ops and copies wait for no stream, and likewise its slices. Other views still
    /// do. Use it for a job of many steps, once its [`PendingWork`](crate::PendingWork) is over.
    #[must_use]
    pub fn settled(&self) -> Self {
        Self {
            is_settled: true,
            ..self.clone()
        }
    }

    /// A number that changes when a device's driver maps other pages at its addresses,
    /// as vLLM's sleep mode does. It fails while there are none, and is 0 for memory that can't be
    /// remapped.
    pub fn pages_id(&self) -> Result<u64, Error> {
        match self.device() {
            Some(device) => Ok(device.pages_id(self.as_ptr().addr(), self.len)?),
            None => Ok(0),
        }
    }

    /// Drops what transports have tied to pages that are no longer the allocation's.
    pub(crate) fn detach_if_remapped(&self) -> Result<(), Error> {
        let pages = self.whole().pages_id()?;

        let mut attachments = self.backing.attachments.lock();
        if self.backing.attached_pages.swap(pages, Relaxed) != pages {
            let stale = std::mem::take(&mut *attachments);
            // Deregistering is slow, so the lock goes first.
            drop(attachments);
            drop(stale);
        }
        Ok(())
    }

    /// The read-only exposures of its whole allocation.
    #[inline]
    pub(super) fn listing(&self) -> &Listing {
        &self.backing.listing
    }

    /// Its length in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether its length is zero.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Whether it may be written.
    pub fn is_writable(&self) -> bool {
        self.backing.writable
    }

    /// The address of its first byte, valid while any clone lives. Others may be writing there.
    pub fn as_ptr(&self) -> *mut u8 {
        self.backing.start.wrapping_add(self.offset)
    }

    /// A view of a range of it.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self, Error> {
        let range = resolve(range, self.len)?;
        Ok(Self {
            backing: self.backing.clone(),
            offset: self.offset + range.start,
            len: range.len(),
            is_settled: self.is_settled,
        })
    }

    /// Its bytes, for a copy. A write through it is not reported to the region's exposures.
    #[inline]
    pub(crate) fn span(&self) -> Span<'_> {
        // SAFETY: the backing keeps the bytes alive. References to them come only from a `Buffer`,
        // whose region is written only while the buffer is moved into an op, and is read by its own
        // proc only under a pin, which `Exposure::update` waits out. Other procs read through
        // mappings of their own or the kernel, and discard what changed meanwhile. For foreign
        // memory, `from_raw`'s caller has promised it.
        unsafe { Span::new(self.as_ptr(), self.len, self.backing.writable) }
    }

    /// The bytes of its whole allocation. Only its own may be touched through this.
    pub(super) fn whole_span(&self) -> Span<'_> {
        // SAFETY: as in `span`.
        unsafe { Span::new(self.backing.start, self.backing.len, self.backing.writable) }
    }

    /// Whether the two are views of one allocation.
    pub(crate) fn shares_allocation_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.backing, &other.backing)
    }

    /// The whole allocation that this is a view of.
    pub(crate) fn whole(&self) -> Self {
        Self {
            backing: self.backing.clone(),
            offset: 0,
            len: self.backing.len,
            is_settled: self.is_settled,
        }
    }

    /// Where it starts in [`whole`](Self::whole).
    pub(crate) fn offset_in_whole(&self) -> usize {
        self.offset
    }

    /// Where it lies in [`whole`](Self::whole).
    pub(super) fn range_in_whole(&self) -> Range<usize> {
        self.offset..self.offset + self.len
    }

    /// The allocation's one value of type `T`. It must not hold a region. It is dropped just before
    /// the memory, unless the region's registrations are kept. Another takes its place when the
    /// memory is found to have other pages.
    pub(crate) fn attachment<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        match &self.backing.outlasting {
            None => self.own_attachment(),
            Some(Outlasting::Device(attachments)) => attached_to(attachments),
            Some(Outlasting::Host(kept)) => kept.attachment(),
        }
    }

    /// The same, for whoever will register the memory next and store the result there. It blocks.
    pub(crate) fn watched_attachment<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        match self.kept() {
            Some(kept) => kept.watched_attachment(),
            None => self.attachment(),
        }
    }

    /// The same for a value that must be dropped before the memory.
    pub(super) fn own_attachment<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        attached_to(&self.backing.attachments)
    }

    /// Whether nothing else can reach its bytes.
    pub(crate) fn is_sole_owner(&mut self) -> bool {
        Arc::get_mut(&mut self.backing).is_some_and(|backing| backing.is_exclusive)
    }
}

impl From<Vec<u8>> for Region {
    fn from(mut bytes: Vec<u8>) -> Self {
        // Moving a `Vec` leaves pointers to its elements valid.
        let start = bytes.as_mut_ptr();
        Self::new(start, bytes.len(), Ownership::Exclusive, Box::new(bytes))
    }
}

impl From<&Region> for Region {
    fn from(region: &Region) -> Self {
        region.clone()
    }
}

impl AsRef<Region> for Region {
    fn as_ref(&self) -> &Region {
        self
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_on_device() {
            write!(f, "Region({} bytes on {})", self.len, self.location())
        } else {
            write!(f, "Region({} bytes)", self.len)
        }
    }
}
