//! The owner's record of its exposures, part of which peers read directly.

mod entry;
mod slot;

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, atomic::AtomicU64},
};

use parking_lot::RwLock;

pub(crate) use self::{
    entry::Entry,
    slot::{Lease, Place, Refusal, SLOT_WORDS, Slot},
};
use crate::{
    Error, ErrorKind, Region,
    memory::{Heap, Mapping, sealed_file},
};

pub(crate) const MAX_EXPOSURES: usize = 1 << 20;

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

    pub fn insert(&self, region: Region, writable: bool) -> Result<Arc<Entry>, Error> {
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
        let entry = Arc::new(Entry::open(
            self.control.clone(),
            index,
            key.max(1),
            region,
            writable,
            place,
        ));
        entries.by_slot[index as usize] = Some(entry.clone());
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
        let entries = self.entries.read();
        entries.by_slot.len() - entries.free.len()
    }
}
