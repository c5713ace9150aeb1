//! What a requester asks of an owner, over the mesh. Data never travels this way.

use actix::Message;
use actix_mesh::ProcId;
use serde::{Deserialize, Serialize};

use super::{
    pair::{Address, Endpoint},
    registration::Keys,
    topology::RailSet,
};
use crate::{Handle, Location, table::SLOT_WORDS};

pub const SERVICE: &str = "$rdma-verbs-1";

pub const SLOT_BYTES: usize = SLOT_WORDS * 8;
/// The control table is registered a page at a time, so that only the part in use is pinned.
pub const PAGE_SLOTS: u32 = 64;

/// Memory that an owner registers for peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Target {
    Exposure { slot: u32, key: u64 },
    ControlPage(u32),
}

impl From<&Handle> for Target {
    fn from(handle: &Handle) -> Self {
        Self::Exposure {
            slot: handle.slot,
            key: handle.key,
        }
    }
}

/// Asks for the address of each rail that is up.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Vec<Option<Address>>")]
pub struct Describe;

/// A pair of queue pairs. The requester picks the number, so that it can close one whose opening it gave up on.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Connection {
    pub requester: ProcId,
    pub number: u64,
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Endpoint, Unopened>")]
pub struct Open {
    pub connection: Connection,
    pub rail: u8,
    pub from: Endpoint,
}

/// Why there is no connection.
#[derive(Serialize, Deserialize)]
pub enum Unopened {
    /// The owner takes no more. The path is sound, and connections that it has already go on.
    Full(String),
    /// The path can't be used.
    Failed(String),
}

impl From<String> for Unopened {
    fn from(reason: String) -> Self {
        Self::Failed(reason)
    }
}

/// Answered once nothing more can land from the connection.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub struct Close(pub Connection);

/// Asks about targets, and for their keys on the rails named. A revoked target is answered with `None`.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Vec<Option<Grant>>")]
pub struct Fetch(pub Vec<(Target, Option<u8>)>);

#[derive(Serialize, Deserialize)]
pub struct Grant {
    pub len: usize,
    pub writable: bool,
    pub location: Location,
    /// The owner's rails that are nearest to it.
    pub near: RailSet,
    /// The keys on the rail that was named, or why it refuses the memory.
    pub keys: Option<Result<Keys, String>>,
}
