//! Slots: how a peer reads an exposure's memory with no lock, and no help from its owner.
//!
//! Each exposure has a *slot* of a few words in a file that peers map, or read through a NIC. It
//! works as a seqlock does. A reader checks the slot, copies, and checks it again. If the key or
//! the version has changed in between, it discards the copy. The owner never waits for a reader.
//!
//! Invariants:
//!
//! - The version word is odd from before an update's first byte until after its last, and it never
//!   returns to an earlier version.
//! - The key is random, is set after the slot's other words, and is cleared before the memory or
//!   the slot is reused. So a reader that still finds the key *after* it has read anything else
//!   knows that what it read was this exposure's.
//! - Only the owner writes a slot, and a slot of zeros is a revoked one.
//! - Marking a slot as stale or revoked ends with a `SeqCst` fence, which pins and leases rely on.
//!
//! This file uses nothing of the crate but `word`, so that the model checker can compile it too.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::word::Word;

pub(crate) const SLOT_WORDS: usize = 8;

/// Zero once the exposure is revoked.
const KEY: usize = 0;
/// Twice the committed version, and one more during an update.
const VERSION: usize = 1;
const LEN: usize = 2;
const WRITABLE: usize = 3;
/// One more than the arena's index, or zero for foreign memory.
const ARENA: usize = 4;
/// The offset in the arena, or the address of foreign memory.
const OFFSET: usize = 5;

/// Why an exposure turns an op down.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Refusal {
    Revoked = 1,
    Stale,
    ReadOnly,
    OutOfRange,
    Unaligned,
}

/// Where an exposure's memory is, in its owner.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Place {
    /// In one of the heap's files, which a peer can map.
    Arena { arena: usize, offset: usize },
    /// Anywhere else.
    Address(usize),
}

/// What a slot said at one moment.
#[derive(Debug, Clone, Copy)]
pub(crate) struct SlotState {
    pub version: u64,
    pub len: usize,
    pub writable: bool,
    pub place: Place,
}

pub(crate) struct Slot<'a, W>(pub &'a [W; SLOT_WORDS]);

/// The owner's side.
impl<W: Word> Slot<'_, W> {
    /// Gives a free slot to an exposure, at version 0.
    pub fn open(&self, key: u64, len: usize, writable: bool, place: Place) {
        let (arena, offset) = match place {
            Place::Arena { arena, offset } => (arena + 1, offset),
            Place::Address(address) => (0, address),
        };

        // A reader that sees any of these also sees that the slot's last key is gone.
        W::fence(Release);
        self.0[VERSION].set(0, Relaxed);
        self.0[LEN].set(len as u64, Relaxed);
        self.0[WRITABLE].set(writable.into(), Relaxed);
        self.0[ARENA].set(arena as u64, Relaxed);
        self.0[OFFSET].set(offset as u64, Relaxed);

        self.0[KEY].set(key, Release);
    }

    /// True for the one call that revoked it. Whoever then sees no lease or pin knows that none
    /// will come.
    pub fn revoke(&self, key: u64) -> bool {
        let revoked = self.0[KEY].replace_if(key, 0);
        W::fence(SeqCst);
        revoked
    }

    /// Publishes a version word. The owner's writes to the memory stay on their side of it, both
    /// those before and those after.
    pub fn set_version_word(&self, word: u64) {
        self.0[VERSION].set(word, Release);
        W::fence(SeqCst);
    }
}

/// The side of whoever holds a handle.
impl<W: Word> Slot<'_, W> {
    /// The committed version, given a slot's first two words as a peer has read them.
    #[inline]
    pub fn judge([found_key, version_word]: [u64; 2], key: u64) -> Result<u64, Refusal> {
        if found_key != key {
            Err(Refusal::Revoked)
        } else if version_word % 2 == 1 {
            Err(Refusal::Stale)
        } else {
            Ok(version_word / 2)
        }
    }

    /// The committed version. To be called before touching the memory, and again after reading it.
    #[inline]
    pub fn version(&self, key: u64) -> Result<u64, Refusal> {
        // This keeps the loads of a copy that has just been made before those below.
        W::fence(Acquire);

        // The key comes last: it vouches that the version word was this exposure's.
        let version_word = self.0[VERSION].get(Acquire);
        let found_key = self.0[KEY].get(Acquire);
        Self::judge([found_key, version_word], key)
    }

    /// The check before a copy, which also tells where the memory is.
    #[inline]
    pub fn look(&self, key: u64) -> Result<SlotState, Refusal> {
        if self.0[KEY].get(Acquire) != key {
            return Err(Refusal::Revoked);
        }

        let len = self.0[LEN].get(Relaxed) as usize;
        let writable = self.0[WRITABLE].get(Relaxed) != 0;
        let arena = self.arena_index();
        let offset = self.0[OFFSET].get(Relaxed) as usize;

        // This reads the key again, and so vouches for the words above too.
        let version = self.version(key)?;

        let place = match arena {
            Some(arena) => Place::Arena { arena, offset },
            None => Place::Address(offset),
        };
        Ok(SlotState {
            version,
            len,
            writable,
            place,
        })
    }

    /// The check after a copy. It succeeds if all that was copied is of the version in `before`.
    #[inline]
    pub fn confirm(&self, key: u64, before: &SlotState) -> Result<u64, Refusal> {
        let version = self.version(key)?;
        if version != before.version {
            return Err(Refusal::Stale);
        }
        Ok(version)
    }

    /// The arena that its memory is in, whether or not it is being updated. It is only a hint.
    pub fn arena(&self, key: u64) -> Option<usize> {
        if self.0[KEY].get(Acquire) != key {
            return None;
        }
        self.arena_index()
    }

    #[inline]
    fn arena_index(&self) -> Option<usize> {
        (self.0[ARENA].get(Relaxed) as usize).checked_sub(1)
    }
}
