//! Works out which bytes of which source each destination needs.

use actix_mesh_dtype::Dtype;

use crate::{
    cast::is_castable,
    error::{Error, Result},
    geometry::{Block, Layout, Step, Walk},
};

/// Cells that one destination takes from one source. Both are indices into the caller's lists.
#[derive(Debug, Clone)]
pub(crate) struct Assignment {
    pub source: usize,
    pub dest: usize,
    pub block: Block,
}

/// A copy from a source's memory to a destination's.
#[derive(Debug)]
pub(crate) struct Move {
    pub(super) source: usize,
    pub(super) dest: usize,
    pub(super) source_dtype: Dtype,
    /// All of it, for a GPU that has the source mapped.
    pub(super) whole: Walk,
    /// The same, for any other reader.
    pub(super) steps: Vec<Step>,
}

impl Move {
    /// What it takes of its source.
    pub fn byte_len(&self) -> usize {
        self.whole.len() * self.source_dtype.size()
    }

    pub(super) fn each_step(&self) -> impl Iterator<Item = (&Self, &Step)> {
        self.steps.iter().map(move |step| (self, step))
    }
}

/// Finds a source for each cell of the destination number `dest`, whose layout is `wanted`.
///
/// Each of `offers` is a source's index with its layout. Where several have a cell, the earliest
/// gives it. Errors call the tensor `key`.
pub(crate) fn assign_sources(
    key: &str,
    dest: usize,
    wanted: &Layout,
    offers: &[(usize, &Layout)],
    may_cast: bool,
) -> Result<Vec<Assignment>> {
    for (_, offer) in offers {
        check_compatible(key, offer, wanted, may_cast)?;
    }

    let blocks = offers
        .iter()
        .map(|(source, offer)| (*source, &offer.grid.block));
    let covered = wanted.grid.block.cover(blocks).map_err(|gap| {
        Error::mismatch(key, format!("no rank has its part {gap}; check the shards"))
    })?;

    let assign = |(source, block)| Assignment {
        source,
        dest,
        block,
    };
    Ok(covered.into_iter().map(assign).collect())
}

/// Fails unless the two are parts of one tensor, in types that are equal or may be converted.
fn check_compatible(key: &str, source: &Layout, dest: &Layout, may_cast: bool) -> Result<()> {
    if source.global != dest.global {
        let reason = format!(
            "its shape is {:?}, but the destination's is {:?}",
            source.global, dest.global
        );
        return Err(Error::mismatch(key, reason));
    }

    let converts = may_cast && is_castable(source.dtype) && is_castable(dest.dtype);
    if source.dtype != dest.dtype && !converts {
        let reason = format!(
            "its dtype is {}, but the destination's is {}",
            source.dtype, dest.dtype
        );
        return Err(Error::mismatch(key, reason));
    }
    Ok(())
}

impl Assignment {
    /// The part of it that is inside `block`.
    pub fn within(&self, block: &Block) -> Option<Self> {
        Some(Self {
            block: self.block.intersect(block)?,
            ..*self
        })
    }

    /// Adds the move that carries it out, given the layouts of its source and its destination.
    pub fn plan(&self, from: &Layout, to: &Layout, moves: &mut Vec<Move>) {
        let whole = Walk::between(&from.grid, &to.grid, &self.block);
        let converts = from.dtype != to.dtype;

        let mut steps = Vec::new();
        Step::plan(whole.clone(), from.grid.width, converts, &mut |step| {
            steps.push(step)
        });
        moves.push(Move {
            source: self.source,
            dest: self.dest,
            source_dtype: from.dtype,
            whole,
            steps,
        });
    }
}
