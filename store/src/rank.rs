//! One rank's place among those that hold a model between them.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// Rank number `index` of `count`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rank {
    pub index: usize,
    pub count: usize,
}

impl Rank {
    /// The rank of a process that holds the whole model.
    pub const ONLY: Self = Self { index: 0, count: 1 };

    /// Fails unless there is such a rank.
    pub fn check(self) -> Result<Self> {
        let Self { index, count } = self;
        if index >= count {
            return Err(Error::Invalid(format!(
                "there is no rank {index} among {count} ranks"
            )));
        }
        Ok(self)
    }

    pub fn has_peers(self) -> bool {
        self.count > 1
    }
}

/// Names the first few of `count` ranks for which `is_here` is false, as in "ranks 1, 3 of 4".
pub(crate) fn describe_missing(count: usize, is_here: impl Fn(usize) -> bool) -> String {
    const SHOWN: usize = 16;

    let mut missing = (0..count).filter(|rank| !is_here(*rank));
    let shown: Vec<_> = missing
        .by_ref()
        .take(SHOWN)
        .map(|rank| rank.to_string())
        .collect();

    let plural = if shown.len() == 1 { "" } else { "s" };
    let more = if missing.next().is_some() {
        ", ..."
    } else {
        ""
    };
    format!("rank{plural} {}{more} of {count}", shown.join(", "))
}
