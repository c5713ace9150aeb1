//! Mailboxes: where messages wait, untyped, between a link or a local sender and whoever takes
//! them.
//!
//! A proc's [`Mailboxes`] hold one [`Inbox`] for each name. Its *consumer* is an actor's pump or a
//! port's receiver. Every message carries its [`Origin`], which is the way back for its reply, its
//! failure and its credit.

mod batch;
mod inbox;
mod interface;
mod origin;
mod reports;
mod table;

pub(crate) use self::{
    batch::Batch,
    inbox::{Inbox, Mail, Next},
    interface::{
        ActorType, DESCRIBE, Description, Interface, LOOKUP, Listed, RustTypes, STOP, WATCH,
    },
    origin::Origin,
    table::Mailboxes,
};
