//! What one rank publishes, and where its bytes are.

use std::{ops::Range, sync::Arc};

use actix_rdma::Handle;
use serde::{Deserialize, Serialize};

use crate::{
    error::Result,
    geometry::{Block, Layout},
    tensor::PIECE,
    worker::fresh_id,
};

/// A piece whose delta is larger than this fraction of it is sent whole.
const DELTA_DIVISOR: usize = 4;

/// It stays the same from version to version for as long as the tensors' names and layouts do.
#[derive(Serialize, Deserialize)]
pub(super) struct Manifest {
    pub id: u64,
    pub parts: Vec<Part>,
    /// In direct mode, each part's own memory.
    pub live: Option<Vec<Handle>>,
    /// The bytes of all parts in a snapshot. Its deltas lie after them.
    pub packed_len: usize,
    pub deltas: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Part {
    /// More than one if tensors are tied.
    pub names: Vec<String>,
    pub layout: Layout,
    /// Where it is in a snapshot.
    pub bytes: Range<usize>,
}

/// The unit in which snapshots are copied and compared.
#[derive(Clone)]
pub(super) struct Piece {
    pub part: usize,
    pub block: Block,
    /// Where it is in a snapshot.
    pub bytes: Range<usize>,
}

/// One version at one rank.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Grant {
    pub version: u64,
    /// The id of its manifest.
    pub manifest: u64,
    pub attachment: Arc<[u8]>,
    pub snapshot: Option<Handle>,
    /// For each piece, the length of its delta from the version before, if it has one.
    pub deltas: Option<Arc<[Option<u32>]>>,
}

impl Grant {
    pub fn of(manifest: &Manifest) -> Self {
        Self {
            manifest: manifest.id,
            ..Self::default()
        }
    }
}

impl Manifest {
    pub fn new(
        names: &[Vec<String>],
        layouts: Vec<Layout>,
        live: Option<Vec<Handle>>,
        deltas: bool,
    ) -> Self {
        let mut parts = Vec::new();
        let mut packed_len = 0usize;
        for (names, layout) in names.iter().zip(layouts) {
            let start = packed_len.next_multiple_of(64);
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
            live,
            packed_len,
            deltas,
        }
    }

    pub fn describes(&self, names: &[Vec<String>], layouts: &[Layout]) -> bool {
        let own = self.parts.iter().map(|part| (&part.names, &part.layout));
        own.eq(names.iter().zip(layouts))
    }

    /// The memory that one snapshot takes at most.
    pub fn snapshot_len(&self) -> usize {
        self.packed_len
            + if self.deltas {
                self.packed_len / DELTA_DIVISOR
            } else {
                0
            }
    }

    /// In the order of the parts.
    pub fn pieces(&self) -> Vec<Piece> {
        let mut pieces = Vec::new();
        for (part, Part { layout, bytes, .. }) in self.parts.iter().enumerate() {
            let (width, mut end) = (layout.grid.width, bytes.start);
            for block in layout.grid.block.split(PIECE / width) {
                let start = end;
                end += block.len() * width;
                pieces.push(Piece {
                    part,
                    block,
                    bytes: start..end,
                });
            }
        }
        pieces
    }

    /// The room in a snapshot for the delta of `piece`.
    pub fn delta_room(&self, piece: &Piece) -> Range<usize> {
        let start = self.packed_len + piece.bytes.start / DELTA_DIVISOR;
        start..start + piece.bytes.len() / DELTA_DIVISOR
    }

    /// Adds a handle to each part as `grant` has it.
    pub fn locate(&self, grant: &Grant, handles: &mut Vec<Handle>) -> Result<()> {
        handles.extend(self.live.iter().flatten().cloned());
        if let Some(snapshot) = &grant.snapshot {
            for part in &self.parts {
                handles.push(snapshot.slice(part.bytes.clone())?);
            }
        }
        Ok(())
    }
}
