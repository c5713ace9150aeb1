//! What one rank publishes, and where its bytes are.
//!
//! A snapshot is one buffer. It has the rank's tensors, its *parts*, packed one after the other.
//! If deltas are on, room for them follows: each piece of a part has a place there that is a fixed
//! fraction of its own size, so that pieces can be written in parallel.

use std::{ops::Range, sync::Arc, time::SystemTime};

use actix_rdma::Handle;
use serde::{Deserialize, Serialize};

use crate::{
    error::Result,
    geometry::{Block, Layout},
    id::fresh_id,
    tensor::PIECE_BYTES,
};

/// A piece whose delta is larger than this fraction of it is sent whole.
const DELTA_DIVISOR: usize = 4;
/// Each part starts at a multiple of this in a snapshot.
const PART_ALIGNMENT: usize = 64;

/// The names and layouts of a rank's tensors. It stays the same from version to version for as
/// long as they do, so a subscriber fetches it only when its id changes.
#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub id: u64,
    pub parts: Vec<Part>,
    /// In direct mode, a handle to each part's own memory.
    direct_handles: Option<Vec<Handle>>,
    /// The bytes of all parts in a snapshot. Its deltas lie after them.
    pub packed_len: usize,
    pub has_deltas: bool,
}

/// One tensor, or this rank's shard of one.
#[derive(Serialize, Deserialize)]
pub(super) struct Part {
    /// More than one if tensors are tied.
    pub names: Vec<String>,
    pub layout: Layout,
    /// Where it is in a snapshot.
    pub bytes: Range<usize>,
}

/// A bounded block of one part. It is the unit in which snapshots are copied and compared.
#[derive(Clone)]
pub(super) struct Piece {
    /// The index of its part.
    pub part: usize,
    pub block: Block,
    /// Where it is in a snapshot.
    pub bytes: Range<usize>,
}

/// What a pull needs to know of one version at one rank, beside the manifest.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct VersionInfo {
    pub version: u64,
    /// Set by the commit.
    pub committed: Option<SystemTime>,
    pub manifest_id: u64,
    pub attachment: Arc<[u8]>,
    /// `None` in direct mode.
    pub snapshot: Option<Handle>,
    /// `None` unless the snapshot was compared with that of the version before.
    pub deltas: Option<DeltaLens>,
}

/// For each piece, the length of its delta from the version before, if it has one.
pub(super) type DeltaLens = Arc<[Option<u32>]>;

impl VersionInfo {
    pub fn delta_len(&self, piece_index: usize) -> Option<usize> {
        let lens = self.deltas.as_ref()?;
        let len = *lens.get(piece_index)?;
        len.map(|len| len as usize)
    }
}

impl Manifest {
    /// For snapshots. The layouts must be packed.
    pub fn for_snapshots(names: &[Vec<String>], layouts: Vec<Layout>, has_deltas: bool) -> Self {
        let mut parts = Vec::new();
        let mut packed_len = 0usize;
        for (names, layout) in names.iter().zip(layouts) {
            let start = packed_len.next_multiple_of(PART_ALIGNMENT);
            packed_len = start + layout.grid.byte_len();
            parts.push(Part {
                names: names.clone(),
                layout,
                bytes: start..packed_len,
            });
        }

        Self {
            id: fresh_id(),
            parts,
            direct_handles: None,
            packed_len,
            has_deltas,
        }
    }

    /// For direct mode, with a handle to each tensor.
    pub fn direct(names: &[Vec<String>], layouts: Vec<Layout>, handles: Vec<Handle>) -> Self {
        Self {
            direct_handles: Some(handles),
            ..Self::for_snapshots(names, layouts, false)
        }
    }

    pub fn is_direct(&self) -> bool {
        self.direct_handles.is_some()
    }

    /// Whether its parts have exactly these names and layouts.
    pub fn describes(&self, names: &[Vec<String>], layouts: &[Layout]) -> bool {
        let own = self.parts.iter().map(|part| (&part.names, &part.layout));
        own.eq(names.iter().zip(layouts))
    }

    /// The memory that one snapshot takes at most.
    pub fn snapshot_len(&self) -> usize {
        if self.has_deltas {
            self.packed_len + self.packed_len / DELTA_DIVISOR
        } else {
            self.packed_len
        }
    }

    /// The pieces of all its parts, in order. Publishers and subscribers get the same list.
    pub fn pieces(&self) -> Vec<Piece> {
        let mut pieces = Vec::new();

        for (index, part) in self.parts.iter().enumerate() {
            let grid = &part.layout.grid;
            let mut start = part.bytes.start;

            for block in grid.block.split(PIECE_BYTES / grid.width) {
                let end = start + block.len() * grid.width;
                pieces.push(Piece {
                    part: index,
                    block,
                    bytes: start..end,
                });
                start = end;
            }
        }
        pieces
    }

    /// The place in a snapshot for the delta of `piece`.
    pub fn delta_range(&self, piece: &Piece) -> Range<usize> {
        let start = self.packed_len + piece.bytes.start / DELTA_DIVISOR;
        start..start + piece.bytes.len() / DELTA_DIVISOR
    }

    /// Adds a handle to each part's bytes in the version that `info` is about.
    pub fn add_handles(&self, info: &VersionInfo, handles: &mut Vec<Handle>) -> Result<()> {
        if let Some(direct) = &self.direct_handles {
            handles.extend_from_slice(direct);
        }

        if let Some(snapshot) = &info.snapshot {
            for part in &self.parts {
                handles.push(snapshot.slice(part.bytes.clone())?);
            }
        }
        Ok(())
    }
}
