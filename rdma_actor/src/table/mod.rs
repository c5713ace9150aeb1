//! The owner's record of its exposures, part of which peers read directly.

mod entry;
mod slot;
mod versions;

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, atomic::AtomicU64},
};

use parking_lot::RwLock;

pub(crate) use self::{
    entry::{Access, Entry},
    slot::{Lease, Place, Refusal, SLOT_WORDS, Slot},
};
use crate::{
    Error, ErrorKind, Region,
    memory::{Heap, Mapping, punch, release_free_pages, sealed_file},
};

pub(crate) const MAX_EXPOSURES: usize = 1 << 20;
/// Fewer exposures than this leave too little behind to be worth a trim.
const TRIM_FROM: usize = 4096;

/// A mapping of the control file: [`SLOT_WORDS`] words for each exposure.
pub(crate) struct Control(pub Mapping);

impl Control {
    #[inline]
    pub fn slot(&self, index: u32) -> Option<Slot<'_, AtomicU64>> {
        self.0
            .words()
            .as_chunks::<SLOT_WORDS>()
            .0
            .get(index as usize)
            .map(Slot)
    }
}

#[derive(Default)]
struct Entries {
    by_slot: Vec<Option<Arc<Entry>>>,
    free: Vec<u32>,
    closed: bool,
    /// The most exposures that there have been since the last trim.
    peak: usize,
    /// A NIC has pinned pages of the control file, and would go on reading them after they were punched out.
    is_registered: bool,
}

impl Entries {
    fn len(&self) -> usize {
        self.by_slot.len() - self.free.len()
    }
}

pub(crate) struct Table {
    file: OwnedFd,
    pub control: Arc<Control>,
    pub heap: Arc<Heap>,
    entries: RwLock<Entries>,
}

impl Table {
    pub fn new() -> io::Result<Arc<Self>> {
        let file = sealed_file("actix-rdma-control", MAX_EXPOSURES * SLOT_WORDS * 8)?;
        let control = Arc::new(Control(Mapping::of(&file)?));
        Ok(Arc::new(Self {
            file,
            control,
            heap: Heap::new(),
            entries: RwLock::default(),
        }))
    }

    pub fn control_file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    pub fn insert(&self, region: Region, access: Access) -> Result<Arc<Entry>, Error> {
        let key = getrandom::u64()
            .map_err(|error| ErrorKind::Exhausted(format!("can't get a random key: {error}")))?;
        let address = region.as_ptr().expose_provenance();
        let place = match self.heap.locate(address, region.len()) {
            Some((arena, offset)) => Place::Arena { arena, offset },
            None => Place::Address(address),
        };
        let mut entries = self.entries.write();
        if entries.closed {
            return Err(ErrorKind::NotRunning(actix_mesh::Cause::LocalStop).into());
        }
        let index = match entries.free.pop() {
            Some(index) => index,
            None if entries.by_slot.len() == MAX_EXPOSURES => {
                let full = format!(
                    "a proc can have {MAX_EXPOSURES} exposures; revoke some, or expose once and slice the handle"
                );
                return Err(ErrorKind::Exhausted(full).into());
            }
            None => {
                entries.by_slot.push(None);
                entries.by_slot.len() as u32 - 1
            }
        };
        let entry = Entry::open(
            self.control.clone(),
            index,
            key.max(1),
            region.clone(),
            access,
            place,
        );
        entries.by_slot[index as usize] = Some(entry.clone());
        entries.peak = entries.peak.max(entries.len());
        drop(entries);

        if entry.has_versions {
            region.list_exposure(&entry);
        }
        Ok(entry)
    }

    /// The exposure that a handle names. It may be revoked at any moment: [`Entry::pin`] tells.
    #[inline]
    pub fn find(&self, slot: u32, key: u64) -> Result<Arc<Entry>, Refusal> {
        let entries = self.entries.read();
        entries
            .by_slot
            .get(slot as usize)
            .and_then(Option::as_ref)
            .filter(|entry| entry.key == key)
            .cloned()
            .ok_or(Refusal::Revoked)
    }

    /// Frees a revoked exposure's slot, once nothing can reach its memory.
    pub fn remove(&self, entry: &Entry) {
        let mut entries = self.entries.write();
        let removed = entries.by_slot[entry.index as usize].take();
        entries.free.push(entry.index);
        // Dropping foreign memory runs its owner's code.
        drop(entries);
        drop(removed);
    }

    /// Refuses new exposures, and returns those that there are.
    pub fn close(&self) -> Vec<Arc<Entry>> {
        let mut entries = self.entries.write();
        entries.closed = true;
        entries.by_slot.iter().flatten().cloned().collect()
    }

    pub fn len(&self) -> usize {
        self.entries.read().len()
    }

    /// To be called before a page of the control file is registered with a NIC.
    pub fn keep_control_pages(&self) {
        self.entries.write().is_registered = true;
    }

    /// Gives back the memory of buffers and exposures that have gone. It may block for a while.
    pub fn trim(&self) {
        self.heap.trim();

        let mut entries = self.entries.write();
        if entries.peak < 2 * entries.len() + TRIM_FROM {
            return;
        }
        entries.peak = entries.len();
        if !entries.is_registered {
            self.punch_free_pages(&entries.by_slot);
        }

        let last = entries.by_slot.iter().rposition(Option::is_some);
        let slots = last.map_or(0, |last| last + 1);
        entries.by_slot.truncate(slots);
        entries.by_slot.shrink_to_fit();
        entries.free.retain(|index| (*index as usize) < slots);
        // The lowest are taken first, so that a later trim can cut more.
        entries.free.sort_unstable_by(|one, other| other.cmp(one));
        entries.free.shrink_to_fit();
        drop(entries);
        release_free_pages();
    }

    /// A slot of zeros is a revoked one, so peers see no difference.
    fn punch_free_pages(&self, by_slot: &[Option<Arc<Entry>>]) {
        const SLOT_BYTES: usize = SLOT_WORDS * 8;
        let page_slots = rustix::param::page_size() / SLOT_BYTES;

        let mut start = 0;
        for run in by_slot.chunk_by(|one, next| one.is_some() == next.is_some()) {
            let end = start + run.len();
            if run[0].is_none() && run.len() >= page_slots {
                let _ = punch(&self.file, start * SLOT_BYTES..end * SLOT_BYTES);
            }
            start = end;
        }
    }
}

impl From<Refusal> for ErrorKind {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Revoked => Self::Revoked,
            Refusal::Stale => Self::Stale,
            Refusal::ReadOnly => Self::ReadOnly,
            Refusal::OutOfRange => Self::Range("the handle reaches beyond its exposure".into()),
            Refusal::Unaligned => {
                Self::Invalid("an atomic needs a word whose address is a multiple of 8".into())
            }
        }
    }
}
