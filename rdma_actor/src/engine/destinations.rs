//! Reads whose destinations are themselves exposed.
//!
//! A read that lands in memory which this proc exposes read-only changes that exposure. A whole run
//! is one such change, however many of its ops land there. So the exposure's readers see its old
//! version or its new one, and never the part of a batch that has arrived so far.

use smallvec::SmallVec;

use super::group::{Group, Outcomes};
use crate::{
    memory::{Change, Ending},
    transport::{Op, Ops},
};

/// The changes that one run makes to exposures of its local memory.
pub(super) struct DestinationChanges {
    groups: SmallVec<[Ops; 1]>,
    /// The changes that touch an exposure, each with its op's index in the run, in rising order.
    begun: Vec<(usize, Change)>,
}

impl DestinationChanges {
    pub fn begin<'a>(groups: impl Iterator<Item = &'a Group>) -> Self {
        let groups: SmallVec<[Ops; 1]> = groups.map(|group| group.ops.clone()).collect();

        let mut begun = Vec::new();
        for (index, op) in all_ops(&groups).enumerate() {
            if op.write {
                continue;
            }
            let change = Change::begin(&op.local, Some(op.remote.key));
            if !change.is_empty() {
                begun.push((index, change));
            }
        }

        Self { groups, begun }
    }

    /// Every read is ended, since its memory may have been exposed while it ran.
    pub fn end(self, outcomes: &[Outcomes]) {
        let mut begun = self.begun.into_iter().peekable();
        let mut failed = Vec::new();

        let outcomes = outcomes.iter().flatten();
        for (index, (op, outcome)) in all_ops(&self.groups).zip(outcomes).enumerate() {
            if op.write {
                continue;
            }
            let change = match begun.next_if(|(begun_at, _)| *begun_at == index) {
                Some((_, change)) => change,
                None => Change::default(),
            };
            match outcome {
                Ok(_) => change.end(&op.local, Ending::Landed),
                Err(_) => failed.push((op, change)),
            }
        }

        // These end last, so that no other op's success makes a version of what they left.
        for (op, change) in failed {
            change.end(&op.local, Ending::Uncommitted);
        }
    }
}

fn all_ops(groups: &[Ops]) -> impl Iterator<Item = &Op> {
    groups.iter().flat_map(|ops| ops.iter())
}
