//! Where a tensor's elements lie, and how to get from one arrangement to another. No I/O and no memory.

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
