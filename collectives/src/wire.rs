//! What the ranks of a group say to each other.

use std::fmt;

use actix::Message;
use actix_rdma::Handle;
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Dtype, Error, Reduction};

/// The largest payload that travels inside a message. A larger one is read from the sender's memory.
pub const INLINE_LIMIT: usize = 64 << 10;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Payload {
    Inline(Bytes),
    Exposed(Handle),
}

impl Payload {
    pub fn len(&self) -> usize {
        match self {
            Self::Inline(bytes) => bytes.len(),
            Self::Exposed(handle) => handle.len(),
        }
    }
}

/// A payload, and the number under which its sender waits for [`Body::Done`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Parcel {
    pub ticket: u64,
    pub payload: Payload,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Kind {
    Barrier,
    Broadcast,
    Reduce,
    AllReduce,
    RingAllReduce,
    AllGather,
    ReduceScatter,
    Gather,
    Scatter,
    AllToAll,
}

/// All that the ranks must agree on in one collective, apart from the lengths of uneven parts.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Signature {
    pub kind: Kind,
    pub reduction: Option<Reduction>,
    pub count: Option<usize>,
    pub dtype: Option<Dtype>,
    pub root: Option<usize>,
    pub label: Option<String>,
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.kind {
            Kind::Barrier => "barrier",
            Kind::Broadcast => "broadcast",
            Kind::Reduce => "reduce",
            Kind::AllReduce => "all_reduce",
            Kind::RingAllReduce => "all_reduce by ring",
            Kind::AllGather => "all_gather",
            Kind::ReduceScatter => "reduce_scatter",
            Kind::Gather => "gather",
            Kind::Scatter => "scatter",
            Kind::AllToAll => "all_to_all",
        })?;
        self.reduction
            .map_or(Ok(()), |reduction| write!(f, " ({reduction})"))?;
        match (self.count, self.dtype) {
            (Some(count), Some(dtype)) => write!(f, " of {count} {dtype}")?,
            (None, Some(dtype)) => write!(f, " of {dtype}")?,
            (_, None) => {}
        }
        self.label
            .as_ref()
            .map_or(Ok(()), |label| write!(f, " labelled {label:?}"))?;
        self.root
            .map_or(Ok(()), |root| write!(f, " with root {root}"))
    }
}

/// A group's collectives are its rounds, numbered in the order of the calls.
#[derive(Serialize, Deserialize)]
pub(crate) enum Body {
    /// A send.
    Tagged { tag: u64, parcel: Parcel },
    /// The sender has given up on a send that is not inline.
    Withdraw { tag: u64, ticket: u64 },
    /// One message of a collective.
    Part {
        round: u64,
        signature: Signature,
        step: u32,
        parcel: Parcel,
    },
    /// The receiver holds a send, or has finished reading an exposure.
    Done {
        ticket: u64,
        result: Result<(), Error>,
    },
    /// This much of the sender's window is free again.
    Credit(usize),
    /// One collective has failed.
    Fail { round: u64, error: Error },
    /// No collective from this one on can succeed.
    Doom { round: u64, error: Error },
    /// The sender takes no part from this round on.
    Leave { round: u64 },
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(crate) struct Packet {
    pub to: u64,
    pub from: Seat,
    pub body: Body,
}

/// A rank, and the number that its proc has given to the group.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Seat {
    pub rank: usize,
    pub member: u64,
}

/// Tells groups that are being formed apart.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Key {
    pub name: String,
    pub procs_digest: u64,
}

/// Asks for the receiver's number for a group. There is none unless it is joining too.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Option<u64>")]
pub(crate) struct Meet {
    pub key: Key,
    pub from: Seat,
}

/// Its answer shows that all earlier packets have been handled.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(crate) struct Flush;
