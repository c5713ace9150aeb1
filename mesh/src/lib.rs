//! Lets unmodified actix actors talk across processes and hosts.
//!
//! A [`Proc`] is one member of a mesh. It exports actors, whose messages are listed with
//! [`remote!`], and reaches others' actors through a [`RemoteAddr`], or through a
//! [`RemoteRecipient`] if it has only their messages. It can spawn a [`ProcMesh`] of further procs,
//! or join one that a cluster's launcher started, and start an [`ActorMesh`] on it.
//!
//! ```
//! use actix::prelude::*;
//! use actix_mesh::{BoxError, Place, Proc, Spawnable, remote};
//!
//! #[derive(Message, serde::Serialize, serde::Deserialize)]
//! #[rtype(result = "usize")]
//! struct Times(usize);
//!
//! struct Worker(usize);
//!
//! impl Actor for Worker {
//!     type Context = Context<Self>;
//! }
//!
//! impl Handler<Times> for Worker {
//!     type Result = usize;
//!     fn handle(&mut self, Times(factor): Times, _: &mut Context<Self>) -> usize {
//!         self.0 * factor
//!     }
//! }
//!
//! impl Spawnable for Worker {
//!     type Args = usize;
//!     async fn build(base: usize, place: Place) -> Result<Self, BoxError> {
//!         Ok(Worker(base + place.point().rank()))
//!     }
//! }
//!
//! remote!(Worker: Times);
//!
//! #[actix::main]
//! async fn main() -> Result<(), BoxError> {
//!     // In a child, this serves and never returns.
//!     let proc = Proc::builder().actor::<Worker>().start().await?;
//!     let procs = proc.spawn([("gpus", 3)]).await?;
//!     let workers = procs.spawn::<Worker>("worker", &1).await?;
//!     assert_eq!(workers.call(&Times(10)).await.transpose()?.values(), [10, 20, 30]);
//!     assert_eq!(workers.slice("gpus", 2)?.one()?.send(Times(2)).await?, 6);
//!     proc.stop().await;
//!     Ok(())
//! }
//! ```

// A module imports only from those that come after it in this list:
//
//   builder                  settles the settings, and starts a proc
//   spawn, launch            child processes; the ranks of a cluster's launcher
//   boot                     brings one proc up
//   status                   what a running mesh is doing
//   client                   recipients, which outlive their actors' procs
//   grid, plugin             meshes; what plugins need
//   connect                  handshakes that a program asks for
//   proc                     the handle to a proc
//   actor                    typed addresses, and the pump into actix
//   node                     one proc's untyped state
//   mail                     mailboxes
//   trace, link              sessions, credit and liveness
//   net                      sockets, the handshake and TLS
//   codec                    values as bytes
//   error, names, recent
//   id, limits, settings
mod actor;
mod boot;
mod builder;
mod client;
mod codec;
mod connect;
mod error;
mod grid;
mod id;
mod launch;
mod limits;
mod link;
mod mail;
mod names;
mod net;
mod node;
pub mod plugin;
mod proc;
mod recent;
mod settings;
mod spawn;
pub mod status;
mod trace;

pub use self::{
    actor::{Accepts, Ended, Port, PortReceiver, RemoteActor, RemoteAddr, RemoteMessage, Request},
    builder::ProcBuilder,
    client::{FindRecipient, RecipientRequest, RemoteRecipient},
    error::{
        BoxError, Cause, Error, Fault, JoinError, Panic, Rejection, SendError, ShapeError,
        Undelivered,
    },
    grid::{
        ActorMesh, AnyCall, Cast, Place, Point, ProcMesh, Selection, Shape, SpawnActors, Spawnable,
        ValueMesh,
    },
    id::{ActorId, ParseProcIdError, ProcId},
    limits::MAX_MESSAGE_SIZE,
    plugin::Plugin,
    proc::{Proc, ProcStats},
    settings::SettingError,
    spawn::SpawnProcs,
};

/// For [`remote!`] alone.
#[doc(hidden)]
pub mod __private {
    pub use actix::Handler;

    pub use crate::{
        actor::{Attach, Routes},
        names::{actor_name, is_unique},
    };
}

/// For `integration/fuzz` alone.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::{
        codec::fuzzing::values,
        link::fuzzing::{frames, session},
        net::{fuzzing::handshake, tls::fuzzing::tls},
    };
}
