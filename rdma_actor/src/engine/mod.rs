//! Runs transfers. Here alone are transports chosen, retried and failed over, and deadlines kept.
//!
//! The engine names no transport. It asks each one what it can do, through the traits in
//! [`crate::transport`].
//!
//! # The way of one read or write
//!
//! 1. A small op on memory that is mapped here is done within the call (`start`, `run_now`).
//! 2. Any other is started as a [`Running`] op, with one `Group` for each owner (`start`, `run`).
//! 3. Each group waits for the work on its memory's streams, and then offers its ops to each
//!    transport in order of preference, until all have a result (`failover`).
//! 4. Device memory that a transport can't reach goes through host buffers (`staging`).
//!
//! # Invariants
//!
//! - When an op has ended, nothing touches its local memory. So a deadline or a cancel never drops
//!   a transport's future. It signals the transport, and waits for it.
//! - A write that failed never lands after a later one. It leaves a fence, and the next write to
//!   that owner waits until the owner has confirmed it (`peer`).
//! - A revoked exposure's memory is released only once no transport can reach it (`revocation`).
//!
//! Each module below imports only from those before it: `base`, `revocation`, `stage`, `lender`,
//! `service`, `peer`, `staging`, `group`, `running`, `stats`, `destinations`, `failover`, `state`,
//! `start`, `atomics`. Those up to `service` are the owner's side.

mod atomics;
mod base;
mod destinations;
mod device_copies;
mod failover;
mod group;
mod lender;
mod mapped;
mod peer;
mod revocation;
mod running;
mod service;
mod stage;
mod staging;
mod start;
mod state;
mod stats;
mod timing;

pub use self::{
    device_copies::DeviceCopies,
    group::Completion,
    mapped::Mapped,
    stats::{Stats, TransportStats},
};
pub(crate) use self::{
    group::{Group, Outcomes},
    running::Running,
    service::SERVICE,
    state::Engine,
};
