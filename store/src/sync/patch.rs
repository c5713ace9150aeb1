//! Brings a destination from one version to the next with the publishers' deltas.

use std::sync::Arc;

use actix_rdma::Handle;

use super::{
    delta,
    manifest::{Grant, Piece},
    route::{Route, Target},
};
use crate::{
    Error,
    cast::cast,
    error::Result,
    geometry::Walk,
    transfer::{Reader, Share, Staged},
};

/// Where one piece of a snapshot meets one tensor of the destination.
pub(super) struct Patch {
    share: Share,
    piece: Piece,
    /// The piece's index at its rank.
    number: usize,
}

pub(super) fn plan(route: &Route) -> Arc<[Patch]> {
    let pieces: Vec<_> = route
        .manifests
        .iter()
        .map(|manifest| manifest.pieces())
        .collect();
    let mut patches = Vec::new();
    for share in &route.shares {
        let (rank, part) = route.sources[share.source];
        let first = pieces[rank].partition_point(|piece| piece.part < part);
        for (number, piece) in pieces[rank]
            .iter()
            .enumerate()
            .skip(first)
            .take_while(|(_, piece)| piece.part == part)
        {
            patches.extend(share.within(&piece.block).map(|share| Patch {
                share,
                piece: piece.clone(),
                number,
            }));
        }
    }
    patches.into()
}

/// The destination holds the version before that of `grants`. Pieces whose delta saves nothing are read whole.
/// Tells whether any did save.
pub(super) async fn read(
    reader: &mut Reader,
    target: &Target,
    patches: &Arc<[Patch]>,
    grants: &[Grant],
    handles: &[Handle],
) -> Result<bool> {
    let route = &target.route;
    let (mut moves, mut sparse, mut saved) = (Vec::new(), Vec::new(), false);
    for (
        index,
        Patch {
            share,
            piece,
            number,
        },
    ) in patches.iter().enumerate()
    {
        let rank = route.sources[share.source].0;
        let whole = share.block.len() * route.part(share.source).layout.grid.width;
        let len = grants[rank]
            .deltas
            .as_ref()
            .and_then(|deltas| *deltas.get(*number)?)
            .map(|len| len as usize);
        let (Some(len), Some(snapshot)) = (len.filter(|len| *len < whole), &grants[rank].snapshot)
        else {
            route.plan_share(share, &mut moves);
            continue;
        };
        saved = true;
        if len > 0 {
            let fetch = Walk::single(route.manifests[rank].delta_room(piece).start, len);
            let target = target.clone();
            let patches = patches.clone();
            let finish = Box::new(move |delta: &[u8]| patches[index].apply(&target, delta));
            sparse.push(Staged {
                source: snapshot.clone(),
                fetch,
                width: 1,
                finish,
            });
        }
    }
    reader.read(&moves, handles, &target.tensors).await?;
    reader.stage(sparse).await.map(|()| saved)
}

impl Patch {
    fn apply(&self, target: &Target, delta: &[u8]) -> Result<()> {
        let part = target.route.part(self.share.source);
        let tensor = &target.tensors[self.share.dest];
        let (piece, block, width) = (
            &self.piece.block,
            &self.share.block,
            tensor.layout.grid.width,
        );
        // A snapshot that was given up for a later version can hold anything.
        let changes = delta::decode(delta, part.layout.grid.width, piece.len());
        let changes = changes
            .ok_or_else(|| Error::mismatch(&part.names[0], "its delta is damaged; pull again"))?;
        let values = cast(changes.values.into(), part.layout.dtype, tensor.dtype());
        let (mut cells, is_whole) = (tensor.gather(block)?, piece == block);
        for (position, value) in changes.positions.into_iter().zip(values.chunks(width)) {
            if let Some(position) = if is_whole {
                Some(position)
            } else {
                piece.index_in(block, position)
            } {
                cells[position * width..][..width].copy_from_slice(value);
            }
        }
        tensor.scatter(block, &cells)
    }
}
