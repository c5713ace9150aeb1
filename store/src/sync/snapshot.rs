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
    pieces: Vec<Piece>,
}

impl Camera {
    pub fn new(manifest: Arc<Manifest>) -> Self {
        Self {
            pieces: manifest.pieces(),
            manifest,
        }
    }

    /// Fills `target` from a tensor for each part. Given the snapshot of the version before, it adds deltas, and returns
    /// their lengths.
    pub fn shoot(
        &self,
        tensors: &[Tensor],
        target: &Region,
        base: Option<&Region>,
    ) -> Result<Option<Arc<[Option<u32>]>>> {
        let copy = |piece: &Piece| self.copy(&tensors[piece.part], piece, target, base);
        let deltas = in_parallel(&self.pieces, self.manifest.packed_len, copy)?;
        Ok(base.map(|_| deltas.into()))
    }

    fn copy(
        &self,
        tensor: &Tensor,
        piece: &Piece,
        target: &Region,
        base: Option<&Region>,
    ) -> Result<Option<u32>> {
        let layout = &self.manifest.parts[piece.part].layout;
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
