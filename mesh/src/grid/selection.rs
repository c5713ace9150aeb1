//! The ways to pick from one dimension of a mesh.

use std::ops::{Range, RangeFrom, RangeFull, RangeInclusive, RangeTo};

/// What to keep of a dimension: an index, a range, or a list of indices.
pub trait Selection: sealed::Indices {}

mod sealed {
    /// Other crates can't name this, and so can't implement [`Selection`](super::Selection).
    pub trait Indices {
        /// The indices to keep, in order, of a dimension of this size.
        fn indices(self, size: usize) -> impl Iterator<Item = usize>;
    }
}

macro_rules! selections {
    ($($type:ty: |$this:pat_param, $size:pat_param| $indices:expr;)*) => {$(
        impl Selection for $type {}

        impl sealed::Indices for $type {
            fn indices(self, $size: usize) -> impl Iterator<Item = usize> {
                let $this = self;
                $indices
            }
        }
    )*};
}

selections! {
    usize: |index, _| index..=index;
    Range<usize>: |range, _| range;
    RangeInclusive<usize>: |range, _| range;
    RangeFrom<usize>: |range, size| range.start..size;
    RangeTo<usize>: |range, _| 0..range.end;
    RangeFull: |_, size| 0..size;
    Vec<usize>: |list, _| list.into_iter();
}
