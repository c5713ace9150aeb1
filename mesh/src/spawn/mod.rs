//! Child processes.
//!
//! In a child's parent, a [monitor] task looks after it. The child gets its settings, secret
//! included, on a socket, its [lifeline]. When that closes it shuts down, and if its parent dies the
//! kernel kills it. However it ends, its [warden] then ends the processes that it started.
//!
//! The proc that asks for a child is its [owner]. As a rule that is its parent too. Otherwise the
//! parent is a [host], which takes the owner's [order], and the owner follows the child through a
//! [remote] monitor. Such a child ends with either of the two.

mod catch;
mod child;
mod host;
mod layout;
mod lifeline;
mod monitor;
mod order;
mod output;
mod owner;
mod remote;
mod signals;
mod warden;

pub use self::owner::SpawnProcs;
pub(crate) use self::{
    child::serve_if_child, host::Hosting, output::Printing, signals::stop_on_signals,
};
