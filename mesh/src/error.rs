//! What can go wrong, and why things end.

use std::{borrow::Cow, fmt, io, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    ActorId, ProcId,
    limits::{MAX_MESSAGE_SIZE, MAX_NAME},
    settings::SettingError,
};

/// Any error, as an actor's constructor or a plugin returns it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why an actor or a proc is no longer there.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The actor stopped.
    #[error("it stopped")]
    Stopped,
    /// The actor panicked.
    #[error("it {0}")]
    Panicked(Panic),
    /// The proc shut down in good order.
    #[error("its proc shut down")]
    ShutDown,
    /// The process exited with this status. Only the proc that spawned it can know.
    #[error("its process exited with status {0}")]
    Exited(i32),
    /// This signal killed the process. Only the proc that spawned it can know.
    #[error("its process was killed by signal {0}")]
    Killed(i32),
    /// The proc is not at its address, or was silent for the liveness limit.
    #[error("its proc is unreachable: {0}")]
    Unreachable(String),
    /// The proc would not let this one in.
    #[error("{0}")]
    Rejected(Rejection),
    /// The *sending* proc has stopped.
    #[error("the local proc has stopped; keep the Proc alive for as long as it is used")]
    LocalStop,
    /// The sender is a forked copy of a proc's process.
    #[error("this process is a fork, and a proc doesn't survive fork; start a new one here")]
    Forked,
}

/// A panic's message and place.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("panicked at {location}: {message}")]
#[non_exhaustive]
pub struct Panic {
    /// What was given to `panic!`.
    pub message: String,
    /// File, line and column.
    pub location: String,
}

/// Why two procs can't connect, however often they try.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Rejection {
    /// They hold different secrets.
    #[error("the secrets differ; give every proc the same ACTIX_MESH_SECRET")]
    WrongSecret,
    /// They speak different versions of the protocol.
    #[error(
        "it speaks protocol version {theirs} and this proc version {ours}; run one release on both"
    )]
    #[non_exhaustive]
    Version {
        /// This proc's version.
        ours: u16,
        /// The peer's.
        theirs: u16,
    },
    /// One needs TLS, and the other has turned it off.
    #[error(
        "one of the two procs needs TLS, and the other has it off; set ACTIX_MESH_TLS alike on both"
    )]
    Tls,
    /// Something else listens there.
    #[error("what listens there is not an actix-mesh proc; check the address")]
    NotAProc,
    /// Another run of a proc has the address now.
    #[error("another proc has its address now; look the new one up")]
    Replaced,
    /// The peer has declared this proc dead, which is final.
    #[error(
        "it has declared this proc dead; restart this proc, and raise the liveness limit if it was only slow"
    )]
    Expelled,
    /// The peer lacks the plugin that serves this stream.
    #[error("it doesn't serve {0:?}; give both procs the same plugins and settings")]
    NoService(String),
}

/// Why a message got no reply.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// No actor has that name on the proc.
    #[error("no actor has that name; export or spawn it first")]
    NoSuchActor,
    /// The actor doesn't take that message.
    #[error(
        "the actor takes no message of that name; list it in the actor's remote!, under the sender's name for it"
    )]
    NoHandler,
    /// The actor is not of the type that its address has.
    #[error(
        "the actor is a {found}, and not {}; check its name, or if the type was only moved or renamed, write remote!(Type as {found:?}: ...)",
        .expected.as_ref().map_or_else(|| "of its address's type".to_owned(), |name| format!("a {name}"))
    )]
    #[non_exhaustive]
    WrongActor {
        /// The name of the actor's type.
        found: String,
        /// The name of the address's type, if that is known and is another.
        expected: Option<String>,
    },
    /// The actor or its proc is gone.
    #[error("{0}")]
    Ended(Cause),
    /// The handler of this very message panicked.
    #[error("its handler {0}")]
    Panicked(Panic),
    /// An async handler was dropped before it gave its result, or a port before it was closed.
    #[error("its handler, or its port, was dropped before it finished")]
    NoReply,
    /// The deadline passed.
    #[error("the deadline of {0:?} passed; the actor is busy or its proc is stalled")]
    Timeout(Duration),
    /// The actor is too far behind for a send that can't wait.
    #[error("the actor is too far behind; use post or send, which wait for room")]
    Full,
    /// The message or its reply is over [`MAX_MESSAGE_SIZE`].
    #[error("it is over the limit of {} MiB; put large data in a buffer and send its handle", MAX_MESSAGE_SIZE >> 20)]
    TooLarge,
    /// The message or its reply could not be serialized or read back, as when two builds define its type differently.
    #[error("{0}")]
    Encoding(String),
}

