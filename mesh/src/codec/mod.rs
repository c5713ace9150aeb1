//! Turns values into bytes and back, so that what is read is what was sent.
//!
//! A user's value travels in one of two [`Form`]s:
//!
//! - Procs of one build have the same types, so they use the *compact* form, which has no names in
//!   it.
//! - Any other two use the *described* form, which names every field, variant and scalar type. Its
//!   reader matches those against its own type, and refuses what differs.
//!
//! The sender picks the form from the receiver's id ([`build`]), with no round trip. That choice is
//! only about speed: a compact message starts with a stamp of its build and its types, so a wrong
//! guess is refused and never misread. A reply takes the form of its message.
//!
//! The mesh's own protocol, which the handshake's version covers, is plain [`binary`].

mod binary;
pub(crate) mod build;
mod compact;
mod described;
mod envelope;
mod faults;
mod form;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod payload;
mod stack;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    binary::{decode, encode},
    envelope::{Copies, Envelope, STAMP_SIZE, seal_described},
    form::Form,
    payload::{COPY_LIMIT, Payload},
};
