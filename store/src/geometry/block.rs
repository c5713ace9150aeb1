//! Boxes of elements, in the coordinates of the whole tensor.

use std::{fmt, ops::Range};

use serde::{Deserialize, Serialize};

/// A box of elements. Both fields have an entry for each dimension.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Block {
    pub offset: Vec<usize>,
    pub shape: Vec<usize>,
}

impl Block {
    pub fn whole(shape: &[usize]) -> Self {
        Self {
            offset: vec![0; shape.len()],
            shape: shape.to_vec(),
        }
    }

    /// How many elements it has.
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    fn dims(&self) -> Range<usize> {
        0..self.shape.len()
    }

    /// The coordinates that it spans in one dimension.
    pub fn range(&self, dim: usize) -> Range<usize> {
        self.offset[dim]..self.offset[dim] + self.shape[dim]
    }

    fn set_range(&mut self, dim: usize, range: Range<usize>) {
        self.offset[dim] = range.start;
        self.shape[dim] = range.len();
    }

    fn with_range(&self, dim: usize, range: Range<usize>) -> Self {
        let mut part = self.clone();
        part.set_range(dim, range);
        part
    }

    /// The elements that are in both, if there are any.
    pub fn intersect(&self, other: &Self) -> Option<Self> {
        let shared = self.dims().map(|dim| {
            let ours = self.range(dim);
            let theirs = other.range(dim);
            ours.start.max(theirs.start)..ours.end.min(theirs.end)
        });

        // Most pairs don't meet, and those take no allocation.
        if shared.clone().any(|range| range.is_empty()) {
            return None;
        }

        let (offset, shape) = shared.map(|range| (range.start, range.len())).unzip();
        Some(Self { offset, shape })
    }

    /// Adds to `rest` what remains without `hole`, which lies inside this block.
    fn subtract(mut self, hole: &Self, rest: &mut Vec<Self>) {
        // In each dimension, cut off the slabs on both sides of the hole, and go on with the
        // middle.
        for dim in self.dims() {
            let outer = self.range(dim);
            let inner = hole.range(dim);

            for slab in [outer.start..inner.start, inner.end..outer.end] {
                if !slab.is_empty() {
                    rest.push(self.with_range(dim, slab));
                }
            }
            self.set_range(dim, inner);
        }
    }

    /// Divides this block among `offers`, giving each element to the first that has it. Each part
    /// comes with its offer's label. The error is a block that none has.
    pub fn cover<'a, T: Copy>(
        &self,
        offers: impl IntoIterator<Item = (T, &'a Self)>,
    ) -> Result<Vec<(T, Self)>, Self> {
        let mut parts = Vec::new();
        let mut missing = Vec::new();
        if !self.is_empty() {
            missing.push(self.clone());
        }

        for (label, offer) in offers {
            for gap in std::mem::take(&mut missing) {
                match gap.intersect(offer) {
                    Some(part) => {
                        gap.subtract(&part, &mut missing);
                        parts.push((label, part));
                    }
                    None => missing.push(gap),
                }
            }
        }

        match missing.pop() {
            Some(gap) => Err(gap),
            None => Ok(parts),
        }
    }

    /// Cuts it into pieces of at most `limit` elements that follow each other in row-major order.
    pub fn split(&self, limit: usize) -> Vec<Self> {
        let len = self.len();
        if len == 0 {
            return Vec::new();
        }

        // Cut across the outermost dimension that can be cut.
        let dim = match self.shape.iter().position(|size| *size > 1) {
            Some(dim) if len > limit => dim,
            _ => return vec![self.clone()],
        };
        let row_len = len / self.shape[dim];
        let rows_per_piece = (limit / row_len).max(1);

        let rows = self.range(dim);
        let mut pieces = Vec::new();
        for start in rows.clone().step_by(rows_per_piece) {
            let end = rows.end.min(start + rows_per_piece);
            // A single row may still be too long.
            pieces.extend(self.with_range(dim, start..end).split(limit));
        }
        pieces
    }

    /// Cuts it into a grid. `cuts` has ascending coordinates for each dimension, of which those
    /// that are not inside the block are ignored.
    pub fn cut_at(&self, cuts: &[Vec<usize>]) -> Vec<Self> {
        if self.is_empty() {
            return Vec::new();
        }

        let mut cells = vec![self.clone()];
        for (dim, cuts) in cuts.iter().enumerate() {
            let Range { start, end } = self.range(dim);
            let inside = cuts
                .iter()
                .copied()
                .filter(|cut| start < *cut && *cut < end);
            let borders: Vec<_> = [start].into_iter().chain(inside).chain([end]).collect();

            for cell in std::mem::take(&mut cells) {
                let slabs = borders.windows(2);
                cells.extend(slabs.map(|ends| cell.with_range(dim, ends[0]..ends[1])));
            }
        }
        cells
    }

    /// Where this block's element number `index` is in `inner`, with both counted in row-major
    /// order. `None` if it is outside `inner`.
    pub fn index_in(&self, inner: &Self, mut index: usize) -> Option<usize> {
        let mut position = 0;
        let mut stride = 1;

        for dim in self.dims().rev() {
            let coordinate = self.offset[dim] + index % self.shape[dim];
            index /= self.shape[dim];
            if !inner.range(dim).contains(&coordinate) {
                return None;
            }

            position += (coordinate - inner.offset[dim]) * stride;
            stride *= inner.shape[dim];
        }
        Some(position)
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranges = self.dims().map(|dim| self.range(dim));
        f.debug_list().entries(ranges).finish()
    }
}
