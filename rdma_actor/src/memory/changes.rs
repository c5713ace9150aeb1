//! Tells read-only exposures when this process changes their memory, so that no change passes for a version.
//!
//! Regions are clones and slices of one allocation, and any of them may be written at any time. So the allocation lists
//! its exposures, and each write is a [`Change`] of those that it overlaps. They are stale from before its first byte
//! until its [`Ending`] says otherwise.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, OnceLock, Weak},
};

use parking_lot::{Mutex, RwLock};

use super::Region;

/// What a change has left in the memory.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    /// It wrote nothing.
    Untouched,
    /// Only a commit can tell that the bytes are whole again.
    Uncommitted,
    /// A read has landed. That is a version by itself, unless it leaves part of an uncommitted change in place.
    Landed,
    /// The bytes are the next version.
    Committed,
}

/// An exposure that has versions.
pub(crate) trait Versioned: Send + Sync {
    fn key(&self) -> u64;
    fn begin_change(&self);
    fn end_change(&self, ending: Ending);
    /// Whether a thread of this process is copying from it.
    fn is_pinned(&self) -> bool;
}

#[derive(Default)]
struct Listing {
    /// By start and key: where each ends.
    exposures: BTreeMap<(usize, u64), (usize, Weak<dyn Versioned>)>,
    longest: usize,
}

/// The versioned exposures of one allocation. Most allocations never have any, and pay one load for a write.
#[derive(Default)]
pub(super) struct Exposures {
    listing: OnceLock<Box<Mutex<Listing>>>,
    /// Shared by the long copies into the allocation, so that no exposure begins in the middle of one.
    pub copying: RwLock<()>,
}

struct Overlap {
    exposure: Arc<dyn Versioned>,
    is_covered: bool,
}

impl Region {
    fn range_in_whole(&self) -> Range<usize> {
        self.offset_in_whole()..self.offset_in_whole() + self.len()
    }

    /// From now on, changes to this region's bytes are changes of `exposure`.
    pub(crate) fn list_exposure(&self, exposure: &Arc<impl Versioned + 'static>) {
        let range = self.range_in_whole();
        let _between_copies = self.exposures().copying.write();
        let mut listing = self.exposures().listing.get_or_init(Box::default).lock();
        listing.longest = listing.longest.max(range.len());
        listing.exposures.insert(
            (range.start, exposure.key()),
            (range.end, Arc::downgrade(exposure) as _),
        );
    }

    pub(crate) fn unlist_exposure(&self, key: u64) {
        if let Some(listing) = self.exposures().listing.get() {
            let start = self.offset_in_whole();
            listing.lock().exposures.remove(&(start, key));
        }
    }

    /// False if no part of the allocation has ever had versions.
    #[inline]
    pub(crate) fn may_have_versions(&self) -> bool {
        self.exposures().listing.get().is_some()
    }

    fn overlaps(&self) -> Vec<Overlap> {
        let Some(listing) = self.exposures().listing.get() else {
            return Vec::new();
        };
        let listing = listing.lock();
        let range = self.range_in_whole();
        let candidates = (range.start.saturating_sub(listing.longest), 0)..(range.end, 0);

        let mut overlaps = Vec::new();
        for (&(start, _), (end, exposure)) in listing.exposures.range(candidates) {
            if start.max(range.start) < range.end.min(*end)
                && let Some(exposure) = exposure.upgrade()
            {
                let is_covered = range.start <= start && *end <= range.end;
                overlaps.push(Overlap {
                    exposure,
                    is_covered,
                });
            }
        }
        overlaps
    }
}

/// A change to a region that is under way. Its exposures stay stale until [`end`](Self::end) is called.
#[derive(Default)]
#[must_use]
pub(crate) struct Change(Vec<Overlap>);

impl Change {
    /// Begins a change that may be made as soon as this returns. The exposure with the key `source` is being read into
    /// the region, so it hears of the change only at the end.
    #[inline]
    pub fn begin(region: &Region, source: Option<u64>) -> Self {
        if !region.may_have_versions() {
            return Self::default();
        }
        let mut overlaps = region.overlaps();
        overlaps.retain(|overlap| Some(overlap.exposure.key()) != source);
        for overlap in &overlaps {
            overlap.exposure.begin_change();
        }
        for overlap in &overlaps {
            // A pin lasts for one copy, and no new one can be had.
            while overlap.exposure.is_pinned() {
                std::thread::yield_now();
            }
        }
        Self(overlaps)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `region` is the one that it began with.
    #[inline]
    pub fn end(self, region: &Region, ending: Ending) {
        if region.may_have_versions() {
            self.tell(region, ending);
        }
    }

    fn tell(self, region: &Region, ending: Ending) {
        let mut told = self.0;
        let known: rustc_hash::FxHashSet<_> =
            told.iter().map(|overlap| overlap.exposure.key()).collect();
        for late in region.overlaps() {
            if !known.contains(&late.exposure.key()) {
                late.exposure.begin_change();
                told.push(late);
            }
        }

        for overlap in told {
            let is_replaced = ending == Ending::Landed && overlap.is_covered;
            overlap.exposure.end_change(if is_replaced {
                Ending::Committed
            } else {
                ending
            });
        }
    }
}
