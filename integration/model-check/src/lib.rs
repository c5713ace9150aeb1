//! Runs the real code of the slot, lease and pin protocols through loom's interleavings and
//! reorderings.
//!
//! Each protocol also has a model with one safeguard taken out, which must fail. That shows that
//! the others can.
#![cfg(test)]

#[path = "../../../rdma_actor/src/table/lease.rs"]
mod lease;
#[path = "../../../rdma_actor/src/table/pins.rs"]
mod pins;
#[path = "../../../rdma_actor/src/table/slot.rs"]
#[allow(dead_code, reason = "the models use only the protocols")]
mod slot;
#[path = "../../../rdma_actor/src/table/word.rs"]
mod word;

mod own_threads;
mod peers;
mod sync;
