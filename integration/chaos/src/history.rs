//! What workers record. They only observe; the checker judges.

use std::time::Duration;

use actix_mesh::{ProcId, SendError};
use actix_rdma::{Error, Transport};
use serde::{Deserialize, Serialize};

/// The unit of waiting. A proc that is starved or suspended counts few ticks, so it is not taken
/// for late.
pub const TICK: Duration = Duration::from_millis(10);
/// The size of each message of a flood.
pub const LOAD: usize = 512 << 10;

/// The key that the workers put their shards under.
pub const KEY: &str = "latest";
/// How many workers there are at a time. A worker that ends hands its rank to a new one.
pub const RANKS: usize = 3;
/// Each shard's length.
pub const SHARD: usize = 100_001;

/// The seed of the bytes that a rank puts in a step.
pub fn shard_seed(step: u64, rank: usize) -> u64 {
    step * RANKS as u64 + rank as u64
}

/// A message's place among those of its sender to its receiver.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Stamp {
    pub from: ProcId,
    pub number: u64,
    /// How many of those before it were patient, and so must have been handled.
    pub patient_before: u64,
    pub haste: Haste,
}

/// Whether a message or an op may fail just because a fault is under way.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Haste {
    /// Its deadline outlasts any fault.
    Patient,
    /// It has a short deadline, or is cancelled.
    Hasty,
}

/// What the memory behind a handle is known to do.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Target {
    /// It is never updated or revoked.
    Steady,
    /// It may be updated or revoked at any time.
    Changing,
    /// Its revocation had returned before the handle was sent.
    Revoked,
    /// The handle lacks the right that the op needs.
    Forbidden,
}

/// A read or a write, with what the checker needs in order to judge its outcome.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Op {
    pub owner: ProcId,
    pub is_write: bool,
    pub len: usize,
    pub target: Target,
    pub haste: Haste,
}

/// Memory whose bytes are known, if the promises hold.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Place {
    /// The destination of a read that has just succeeded.
    Read(Transport),
    /// A subscriber's tensors, while it names a version.
    Weights,
    /// The same, under a hold, while a pull is under way.
    HeldWeights,
    /// The owner's memory, just after a write succeeded.
    Written,
    /// The same later, when the failed writes before that one have had time to land.
    WrittenEarlier,
    /// The bytes on both sides of a writable exposure.
    Margin,
    /// Memory that was reused as soon as its revocation returned, later.
    Revoked,
    /// A destination that was reused as soon as its read ended, later.
    Returned,
}

/// One thing that a worker saw.
#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    /// A stamped message reached its handler.
    Handled(Stamp),
    /// A call's reply, which repeats its number, or a message's error.
    Answered {
        to: ProcId,
        stamp: Stamp,
        outcome: Result<u64, SendError>,
    },
    /// The proc was told of one-way messages that failed.
    Reported(SendError),
    /// A call with no deadline and no stamp failed.
    Refused(SendError),
    /// An actor that handled nothing had room for this many bytes.
    Flooded { admitted: usize },
    /// A peer was reported gone after this wait, and a call to that id afterwards ended so.
    Verdict {
        peer: ProcId,
        was_silent: bool,
        waited: Duration,
        ticks: u32,
        later_call: Result<u64, SendError>,
    },
    /// A read or a write ended.
    Ended {
        op: Op,
        outcome: Result<Transport, Error>,
    },
    /// The versions of one exposure that a read or batch gave, the one that was known before, and
    /// whether it was demanded.
    Versions {
        read: Vec<Option<u64>>,
        known: u64,
        was_demanded: bool,
    },
    /// Memory was compared with what it should hold.
    Compared {
        place: Place,
        len: usize,
        first_wrong: Option<usize>,
    },
    /// An attempt to release another proc's exposure.
    Released(Result<(), Error>),
    /// A revocation gave up on a peer, and kept the memory from being reused.
    Quarantined,
    /// A pull ended, with this version.
    Pulled {
        from: ProcId,
        outcome: Result<u64, actix_tensor_store::Error>,
    },
    /// One of the worker's loops ended with an error or a panic.
    Crashed(String),
}
