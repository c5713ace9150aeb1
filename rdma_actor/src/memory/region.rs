//! Memory with several owners.
#![allow(unsafe_code)]

use std::{any::Any, fmt, ops::RangeBounds, sync::Arc};

use parking_lot::Mutex;

use super::{
    Change, Ending, Heap, Memory, Span,
    changes::Exposures,
    device::{DeviceMemory, Location},
    private, resolve, sealed,
};
use crate::{Error, ErrorKind};

/// One allocation, and what keeps it alive.
struct Backing {
    /// What transports have tied to the memory, such as registrations. Declared first, so dropped before the memory.
    attachments: Mutex<Vec<Arc<dyn Any + Send + Sync>>>,
    start: *mut u8,
    len: usize,
    writable: bool,
    /// Nothing outside this crate can reach the memory, so the last region of it may become a `Buffer`.
    exclusive: bool,
    /// Set for device, managed and pinned memory.
    known_to_driver: Option<Box<dyn DeviceMemory>>,
    /// Kept here as well, since every op asks.
    location: Location,
    exposures: Exposures,
    _keep_alive: Box<dyn Send + Sync>,
}

// SAFETY: the pointer is used only through spans, or by the one `Buffer` that owns the memory.
unsafe impl Send for Backing {}
// SAFETY: as for Send.
unsafe impl Sync for Backing {}

/// A cloneable view of memory that others may read and write at any time. It copies in and out, and never lends a slice.
///
/// ```
/// let region = actix_rdma::Region::from(vec![0; 8]);
/// region.slice(4..)?.write_at(0, b"mesh")?;
/// assert_eq!(region.to_vec()?, b"\0\0\0\0mesh");
/// # Ok::<(), actix_rdma::Error>(())
/// ```
#[derive(Clone)]
pub struct Region {
    backing: Arc<Backing>,
    offset: usize,
    len: usize,
}

impl Region {
    pub(super) fn new(
        start: *mut u8,
        len: usize,
        writable: bool,
        exclusive: bool,
        keep_alive: Box<dyn Send + Sync>,
    ) -> Self {
        let start = if len == 0 {
            std::ptr::dangling_mut()
        } else {
            start
        };
        let backing = Backing {
            attachments: Mutex::default(),
            start,
            len,
            writable,
            exclusive,
            known_to_driver: None,
            location: Location::Host,
            exposures: Exposures::default(),
            _keep_alive: keep_alive,
        };
        Self {
            backing: Arc::new(backing),
            offset: 0,
            len,
        }
    }

    /// To be called on a region that was just made.
    pub(super) fn with_driver(mut self, memory: Box<dyn DeviceMemory>) -> Self {
        let backing = Arc::get_mut(&mut self.backing).expect("it has no clone yet");
        backing.location = memory.location();
        backing.known_to_driver = Some(memory);
        self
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
        if let Some(memory) = self.known_to_driver()
            && let Some(mark) = memory.mark()?
        {
            mark.wait()?;
        }
        Ok(())
    }

    pub(super) fn alloc(heap: &Arc<Heap>, len: usize) -> Result<Self, Error> {
        let failed = |error| {
            ErrorKind::Exhausted(format!(
                "can't allocate {len} bytes: {error}; see ulimit -v and -n"
            ))
        };
        let block = heap.alloc(len).map_err(failed)?;
        Ok(Self::new(block.start(), len, true, true, Box::new(block)))
    }

    pub(super) fn alloc_private(len: usize) -> Result<Self, Error> {
        let no_room = || {
            ErrorKind::Exhausted(format!(
                "can't allocate {len} bytes; free memory, or see ulimit -v"
            ))
        };
        let (bytes, start) = private::zeroed(len).ok_or_else(no_room)?;
        Self::from(bytes).slice(start..start + len)
    }

