//! Mailboxes: where messages wait, untyped, between a link or a local sender and whoever takes them.

mod arrivals;
mod inbox;
mod origin;
mod table;

pub(crate) use self::{
    arrivals::Arrivals,
    inbox::{EXISTS, Inbox, Mail, Next, STOP, WATCH},
    origin::{Origin, Reports},
    table::Mailboxes,
};
