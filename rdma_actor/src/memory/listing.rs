//! An allocation's list of its read-only exposures, by the bytes that each has.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, OnceLock, Weak},
};

use parking_lot::{Mutex, RwLock, RwLockReadGuard};

/// What a change has left in the memory.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    /// It wrote nothing.
    Untouched,
    /// Only a commit can tell that the bytes are whole again.
    Uncommitted,
    /// A read has landed. That is a version by itself, unless it leaves part of an uncommitted
    /// change in place.
    Landed,
    /// The bytes are the next version.
    Committed,
}

/// An exposure that has versions.
pub(crate) trait Versioned: Send + Sync {
    /// Tells it from all other exposures.
    fn key(&self) -> u64;

    /// Makes it stale, at least until the matching [`end_change`](Self::end_change).
    fn begin_change(&self);

    fn end_change(&self, ending: Ending);

    /// Whether a thread of this process is copying from it.
    fn is_pinned(&self) -> bool;
}

/// An exposure that has some bytes of a range.
pub(super) struct Overlap {
    pub exposure: Arc<dyn Versioned>,
    /// Whether all of the exposure lies within the range.
    pub is_covered: bool,
}

/// Orders exposures by where they start.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    start: usize,
    key: u64,
}

struct Listed {
    end: usize,
    /// It is weak since the exposure holds the allocation.
    exposure: Weak<dyn Versioned>,
}

#[derive(Default)]
struct Index {
    exposures: BTreeMap<Position, Listed>,
    /// No exposure is longer, which bounds how far before a range a search must begin.
    longest: usize,
}

/// The versioned exposures of one allocation. Most allocations never have any, and pay one load for
/// a write.
#[derive(Default)]
pub(super) struct Listing {
    index: OnceLock<Box<Mutex<Index>>>,
    /// Shared by the long writes to the allocation, so that no exposure begins in the middle of
    /// one.
    writing: RwLock<()>,
}

impl Listing {
    /// False if the allocation has never had an exposure with versions.
    #[inline]
    pub fn was_ever_used(&self) -> bool {
        self.index.get().is_some()
    }

    /// Makes [`add`](Self::add) wait until the guard is dropped.
    #[inline]
    pub fn hold_off_additions(&self) -> RwLockReadGuard<'_, ()> {
        self.writing.read()
    }

    pub fn add(&self, range: Range<usize>, key: u64, exposure: Weak<dyn Versioned>) {
        let position = Position {
            start: range.start,
            key,
        };
        let listed = Listed {
            end: range.end,
            exposure,
        };

        let _between_writes = self.writing.write();
        let mut index = self.index.get_or_init(Box::default).lock();
        index.longest = index.longest.max(range.len());
        index.exposures.insert(position, listed);
    }

    pub fn remove(&self, start: usize, key: u64) {
        if let Some(index) = self.index.get() {
            index.lock().exposures.remove(&Position { start, key });
        }
    }

    /// The live exposures that have at least one byte of `range`.
    pub fn overlapping(&self, range: Range<usize>) -> Vec<Overlap> {
        let Some(index) = self.index.get() else {
            return Vec::new();
        };
        let index = index.lock();

        let first_at = |start| Position { start, key: 0 };
        let earliest = range.start.saturating_sub(index.longest);
        let candidates = first_at(earliest)..first_at(range.end);

        let mut overlaps = Vec::new();
        for (Position { start, .. }, listed) in index.exposures.range(candidates) {
            let shared = range.start.max(*start)..range.end.min(listed.end);
            if !shared.is_empty()
                && let Some(exposure) = listed.exposure.upgrade()
            {
                overlaps.push(Overlap {
                    exposure,
                    is_covered: shared == (*start..listed.end),
                });
            }
        }
        overlaps
    }
}
