//! What clients say to the controller.

use std::time::Duration;

use actix::Message;
use actix_mesh::{ActorId, ProcId};
use actix_rdma::Handle;
use serde::{Deserialize, Serialize};

use crate::{error::Result, geometry::Layout};

/// Names one put or get. It is open until it is closed, its time is up, or its client is gone.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Ticket {
    pub id: u64,
    pub client: ProcId,
    pub limit: Duration,
}

/// What the names in a message are.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Scope {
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

#[derive(Serialize, Deserialize)]
pub(super) struct Upload {
    /// More than one if tensors are tied.
    pub names: Vec<String>,
    /// Set for the bytes of a value that is no tensor.
    pub digest: Option<u64>,
    pub layout: Layout,
    pub handle: Handle,
}

/// What the ranks of one put agree on.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Topic {
    pub scope: Scope,
    /// Sorted. It is empty for a state dict, whose ranks may have different members.
    pub keys: Vec<String>,
    pub ranks: usize,
    pub group: Option<u64>,
    pub step: Option<u64>,
}

impl Topic {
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
}

/// Whose part of which put it is.
#[derive(Serialize, Deserialize)]
pub(super) struct Part {
    pub topic: Topic,
    pub rank: usize,
    pub proc: ProcId,
    pub uptime: Duration,
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<()>")]
pub(super) struct Put {
    pub ticket: Ticket,
    pub part: Part,
    pub uploads: Vec<Upload>,
}

/// Takes the place of a put that failed before it was sent.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct Skip(pub Part);

#[derive(Serialize, Deserialize)]
pub(super) enum Selection {
    /// The answer has them in this order.
    Keys(Vec<String>),
    /// All of a state dict.
    Dict(String),
    /// Those of `names` that the state dict has, all below each of `branches`, and all its members that are no tensors.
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

    pub fn keys(&self) -> &[String] {
        match self {
            Self::Keys(keys) => keys,
            Self::Dict(key) | Self::Members { key, .. } => std::slice::from_ref(key),
        }
    }
}

/// What it finds stays readable while the ticket is open.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Vec<Found>>")]
pub(super) struct Lookup {
    pub ticket: Ticket,
    pub selection: Selection,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Found {
    pub name: String,
    pub opaque: bool,
    /// At least one.
    pub shards: Vec<Shard>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Shard {
    pub blob: u64,
    pub volume: ActorId,
    pub layout: Layout,
    pub handle: Handle,
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct Close(pub u64);

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "usize")]
pub(super) struct Delete(pub Vec<String>);

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "bool")]
pub(super) struct Exists(pub String);

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Vec<String>")]
pub(super) struct Keys(pub String);

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<()>")]
pub(super) struct AddVolume(pub ActorId);

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Vec<VolumeUsage>")]
pub(super) struct Usage;

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<ActorId>")]
pub(super) struct FindHub;

/// Stops the volumes and the feeds.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct Dismantle;

/// How full a volume is.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct VolumeUsage {
    /// The volume.
    pub volume: ActorId,
    /// Bytes that are stored, on their way in, or replaced but still being read, and the records of them beyond the
    /// first MiB.
    pub used: usize,
    /// The most that it takes.
    pub limit: usize,
}
