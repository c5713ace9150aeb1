//! A strided copy, as the fewest and longest runs of cells.

use std::cmp::Reverse;

use super::{Block, Grid};

#[derive(Debug, Clone, Copy)]
pub(super) struct Axis {
    pub size: usize,
    pub from: usize,
    pub to: usize,
}

/// Everything is counted in cells. It is never empty.
#[derive(Debug, Clone)]
pub(crate) struct Walk {
    pub(super) from: usize,
    pub(super) to: usize,
    /// The source's largest stride comes first.
    pub(super) axes: Vec<Axis>,
    /// The cells that are adjacent on both sides.
    pub run: usize,
}

impl Walk {
    /// Copies `block`, which is not empty and lies inside both grids.
    pub fn between(from: &Grid, to: &Grid, block: &Block) -> Self {
        let axis = |dim: usize| Axis {
            size: block.shape[dim],
            from: from.strides[dim],
            to: to.strides[dim],
        };
        Self::new(
            from.start_of(block),
            to.start_of(block),
            (0..block.shape.len()).map(axis).collect(),
        )
    }

    /// Copies `len` adjacent cells to the start of the destination.
    pub fn single(from: usize, len: usize) -> Self {
        Self {
            from,
            to: 0,
            axes: Vec::new(),
            run: len,
        }
    }

    pub(super) fn new(from: usize, to: usize, mut axes: Vec<Axis>) -> Self {
        axes.retain(|axis| axis.size > 1);
        axes.sort_by_key(|axis| Reverse(axis.from));
        axes.dedup_by(|inner, outer| {
            let continues =
                outer.from == inner.from * inner.size && outer.to == inner.to * inner.size;
            if continues {
                *outer = Axis {
                    size: outer.size * inner.size,
                    ..*inner
                };
            }
            continues
        });
        let run = axes
            .pop_if(|axis| axis.from == 1 && axis.to == 1)
            .map_or(1, |axis| axis.size);
        Self {
            from,
            to,
            axes,
            run,
        }
    }

    pub fn len(&self) -> usize {
        self.run * self.axes.iter().map(|axis| axis.size).product::<usize>()
    }

    /// All its axes, the run among them.
    pub(super) fn all_axes(&self) -> Vec<Axis> {
        self.axes
            .iter()
            .copied()
            .chain([Axis {
                size: self.run,
                from: 1,
                to: 1,
            }])
            .collect()
    }

    /// Cuts the source's outermost axis in two. There must be more than one cell.
    pub(super) fn halves(&self) -> [Self; 2] {
        let (mut first, mut second) = (self.all_axes(), self.all_axes());
        let Axis { size, from, to } = first[0];
        let half = size / 2;
        (first[0].size, second[0].size) = (half, size - half);
        [
            Self::new(self.from, self.to, first),
            Self::new(self.from + half * from, self.to + half * to, second),
        ]
    }

    /// Where each run starts, in the source and in the destination.
    pub fn runs(&self) -> impl Iterator<Item = (usize, usize)> {
        let mut counters = vec![0; self.axes.len()];
        std::iter::successors(Some((self.from, self.to)), move |&(mut from, mut to)| {
            for (axis, counter) in self.axes.iter().zip(&mut counters).rev() {
                if *counter + 1 < axis.size {
                    *counter += 1;
                    return Some((from + axis.from, to + axis.to));
                }
                (from, to) = (from - *counter * axis.from, to - *counter * axis.to);
                *counter = 0;
            }
            None
        })
    }
}
