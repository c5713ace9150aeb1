//! The lock-free protocols between an exposure's owner and peers that reach its memory without it.
//!
//! This file depends on nothing else in the crate, so that the model checker can compile it with its own atomics.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

pub(crate) const SLOT_WORDS: usize = 8;

/// Zero once the exposure is revoked.
const KEY: usize = 0;
/// Twice the committed version; odd during an update.
const VERSION: usize = 1;
const LEN: usize = 2;
const WRITABLE: usize = 3;
/// One more than the arena's index, or zero for foreign memory.
const ARENA: usize = 4;
const OFFSET: usize = 5;

/// An atomic word.
pub(crate) trait Word {
    fn get(&self, order: Ordering) -> u64;
    fn set(&self, value: u64, order: Ordering);
    fn replace_if(&self, expected: u64, new: u64) -> bool;
    fn fence(order: Ordering);
}

impl Word for std::sync::atomic::AtomicU64 {
    #[inline]
    fn get(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline]
    fn set(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    #[inline]
    fn replace_if(&self, expected: u64, new: u64) -> bool {
        self.compare_exchange(expected, new, SeqCst, Relaxed)
            .is_ok()
    }

    #[inline]
    fn fence(order: Ordering) {
        std::sync::atomic::fence(order);
    }
}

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
    Arena { arena: usize, offset: usize },
    Address(usize),
}

/// What a slot said at one moment.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Sighting {
    pub version: u64,
    pub len: usize,
    pub writable: bool,
    pub place: Place,
}

pub(crate) struct Slot<'a, W>(pub &'a [W; SLOT_WORDS]);

impl<W: Word> Slot<'_, W> {
    /// Judges a slot's first two words, as a peer has read them.
    #[inline]
    pub fn judge([found_key, version_word]: [u64; 2], key: u64) -> Result<u64, Refusal> {
        match version_word % 2 {
            _ if found_key != key => Err(Refusal::Revoked),
            0 => Ok(version_word / 2),
            _ => Err(Refusal::Stale),
        }
    }

    pub fn open(&self, key: u64, len: usize, writable: bool, place: Place) {
        let (arena, offset) = match place {
            Place::Arena { arena, offset } => (arena + 1, offset),
            Place::Address(address) => (0, address),
        };
        // A reader that sees any of these also sees that the slot's last key is gone.
        W::fence(Release);
        for (word, value) in [
            (VERSION, 0),
            (LEN, len),
            (WRITABLE, writable.into()),
            (ARENA, arena),
            (OFFSET, offset),
        ] {
            self.0[word].set(value as u64, Relaxed);
        }
        self.0[KEY].set(key, Release);
    }

    /// True for the one call that revoked it. Whoever then sees no lease or pin knows that none will come.
    pub fn revoke(&self, key: u64) -> bool {
        let revoked = self.0[KEY].replace_if(key, 0);
        W::fence(SeqCst);
        revoked
    }

    /// Publishes a version word. Its store is ordered with the owner's writes to the memory on both sides.
    pub fn set_version_word(&self, word: u64) {
        self.0[VERSION].set(word, Release);
        W::fence(SeqCst);
    }

    /// The committed version. To be called before touching the memory, and again after reading it.
    #[inline]
    pub fn version(&self, key: u64) -> Result<u64, Refusal> {
        W::fence(Acquire);
        // The key comes last: it vouches that the version word was this exposure's.
        let version_word = self.0[VERSION].get(Acquire);
        Self::judge([self.0[KEY].get(Acquire), version_word], key)
    }

    #[inline]
    pub fn look(&self, key: u64) -> Result<Sighting, Refusal> {
        if self.0[KEY].get(Acquire) != key {
            return Err(Refusal::Revoked);
        }
        let [len, writable, arena, offset] =
            [LEN, WRITABLE, ARENA, OFFSET].map(|word| self.0[word].get(Relaxed) as usize);
        let place = arena
            .checked_sub(1)
            .map_or(Place::Address(offset), |arena| Place::Arena {
                arena,
                offset,
            });
        Ok(Sighting {
            version: self.version(key)?,
            len,
            writable: writable != 0,
            place,
        })
    }

    /// The arena that its memory is in, whether or not it is being updated. It is only a hint.
    pub fn arena(&self, key: u64) -> Option<usize> {
        (self.0[KEY].get(Acquire) == key)
            .then(|| self.0[ARENA].get(Relaxed) as usize)?
            .checked_sub(1)
    }

    /// Whether what was copied since `sighting` is all of that version.
    #[inline]
    pub fn confirm(&self, key: u64, sighting: &Sighting) -> Result<u64, Refusal> {
        self.version(key).and_then(|version| {
            if version == sighting.version {
                Ok(version)
            } else {
                Err(Refusal::Stale)
            }
        })
    }
}

/// A writer's claim on a slot, taken before it looks at the slot. Revocation waits until no lease names the slot.
pub(crate) struct Lease<'a, W: Word>(&'a W);

impl<'a, W: Word> Lease<'a, W> {
    /// `None` if all of this writer's words are in use.
    #[inline]
    pub fn take(words: &'a [W], slot: u32) -> Option<Self> {
        let word = words
            .iter()
            .find(|word| word.replace_if(0, u64::from(slot) + 1))?;
        W::fence(SeqCst);
        Some(Self(word))
    }

    pub fn is_held(words: &[W], slot: u32) -> bool {
        words
            .iter()
            .any(|word| word.get(Acquire) == u64::from(slot) + 1)
    }
}

impl<W: Word> Drop for Lease<'_, W> {
    #[inline]
    fn drop(&mut self) {
        self.0.set(0, Release);
    }
}
