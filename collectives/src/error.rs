//! What can go wrong in a group.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Why an op failed. A collective gives every rank the error that ended it, so each error names its
/// ranks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A rank died, or left the group.
    #[error("rank {rank} is gone: {reason}; form a new group of the ranks that live")]
    #[non_exhaustive]
    Gone {
        /// The rank.
        rank: usize,
        /// How it ended.
        reason: String,
    },
    /// The deadline passed.
    #[error(
        "rank {rank} waited in vain for {} within the timeout of {limit:?}; \
         check that the matching call is made, or raise the timeout",
        list(awaited)
    )]
    #[non_exhaustive]
    Timeout {
        /// The rank whose deadline it was.
        rank: usize,
        /// The ranks that it waited for.
        awaited: Vec<usize>,
        /// Its timeout.
        limit: Duration,
    },
    /// A rank cancelled the op, or dropped its [`Work`](crate::Work).
    #[error("rank {rank} cancelled the op, or dropped it before it ended")]
    #[non_exhaustive]
    Cancelled {
        /// The rank.
        rank: usize,
    },
    /// Ranks called different collectives, or disagree on a length, dtype, root or reduction.
    #[error("the ranks disagree: {reason}; every rank must make the same calls in the same order")]
    #[non_exhaustive]
    Mismatch {
        /// Two ranks that disagree.
        ranks: [usize; 2],
        /// What each of them called.
        reason: String,
    },
    /// A message is larger than the receive that it matched. The message is spent and the buffer
    /// unchanged.
    #[error(
        "rank {from} sent {sent} bytes, but rank {to} posted room for {room}; post a larger buffer"
    )]
    #[non_exhaustive]
    TooSmall {
        /// The sender.
        from: usize,
        /// The receiver.
        to: usize,
        /// The message's length.
        sent: usize,
        /// The buffer's length.
        room: usize,
    },
    /// A rank's arguments make no sense, such as a reduction that its [`Dtype`](crate::Dtype)
    /// lacks.
    #[error("rank {rank} made a bad call: {reason}")]
    #[non_exhaustive]
    Invalid {
        /// The rank.
        rank: usize,
        /// What is wrong with them.
        reason: String,
    },
    /// Memory could not be allocated, exposed or read.
    #[error("rank {rank} could not move data: {error}")]
    #[non_exhaustive]
    Transfer {
        /// The rank that tried.
        rank: usize,
        /// What failed, with the peer and the transport.
        error: actix_rdma::Error,
    },
    /// The op panicked.
    #[error(
        "the op panicked on rank {rank}: {message}; \
         this is a bug, in the library or in the memory's owner"
    )]
    #[non_exhaustive]
    Panicked {
        /// The rank.
        rank: usize,
        /// What was given to `panic!`.
        message: String,
    },
    /// This proc can't take part in the group.
    #[error("can't join the group: {reason}")]
    #[non_exhaustive]
    Join {
        /// Why not.
        reason: String,
    },
    /// An [`Array`](crate::Array) can't be made or read as asked.
    #[error("{reason}")]
    #[non_exhaustive]
    Array {
        /// Why not.
        reason: String,
    },
}

impl Error {
    pub(crate) fn join(reason: impl ToString) -> Self {
        Self::Join {
            reason: reason.to_string(),
        }
    }

    pub(crate) fn array(reason: String) -> Self {
        Self::Array { reason }
    }

    pub(crate) fn invalid(rank: usize, reason: impl ToString) -> Self {
        Self::Invalid {
            rank,
            reason: reason.to_string(),
        }
    }

    pub(crate) fn left_the_group(rank: usize) -> Self {
        Self::Gone {
            rank,
            reason: "it left the group".into(),
        }
    }

    /// For `map_err`, on a transfer that `rank` made.
    pub(crate) fn transfer(rank: usize) -> impl Fn(actix_rdma::Error) -> Self {
        move |error| Self::Transfer { rank, error }
    }
}

/// Names the ranks, or the first few of many.
fn list(ranks: &[usize]) -> String {
    const SHOWN: usize = 16;

    let shown: Vec<_> = ranks
        .iter()
        .take(SHOWN)
        .map(|rank| format!("rank {rank}"))
        .collect();

    match ranks.len().saturating_sub(SHOWN) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
