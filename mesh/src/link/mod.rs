//! Links: reliable, flow-controlled sessions between two procs.
//!
//! A link belongs to the proc that dials it. It carries that proc's messages one way and their replies the other, so
//! two procs that dial each other at once simply have two links, and only one end ever redials.

mod credit;
mod driver;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod session;
mod state;
mod unstarted;

pub(crate) use self::{
    credit::{Credit, cost},
    driver::{Connections, drive},
    frame::MailHeader,
    state::{Body, Link, Mode, Outcome, Outgoing, Pending, Router},
};
