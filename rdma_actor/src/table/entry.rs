//! One exposure, and the pins under which this process's own threads touch its memory.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst, fence},
};

use actix_mesh::ProcId;
use actix_mesh_runtime::ForkGuard;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{Control, Place, Refusal, Slot, versions::Versions};
use crate::{
    Handle, Region,
    memory::{Atomic, Ending, Span, Versioned},
};

/// What peers may do with an exposure.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Access {
    /// Read committed versions.
    Versions,
    /// Read whatever is there.
    Read,
    ReadWrite,
}

impl Access {
    pub fn unversioned(writable: bool) -> Self {
        if writable {
            Self::ReadWrite
        } else {
            Self::Read
        }
    }
}

pub(crate) struct Entry {
    control: Arc<Control>,
    pub index: u32,
    pub key: u64,
    pub writable: bool,
    pub has_versions: bool,
    pub len: usize,
    pub on_device: bool,
    /// Taken away once the exposure is released, so that a lingering `Arc` holds no memory.
    region: Mutex<Option<Region>>,
    /// The slot has only the word made of these, and passes to others after revocation.
    versions: Mutex<Versions>,
    fork_guard: ForkGuard,
    pins: AtomicUsize,
    is_awaited: AtomicBool,
    unpinned: Notify,
    /// Cancelled once it is revoked and nothing can reach its memory.
    pub released: CancellationToken,
}

/// While this lives, the exposure is neither updated nor released. It is held for one copy or one system call.
pub(crate) struct Pinned<'a> {
    pub region: Region,
    pub version: u64,
    /// Declared last, so that the region is dropped while still pinned.
    _pin: Pin<'a>,
}

struct Pin<'a>(&'a Entry);

impl Drop for Pin<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.0.pins.fetch_sub(1, SeqCst) == 1 && self.0.is_awaited.swap(false, SeqCst) {
            self.0.unpinned.notify_waiters();
        }
    }
}

impl Pinned<'_> {
    #[inline]
    pub fn span(&self) -> Span<'_> {
        self.region.span()
    }
}

impl Entry {
    pub(super) fn open(
        control: Arc<Control>,
        index: u32,
        key: u64,
        region: Region,
        access: Access,
        place: Place,
    ) -> Arc<Self> {
        let writable = access == Access::ReadWrite;
        let entry = Arc::new(Self {
            has_versions: access == Access::Versions,
            control,
            index,
            key,
            writable,
            len: region.len(),
            on_device: region.is_on_device(),
            region: Mutex::new(Some(region)),
            versions: Mutex::default(),
            fork_guard: ForkGuard::new(),
            pins: AtomicUsize::new(0),
            is_awaited: false.into(),
            unpinned: Notify::new(),
            released: CancellationToken::new(),
        });
        entry.slot().open(key, entry.len, writable, place);

        entry
    }

    #[inline]
    fn slot(&self) -> Slot<'_, AtomicU64> {
        self.control
            .slot(self.index)
            .expect("the table hands out only slots that it has")
    }

    pub fn handle(&self, owner: ProcId) -> Handle {
        let Self {
            index,
            key,
            len,
            writable,
            on_device,
            ..
        } = *self;
        Handle {
            owner,
            slot: index,
            key,
            offset: 0,
            len,
            writable,
            on_device,
        }
    }

    /// The committed version, unless it is revoked or being updated.
    #[inline]
    pub fn version(&self) -> Result<u64, Refusal> {
        self.slot().version(self.key)
    }

    /// Its memory, for registering it. The caller must then check that it is not revoked. `None` once it is released.
    pub fn region(&self) -> Option<Region> {
        self.region.lock().clone()
    }

    /// Checks an op's rights and range, and pins the memory, which the processor can reach.
    #[inline]
    pub fn pin(&self, write: bool, offset: usize, len: usize) -> Result<Pinned<'_>, Refusal> {
        // Only a damaged handle leads here with device memory.
        if self.on_device {
            Err(Refusal::OutOfRange)
        } else {
            self.pin_anywhere(write, offset, len)
        }
    }

    /// [`pin`](Self::pin) for a caller that copies through the CUDA driver.
    #[inline]
    pub fn pin_anywhere(
        &self,
        write: bool,
        offset: usize,
        len: usize,
    ) -> Result<Pinned<'_>, Refusal> {
        // Looking first keeps a stream of refused readers from holding up an update.
        self.version()?;
        if write && !self.writable {
            return Err(Refusal::ReadOnly);
        }
        self.pins.fetch_add(1, SeqCst);
        let pin = Pin(self);
        fence(SeqCst);
        let version = self.version()?;
        let region = self
            .region
            .lock()
            .as_ref()
            .ok_or(Refusal::Revoked)?
            .slice(offset..offset.saturating_add(len));
        Ok(Pinned {
            region: region.map_err(|_| Refusal::OutOfRange)?,
            version,
            _pin: pin,
        })
    }

    pub fn apply(&self, offset: usize, op: Atomic) -> Result<u64, Refusal> {
        self.pin(true, offset, 8)?
            .span()
            .apply(op)
            .ok_or(Refusal::Unaligned)
    }

    pub fn is_pinned(&self) -> bool {
        self.pins.load(SeqCst) > 0
    }

    /// To be awaited after an update has begun or the exposure was revoked, when no new pin can be had.
    pub async fn unpinned(&self) {
        while self.is_pinned() {
            let unpinned = self.unpinned.notified();
            self.is_awaited.store(true, SeqCst);
            if self.is_pinned() {
                unpinned.await;
            }
        }
    }

    fn change_versions(&self, change: impl FnOnce(&mut Versions)) {
        // A fork shares the slot with its parent, and must leave it alone.
        if self.fork_guard.is_forked() {
            return;
        }
        let mut versions = self.versions.lock();
        change(&mut versions);
        if self.version() != Err(Refusal::Revoked) {
            self.slot().set_version_word(versions.word());
        }
    }

    /// The last version that peers could read.
    pub fn published(&self) -> u64 {
        self.versions.lock().published()
    }

    /// The number of the last commit, which waits for its publication while other changes are under way.
    pub fn committed(&self) -> u64 {
        self.versions.lock().committed()
    }

    /// True for the one call that revoked it.
    pub fn revoke(&self) -> bool {
        let _no_update_meanwhile = self.versions.lock();
        self.slot().revoke(self.key)
    }

    /// Lets go of the memory, once nothing can reach it.
    pub fn release(&self) {
        let region = self.region.lock().take();
        if let Some(region) = region {
            region.unlist_exposure(self.key);
        }
        self.released.cancel();
    }
}

impl Versioned for Entry {
    fn key(&self) -> u64 {
        self.key
    }

    fn begin_change(&self) {
        self.change_versions(Versions::begin);
    }

    fn end_change(&self, ending: Ending) {
        self.change_versions(|versions| versions.end(ending));
    }

    fn is_pinned(&self) -> bool {
        // The threads that held pins are not in a fork.
        !self.fork_guard.is_forked() && Entry::is_pinned(self)
    }
}
