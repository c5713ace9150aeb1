//! Mailboxes: where messages wait, untyped, between a link or a local sender and whoever takes them.

mod batch;
mod inbox;
mod interface;
mod origin;
mod table;

pub(crate) use self::{
    batch::Batch,
    inbox::{Inbox, LOOKUP, Mail, Next, STOP, WATCH},
    interface::{ActorType, Interface},
    origin::{Origin, Reports},
    table::Mailboxes,
};
