//! The untyped core of a proc: its links and mailboxes, and the routing between them.
//!
//! A [`Node`] knows nothing of actix, or of the types of messages. A [`Proc`](crate::Proc), an
//! address and a mesh are all handles to one.

mod child;
mod deaths;
mod peers;
mod roster;
mod shutdown;
mod state;
mod tables;
mod thread;

pub use self::roster::Coordinates;
pub(crate) use self::{
    child::Child,
    shutdown::stop_when_asked,
    state::{Node, NodeSettings},
};
