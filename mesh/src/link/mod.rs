//! Links: reliable, flow-controlled sessions between two procs.
//!
//! A link belongs to the proc that dials it. It carries that proc's messages one way and their replies the other, so
//! two procs that dial each other at once simply have two links, and only one end ever redials.

mod driver;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod lanes;
mod session;
mod state;
mod unstarted;

pub(crate) use self::{
    driver::{Connections, drive},
    frame::Label,
    lanes::{Credit, cost},
    state::{Body, Letter, Link, Mode, Outcome, Pending, Router},
};
