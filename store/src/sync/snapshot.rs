//! A version's memory, and the laying out of parts in it.
//!
//! A snapshot is a few exposed buffers, its *segments*. Tensors may come one at a time, with no
//! word of how many will follow, so a segment is added whenever the last is full. The same tensors
//! give the same segments, and those of an old version are reused. So their pages stay warm, and
//! their registrations stay made.

use std::collections::VecDeque;

use actix_rdma::{Exposure, Handle, RdmaClient, Region};

use super::manifest::Part;
use crate::{error::Result, geometry::Layout, tensor::Tensor};

/// A segment has room for up to this fraction of all that came before it, which keeps them few. It
/// is a multiple of its first tensor, since more of that size are likely, and a NIC pins what is
/// left over too.
const GROWTH_DIVISOR: usize = 8;
const MAX_GROWTH: usize = 256 << 20;
/// An old segment may be longer than is needed by this fraction.
const SLACK_DIVISOR: usize = 64;

type Segment = Exposure<Region>;

#[derive(Default)]
pub(super) struct Snapshot {
    segments: Vec<Segment>,
}

impl Snapshot {
    pub fn handles(&self) -> impl Iterator<Item = Handle> {
        self.segments.iter().map(Exposure::handle)
    }

    pub fn regions(&self) -> Vec<Region> {
        let regions = self.segments.iter().map(Exposure::region);
        regions.cloned().collect()
    }
}

/// A snapshot that is being laid out.
#[derive(Default)]
pub(super) struct SnapshotBuilder {
    pub snapshot: Snapshot,
    pub parts: Vec<Part>,
    /// The bytes that are taken in all segments, and in the last.
    pub len: usize,
    last_segment_len: usize,
    /// An old version's, in its order.
    reusable: VecDeque<Segment>,
}

impl SnapshotBuilder {
    /// Takes the memory of a version that has made way, unless it has some already.
    pub fn reuse(&mut self, old: Snapshot) {
        if self.snapshot.segments.is_empty() && self.reusable.is_empty() {
            self.reusable = old.segments.into();
        }
    }

    /// The memory that it holds.
    pub fn held_bytes(&self) -> usize {
        let reusable = self.reusable.iter().map(|segment| segment.region().len());
        self.len + reusable.sum::<usize>()
    }

    /// Sees to it that the last segment has room for `len` more bytes.
    pub async fn reserve(&mut self, rdma: &RdmaClient, len: usize) -> Result<()> {
        if let Some(last) = self.snapshot.segments.last()
            && last.region().len() - self.last_segment_len >= len
        {
            return Ok(());
        }

        let growth = (self.len / GROWTH_DIVISOR).min(MAX_GROWTH);
        let count = growth.checked_div(len).unwrap_or(0).max(1);
        self.add_segment(rdma, len * count).await
    }

    /// Adds a last segment of at least `len` bytes.
    pub async fn add_segment(&mut self, rdma: &RdmaClient, len: usize) -> Result<()> {
        let fits =
            |old: &mut Segment| (len..=len + len / SLACK_DIVISOR).contains(&old.region().len());

        let segment = match self.reusable.pop_front_if(fits) {
            Some(old) => old,
            None => {
                // Old memory is freed before any new is taken.
                self.reusable.clear();
                let exposed = rdma.expose_unversioned(rdma.alloc(len)?).await;
                exposed.map_err(|failed| failed.error)?
            }
        };

        self.snapshot.segments.push(segment);
        self.last_segment_len = 0;
        Ok(())
    }

    /// Adds a packed part in room that was reserved, and gives its memory.
    pub fn place(&mut self, names: &[String], layout: &Layout, is_rounded: bool) -> Result<Tensor> {
        let segment = self.snapshot.segments.len() - 1;
        let start = self.last_segment_len;
        self.last_segment_len += layout.padded_len();
        self.len += layout.padded_len();

        self.parts.push(Part {
            names: names.to_vec(),
            layout: layout.clone(),
            segment,
            bytes: start..start + layout.grid.byte_len(),
            is_rounded,
        });
        Tensor::over(
            self.snapshot.segments[segment].region(),
            start,
            layout.clone(),
        )
    }
}
