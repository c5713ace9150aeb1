//! Child processes.
//!
//! A child's standard input is its lifeline: a socket on which it gets its settings, secret included, and answers
//! with its id. When the lifeline closes it shuts down, and if its owner dies the kernel kills it.

mod child;
mod output;
mod owner;
mod signals;

pub use self::owner::SpawnProcs;
pub(crate) use self::{
    child::{current_command, serve_if_child},
    signals::stop_on_signals,
};
