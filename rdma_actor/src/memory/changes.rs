//! Tells read-only exposures when this process changes their memory, so that no change passes for
//! a version.
//!
//! Regions are clones and slices of one allocation, and any of them may be written at any time. So
//! the allocation lists its exposures, and each write is a [`Change`] of those that it overlaps.
//!
//! Invariants:
//!
//! - Those exposures are stale from before the change's first byte until its [`Ending`] says
//!   otherwise, and no thread of this process is still copying from them at that first byte.
//! - An exposure that is made in the middle of a change hears of it when it ends.

use std::{sync::Arc, thread};

use rustc_hash::FxHashSet;

use super::{
    listing::{Ending, Overlap, Versioned},
    region::Region,
};

impl Region {
    /// From now on, changes to this region's bytes are changes of `exposure`.
    pub(crate) fn list_exposure(&self, exposure: &Arc<impl Versioned + 'static>) {
        let weak = Arc::downgrade(exposure);
        self.listing()
            .add(self.range_in_whole(), exposure.key(), weak);
    }

    /// To be called on the region that the exposure was listed with.
    pub(crate) fn unlist_exposure(&self, key: u64) {
        self.listing().remove(self.offset_in_whole(), key);
    }

    /// False if no part of the allocation has ever had versions.
    #[inline]
    pub(crate) fn may_have_versions(&self) -> bool {
        self.listing().was_ever_used()
    }

    fn overlapping_exposures(&self) -> Vec<Overlap> {
        self.listing().overlapping(self.range_in_whole())
    }
}

/// A change to a region that is under way. Its exposures stay stale until [`end`](Self::end) is
/// called.
#[derive(Default)]
#[must_use]
pub(crate) struct Change(Vec<Overlap>);

impl Change {
    /// Begins a change that may be made as soon as this returns. The exposure with the key `source`
    /// is being read into the region, so it hears of the change only at the end.
    #[inline]
    pub fn begin(region: &Region, source: Option<u64>) -> Self {
        if !region.may_have_versions() {
            return Self::default();
        }

        let mut overlaps = region.overlapping_exposures();
        overlaps.retain(|overlap| Some(overlap.exposure.key()) != source);
        for overlap in &overlaps {
            overlap.exposure.begin_change();
        }

        // The wait is short: a pin lasts for one copy, and no new one can be had.
        for overlap in &overlaps {
            while overlap.exposure.is_pinned() {
                thread::yield_now();
            }
        }
        Self(overlaps)
    }

    /// Whether it has made no exposure stale.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `region` is the one that it began with.
    #[inline]
    pub fn end(self, region: &Region, ending: Ending) {
        if region.may_have_versions() {
            self.end_for_each_exposure(region, ending);
        }
    }

    fn end_for_each_exposure(self, region: &Region, ending: Ending) {
        let mut overlaps = self.0;

        // For the source, and for exposures that were made meanwhile, the change begins only now.
        let begun: FxHashSet<_> = overlaps.iter().map(|one| one.exposure.key()).collect();
        for late in region.overlapping_exposures() {
            if !begun.contains(&late.exposure.key()) {
                late.exposure.begin_change();
                overlaps.push(late);
            }
        }

        for overlap in overlaps {
            // A read that has replaced all of an exposure leaves nothing unfinished in it.
            if ending == Ending::Landed && overlap.is_covered {
                overlap.exposure.end_change(Ending::Committed);
            } else {
                overlap.exposure.end_change(ending);
            }
        }
    }
}
