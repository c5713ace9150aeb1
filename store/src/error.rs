//! What can go wrong.

use std::{fmt, ops::Deref, path::PathBuf, time::Duration};

use actix_mesh::{ActorId, Cause, SendError};
use actix_mesh_runtime::Forked;
use serde::{Deserialize, Serialize};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// An error from the store, from weight sync, or from a checkpoint. It can travel in a reply.
#[derive(Debug, Clone, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Nothing is stored or published under this key.
    #[error("there is no {:?}; {}", .0.name, .0.cure())]
    MissingKey(MissingName),
    /// What is under a key doesn't fit what was asked of it.
    #[error("{key:?}: {reason}")]
    #[non_exhaustive]
    Mismatch {
        /// The key, or the tensor's name.
        key: String,
        /// What differs.
        reason: String,
    },
    /// An argument or a setting makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// No volume has room. Nothing was changed.
    #[error(
        "no room for {key:?}: it takes {needed} bytes and no volume has more than {free} free; \
         delete keys, add a volume or raise the memory limit"
    )]
    #[non_exhaustive]
    Full {
        /// The first key that didn't fit.
        key: String,
        /// Its size in bytes.
        needed: usize,
        /// The most that any volume had free.
        free: usize,
    },
    /// The volume that held a key is gone.
    #[error("{key:?} was lost with the volume {volume}: {cause}; put it again")]
    #[non_exhaustive]
    VolumeGone {
        /// The key.
        key: String,
        /// The volume.
        volume: Box<ActorId>,
        /// How it ended.
        cause: Cause,
    },
    /// A volume could not take a value in. Nothing was changed.
    #[error("the volume {volume} can't take {key:?}: {reason}")]
    #[non_exhaustive]
    PutFailed {
        /// The first key that was meant for it.
        key: String,
        /// The volume.
        volume: Box<ActorId>,
        /// Why not.
        reason: String,
    },
    /// A put of shards has failed because of another rank. Nothing was changed.
    #[error(
        "the put of {key:?} has failed, since rank {rank} {reason}; put it again on every rank, \
         and if they are out of step, name the step in each put"
    )]
    #[non_exhaustive]
    PutAbandoned {
        /// The first key of the put.
        key: String,
        /// The rank.
        rank: usize,
        /// What became of it.
        reason: String,
    },
    /// A rank of the trainer is gone.
    #[error(
        "the publisher of rank {rank} is gone: {cause}; pull again once another has taken its \
         place"
    )]
    #[non_exhaustive]
    PublisherGone {
        /// Its rank.
        rank: usize,
        /// How it ended.
        cause: Cause,
    },
    /// The trainer, or the peers that stood in for it, went while a version was being read. A whole
    /// [`Pull`](crate::Pull) starts again by itself, and only a [`Reserved`](crate::Reserved) fails
    /// with this.
    #[error("the version's source went during the read; pull again: {0}")]
    SourceLost(Box<Error>),
    /// The publisher no longer has this version.
    #[error(
        "version {0} is no longer kept; pull the latest, or give the publisher more snapshots or \
         memory"
    )]
    VersionGone(u64),
    /// The store at an address refuses this proc, or ended during a call.
    #[error("can't use the store at {address}: {reason}")]
    #[non_exhaustive]
    Unreachable {
        /// The address.
        address: String,
        /// The cause, and the cure.
        reason: String,
    },
    /// The deadline passed.
    #[error("the deadline of {limit:?} passed while waiting for {waiting_for}")]
    #[non_exhaustive]
    Timeout {
        /// The time allowed.
        limit: Duration,
        /// What didn't happen in that time.
        waiting_for: String,
    },
    /// A pull failed, and its destination holds no single version. The next pull that succeeds
    /// mends it.
    #[error("the destination is mixed, so don't use it until a pull succeeds: {0}")]
    Mixed(Box<Error>),
    /// A checkpoint can't be read or written.
    #[error("{path:?}: {reason}")]
    #[non_exhaustive]
    File {
        /// The file or folder.
        path: PathBuf,
        /// The cause, and the cure.
        reason: String,
    },
    /// Memory could not be had, exposed or read.
    #[error(transparent)]
    Rdma(#[from] actix_rdma::Error),
    /// The controller, the feed or a publisher didn't answer.
    #[error(transparent)]
    Send(#[from] SendError),
    /// The local proc has stopped, or this process is a fork of its process.
    #[error("{0}")]
    NotRunning(Cause),
    /// An actor or a thread could not be started.
    #[error("{0}")]
    Start(String),
}

/// The name in [`Error::MissingKey`]. It prints and compares as that text.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MissingName {
    name: String,
    nearest: Vec<String>,
}

