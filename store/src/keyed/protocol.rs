//! What clients say to the controller.

use std::time::Duration;

use actix::Message;
use actix_mesh::{ActorId, ProcId};
use actix_rdma::Handle;
use serde::{Deserialize, Serialize};

use crate::{error::Result, geometry::Layout, group::Seat};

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
    /// The bytes of a value that is no tensor.
    pub opaque: bool,
    pub layout: Layout,
    pub handle: Handle,
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<()>")]
pub(super) struct Put {
    pub ticket: Ticket,
    pub seat: Seat,
    pub scope: Scope,
    pub uploads: Vec<Upload>,
}

/// The answer has `names` first, in their order, and stays readable while the ticket is open.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Vec<Found>>")]
pub(super) struct Lookup {
    pub ticket: Ticket,
    pub scope: Scope,
    /// All of a state dict if `None`. Its members that are no tensors always come along.
    pub names: Option<Vec<String>>,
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
pub(super) struct FindFeed(pub String);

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
    /// Bytes that are stored, on their way in, or replaced but still being read.
    pub used: usize,
    /// The most that it takes.
    pub limit: usize,
}
