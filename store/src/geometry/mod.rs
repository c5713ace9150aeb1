//! Where a tensor's elements lie, and how to get from one arrangement to another. There is no I/O
//! here, and no tensor's memory.
//!
//! Copies are counted in *cells*. A cell is an element, or a byte where elements are smaller.
//!
//! | Type | What it is |
//! |---|---|
//! | [`Block`] | a box of elements or cells, in the coordinates of the whole tensor |
//! | [`Grid`] | a block of cells, with its strides in memory |
//! | [`Layout`] | a grid, with the dtype and the shape of the tensor that it is part of |
//! | [`Walk`] | a copy of a block from one grid to another, as runs of adjacent cells |
//! | [`Step`] | a walk, or part of one, done either run by run or through a staging buffer |

mod block;
mod layout;
mod step;
mod walk;

pub(crate) use self::{
    block::Block,
    layout::{Grid, Layout},
    step::{Step, Unpack},
    walk::Walk,
};
