//! What publishers, subscribers and other members say to a hub.
//!
//! A member's heartbeat, [`Attend`], has all that the hub needs to know of it. So a hub that has
//! just started, or has lost the member, needs nothing else.

use std::time::{Duration, SystemTime};

use actix::Message;
use actix_mesh::{ActorId, ProcId};
use serde::{Deserialize, Serialize};

use crate::{
    error::Result,
    id::fingerprint,
    rank::Rank,
    status::{FeedStatus, MemberStatus, PullStatus},
};

/// A store's feeds share one hub, and go by their names there. A feed with a hub of its own needs
/// no name.
pub(super) type TopicName = Option<String>;

/// Names one set of publishers. If any is replaced, they are another trainer.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct TrainerId(pub u64);

impl TrainerId {
    /// The servers' names are random, and stay the same when their procs take new ids.
    pub fn of<'a>(servers: impl IntoIterator<Item = &'a ActorId>) -> Self {
        let names: Vec<_> = servers.into_iter().map(ActorId::name).collect();
        Self(fingerprint(names))
    }
}

/// One version from one trainer. Pulls of the same epoch read the same values.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Epoch {
    pub trainer: TrainerId,
    pub version: u64,
    /// By rank 0's clock. It only orders the versions of different trainers.
    pub committed: SystemTime,
}

impl Epoch {
    pub fn is_after(&self, other: &Self) -> bool {
        if self.trainer == other.trainer {
            self.version > other.version
        } else {
            self.committed > other.committed
        }
    }
}

/// A pull that others can read from.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct RelayedPull {
    pub relay: ActorId,
    pub pull_id: u64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct PublisherState {
    pub rank: Rank,
    pub version: u64,
    /// The job that it is a rank of, if that is known.
    pub job: Option<String>,
    /// By its own clock. It only settles which of two jobs gets a feed that neither has whole.
    pub started: SystemTime,
    /// Whether it found the feed by an address. It is then a program of its own, which is expected
    /// to come and go.
    pub is_attached: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct SubscriberState {
    /// A fingerprint, which is the same for subscribers with the same tensors and shards.
    pub layout: u64,
    /// What its weights hold.
    pub live: Option<Epoch>,
    pub fetched: Option<u64>,
    pub holding: Option<Holding>,
    pub last_pull: Option<PullStatus>,
}

/// A whole version that a subscriber can serve without the trainer.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Holding {
    pub epoch: Epoch,
    pub layout: u64,
    pub pull_id: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Role {
    Publisher(PublisherState),
    Subscriber(SubscriberState),
}

/// A publisher's or a subscriber's part in a feed.
#[derive(Serialize, Deserialize)]
pub(super) struct Membership {
    pub topic: TopicName,
    /// The name of the actor that answers for it.
    pub actor: String,
    pub role: Role,
    /// The hub that it was last on, unless it has attached. If a proc has replaced its hub, it has
    /// stopped that one on purpose, and its members stay off.
    pub last_hub: Option<HubId>,
}

/// One run of a hub.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct HubId {
    pub proc: ProcId,
    pub number: u64,
}

/// The process behind a proc, for people to read.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Process {
    pub host: String,
    pub pid: u32,
    pub program: String,
}

/// A heartbeat. A publisher's is refused if another that is alive has its rank.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<(Standing, HubId)>")]
pub(super) struct Attend {
    pub proc: ProcId,
    pub process: Process,
    /// `None` for a proc that has only attached to the store.
    pub membership: Option<Membership>,
}

/// What the hub makes of a member and of its feed.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Standing {
    /// Every rank of this trainer is there.
    Trainer(TrainerId),
    NoTrainer,
    /// The feed has been stopped since the member joined.
    Dismissed,
}

/// Waits for at most `wait` until every rank has a publisher, and lists them. The error says which
/// are missing.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Listing, String>")]
pub(super) struct ListPublishers {
    pub topic: TopicName,
    pub wait: Duration,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Listing {
    /// By rank. Some may have ended, so that a pull can say which.
    pub servers: Vec<ActorId>,
    pub is_attached: bool,
}

/// The layout of a subscriber that has no tensors yet. Any holder can tell it what is published.
pub(super) const UNKNOWN_LAYOUT: u64 = 1;

/// Asks for subscribers that hold the latest version in this layout, or else the one that is named.
/// There are none while a trainer is there.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Option<(Epoch, Vec<RelayedPull>)>")]
pub(super) struct ListHolders {
    pub topic: TopicName,
    pub layout: u64,
    pub version: Option<u64>,
}

/// For each stripe of a version's chunks, the pulls to read it from, best first.
pub(super) type Upstreams = Vec<Vec<RelayedPull>>;

/// Adds a pull to those of its epoch and layout. The answer is `None` if no other subscriber has
/// this layout.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Option<Upstreams>")]
pub(super) struct JoinRelays {
    pub topic: TopicName,
    pub layout: u64,
    pub epoch: Epoch,
    pub pull: RelayedPull,
}

/// Dismisses a topic's publishers and subscribers.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct RemoveTopic(pub TopicName);

/// Asks for all members and feeds.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "(Vec<MemberStatus>, Vec<FeedStatus>)")]
pub(crate) struct GetStatus;