impl MissingName {
    pub(crate) fn near(name: &str, nearest: Vec<String>) -> Self {
        let name = name.to_owned();
        Self { name, nearest }
    }

    /// In the error of a pull, the published names that are most like it, the nearest first.
    pub fn nearest(&self) -> &[String] {
        &self.nearest
    }

    fn cure(&self) -> String {
        if self.nearest.is_empty() {
            return "check the name, and that it was published, or put since the store started"
                .to_owned();
        }
        format!(
            "the nearest names that are published are {:?}; rename it on one side, or leave it out",
            self.nearest
        )
    }
}

impl From<&str> for MissingName {
    fn from(name: &str) -> Self {
        Self::near(name, Vec::new())
    }
}

impl Deref for MissingName {
    type Target = String;

    fn deref(&self) -> &String {
        &self.name
    }
}

impl<T: AsRef<str> + ?Sized> PartialEq<T> for MissingName {
    fn eq(&self, other: &T) -> bool {
        self.name == other.as_ref()
    }
}

impl fmt::Display for MissingName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}

impl From<actix_mesh::Error> for Error {
    fn from(error: actix_mesh::Error) -> Self {
        match error {
            actix_mesh::Error::NotRunning(cause) => Self::NotRunning(cause),
            actix_mesh::Error::Send(error) => Self::Send(error),
            other => Self::Start(other.to_string()),
        }
    }
}

impl Error {
    /// Whether it is [`SourceLost`](Self::SourceLost), even if that has left the weights mixed.
    pub fn is_source_lost(&self) -> bool {
        match self {
            Self::SourceLost(_) => true,
            Self::Mixed(cause) => cause.is_source_lost(),
            _ => false,
        }
    }

    pub(crate) fn forked(_: Forked) -> Self {
        Self::NotRunning(Cause::Forked)
    }

    pub(crate) fn invalid(reason: &str) -> Self {
        Self::Invalid(reason.to_owned())
    }

    pub(crate) fn mismatch(key: &str, reason: impl Into<String>) -> Self {
        Self::Mismatch {
            key: key.to_owned(),
            reason: reason.into(),
        }
    }

    /// For work that was asked to stop. Its caller has gone, and so never sees this.
    pub(crate) fn cancelled() -> Self {
        actix_rdma::Error::from(actix_rdma::ErrorKind::Cancelled).into()
    }

    /// For two destinations that are one memory, though their values differ.
    pub(crate) fn tied_only_here(key: &str, other: &str) -> Self {
        let reason = format!(
            "it shares memory with {other:?} here, but not at the source; untie them here, or \
             leave one out if they are sure to be equal"
        );
        Self::mismatch(key, reason)
    }

    /// For a tensor that was written to while a `call`, a put or a commit, was copying it.
    pub(crate) fn changed_meanwhile(key: &str, call: &str) -> Self {
        let reason = format!(
            "it was changed during the {call}, which has had no effect; let a {call} end before \
             the next change"
        );
        Self::mismatch(key, reason)
    }

    /// For the published names, at least one, that a strict subscriber has no tensors for.
    pub(crate) fn untaken(names: &[String]) -> Self {
        const SHOWN: usize = 5;

        let reason = format!(
            "it is published, and this strict subscriber has no tensor for it. That holds for {} \
             in all, starting with {:?}; add them, leave them out at the publisher, or turn \
             strict off",
            names.len(),
            &names[..names.len().min(SHOWN)]
        );
        Self::mismatch(&names[0], reason)
    }

    /// For replicas that differ.
    pub(crate) fn ranks_disagree(key: &str, [one, other]: [usize; 2]) -> Self {
        let reason = format!(
            "ranks {one} and {other} put different values under this name, so nothing was stored; \
             put each rank's under a name of its own, or leave it out on all ranks but one"
        );
        Self::mismatch(key, reason)
    }

    pub(crate) fn no_tensors(purpose: &str) -> Self {
        Self::Invalid(format!(
            "there are no tensors to {purpose}; give a model, or its tensors by name"
        ))
    }
}
