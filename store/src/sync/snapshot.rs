//! Copies a trainer's tensors into one exposed buffer, and finds what changed since the last copy.

use std::{borrow::Cow, sync::Arc};

use actix_rdma::{Exposure, Region};

use super::{
    delta,
    manifest::{Manifest, Piece},
};
use crate::{Tensor, cast::cast, error::Result, worker::in_parallel};

/// It is reused for later versions, so its pages stay warm and its registrations stay made.
pub(super) type Snapshot = Exposure<Region>;

pub(super) struct Camera {
    pub manifest: Arc<Manifest>,
    /// One for each part.
    tensors: Vec<Tensor>,
    pieces: Vec<Piece>,
}

impl Camera {
    pub fn new(manifest: Arc<Manifest>, tensors: Vec<Tensor>) -> Self {
        Self {
            pieces: manifest.pieces(),
            manifest,
            tensors,
        }
    }

    /// Fills `target`. Given the snapshot of the version before, it adds deltas, and returns their lengths.
    pub fn shoot(
        &self,
        target: &Region,
        base: Option<&Region>,
    ) -> Result<Option<Arc<[Option<u32>]>>> {
        let deltas = in_parallel(&self.pieces, self.manifest.packed_len, |piece| {
            self.copy(piece, target, base)
        })?;
        Ok(base.map(|_| deltas.into()))
    }

    fn copy(&self, piece: &Piece, target: &Region, base: Option<&Region>) -> Result<Option<u32>> {
        let (tensor, layout) = (
            &self.tensors[piece.part],
            &self.manifest.parts[piece.part].layout,
        );
        let place = target.slice(piece.bytes.clone())?;
        if let Some(run) = tensor
            .run_of(&piece.block)
            .filter(|_| base.is_none() && tensor.dtype() == layout.dtype)
        {
            return Ok(place.stream_from(&run).map(|()| None)?);
        }
        let new = cast(
            Cow::Owned(tensor.gather(&piece.block)?),
            tensor.dtype(),
            layout.dtype,
        );
        place.write_at(0, &new)?;
        let Some(base) = base else { return Ok(None) };
        let (old, room) = (
            base.slice(piece.bytes.clone())?.to_vec()?,
            self.manifest.delta_room(piece),
        );
        let mut delta = Vec::new();
        if !delta::encode(&old, &new, layout.grid.width, room.len(), &mut delta) {
            return Ok(None);
        }
        target.write_at(room.start, &delta)?;
        Ok(Some(delta.len() as u32))
    }
}
