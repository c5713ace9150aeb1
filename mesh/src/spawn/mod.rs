//! Child processes.
//!
//! In the proc that spawns, which is the *owner*, a [monitor] task looks after each child. A child
//! gets its settings, secret included, on a socket, its [lifeline]. When that closes it shuts down,
//! and if its owner dies the kernel kills it. However it ends, its [warden] then ends the processes
//! that it started.

mod catch;
mod child;
mod lifeline;
mod monitor;
mod output;
mod owner;
mod signals;
mod warden;

pub use self::owner::SpawnProcs;
pub(crate) use self::{child::serve_if_child, signals::stop_on_signals};
