//! Why actors and procs end, and why procs refuse each other.

use actix_mesh_runtime::Forked;
use serde::{Deserialize, Serialize};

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
    /// The process exited with this status. Only the proc that spawned it, and its host, can know.
    #[error("its process exited with status {0}")]
    Exited(i32),
    /// This signal killed the process. Only the proc that spawned it, and its host, can know.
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

impl From<Forked> for Cause {
    fn from(_: Forked) -> Self {
        Self::Forked
    }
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
    /// The peer has declared this proc dead. The two go on under new ids if either
    /// [reconnects](crate::Proc::reconnect).
    #[error(
        "it has declared this proc dead; connect to it again, \
         and raise the liveness limit if this proc was only slow"
    )]
    Expelled,
    /// The peer lacks the plugin that serves this stream.
    #[error("it doesn't serve {0:?}; give both procs the same plugins and settings")]
    NoService(String),
}

impl Rejection {
    /// Whether a later try at the same address may get in. A proc may be replaced, or come back from
    /// a verdict, just between two handshakes.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Replaced | Self::Expelled)
    }
}
