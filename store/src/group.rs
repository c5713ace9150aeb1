//! One rank's place among those that hold a model between them.

use serde::{Deserialize, Serialize};

use crate::{Error, error::Result};

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Seat {
    pub rank: usize,
    pub ranks: usize,
}

impl Seat {
    pub const ALONE: Self = Self { rank: 0, ranks: 1 };

    pub fn check(self) -> Result<Self> {
        match self.rank < self.ranks {
            true => Ok(self),
            false => Err(Error::Invalid(format!(
                "there is no rank {} among {} ranks",
                self.rank, self.ranks
            ))),
        }
    }
}

/// Names the first few of `ranks` for which `is_here` is false.
pub(crate) fn absent(ranks: usize, is_here: impl Fn(usize) -> bool) -> String {
    const SHOWN: usize = 16;
    let mut missing = (0..ranks).filter(|rank| !is_here(*rank));
    let shown: Vec<_> = missing
        .by_ref()
        .take(SHOWN)
        .map(|rank| rank.to_string())
        .collect();
    let (plural, more) = (
        if shown.len() == 1 { "" } else { "s" },
        missing.next().map_or("", |_| ", ..."),
    );
    format!("rank{plural} {}{more} of {ranks}", shown.join(", "))
}