    #[inline]
    pub(super) fn exposures(&self) -> &Exposures {
        &self.backing.exposures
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
        })
    }

    fn span_at(&self, offset: usize, len: usize) -> Result<Span<'_>, Error> {
        resolve(offset..offset.saturating_add(len), self.len)
            .map(|_| self.span().slice(offset, len))
    }

    fn check_writable(&self) -> Result<(), Error> {
        if self.is_writable() {
            Ok(())
        } else {
            Err(ErrorKind::ReadOnly.into())
        }
    }

    /// Copies between spans of this region and, if there is one, another, after the work on their streams.
    fn copy(&self, other: Option<&Self>, to: Span<'_>, from: Span<'_>) -> Result<(), Error> {
        self.synchronize()?;
        other.map_or(Ok(()), Self::synchronize)?;
        match self.device().or(other.and_then(Self::device)) {
            Some(device) => device.copy(&[(to, from)])?,
            None => to.copy_from(from),
        }
        Ok(())
    }

    /// Fills `into` from the bytes at `offset`.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        self.span_at(offset, into.len())
            .and_then(|source| self.copy(None, into.into(), source))
    }

    /// Lets `write` change `len` bytes at `offset`, as a change of the read-only exposures that have them.
    fn change(
        &self,
        offset: usize,
        len: usize,
        write: impl FnOnce(Span<'_>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.check_writable()?;
        let target = self.span_at(offset, len)?;
        let changed = || self.slice(offset..offset + len);
        // A shorter copy is over before a handle could reach a reader, and many threads may be making them.
        let _copying = (len >= 4096).then(|| self.exposures().copying.read());

        let mut change = Change::default();
        if self.may_have_versions() {
            change = Change::begin(&changed()?, None);
        }
        let written = write(target);
        if self.may_have_versions() {
            change.end(&changed()?, Ending::Uncommitted);
        }
        written
    }

    /// Copies `bytes` to `offset`. A read-only exposure of those bytes is [`Stale`](ErrorKind::Stale) from now until its
    /// next commit.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.change(offset, bytes.len(), |target| {
            self.copy(None, target, bytes.into())
        })
    }

    /// Copies all of `source` to the start of this region, on the calling thread. The two may overlap. Exposures are
    /// affected as by [`write_at`](Self::write_at).
    pub fn copy_from(&self, source: &Self) -> Result<(), Error> {
        self.change(0, source.len, |target| {
            self.copy(Some(source), target, source.span())
        })
    }

    /// Like [`copy_from`](Self::copy_from), but past the cache, which is faster when far more is copied than fits there.
    pub fn stream_from(&self, source: &Self) -> Result<(), Error> {
        if self.has_stream() || source.has_stream() {
            return self.copy_from(source);
        }
        self.change(0, source.len, |target| {
            target.stream_from(source.span());
            Ok(())
        })
    }

    /// A copy of its bytes.
    pub fn to_vec(&self) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        let no_room = |_| {
            ErrorKind::Exhausted(format!(
                "can't allocate {} bytes; copy it in parts",
                self.len
            ))
        };
        bytes.try_reserve_exact(self.len).map_err(no_room)?;
        bytes.resize(self.len, 0);
        self.read_at(0, &mut bytes).map(|()| bytes)
    }

    #[inline]
    pub(crate) fn span(&self) -> Span<'_> {
        // SAFETY: the backing keeps the bytes alive. References to them come only from a `Buffer`, whose region is
        // written only while the buffer is moved into an op, and is read by its own proc only under a pin, which
        // `Exposure::update` waits out. Other procs read through mappings of their own or the kernel, and discard what
        // changed meanwhile. For foreign memory, `from_raw`'s caller has promised it.
        unsafe { Span::new(self.as_ptr(), self.len, self.backing.writable) }
    }

    /// The whole allocation that this is a view of.
    pub(crate) fn whole(&self) -> Self {
        Self {
            backing: self.backing.clone(),
            offset: 0,
            len: self.backing.len,
        }
    }

    /// Where it starts in [`whole`](Self::whole).
    pub(crate) fn offset_in_whole(&self) -> usize {
        self.offset
    }

    /// The allocation's one value of type `T`. It is dropped just before the memory, so it must not hold a region.
    pub(crate) fn attachment<T: Default + Send + Sync + 'static>(&self) -> Arc<T> {
        let mut attachments = self.backing.attachments.lock();
        attachments
            .iter()
            .find_map(|attached| attached.clone().downcast().ok())
            .unwrap_or_else(|| {
                let fresh = Arc::<T>::default();
                attachments.push(fresh.clone());
                fresh
            })
    }

    /// Whether nothing else can reach its bytes.
    pub(crate) fn is_sole_owner(&mut self) -> bool {
        Arc::get_mut(&mut self.backing).is_some_and(|backing| backing.exclusive)
    }
}

impl From<Vec<u8>> for Region {
    fn from(mut bytes: Vec<u8>) -> Self {
        // Moving a `Vec` leaves pointers to its elements valid.
        Self::new(bytes.as_mut_ptr(), bytes.len(), true, true, Box::new(bytes))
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

impl Memory for Region {}

impl sealed::Sealed for Region {
    fn region(&self, _: sealed::Key) -> &Region {
        self
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.is_on_device() {
            true => write!(f, "Region({} bytes on {})", self.len, self.location()),
            false => write!(f, "Region({} bytes)", self.len),
        }
    }
}
