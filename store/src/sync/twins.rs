//! Names that are one tensor in a subscriber, and two at the trainer.
//!
//! Tied weights come apart when they are gathered or copied on their way to the publisher, as under
//! FSDP1 or from an iterator. The subscriber may take either one only if they are equal. So before
//! a pull writes, it has the ranks compare the two in their snapshots.

use std::{collections::HashMap, sync::Arc};

use actix_mesh_runtime::in_parallel;
use actix_rdma::Region;
use parking_lot::Mutex;

use super::manifest::{Manifest, Part};
use crate::{
    error::{Error, Result},
    geometry::Block,
    tensor::Tensor,
};

/// The indices of two parts in one rank's manifest.
pub(super) type PartPair = [usize; 2];

/// What must be equal for two names to be.
pub(super) struct Twins {
    pub names: [String; 2],
    /// Each after its rank.
    pub pairs: Vec<(usize, PartPair)>,
}

impl Twins {
    /// Each of the two lists has a name's parts, by their ranks and their indices there. It fails
    /// unless each rank can compare all that it has of the second name.
    pub fn plan(
        names: [String; 2],
        [first, second]: [Vec<(usize, usize)>; 2],
        manifests: &[Arc<Manifest>],
    ) -> Result<Self> {
        let mut twins = Self {
            names,
            pairs: Vec::new(),
        };

        for (rank, index) in second {
            let parts = &manifests[rank].parts;
            let Part { layout, .. } = &parts[index];
            if parts[index].is_rounded {
                continue;
            }

            let is_comparable = |other: &&(usize, usize)| {
                other.0 == rank && {
                    let Part {
                        layout: theirs,
                        is_rounded,
                        ..
                    } = &parts[other.1];
                    !is_rounded && (theirs.dtype, &theirs.global) == (layout.dtype, &layout.global)
                }
            };
            let others = first.iter().filter(is_comparable);
            let offers = others.map(|(_, other)| (*other, &parts[*other].layout.grid.block));

            match layout.grid.block.cover(offers) {
                Ok(covered) if !manifests[rank].is_direct() => {
                    let pairs = covered.into_iter().map(|(other, _)| (rank, [other, index]));
                    twins.pairs.extend(pairs);
                }
                _ => return Err(twins.differ()),
            }
        }
        Ok(twins)
    }

    pub fn differ(&self) -> Error {
        Error::tied_only_here(&self.names[0], &self.names[1])
    }
}

/// What has been compared in one snapshot, so that many subscribers cost no more than one.
#[derive(Default)]
pub(super) struct Comparisons(Mutex<HashMap<PartPair, bool>>);

impl Comparisons {
    /// Whether two parts are equal where they overlap. It blocks meanwhile.
    pub fn are_equal(
        &self,
        pair: PartPair,
        manifest: &Manifest,
        segments: &[Region],
    ) -> Result<bool> {
        let mut known = self.0.lock();
        if let Some(are_equal) = known.get(&pair) {
            return Ok(*are_equal);
        }

        let [one, other] = pair.map(|index| manifest.parts[index].view(segments));
        let are_equal = agree(&one?, &other?)?;
        known.insert(pair, are_equal);
        Ok(are_equal)
    }
}

fn agree(one: &Tensor, other: &Tensor) -> Result<bool> {
    let agree_in = |piece: &Block| -> Result<bool> {
        match piece.intersect(&other.layout.grid.block) {
            Some(shared) => Ok(one.gather(&shared)? == other.gather(&shared)?),
            None => Ok(true),
        }
    };

    let verdicts = in_parallel(&one.pieces(), one.byte_len(), agree_in)?;
    Ok(!verdicts.contains(&false))
}
