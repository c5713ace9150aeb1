//! Reads whose destinations are themselves exposed. A run is one change of those exposures, however many ops it has.

use smallvec::SmallVec;

use super::{Group, Outcomes};
use crate::{
    memory::{Change, Ending},
    transport::{Op, Ops},
};

pub(super) struct Landing {
    groups: SmallVec<[Ops; 1]>,
    /// With each one's place among all the reads, in rising order.
    changes: Vec<(usize, Change)>,
}

impl Landing {
    pub fn begin<'a>(groups: impl Iterator<Item = &'a Group>) -> Self {
        let groups: SmallVec<[Ops; 1]> = groups.map(|group| group.ops.clone()).collect();
        let ops = groups.iter().flat_map(|ops| ops.iter());
        let changes = ops
            .map(begin_change)
            .enumerate()
            .filter(|(_, change)| !change.is_empty())
            .collect();
        Self { groups, changes }
    }

    pub fn end(self, outcomes: &[Outcomes]) {
        let mut changes = self.changes.into_iter().peekable();
        let ops = self.groups.iter().flat_map(|ops| ops.iter());
        let mut failed = Vec::new();
        for (place, (op, outcome)) in ops.zip(outcomes.iter().flatten()).enumerate() {
            let begun = changes.next_if(|(begun_at, _)| *begun_at == place);
            let change = begun.map(|(_, change)| change).unwrap_or_default();
            match outcome {
                Ok(_) => end_change(op, change, true),
                Err(_) => failed.push((op, change)),
            }
        }
        // These end last, so that no other op's success makes a version of what they left.
        for (op, change) in failed {
            end_change(op, change, false);
        }
    }
}

#[inline]
fn begin_change(op: &Op) -> Change {
    if op.write {
        return Change::default();
    }
    Change::begin(&op.local, Some(op.remote.key))
}

#[inline]
fn end_change(op: &Op, change: Change, has_succeeded: bool) {
    if op.write {
        return;
    }
    let ending = if has_succeeded {
        Ending::Landed
    } else {
        Ending::Uncommitted
    };
    change.end(&op.local, ending);
}
