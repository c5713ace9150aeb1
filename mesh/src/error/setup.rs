//! Errors from starting procs and actors, and from laying them out.

use std::{io, time::Duration};

use actix_mesh_runtime::Forked;
use serde::{Deserialize, Serialize};

use super::{
    cause::{Cause, Rejection},
    send::SendError,
};
use crate::{ActorId, ProcId, SettingError};

/// Any error, as an actor's constructor or a plugin returns it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A shape, or a choice from one, that makes no sense.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{0}")]
pub struct ShapeError(pub(crate) String);

/// Why ranks could not form one mesh.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum JoinError {
    /// The environment shows no launcher.
    #[error(
        "no launcher found; start the program with torchrun, mpirun or srun, \
         or set RANK and WORLD_SIZE"
    )]
    NoLauncher,
    /// The proc is no launcher's rank.
    #[error("this proc has not joined a launcher's ranks; start it with join")]
    NotJoined,
    /// The job is over for this rank, for this reason.
    #[error("this rank is no longer in its job ({0}); restart it to join again")]
    Left(String),
    /// Two live procs claim one rank.
    #[error("rank {rank} is claimed by both {first} and {second}; give each proc its own rank")]
    #[non_exhaustive]
    DuplicateRank {
        /// The rank.
        rank: usize,
        /// The proc that came first.
        first: ProcId,
        /// The proc that came second.
        second: ProcId,
    },
    /// These ranks did not arrive by the deadline.
    #[error(
        "{} never arrived at the rendezvous; see their output, or raise the start timeout",
        rank_list(.0)
    )]
    Missing(Vec<usize>),
    /// A rank belongs to another job, or counts the ranks differently.
    #[error("{0}; give each job its own ACTIX_MESH_RENDEZVOUS")]
    Mismatch(String),
    /// Rank 0 could not be reached.
    #[error(
        "rank 0 never answered at {address} ({reason}); \
         check that it runs, and ACTIX_MESH_RENDEZVOUS"
    )]
    #[non_exhaustive]
    NoRankZero {
        /// The address tried.
        address: String,
        /// How the last try ended.
        reason: String,
    },
}

fn rank_list(ranks: &[usize]) -> String {
    const SHOWN: usize = 16;

    let shown = Vec::from_iter(ranks.iter().take(SHOWN).map(usize::to_string));
    let shown = shown.join(", ");

    match ranks.len() {
        1 => format!("rank {shown}"),
        count if count <= SHOWN => format!("ranks {shown}"),
        count => format!("ranks {shown} and {} more", count - SHOWN),
    }
}

/// An error from starting, spawning, joining or exporting.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting has a bad value.
    #[error(transparent)]
    Setting(#[from] SettingError),
    /// The proc would listen beyond loopback with no secret of the user's.
    #[error(
        "refusing to listen on {0} without a secret; \
         set ACTIX_MESH_SECRET to the same random text on every host"
    )]
    NoSecret(std::net::SocketAddr),
    /// The system refused something.
    #[error("can't {action}: {error}")]
    #[non_exhaustive]
    Io {
        /// What was tried.
        action: String,
        /// The system's answer.
        error: io::Error,
    },
    /// A proc refused this one.
    #[error("can't connect to {address}: {reason}")]
    #[non_exhaustive]
    Rejected {
        /// The address tried.
        address: String,
        /// Why.
        reason: Rejection,
    },
    /// The proc has stopped, or this process is a fork of its process.
    #[error("{0}")]
    NotRunning(Cause),
    /// A plugin failed to start.
    #[error("{0}")]
    Plugin(BoxError),
    /// An actor can't have this name.
    #[error("can't name an actor {name:?}: {reason}")]
    #[non_exhaustive]
    Name {
        /// The name asked for.
        name: String,
        /// Why not.
        reason: String,
    },
    /// A child process didn't come up.
    #[error("proc {rank} didn't start: {reason}")]
    #[non_exhaustive]
    Spawn {
        /// Its rank in the mesh being spawned.
        rank: usize,
        /// Why not.
        reason: String,
    },
    /// The host of a new proc has died, or was silent for the liveness limit.
    #[error(
        "proc {rank} didn't start: its host {host} is gone ({cause}); \
         spawn on the hosts that are left"
    )]
    #[non_exhaustive]
    HostGone {
        /// The new proc's rank in the mesh being spawned.
        rank: usize,
        /// The proc that was to start it.
        host: ProcId,
        /// How that ended.
        cause: Cause,
    },
    /// An actor could not be built.
    #[error("actor {actor} didn't start: {reason}")]
    #[non_exhaustive]
    Actor {
        /// The actor.
        actor: ActorId,
        /// Why not.
        reason: String,
    },
    /// No actor was found for a recipient in time.
    #[error(
        "found no actor {name:?} at {address} within {limit:?} ({reason}); \
         check that its program runs there and exports it, or allow more time"
    )]
    #[non_exhaustive]
    NotFound {
        /// The address tried.
        address: String,
        /// The actor's name.
        name: String,
        /// How long it was waited for.
        limit: Duration,
        /// How the last try ended.
        reason: String,
    },
    /// A recipient's message is none of its actor's, or it is in doubt which.
    #[error(
        "actor {actor} takes no message that is plainly {wanted}, but only {}; \
         if one of those is meant, give its name with .message(..)",
        .takes.join(", ")
    )]
    #[non_exhaustive]
    NoMessage {
        /// The actor.
        actor: ActorId,
        /// The client's type, or the name that it gave.
        wanted: String,
        /// The actor's messages, each with its name and its type.
        takes: Vec<String>,
    },
    /// A launcher's ranks could not meet.
    #[error(transparent)]
    Join(#[from] JoinError),
    /// A shape is wrong.
    #[error(transparent)]
    Shape(#[from] ShapeError),
    /// A message failed.
    #[error(transparent)]
    Send(#[from] SendError),
}

impl Error {
    /// For `map_err`. `action` ends the sentence "can't ...".
    pub(crate) fn io(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |error| Self::Io {
            action: action.into(),
            error,
        }
    }
}

impl From<Forked> for Error {
    fn from(forked: Forked) -> Self {
        Self::NotRunning(forked.into())
    }
}
