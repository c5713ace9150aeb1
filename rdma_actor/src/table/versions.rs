//! Counts an exposure's versions.
//!
//! Changes to its memory may overlap: updates, writes through regions, and reads that land there.
//! This counts those that are under way, and remembers what the ended ones have left behind.
//!
//! Invariant: a version is published only when no change is under way, and none was left
//! unfinished since the last commit. At all other times the exposure is stale.

use crate::memory::Ending;

/// What the changes that have ended have left in the memory.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
enum Contents {
    /// The last published version.
    #[default]
    Published,
    /// Bytes that may be half of something, until a commit says otherwise.
    Uncommitted,
    /// The next version, once the changes under way have ended.
    Committed,
}

#[derive(Debug, Default)]
pub(super) struct Versions {
    published: u64,
    /// How many changes are under way.
    changes: u32,
    contents: Contents,
}

impl Versions {
    pub fn published(&self) -> u64 {
        self.published
    }

    /// The version that the last commit has, or will have once it is published.
    pub fn committed(&self) -> u64 {
        self.published + u64::from(self.contents != Contents::Published)
    }

    /// The slot's version word: twice the version, and one more while the memory doesn't hold it.
    pub fn word(&self) -> u64 {
        let is_stale = self.changes > 0 || self.contents != Contents::Published;
        2 * self.published + u64::from(is_stale)
    }

    pub fn begin(&mut self) {
        self.changes += 1;
    }

    pub fn end(&mut self, ending: Ending) {
        self.changes -= 1;

        self.contents = match ending {
            Ending::Untouched => self.contents,
            Ending::Uncommitted => Contents::Uncommitted,
            // The read has replaced only some of the bytes, so the unfinished change still shows.
            Ending::Landed if self.contents == Contents::Uncommitted => Contents::Uncommitted,
            Ending::Landed | Ending::Committed => Contents::Committed,
        };

        if self.changes == 0 && self.contents == Contents::Committed {
            self.published += 1;
            self.contents = Contents::Published;
        }
    }
}
