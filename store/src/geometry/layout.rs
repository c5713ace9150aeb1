//! What a tensor is, which part of it is here, and how that part lies in memory.

use std::{
    hash::{Hash, Hasher},
    ops::Range,
};

use serde::{Deserialize, Serialize};

use super::Block;
use crate::Dtype;

/// A block of cells in memory. A cell is an element, or a byte where elements are smaller than that.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Grid {
    /// A cell's size in bytes.
    pub width: usize,
    pub block: Block,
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

    /// The bytes from the first cell to the end of the last.
    pub fn span(&self) -> Option<usize> {
        if self.block.len() == 0 {
            return Some(0);
        }
        let mut dims = self.block.shape.iter().zip(&self.strides);
        let cells = dims.try_fold(1usize, |span, (size, stride)| {
            span.checked_add((size - 1).checked_mul(*stride)?)
        })?;
        cells.checked_mul(self.width)
    }

    /// True unless the strides show that each cell has memory of its own.
    pub fn may_overlap(&self) -> bool {
        let dims = self
            .strides
            .iter()
            .zip(&self.block.shape)
            .filter(|(_, size)| **size > 1);
        let mut dims: Vec<_> = dims.collect();
        dims.sort_unstable();
        let nested = |span, (stride, size): (&usize, &usize)| {
            (*stride >= span).then(|| span + stride * (size - 1))
        };
        self.block.len() > 0 && dims.into_iter().try_fold(1, nested).is_none()
    }
}

/// Errors are reasons, to which callers add the tensor's name.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Layout {
    pub dtype: Dtype,
    /// The shape of the whole tensor.
    pub global: Vec<usize>,
    /// The elements that are here.
    pub block: Block,
    pub grid: Grid,
    pub tag: u8,
}

impl Layout {
    /// A whole tensor, in row-major order.
    pub fn whole(dtype: Dtype, shape: &[usize]) -> Result<Self, String> {
        Self::packed(dtype, shape, Block::whole(shape))
    }

    /// A part of a tensor, in row-major order.
    pub fn packed(dtype: Dtype, global: &[usize], block: Block) -> Result<Self, String> {
        if global
            .iter()
            .try_fold(dtype.bitsize(), |bits, size| {
                bits.checked_mul(*size.max(&1))
            })
            .is_none()
        {
            return Err(format!("the shape {global:?} is too large to address"));
        }
        let Block { offset, shape } = &block;
        let fits = |dim: usize| {
            offset[dim]
                .checked_add(shape[dim])
                .is_some_and(|end| end <= global[dim])
        };
        if offset.len() != global.len()
            || shape.len() != global.len()
            || !(0..global.len()).all(fits)
        {
            return Err(format!(
                "a part of shape {shape:?} at {offset:?} is not inside the shape {global:?}"
            ));
        }
        let grid = match dtype.bitsize() {
            bits if bits % 8 == 0 => Grid::packed(bits / 8, block.clone()),
            bits => Grid::packed(
                1,
                in_bytes(bits, global, &block).ok_or_else(|| splits_bytes(dtype, &block))?,
            ),
        };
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
        if self.dtype.bitsize().is_multiple_of(8) {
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
        if placed.grid.strides.len() == self.grid.strides.len() {
            placed.grid.strides.clone_from(&self.grid.strides);
        }
        Ok(Self {
            tag: self.tag,
            ..placed
        })
    }

    /// A packed part of this part. `ranges` count from this part's corner, and those left out keep everything.
    /// An end of `usize::MAX` is the dimension's end.
    pub fn slice(&self, ranges: &[Range<usize>]) -> Result<Self, String> {
        let (mut block, mut ranges) = (self.block.clone(), ranges.to_vec());
        let open_ended = ranges
            .iter_mut()
            .zip(&block.shape)
            .filter(|(range, _)| range.end == usize::MAX);
        open_ended.for_each(|(range, size)| range.end = *size);
        let inside =
            |(range, size): (&Range<usize>, &usize)| range.start <= range.end && range.end <= *size;
        if ranges.len() > block.shape.len() || !ranges.iter().zip(&block.shape).all(inside) {
            return Err(format!(
                "the slice {ranges:?} is not inside the shape {:?}",
                block.shape
            ));
        }
        for (dim, range) in ranges.iter().enumerate() {
            block.offset[dim] += range.start;
            block.shape[dim] = range.len();
        }
        Ok(Self {
            tag: self.tag,
            ..Self::packed(self.dtype, &self.global, block)?
        })
    }

    /// The same elements in row-major order, as `dtype`, which is this dtype or one that it can be cast to.
    pub fn repacked(&self, dtype: Dtype) -> Self {
        let grid = Grid::packed(dtype.bitsize().div_ceil(8), self.grid.block.clone());
        Self {
            dtype,
            grid,
            ..self.clone()
        }
    }
}

impl Hash for Layout {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.dtype as u32, &self.global, &self.block, &self.grid).hash(state);
    }
}

/// Rows of small elements become rows of bytes. If rows end inside bytes, only the whole tensor has an address.
fn in_bytes(bits: usize, global: &[usize], block: &Block) -> Option<Block> {
    let bytes = |elements: usize| {
        (elements * bits)
            .is_multiple_of(8)
            .then_some(elements * bits / 8)
    };
    if bytes(*global.last()?).is_none() {
        return Some(Block::whole(&[bytes(block.len())?]))
            .filter(|_| block.shape == global || block.len() == 0);
    }
    let (mut block, last) = (block.clone(), global.len() - 1);
    (block.offset[last], block.shape[last]) =
        (bytes(block.offset[last])?, bytes(block.shape[last])?);
    Some(block)
}

fn splits_bytes(dtype: Dtype, block: &Block) -> String {
    format!(
        "{dtype} elements are smaller than a byte, and the part {block} doesn't start and end on whole bytes"
    )
}
