//! Links: reliable, flow-controlled sessions between two procs.
//!
//! A link belongs to the proc that dials it. It carries that proc's messages one way and their
//! replies the other, so two procs that dial each other at once simply have two links, and only
//! one end ever redials.
//!
//! From the bottom up:
//!
//! - [`frame`] is the wire format, and [`session`] delivers frames once and in order, over however
//!   many connections it takes.
//! - [`credit`] bounds the mail in flight to each actor, and [`unstarted`] remembers the one-way
//!   messages that would be lost if the peer died.
//! - [`state`] combines those with the calls that await replies. Nothing up to here does any I/O.
//! - [`handle`] puts that state behind a lock as the [`Link`] that any thread sends on, and
//!   [`writer`] decides which thread writes to the socket.
//! - [`driver`] is the link's task on the I/O thread. It hands each frame that it reads to
//!   [`receive`], which passes mail on to the proc.

mod credit;
mod driver;
mod frame;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod handle;
mod message;
mod receive;
mod session;
mod state;
mod unstarted;
mod writer;

pub(crate) use self::{
    credit::{Credit, cost},
    driver::{Connections, drive},
    frame::MailHeader,
    handle::Link,
    message::{Body, Mode, Outcome, Outgoing, Pending, Sent},
    receive::Router,
};
