//! Which tensors a pull can write to.

use std::cmp::Reverse;

use crate::{
    error::{Error, Result},
    tensor::{DistinctTensors, StateDict, Tensor, name_of},
};

/// Checks that a pull can write to `tensors`.
pub(super) fn check_destination(tensors: &StateDict) -> Result<DistinctTensors> {
    if tensors.is_empty() {
        return Err(Error::no_tensors("pull into"));
    }
    for (name, tensor) in tensors {
        tensor.check_destination(name_of(name))?;
    }

    let distinct = DistinctTensors::of(tensors);
    check_apart(&distinct)?;
    Ok(distinct)
}

/// Where a tensor that is not empty lies in memory.
#[derive(Clone, Copy)]
struct Extent<'a> {
    name: &'a str,
    start: usize,
    end: usize,
    /// Up to here, every byte is its own. Other tensors may well lie in its gaps.
    solid_end: usize,
    is_whole: bool,
}

impl<'a> Extent<'a> {
    fn of(key: &'a str, tensor: &Tensor) -> Self {
        let start = tensor.region().as_ptr().addr();
        let end = start + tensor.region().len();
        let has_gaps = tensor.region().len() > tensor.byte_len();

        Self {
            name: name_of(key),
            start,
            end,
            solid_end: if has_gaps { start + 1 } else { end },
            is_whole: tensor.shape() == tensor.global_shape(),
        }
    }

    /// A model may have a view of one of its tensors under another name, such as its transpose.
    fn may_be_view_of(&self, outer: &Self) -> bool {
        self.is_whole && outer.is_whole && self.name != outer.name && self.end <= outer.end
    }
}

/// Fails if one tensor would plainly be written over another, as after a slip in slicing.
fn check_apart(tensors: &DistinctTensors) -> Result<()> {
    let mut extents = Vec::new();
    for (keys, tensor) in tensors.names.iter().zip(tensors.tensors.iter()) {
        if tensor.byte_len() > 0 {
            extents.push(Extent::of(&keys[0], tensor));
        }
    }
    extents.sort_unstable_by_key(|extent| (extent.start, Reverse(extent.end)));

    let mut furthest: Option<Extent> = None;
    for next in extents {
        if let Some(outer) = furthest
            && next.start < outer.solid_end
            && !next.may_be_view_of(&outer)
        {
            let reason = format!(
                "part of it is in the same memory as part of {:?}; check how they were sliced, or \
                 leave one out",
                outer.name
            );
            return Err(Error::mismatch(next.name, reason));
        }

        if furthest.is_none_or(|outer| outer.solid_end < next.solid_end) {
            furthest = Some(next);
        }
    }
    Ok(())
}
