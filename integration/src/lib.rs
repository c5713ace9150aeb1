//! What the multi-process tests and the benchmark share: an actor that owns memory on request, and a rig around it.
#![allow(missing_docs)]

pub mod data;
pub mod owner;
pub mod process;
pub mod rig;
