//! What clients say to the controller.

use std::time::Duration;

use actix::Message;
use actix_mesh::{ActorId, ProcId};
use actix_rdma::Handle;
use serde::{Deserialize, Serialize};

use crate::{
    error::Result, geometry::Layout, observe::Took, status::VolumeUsage, transfer::Traffic,
};

/// The time for which the controller holds blobs for one put or get. It lasts until the client ends
/// it, its limit has passed, or the client's proc is gone.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Lease {
    pub id: u64,
    pub client: ProcId,
    pub limit: Duration,
}

/// What the names in a message are.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Scope {
    /// Keys of the store.
    Keys,
    /// The members of the state dict that has this key.
    Dict(String),
}

impl Scope {
    /// What errors call `name`.
    pub fn label(&self, name: &str) -> String {
        match self {
            Self::Keys => name.to_owned(),
            Self::Dict(key) => format!("{key}/{name}"),
        }
    }
}

/// One value of a put, in the client's memory.
#[derive(Serialize, Deserialize)]
pub(super) struct Upload {
    /// More than one if tensors are tied.
    pub names: Vec<String>,
    /// Set for the bytes of a value that is no tensor. The ranks' values are compared by it.
    pub digest: Option<u64>,
    pub layout: Layout,
    pub handle: Handle,
}

/// What the ranks of one put agree on. Only puts with equal signatures can be the same put.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct PutSignature {
    pub scope: Scope,
    /// Sorted. It is empty for a state dict, whose ranks may have different members.
    pub keys: Vec<String>,
    pub ranks: usize,
    pub group: Option<u64>,
    pub step: Option<u64>,
}

impl PutSignature {
    /// The keys that the put changes.
    pub fn keys(&self) -> &[String] {
        match &self.scope {
            Scope::Keys => &self.keys,
            Scope::Dict(key) => std::slice::from_ref(key),
        }
    }

    /// What errors call the put.
    pub fn name(&self) -> &str {
        self.keys().first().map_or("", String::as_str)
    }

    pub fn is_same_but_for_step(&self, other: &Self) -> bool {
        let Self {
            scope,
            keys,
            ranks,
            group,
            step: _,
        } = self;
        *scope == other.scope
            && *keys == other.keys
            && *ranks == other.ranks
            && *group == other.group
    }
}

/// Which of the ranks' puts of the same keys one is, by its own rank's count.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct PutNumber {
    /// Counted from a put that has landed, as all ranks count alike. `None` until one has.
    pub number: Option<u64>,
    /// Counted from the rank's own first put, which was `since_first` ago.
    pub index: u64,
    pub since_first: Duration,
    /// The rank has lost the store since its last put that landed, or else since its first.
    pub is_resumed: bool,
}

/// Whose part of which put a message is.
#[derive(Serialize, Deserialize)]
pub(super) struct Participant {
    pub signature: PutSignature,
    pub rank: usize,
    pub proc: ProcId,
    /// Of that proc. It tells a rank that was restarted from one that is only late.
    pub uptime: Duration,
    pub number: Option<PutNumber>,
}

/// One rank's part of a put. The answer comes when the whole put has landed or failed, and has its
/// number, and how the volumes read this part.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<(u64, Traffic)>")]
pub(super) struct Put {
    pub lease: Lease,
    pub participant: Participant,
    pub uploads: Vec<Upload>,
}

impl Put {
    /// What errors call one of its uploads.
    pub fn label(&self, upload: &Upload) -> String {
        self.participant.signature.scope.label(&upload.names[0])
    }
}

/// Takes the place of a put that failed before it was sent.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct Skip(pub Participant);

/// Which values a get is for.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Selection {
    /// The answer has them in this order.
    Keys(Vec<String>),
    /// All of a state dict.
    Dict(String),
    /// Those of `names` that the state dict has, all below each of `branches`, and all its members
    /// that are no tensors.
    Members {
        key: String,
        names: Vec<String>,
        branches: Vec<String>,
    },
}

impl Selection {
    pub fn scope(&self) -> Scope {
        match self {
            Self::Keys(_) => Scope::Keys,
            Self::Dict(key) | Self::Members { key, .. } => Scope::Dict(key.clone()),
        }
    }

    /// The keys that the get reads.
    pub fn keys(&self) -> &[String] {
        match self {
            Self::Keys(keys) => keys,
            Self::Dict(key) | Self::Members { key, .. } => std::slice::from_ref(key),
        }
    }
}

/// Asks where values are. What it finds stays readable while the lease lasts.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Vec<Found>>")]
pub(super) struct Lookup {
    pub lease: Lease,
    pub selection: Selection,
}

/// One value that a lookup has found.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Found {
    pub name: String,
    /// Set for the bytes of a value that is no tensor.
    pub opaque_digest: Option<u64>,
    /// At least one.
    pub shards: Vec<Shard>,
}

impl Found {
    pub fn is_opaque(&self) -> bool {
        self.opaque_digest.is_some()
    }
}

/// The tag of bytes that were put as [`Value::Encoded`](crate::Value::Encoded).
pub(super) const ENCODED: u8 = 1;

/// One blob, as a get needs to know it.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Shard {
    pub blob: u64,
    pub volume: ActorId,
    pub layout: Layout,
    pub handle: Handle,
}

/// Ends the lease that has this id. If that is of a put which has not landed, the put fails.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct EndLease {
    pub id: u64,
    /// Set by a get that has succeeded.
    pub took: Option<Took>,
}

/// Removes keys, and answers how many were there.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "usize")]
pub(super) struct Delete(pub Vec<String>);

/// Asks whether a key is there.
#[derive(Clone, Message, Serialize, Deserialize)]
#[rtype(result = "bool")]
pub(super) struct Exists(pub String);

/// Asks for the keys that have this prefix.
#[derive(Clone, Message, Serialize, Deserialize)]
#[rtype(result = "Vec<String>")]
pub(super) struct Keys(pub String);

/// Gives the store a volume that is running and empty.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<()>")]
pub(super) struct AddVolume(pub ActorId);

/// Asks how full the running volumes are.
#[derive(Clone, Message, Serialize, Deserialize)]
#[rtype(result = "Vec<VolumeUsage>")]
pub(super) struct Usage;

/// Asks whether the store has been given its first volume.
#[derive(Clone, Message, Serialize, Deserialize)]
#[rtype(result = "bool")]
pub(super) struct IsReady;

/// Forgets every key, and stops the volumes and the feeds.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct Shutdown;
