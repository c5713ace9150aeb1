//! The binding to libibverbs, which is loaded at run time so that one binary serves hosts with and
//! without it.
//!
//! `abi` and `library` mirror the C interface. `device`, `memory` and `queue` wrap it in types that
//! free what they hold. Each of those keeps alive what it was made from, so they can be dropped in
//! any order.
//!
//! Nothing here imports the rest of the crate, because `integration/verbs-check` compiles this
//! folder on its own.
#![allow(unsafe_code)]

pub mod abi;
mod device;
mod library;
mod memory;
mod os;
mod queue;
#[cfg(test)]
pub mod recording;

pub use self::{
    device::{Device, open_devices},
    memory::{Domain, Extent, MemoryRegion},
    queue::{Chain, CompletionQueue, QueuePair, SendRequest},
};
