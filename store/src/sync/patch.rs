//! Brings a destination from one version to the next with the publishers' deltas.
//!
//! A publisher makes a delta for each piece of its snapshot, and knows nothing of how subscribers
//! are sharded. So a subscriber reads the whole delta of each piece that meets its tensors, and
//! applies the changes that fall inside them.

use std::sync::Arc;

use actix_rdma::Handle;

use super::{
    delta,
    manifest::{Piece, VersionInfo},
    route::{Route, Source, Target},
};
use crate::{
    cast::cast,
    error::{Error, Result},
    geometry::Walk,
    transfer::{Assignment, Move, Reader, StagedRead},
};

/// What a pull left in the destination. The next version's deltas apply only if it is still there.
pub(super) struct DeltaBase {
    pub version: u64,
    /// Of the route's chunks.
    pub checksums: Arc<[u32]>,
    /// Tells the memory that it was left in from other memory.
    pub address: usize,
}

/// Where one piece of a snapshot meets one tensor of the destination.
struct Patch {
    /// The cells that are in both.
    assignment: Assignment,
    piece: Piece,
    /// The piece's index among those of its rank.
    piece_index: usize,
}

/// A route's assignments, cut at the borders of the publishers' pieces.
#[derive(Clone, Default)]
pub(super) struct Patches(Arc<[Patch]>);

impl Patches {
    /// There are none unless a publisher offers deltas.
    pub fn plan(route: &Route) -> Self {
        if !route.has_deltas() {
            return Self::default();
        }

        let manifests = route.manifests.iter();
        let pieces_by_rank: Vec<_> = manifests.map(|manifest| manifest.pieces()).collect();

        let mut patches = Vec::new();
        for assignment in &route.assignments {
            let Source { rank, part } = route.sources[assignment.source];
            let pieces = &pieces_by_rank[rank];
            let first = pieces.partition_point(|piece| piece.part < part);
            let end = pieces.partition_point(|piece| piece.part <= part);

            for (piece_index, piece) in (first..end).zip(&pieces[first..end]) {
                if let Some(assignment) = assignment.within(&piece.block) {
                    patches.push(Patch {
                        assignment,
                        piece: piece.clone(),
                        piece_index,
                    });
                }
            }
        }
        Self(patches.into())
    }

    /// Updates `target`, which holds the version before `versions`. Pieces whose delta would save
    /// nothing are read whole, from `sources`. The result tells whether any delta did save bytes.
    pub async fn read(
        &self,
        reader: &mut Reader,
        target: &Target,
        versions: &[VersionInfo],
        sources: &[Handle],
    ) -> Result<bool> {
        let route = &target.route;
        let mut whole_pieces = Vec::new();
        let mut deltas = Vec::new();
        let mut saves_bytes = false;

        for (index, patch) in self.0.iter().enumerate() {
            // A large model has a great many patches, and the thread is shared.
            tokio::task::coop::consume_budget().await;

            let rank = route.sources[patch.assignment.source].rank;
            let Some((segment, len)) = patch.useful_delta(route, &versions[rank]) else {
                route.plan_moves(&patch.assignment, &mut whole_pieces);
                continue;
            };

            saves_bytes = true;
            if len == 0 {
                continue;
            }

            let start = patch.piece.delta_bytes.start;
            let patches = self.0.clone();
            let target = target.clone();
            deltas.push(StagedRead {
                source: segment.clone(),
                fetch: Walk::single(start, len),
                width: 1,
                is_for_device: target.tensors[patch.assignment.dest]
                    .region()
                    .is_on_device(),
                finish: Box::new(move |delta| patches[index].apply(&target, &delta.to_vec()?)),
            });
        }

        reader.progress.begin(|| {
            let whole = whole_pieces.iter().map(Move::byte_len);
            whole.chain(deltas.iter().map(StagedRead::byte_len)).sum()
        });
        reader.read(&whole_pieces, sources, &target.tensors).await?;
        reader.read_staged(deltas).await?;
        Ok(saves_bytes)
    }
}

impl Patch {
    /// The segment that has this piece's delta, and the delta's length. `None` unless there is a
    /// delta, and it is shorter than the cells that are needed of the piece.
    fn useful_delta<'a>(
        &self,
        route: &Route,
        info: &'a VersionInfo,
    ) -> Option<(&'a Handle, usize)> {
        let segment = info.segments.last()?;
        let delta_len = info.delta_len(self.piece_index)?;

        let width = route.part(self.assignment.source).layout.grid.width;
        let whole_len = self.assignment.block.len() * width;
        (delta_len < whole_len).then_some((segment, delta_len))
    }

    /// Writes those of the piece's changes that fall inside this patch.
    fn apply(&self, target: &Target, delta: &[u8]) -> Result<()> {
        let part = target.route.part(self.assignment.source);
        let tensor = &target.tensors[self.assignment.dest];
        let piece = &self.piece.block;
        let block = &self.assignment.block;

        // A snapshot that was given up for a later version can hold anything.
        let Some(changes) = delta::decode(delta, part.layout.grid.width, piece.len()) else {
            let reason = "its delta is damaged; pull again";
            return Err(Error::mismatch(&part.names[0], reason));
        };
        let values = cast(changes.values.into(), part.layout.dtype, tensor.dtype());

        let width = tensor.width();
        let is_whole_piece = piece == block;
        let mut cells = tensor.gather(block)?;
        for (in_piece, value) in changes.positions.into_iter().zip(values.chunks(width)) {
            let in_block = if is_whole_piece {
                Some(in_piece)
            } else {
                piece.index_in(block, in_piece)
            };

            if let Some(position) = in_block {
                cells[position * width..][..width].copy_from_slice(value);
            }
        }
        tensor.scatter(block, &cells)
    }
}
