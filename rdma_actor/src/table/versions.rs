//! Counts an exposure's versions. A version is published only when no change is under way, and none was left unfinished.

use crate::memory::Ending;

#[derive(Debug, Default, Clone, Copy, PartialEq)]
enum Contents {
    /// The last published version.
    #[default]
    Published,
    Uncommitted,
    /// The next version, once the changes under way have ended.
    Committed,
}

#[derive(Debug, Default)]
pub(super) struct Versions {
    published: u64,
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

    /// Twice the version, and odd while the memory doesn't hold it.
    pub fn word(&self) -> u64 {
        let is_stale = self.changes > 0 || self.contents != Contents::Published;
        2 * self.published + u64::from(is_stale)
    }

    pub fn begin(&mut self) {
        self.changes += 1;
    }

    pub fn end(&mut self, ending: Ending) {
        self.changes -= 1;
        self.contents = match (ending, self.contents) {
            (Ending::Untouched, contents) => contents,
            (Ending::Uncommitted, _) | (Ending::Landed, Contents::Uncommitted) => {
                Contents::Uncommitted
            }
            (Ending::Landed | Ending::Committed, _) => Contents::Committed,
        };
        if self.changes == 0 && self.contents == Contents::Committed {
            self.published += 1;
            self.contents = Contents::Published;
        }
    }
}
