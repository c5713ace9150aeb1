//! What a running mesh is doing: its procs, their actors, and where those are stuck.
//!
//! [`Proc::status`](crate::Proc::status) and [`Proc::status_of`](crate::Proc::status_of) start at
//! one proc, and go on to the procs that it has spawned and to its launcher's other ranks. Each is
//! asked on a stream of its own, and answers on its I/O thread. So busy actors delay no answer, the
//! asking leaves no link behind, and a proc that doesn't answer is not declared dead for it.
//!
//! [`LocalProc`] finds the procs that run on this host, and lets their user in.
//!
//! ```
//! use actix_mesh::{Proc, status::ProcState};
//!
//! # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
//! let proc = Proc::builder().start().await?;
//! proc.spawn([("gpus", 2)]).await?;
//!
//! let procs = proc.status().await?;
//! assert_eq!(procs[2].coordinates.to_string(), "gpus=1");
//! assert!(procs.iter().all(|proc| proc.state == ProcState::Up));
//! # proc.stop().await; Ok(()) }
//! ```

mod answer;
mod card;
mod inspector;
mod process;
mod protocol;
mod types;
mod walk;

pub(crate) use self::{answer::serve, card::publish};
pub use self::{
    card::LocalProc,
    inspector::Inspector,
    types::{ActorStatus, Call, Frame, ProcState, ProcStatus, Stack, Stacks},
    walk::GetStatus,
};
pub use crate::node::Coordinates;
