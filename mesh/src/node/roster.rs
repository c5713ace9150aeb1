//! Which other procs belong to this proc's job, and which of them have died.
//!
//! Nothing here decides how a message travels. It lets a warning and a status name a proc as its
//! user knows it.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt,
};

use serde::{Deserialize, Serialize};

use crate::{Cause, ProcId};

/// The children whose deaths are remembered.
const REMEMBERED_DEATHS: usize = 256;

/// A proc's place in the mesh that it was spawned in, or among a launcher's ranks. It prints as
/// `hosts=0, gpus=1`, and is empty for any other proc.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Coordinates(Vec<(String, usize)>);

impl Coordinates {
    /// Each dimension's name and coordinate.
    pub fn iter(&self) -> impl Iterator<Item = (&str, usize)> {
        self.0.iter().map(|(name, index)| (name.as_str(), *index))
    }

    /// Whether the proc has no such place.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<'a> FromIterator<(&'a str, usize)> for Coordinates {
    fn from_iter<I: IntoIterator<Item = (&'a str, usize)>>(pairs: I) -> Self {
        let pairs = pairs.into_iter();
        Self(pairs.map(|(name, at)| (name.to_owned(), at)).collect())
    }
}

impl fmt::Display for Coordinates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = self.iter();
        let pairs = pairs.map(|(name, index)| format!("{}={index}", name.escape_debug()));
        f.write_str(&Vec::from_iter(pairs).join(", "))
    }
}

/// A child that ended without being asked to, or had to be killed.
#[derive(Clone)]
pub(crate) struct DeadChild {
    pub id: ProcId,
    pub pid: Option<u32>,
    pub coordinates: Coordinates,
    pub cause: Cause,
}

#[derive(Default)]
pub(crate) struct Roster {
    /// A launcher's ranks. On rank 0, those that have arrived so far.
    ranks: BTreeMap<usize, ProcId>,
    /// The name and size of each dimension of their mesh. Empty until all have arrived.
    dimensions: Vec<(String, usize)>,
    /// Oldest first.
    dead_children: VecDeque<DeadChild>,
}

impl Roster {
    pub fn set_rank(&mut self, rank: usize, proc: ProcId) {
        self.ranks.insert(rank, proc);
    }

    pub fn set_world<'a>(
        &mut self,
        dimensions: impl Iterator<Item = (&'a str, usize)>,
        ranks: &[ProcId],
    ) {
        self.dimensions = Vec::from_iter(dimensions.map(|(name, size)| (name.to_owned(), size)));
        self.ranks = ranks.iter().copied().enumerate().collect();
    }

    pub fn ranks(&self) -> impl Iterator<Item = (usize, ProcId)> {
        self.ranks.iter().map(|(rank, proc)| (*rank, *proc))
    }

    pub fn rank_of(&self, proc: ProcId) -> Option<usize> {
        let found = self.ranks().find(|(_, other)| other.is_same_proc(proc));
        found.map(|(rank, _)| rank)
    }

    pub fn coordinates_of(&self, rank: usize) -> Coordinates {
        if self.dimensions.is_empty() {
            return Coordinates::from_iter([("ranks", rank)]);
        }

        // The last dimension changes fastest.
        let mut coordinates = self.dimensions.clone();
        let mut rest = rank;
        for (_, number) in coordinates.iter_mut().rev() {
            let size = *number;
            *number = rest % size;
            rest /= size;
        }
        Coordinates(coordinates)
    }

    pub(super) fn add_dead_child(&mut self, child: DeadChild) {
        if self.dead_children.len() == REMEMBERED_DEATHS {
            self.dead_children.pop_front();
        }
        self.dead_children.push_back(child);
    }

    pub fn dead_children(&self) -> impl Iterator<Item = &DeadChild> {
        self.dead_children.iter()
    }
}
