//! Brings remote shards into local tensors: plan once, then read as often as needed.
//!
//! Gets, puts and pulls all move their bytes in the same three steps:
//!
//! 1. [`assign_sources`] finds which source has each cell of a destination. That gives
//!    [`Assignment`]s, each a block of cells with its source and its destination.
//! 2. [`Assignment::plan`] turns one into [`Move`]s, which are in terms of memory.
//! 3. A [`Reader`] carries moves out as one-sided reads.
//!
//! The first two need only layouts, so their result serves any memory that is laid out alike.

mod batches;
mod plan;
mod reader;
mod to_device;
mod traffic;

pub(crate) use self::{
    plan::{Assignment, Move, assign_sources},
    reader::{Reader, Spilled, StagedRead},
    traffic::Traffic,
};
