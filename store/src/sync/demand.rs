//! What a rank's subscribers take from it, and how its snapshots can suit them.
//!
//! A commit passes over every byte anyway. So that is the cheapest place to gather a subscriber's
//! columns, and to round to its type. A pull then reads a few long runs, on any transport.
//!
//! Invariants:
//!
//! - A snapshot always has all of each tensor, unrounded. So a subscriber that nobody expected gets
//!   the right values, and what is known here decides nothing but speed.
//! - Subscribers with the same layout take the same, and so have one entry between them.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use actix_mesh_dtype::Dtype;
use serde::{Deserialize, Serialize};

use crate::geometry::{Block, Layout};

/// A layout is forgotten once it has gone without a pull for both this long and this many commits.
const IDLE_TIME: Duration = Duration::from_secs(600);
const IDLE_COMMITS: u32 = 16;
/// Further layouts are served from snapshots that were not made for them.
const MAX_LAYOUTS: usize = 1024;

/// A smaller tensor is quick to read however it lies.
const SMALLEST_SUITED: usize = 64 << 10;
/// Runs of this many bytes are read at full speed.
const LONG_RUN: usize = 64 << 10;
const MAX_TILES: usize = 64;

/// A part of a tensor that a subscriber takes, and the type that it keeps it in.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Want {
    pub block: Block,
    pub dtype: Dtype,
}

/// By published name.
pub(super) type Wants = HashMap<String, Vec<Want>>;

struct Entry {
    wants: Wants,
    last_pull: Instant,
    commits_since: u32,
}

#[derive(Default)]
pub(super) struct Demand {
    by_layout: HashMap<u64, Entry>,
    /// Those of all layouts, unless they have changed since the last commit.
    merged: Option<Arc<Wants>>,
}

impl Demand {
    /// Notes a pull, and says whether its layout's wants should be sent.
    pub fn note_pull(&mut self, layout: u64) -> bool {
        let Some(entry) = self.by_layout.get_mut(&layout) else {
            return self.by_layout.len() < MAX_LAYOUTS;
        };

        entry.last_pull = Instant::now();
        entry.commits_since = 0;
        false
    }

    pub fn insert(&mut self, layout: u64, wants: Wants) {
        let entry = Entry {
            wants,
            last_pull: Instant::now(),
            commits_since: 0,
        };
        self.by_layout.insert(layout, entry);
        self.merged = None;
    }

    /// Notes a commit at the time `now`, and gives what it should suit.
    pub fn note_commit(&mut self, now: Instant) -> Arc<Wants> {
        let known = self.by_layout.len();
        self.by_layout.retain(|_, entry| {
            entry.commits_since = entry.commits_since.saturating_add(1);
            entry.commits_since <= IDLE_COMMITS || now < entry.last_pull + IDLE_TIME
        });
        if self.by_layout.len() < known {
            self.merged = None;
        }

        let merge = || {
            let mut merged = Wants::new();
            for (name, wants) in self.by_layout.values().flat_map(|entry| &entry.wants) {
                merged
                    .entry(name.clone())
                    .or_default()
                    .extend_from_slice(wants);
            }
            Arc::new(merged)
        };
        self.merged.get_or_insert_with(merge).clone()
    }
}

/// How a snapshot has one tensor.
pub(super) struct Tiles {
    /// They cover it, in its own type.
    pub exact: Vec<Layout>,
    /// Some of it again, in narrower types.
    pub rounded: Vec<Layout>,
}

impl Tiles {
    /// For a packed tensor or shard, of which subscribers have these `wants`.
    pub fn of(stored: &Layout, wants: &[&Want], may_round: bool) -> Self {
        let mut tiles = Self {
            exact: vec![stored.clone()],
            rounded: Vec::new(),
        };
        let has_small_elements = stored.block != stored.grid.block;
        if stored.grid.byte_len() < SMALLEST_SUITED || has_small_elements {
            return tiles;
        }

        // A want may be from before the tensor changed its shape.
        let mut unserved = Vec::new();
        for want in wants {
            if want.block.shape.len() == stored.global.len() {
                let block = want.block.intersect(&stored.block);
                unserved.extend(block.map(|block| (block, want.dtype)));
            }
        }

        if may_round && stored.dtype == Dtype::F32 {
            for narrow in [Dtype::BF16, Dtype::F16] {
                let served = unserved.extract_if(.., |(_, dtype)| *dtype == narrow);
                let blocks: Vec<_> = served.map(|(block, _)| block).collect();

                let mut copies = cut_for(&stored.repacked(narrow), &blocks);
                copies.retain(|tile| meets_any(&tile.block, &blocks));
                tiles.rounded.extend(copies);
            }
        }

        let blocks: Vec<_> = unserved.into_iter().map(|(block, _)| block).collect();
        tiles.exact = cut_for(stored, &blocks);
        tiles
    }
}

