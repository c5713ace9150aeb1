//! Works out which bytes of which source each destination needs.

use crate::{
    Dtype,
    {
        Error,
        cast::is_castable,
        error::Result,
        geometry::{Block, Layout, Step, Walk},
    },
};

/// Cells that one destination takes from one source. Both are indices into the caller's lists.
#[derive(Debug, Clone)]
pub(crate) struct Share {
    pub source: usize,
    pub dest: usize,
    pub block: Block,
}

/// Finds a source for each cell of the destination `wanted`, preferring the earlier of `offers`.
pub(crate) fn share_out(
    key: &str,
    (dest, wanted): (usize, &Layout),
    offers: &[(usize, &Layout)],
    may_cast: bool,
) -> Result<Vec<Share>> {
    for (_, offer) in offers {
        let (theirs, ours) = (offer.dtype, wanted.dtype);
        if offer.global != wanted.global {
            let reason = format!(
                "its shape is {:?}, but the destination's is {:?}",
                offer.global, wanted.global
            );
            return Err(Error::mismatch(key, reason));
        }
        if theirs != ours && !(may_cast && is_castable(theirs) && is_castable(ours)) {
            return Err(Error::mismatch(
                key,
                format!("its dtype is {theirs}, but the destination's is {ours}"),
            ));
        }
    }
    let shares = wanted.grid.block.cover(
        offers
            .iter()
            .map(|(source, offer)| (*source, &offer.grid.block)),
    );
    let shares = shares.map_err(|gap| {
        Error::mismatch(key, format!("no rank has its part {gap}; check the shards"))
    })?;
    Ok(shares
        .into_iter()
        .map(|(source, block)| Share {
            source,
            dest,
            block,
        })
        .collect())
}

#[derive(Debug)]
pub(crate) struct Move {
    pub(super) source: usize,
    pub(super) dest: usize,
    /// The source's.
    pub(super) dtype: Dtype,
    pub(super) step: Step,
}

impl Share {
    /// The part of it that is inside `block`.
    pub fn within(&self, block: &Block) -> Option<Self> {
        Some(Self {
            block: self.block.intersect(block)?,
            ..*self
        })
    }

    /// Adds the moves that carry it out, given the layouts of its source and its destination.
    pub fn plan(&self, from: &Layout, to: &Layout, moves: &mut Vec<Move>) {
        let mut emit = |step| {
            moves.push(Move {
                source: self.source,
                dest: self.dest,
                dtype: from.dtype,
                step,
            })
        };
        Step::plan(
            Walk::between(&from.grid, &to.grid, &self.block),
            from.grid.width,
            from.dtype != to.dtype,
            &mut emit,
        );
    }
}
