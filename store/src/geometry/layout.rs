//! What a tensor is, which part of it is here, and how that part lies in memory.

use std::{
    hash::{Hash, Hasher},
    ops::Range,
};

use actix_mesh_dtype::Dtype;
use serde::{Deserialize, Serialize};

use super::block::Block;

/// A block of cells in memory. A cell is an element, or a byte where elements are smaller than
/// that.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Grid {
    /// A cell's size in bytes.
    pub width: usize,
    pub block: Block,
    /// For each dimension, how many cells apart its neighbours are.
    pub strides: Vec<usize>,
}

impl Grid {
    /// Row-major, with no gaps.
    pub fn packed(width: usize, block: Block) -> Self {
        let mut strides = vec![1; block.shape.len()];
        for dim in (1..strides.len()).rev() {
            strides[dim - 1] = strides[dim] * block.shape[dim].max(1);
        }

        Self {
            width,
            block,
            strides,
        }
    }

    /// How many cells into the memory `inner` starts.
    pub fn start_of(&self, inner: &Block) -> usize {
        (0..self.strides.len())
            .map(|dim| (inner.offset[dim] - self.block.offset[dim]) * self.strides[dim])
            .sum()
    }

    /// The bytes that its cells take, without gaps.
    pub fn byte_len(&self) -> usize {
        self.block.len() * self.width
    }

    /// The bytes from the first cell to the end of the last. `None` if that overflows.
    pub fn span(&self) -> Option<usize> {
        if self.block.is_empty() {
            return Some(0);
        }

        let mut cells = 1usize;
        for (size, stride) in self.block.shape.iter().zip(&self.strides) {
            let reach = (size - 1).checked_mul(*stride)?;
            cells = cells.checked_add(reach)?;
        }
        cells.checked_mul(self.width)
    }

    /// True unless the strides show that each cell has memory of its own.
    pub fn may_overlap(&self) -> bool {
        if self.block.is_empty() {
            return false;
        }

        let mut dims: Vec<_> = self.strides.iter().zip(&self.block.shape).collect();
        dims.retain(|(_, size)| **size > 1);
        dims.sort_unstable();

        // From the smallest stride up, each must step over all that the smaller ones span.
        let mut span = 1;
        for (stride, size) in dims {
            if *stride < span {
                return true;
            }
            span += stride * (size - 1);
        }
        false
    }
}

/// All that there is to know of a tensor or a shard, except where its memory is.
///
/// The errors of its methods are reasons, to which callers add the tensor's name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Layout {
    pub dtype: Dtype,
    /// The shape of the whole tensor.
    pub global: Vec<usize>,
    /// The elements that are here.
    pub block: Block,
    /// The cells that hold them. Its block differs only if elements are smaller than a byte.
    pub grid: Grid,
    /// The user's own number, which means nothing to the store.
    pub tag: u8,
}

impl Layout {
    /// A whole tensor, in row-major order.
    pub fn whole(dtype: Dtype, shape: &[usize]) -> Result<Self, String> {
        Self::packed(dtype, shape, Block::whole(shape))
    }

    /// A part of a tensor, in row-major order.
    pub fn packed(dtype: Dtype, global: &[usize], block: Block) -> Result<Self, String> {
        check_addressable(dtype, global)?;
        check_inside(&block, global)?;

        let cells = if has_whole_bytes(dtype) {
            block.clone()
        } else {
            in_bytes(dtype, global, &block).ok_or_else(|| {
                format!(
                    "{dtype} elements are smaller than a byte, and the part {block} doesn't start \
                     and end on whole bytes"
                )
            })?
        };
        let grid = Grid::packed(dtype.size(), cells);

        Ok(Self {
            dtype,
            global: global.to_vec(),
            block,
            grid,
            tag: 0,
        })
    }

    /// The same elements, `strides` elements apart.
    pub fn strided(mut self, strides: &[usize]) -> Result<Self, String> {
        let shape = &self.block.shape;
        if strides.len() != shape.len() {
            return Err(format!(
                "the strides {strides:?} don't fit the shape {shape:?}"
            ));
        }

        if has_whole_bytes(self.dtype) {
            self.grid.strides = strides.to_vec();
        } else if strides != Grid::packed(1, self.block.clone()).strides {
            return Err(format!(
                "{} elements are smaller than a byte, so they must be contiguous",
                self.dtype
            ));
        }
        Ok(self)
    }

