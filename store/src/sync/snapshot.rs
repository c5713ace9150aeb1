//! Copies a trainer's tensors into one exposed buffer, and finds what changed since the last copy.

use std::{borrow::Cow, sync::Arc};

use actix_mesh_runtime::in_parallel;
use actix_rdma::{Exposure, Region};

use super::{
    delta,
    manifest::{DeltaLens, Manifest, Piece},
};
use crate::{cast::cast, error::Result, tensor::Tensor};

/// The memory of one version. It is reused for later versions, so its pages stay warm and its
/// registrations stay made.
pub(super) type Snapshot = Exposure<Region>;

/// Writes snapshots that are laid out as one manifest says.
pub(super) struct SnapshotWriter {
    pub manifest: Arc<Manifest>,
    pieces: Vec<Piece>,
}

impl SnapshotWriter {
    pub fn new(manifest: Manifest) -> Self {
        Self {
            pieces: manifest.pieces(),
            manifest: Arc::new(manifest),
        }
    }

    /// Fills `snapshot` from a tensor for each part, and blocks meanwhile.
    ///
    /// Given `base`, the snapshot of the version before, it adds deltas and returns their lengths.
    pub fn write(
        &self,
        tensors: &[Tensor],
        snapshot: &Region,
        base: Option<&Region>,
    ) -> Result<Option<DeltaLens>> {
        let delta_lens = in_parallel(&self.pieces, self.manifest.packed_len, |piece| {
            self.write_piece(&tensors[piece.part], piece, snapshot, base)
        })?;
        Ok(base.is_some().then(|| delta_lens.into()))
    }

    /// Gives the length of the piece's delta, if it has written one.
    fn write_piece(
        &self,
        tensor: &Tensor,
        piece: &Piece,
        snapshot: &Region,
        base: Option<&Region>,
    ) -> Result<Option<u32>> {
        let dtype = self.manifest.parts[piece.part].layout.dtype;
        let dest = snapshot.slice(piece.bytes.clone())?;

        // With nothing to convert or compare, the bytes need not pass through a buffer.
        if base.is_none()
            && tensor.dtype() == dtype
            && let Some(source) = tensor.packed_region(&piece.block)
        {
            dest.stream_from(&source)?;
            return Ok(None);
        }

        let gathered = tensor.gather(&piece.block)?;
        let new = cast(Cow::Owned(gathered), tensor.dtype(), dtype);
        dest.write_at(0, &new)?;

        match base {
            Some(base) => self.write_delta(piece, &new, snapshot, base),
            None => Ok(None),
        }
    }

    /// Writes how `new` differs from the piece in `base`. `None` if that doesn't fit in its place.
    fn write_delta(
        &self,
        piece: &Piece,
        new: &[u8],
        snapshot: &Region,
        base: &Region,
    ) -> Result<Option<u32>> {
        let old = base.slice(piece.bytes.clone())?.to_vec()?;
        let width = self.manifest.parts[piece.part].layout.grid.width;
        let place = self.manifest.delta_range(piece);

        let mut delta = Vec::new();
        if !delta::encode(&old, new, width, place.len(), &mut delta) {
            return Ok(None);
        }

        snapshot.write_at(place.start, &delta)?;
        Ok(Some(delta.len() as u32))
    }
}