impl Fault {
    pub(crate) fn wrong_actor(found: &str, expected: Option<&str>) -> Self {
        let expected = expected.filter(|expected| *expected != found);
        Self::WrongActor {
            found: found.to_owned(),
            expected: expected.map(|name| name[..name.floor_char_boundary(MAX_NAME)].to_owned()),
        }
    }
}

/// A fault, and whether the handler may have run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub fault: Fault,
    pub may_have_run: bool,
    /// What the receiver can add, for people to read.
    pub note: Option<Box<str>>,
}

impl Failure {
    pub fn new(fault: Fault, may_have_run: bool) -> Self {
        Self {
            fault,
            may_have_run,
            note: None,
        }
    }

    pub fn undelivered(fault: Fault) -> Self {
        Self::new(fault, false)
    }

    pub fn unknown(fault: Fault) -> Self {
        Self::new(fault, true)
    }
}

/// A message that failed: to whom, why, and whether it may have been handled all the same.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SendError(Box<(ActorId, Cow<'static, str>, Failure)>);

impl SendError {
    pub(crate) fn new(
        actor: ActorId,
        message: impl Into<Cow<'static, str>>,
        failure: Failure,
    ) -> Self {
        Self(Box::new((actor, message.into(), failure)))
    }

    /// The actor that the message was for.
    pub fn actor(&self) -> &ActorId {
        &self.0.0
    }

    /// What went wrong.
    pub fn fault(&self) -> &Fault {
        &self.0.2.fault
    }

    /// True if the handler has not run and never will, so that sending again is safe. Otherwise the outcome is unknown.
    pub fn is_undelivered(&self) -> bool {
        !self.0.2.may_have_run
    }
}

impl fmt::Display for SendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcome = if self.is_undelivered() {
            "not delivered"
        } else {
            "outcome unknown"
        };
        write!(
            f,
            "{} to {}: {outcome}: {}",
            self.0.1.escape_debug(),
            self.actor(),
            self.fault()
        )?;
        match &self.0.2.note {
            Some(note) => write!(f, " ({note})"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for SendError {}

/// A report of one-way messages that failed. See [`Proc::undelivered`](crate::Proc::undelivered).
#[derive(Debug, Clone, actix::Message)]
#[rtype(result = "()")]
#[non_exhaustive]
pub struct Undelivered {
    /// What they failed with.
    pub error: SendError,
    /// How many failed alike.
    pub count: u64,
}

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
        "no launcher found; start the program with torchrun, mpirun or srun, or set RANK and WORLD_SIZE"
    )]
    NoLauncher,
    /// Two procs claim one rank.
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
    #[error("{} never arrived at the rendezvous; see their output, or raise the start timeout", rank_list(.0))]
    Missing(Vec<usize>),
    /// A rank belongs to another job, or counts the ranks differently.
    #[error("{0}; give each job its own ACTIX_MESH_RENDEZVOUS")]
    Mismatch(String),
    /// Rank 0 could not be reached.
    #[error(
        "rank 0 never answered at {address} ({reason}); check that it runs, and ACTIX_MESH_RENDEZVOUS"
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
    let shown = ranks
        .iter()
        .take(SHOWN)
        .map(usize::to_string)
        .collect::<Vec<_>>()
        .join(", ");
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
        "refusing to listen on {0} without a secret; set ACTIX_MESH_SECRET to the same random text on every host"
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
    /// An actor could not be built.
    #[error("actor {actor} didn't start: {reason}")]
    #[non_exhaustive]
    Actor {
        /// The actor.
        actor: ActorId,
        /// Why not.
        reason: String,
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
    pub(crate) fn io(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |error| Self::Io {
            action: action.into(),
            error,
        }
    }
}