fn meets_any(tile: &Block, blocks: &[Block]) -> bool {
    blocks.iter().any(|block| block.intersect(tile).is_some())
}

/// Cuts `whole` so that each of the `wanted` blocks, which are inside it, is whole rows of one
/// packed tile. It stays in one piece if their runs are long anyway, or if some of them would then
/// span several tiles, which would slow those readers.
fn cut_for(whole: &Layout, wanted: &[Block]) -> Vec<Layout> {
    let uncut = vec![whole.clone()];
    let inner_dims = 1..whole.global.len();

    let has_short_runs = |block: &Block| {
        let is_cut = |dim: &usize| block.shape[*dim] < whole.block.shape[*dim];
        let run_from = |dim: usize| block.shape[dim..].iter().product::<usize>() * whole.grid.width;
        inner_dims
            .clone()
            .rfind(is_cut)
            .is_some_and(|dim| run_from(dim) < LONG_RUN)
    };
    if !wanted.iter().any(has_short_runs) {
        return uncut;
    }

    let mut cuts = vec![Vec::new(); whole.global.len()];
    let mut most_tiles = 1;
    for dim in inner_dims {
        let ranges = wanted.iter().map(|block| block.range(dim));
        let cuts = &mut cuts[dim];
        cuts.extend(ranges.clone().flat_map(|range| [range.start, range.end]));
        cuts.extend([whole.block.range(dim).start, whole.block.range(dim).end]);
        cuts.sort_unstable();
        cuts.dedup();

        most_tiles *= cuts.len() - 1;
        let is_inside_any = |cut: &usize| {
            ranges
                .clone()
                .any(|range| range.start < *cut && *cut < range.end)
        };
        if most_tiles > MAX_TILES || cuts.iter().any(is_inside_any) {
            return uncut;
        }
    }

    let tiles = whole.block.cut_at(&cuts).into_iter();
    tiles.map(|block| whole.packed_part(block)).collect()
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    /// The columns and the types of a matrix's exact tiles, and then of its rounded ones.
    fn tiles(wanted: &[(Range<usize>, Dtype)], may_round: bool) -> Vec<(Range<usize>, Dtype)> {
        let want = |(columns, dtype): &(Range<usize>, Dtype)| Want {
            block: Block {
                offset: vec![0, columns.start],
                shape: vec![256, columns.len()],
            },
            dtype: *dtype,
        };
        let wants: Vec<_> = wanted.iter().map(want).collect();

        let stored = Layout::whole(Dtype::F32, &[256, 400]).unwrap();
        let Tiles { exact, rounded } = Tiles::of(&stored, &Vec::from_iter(&wants), may_round);
        let all = exact.into_iter().chain(rounded);
        all.map(|tile| (tile.block.range(1), tile.dtype)).collect()
    }

    #[test]
    fn tiles_follow_the_readers_and_always_hold_all_of_the_original() {
        use Dtype::{BF16, F32};

        assert_eq!(tiles(&[], true), [(0..400, F32)]);
        assert_eq!(
            tiles(&[(100..200, F32)], true),
            [(0..100, F32), (100..200, F32), (200..400, F32)]
        );
        assert_eq!(
            tiles(&[(0..100, F32), (0..400, F32)], true),
            [(0..400, F32)]
        );
        assert_eq!(
            tiles(&[(0..100, BF16), (0..400, F32)], true),
            [(0..400, F32), (0..100, BF16)]
        );
        assert_eq!(
            tiles(&[(0..100, BF16)], false),
            [(0..100, F32), (100..400, F32)]
        );
    }

    #[test]
    fn a_layout_is_forgotten_only_after_both_many_commits_and_a_long_time() {
        let mut demand = Demand::default();
        assert!(demand.note_pull(7));
        demand.insert(7, Wants::from([("w".to_owned(), Vec::new())]));
        let later = Instant::now() + 2 * IDLE_TIME;

        assert!(!demand.note_commit(later).is_empty());
        assert!(!demand.note_pull(7));
        for _ in 0..2 * IDLE_COMMITS {
            assert!(!demand.note_commit(Instant::now()).is_empty());
        }

        assert!(demand.note_commit(later).is_empty());
        assert!(demand.note_pull(7));
    }
}
