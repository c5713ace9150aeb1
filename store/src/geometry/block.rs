//! Boxes of elements, in the coordinates of the whole tensor.

use std::fmt;

use serde::{Deserialize, Serialize};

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

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    fn end(&self, dim: usize) -> usize {
        self.offset[dim] + self.shape[dim]
    }

    fn narrowed(&self, dim: usize, start: usize, end: usize) -> Self {
        let mut part = self.clone();
        (part.offset[dim], part.shape[dim]) = (start, end - start);
        part
    }

    /// The elements that are in both, if there are any.
    pub fn intersect(&self, other: &Self) -> Option<Self> {
        let dims = 0..self.shape.len();
        let bounds = dims.map(|dim| {
            (
                self.offset[dim].max(other.offset[dim]),
                self.end(dim).min(other.end(dim)),
            )
        });
        if bounds.clone().any(|(start, end)| start >= end) {
            return None;
        }
        let (offset, shape) = bounds.map(|(start, end)| (start, end - start)).unzip();
        Some(Self { offset, shape })
    }

    /// Adds to `rest` what remains without `hole`, which lies inside this block.
    fn subtract(mut self, hole: &Self, rest: &mut Vec<Self>) {
        for dim in 0..self.shape.len() {
            for (start, end) in [
                (self.offset[dim], hole.offset[dim]),
                (hole.end(dim), self.end(dim)),
            ] {
                if start < end {
                    rest.push(self.narrowed(dim, start, end));
                }
            }
            (self.offset[dim], self.shape[dim]) = (hole.offset[dim], hole.shape[dim]);
        }
    }

    /// Shares this block out among `offers`, each element to the first that has it. The error is a block that none has.
    pub fn cover<'a, T: Copy>(
        &self,
        offers: impl IntoIterator<Item = (T, &'a Self)>,
    ) -> Result<Vec<(T, Self)>, Self> {
        let mut missing = if self.len() == 0 {
            vec![]
        } else {
            vec![self.clone()]
        };
        let mut shares = Vec::new();
        for (owner, offer) in offers {
            for gap in std::mem::take(&mut missing) {
                match gap.intersect(offer) {
                    Some(share) => {
                        gap.subtract(&share, &mut missing);
                        shares.push((owner, share));
                    }
                    None => missing.push(gap),
                }
            }
        }
        missing.pop().map_or(Ok(shares), Err)
    }

    /// Cuts it into pieces of at most `limit` elements that follow each other in row-major order.
    pub fn split(&self, limit: usize) -> Vec<Self> {
        let len = self.len();
        let Some(dim) = self
            .shape
            .iter()
            .position(|size| *size > 1)
            .filter(|_| len > limit)
        else {
            return if len == 0 { vec![] } else { vec![self.clone()] };
        };
        let step = (limit / (len / self.shape[dim])).max(1);
        let starts = (self.offset[dim]..self.end(dim)).step_by(step);
        starts
            .flat_map(|start| {
                self.narrowed(dim, start, self.end(dim).min(start + step))
                    .split(limit)
            })
            .collect()
    }

    /// Where this block's element number `index` is in `inner`, with both counted in row-major order.
    pub fn index_in(&self, inner: &Self, mut index: usize) -> Option<usize> {
        let (mut position, mut stride) = (0, 1);
        for dim in (0..self.shape.len()).rev() {
            let coordinate =
                (self.offset[dim] + index % self.shape[dim]).checked_sub(inner.offset[dim])?;
            if coordinate >= inner.shape[dim] {
                return None;
            }
            position += coordinate * stride;
            stride *= inner.shape[dim];
            index /= self.shape[dim];
        }
        Some(position)
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries((0..self.shape.len()).map(|dim| self.offset[dim]..self.end(dim)))
            .finish()
    }
}