    /// The same memory, as a part of another tensor.
    pub fn placed(&self, global: &[usize], offset: &[usize]) -> Result<Self, String> {
        let block = Block {
            offset: offset.to_vec(),
            shape: self.block.shape.clone(),
        };
        let mut placed = Self::packed(self.dtype, global, block)?;
        placed.tag = self.tag;

        // Small elements may be counted as one row of bytes in only one of the two.
        if placed.grid.strides.len() == self.grid.strides.len() {
            placed.grid.strides.clone_from(&self.grid.strides);
        }
        Ok(placed)
    }

    /// A packed part of this part. `ranges` count from this part's corner, and those left out keep
    /// everything. An end of `usize::MAX` is the dimension's end.
    pub fn slice(&self, ranges: &[Range<usize>]) -> Result<Self, String> {
        let shape = &self.block.shape;

        let mut ranges = ranges.to_vec();
        for (range, size) in ranges.iter_mut().zip(shape) {
            if range.end == usize::MAX {
                range.end = *size;
            }
        }

        let is_inside =
            |(range, size): (&Range<usize>, &usize)| range.start <= range.end && range.end <= *size;
        if ranges.len() > shape.len() || !ranges.iter().zip(shape).all(is_inside) {
            return Err(format!(
                "the slice {ranges:?} is not inside the shape {shape:?}"
            ));
        }

        let mut block = self.block.clone();
        for (dim, range) in ranges.iter().enumerate() {
            block.offset[dim] += range.start;
            block.shape[dim] = range.len();
        }

        Ok(Self {
            tag: self.tag,
            ..Self::packed(self.dtype, &self.global, block)?
        })
    }

    /// The room that it takes among packed tensors. Each starts on a cache line, which also suits
    /// every element type.
    pub fn padded_len(&self) -> usize {
        self.grid.byte_len().next_multiple_of(64)
    }

    /// Some of its elements, in row-major order. They must not be smaller than a byte.
    pub fn packed_part(&self, block: Block) -> Self {
        Self {
            grid: Grid::packed(self.grid.width, block.clone()),
            block,
            ..self.clone()
        }
    }

    /// The same elements in row-major order, as `dtype`, which is this dtype or one that it can be
    /// cast to.
    pub fn repacked(&self, dtype: Dtype) -> Self {
        let grid = Grid::packed(dtype.size(), self.grid.block.clone());
        Self {
            dtype,
            grid,
            ..self.clone()
        }
    }
}

/// The tag is left out, so that subscribers whose tensors differ only by it can relay to each
/// other.
impl Hash for Layout {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.dtype as u32, &self.global, &self.block, &self.grid).hash(state);
    }
}

fn has_whole_bytes(dtype: Dtype) -> bool {
    dtype.bitsize().is_multiple_of(8)
}

/// Fails unless the tensor's bits can be counted. After that, no product of its sizes overflows.
fn check_addressable(dtype: Dtype, global: &[usize]) -> Result<(), String> {
    let mut bits = dtype.bitsize();
    for &size in global {
        bits = bits
            .checked_mul(size.max(1))
            .ok_or_else(|| format!("the shape {global:?} is too large to address"))?;
    }
    Ok(())
}

fn check_inside(block: &Block, global: &[usize]) -> Result<(), String> {
    let Block { offset, shape } = block;
    let has_same_dims = offset.len() == global.len() && shape.len() == global.len();
    let fits = |dim: usize| {
        let end = offset[dim].checked_add(shape[dim]);
        end.is_some_and(|end| end <= global[dim])
    };

    if !has_same_dims || !(0..global.len()).all(fits) {
        return Err(format!(
            "a part of shape {shape:?} at {offset:?} is not inside the shape {global:?}"
        ));
    }
    Ok(())
}

/// The bytes that hold a block of elements which are smaller than a byte. `None` if the block
/// starts or ends inside a byte.
fn in_bytes(dtype: Dtype, global: &[usize], block: &Block) -> Option<Block> {
    let to_bytes = |elements: usize| {
        let bits = elements * dtype.bitsize();
        bits.is_multiple_of(8).then_some(bits / 8)
    };
    let last = global.len().checked_sub(1)?;

    // If rows end inside bytes, only the whole tensor has an address: it is one row of bytes.
    if to_bytes(global[last]).is_none() {
        if block.shape != global && !block.is_empty() {
            return None;
        }
        return Some(Block::whole(&[to_bytes(block.len())?]));
    }

    // Otherwise each row of elements is a row of bytes.
    let mut bytes = block.clone();
    bytes.offset[last] = to_bytes(block.offset[last])?;
    bytes.shape[last] = to_bytes(block.shape[last])?;
    Some(bytes)
}
