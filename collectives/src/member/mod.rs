//! One proc's part in one group: its peers, and all that waits for them.
//!
//! A [`Member`] stands between the ops of its rank and the packets of the other ranks. An op notes
//! in the member's [`State`] what it waits for, and the packet that brings it wakes the op.
//!
//! Invariants:
//!
//! - One lock covers the whole state. So an op either sees that a peer is gone before it starts to
//!   wait, or is failed along with all else that waited for that peer.
//! - News of the state, such as a failure or a leave, is posted while that lock is held. Peers then
//!   hear of changes in the order in which they happened.
//! - Whatever waits in the state is answered before it is dropped, unless its op has withdrawn it.
//!
//! The member's methods are grouped by subject:
//!
//! | Module | Subject |
//! |---|---|
//! | `join` | making a member, and meeting the other ranks |
//! | `memory` | the buffers that it keeps between ops |
//! | `messages` | flow control, acknowledgements and receives |
//! | `packets` | what each packet from a peer does |
//! | `leave` | leaving, and the death of a peer |

mod inbox;
mod join;
mod leave;
mod memory;
mod messages;
mod packets;
mod rounds;
mod state;

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use actix_mesh::RemoteAddr;
use actix_mesh_runtime::Forked;
use actix_rdma::{Exposure, RdmaClient, Region, Transport};
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::Notify};
use tokio_util::sync::CancellationToken;

use self::state::State;
pub(crate) use self::{inbox::Arrival, messages::PendingAck, rounds::BegunRound, state::TagSpace};
use crate::{
    Error,
    dispatcher::{Dispatcher, Mailbox},
    observe::Observed,
    pool::Pool,
    wire::{Body, GroupKey, MemberId, Origin, Packet, Signature},
};

pub(crate) struct Member {
    pub rank: usize,
    pub rdma: RdmaClient,
    /// Exposed buffers that sends copy their data to.
    pub outboxes: Pool<Exposure<Region>>,
    /// What collectives work in beside their callers' memory.
    pub temporaries: Pool<Region>,
    /// Pinned buffers that inline payloads pass through on their way from and to a GPU.
    bounce_buffers: Pool<Region>,
    /// What its ops have read one-sidedly, by the transport that carried it.
    pub bytes_read: Mutex<BTreeMap<Transport, u64>>,

    dispatcher: Arc<Dispatcher>,
    id: MemberId,
    key: GroupKey,
    /// By rank, with this one among them.
    peers: Vec<Peer>,

    state: Mutex<State>,
    /// Wakes the join when a peer is met or lost.
    peers_changed: Notify,
    /// Cancelled, with `state` locked, when this rank leaves.
    left: CancellationToken,
}

/// How to reach a rank.
struct Peer {
    mailbox: RemoteAddr<Mailbox>,
    /// Set once the two have met.
    member: OnceLock<MemberId>,
    is_behind_nic: bool,
}

impl Member {
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    pub fn name(&self) -> &str {
        &self.key.name
    }

    /// Begins the account of one of its ops.
    pub fn observe(&self, op: &'static str) -> Observed<'_> {
        Observed::begin(&self.dispatcher.meters, op, self.name(), self.rank)
    }

    /// Where this member's ops run.
    ///
    /// A fork has no such thread, and may have inherited the member's locks while they were held.
    /// So there this fails, and whatever a user can call must ask here before it locks anything.
    pub fn runtime(&self) -> Result<&Handle, Forked> {
        self.dispatcher.thread.handle()
    }

    /// The error for a bad call on this rank.
    pub fn invalid(&self, reason: impl ToString) -> Error {
        Error::invalid(self.rank, reason)
    }

    pub fn check_rank(&self, rank: usize) -> Result<(), Error> {
        let size = self.size();
        if rank >= size {
            return Err(self.invalid(format!("there is no rank {rank} in a group of {size}")));
        }
        Ok(())
    }

    /// Sends a packet to `rank`, after all that were posted before, and doesn't wait.
    ///
    /// It fails only if the peer is gone. That is not reported here, but by the peer's watcher.
    pub fn post(&self, rank: usize, body: Body) {
        let peer = &self.peers[rank];
        let Some(&to) = peer.member.get() else {
            return;
        };

        let from = self.origin();
        let mut posted = peer.mailbox.post(Packet { to, from, body });

        // The packet has its place in line by now, but may have to wait for room.
        if (&mut posted).now_or_never().is_none() {
            self.spawn(posted);
        }
    }

    /// Gives a collective that is being called the next round.
    ///
    /// A bad call takes its round too, so that the ranks stay in step and its failure reaches them.
    pub fn begin_round(&self, signature: Result<&Signature, &Error>) -> BegunRound {
        self.state.lock().rounds.begin(self.rank, signature)
    }

    /// Fails a collective on every rank.
    ///
    /// Even a failure that came from a peer is announced again, so that no rank hears of this one's
    /// exit before it hears of the cause.
    pub fn fail_round(&self, round: u64, error: &Error) {
        let mut state = self.state.lock();

        if let Some(cause) = state.rounds.fail_and_announce(round, error) {
            self.post_to_others(|| Body::Fail {
                round,
                error: cause.clone(),
            });
        }
    }

    /// Ends a collective on this rank, and lets the next one run.
    pub fn end_round(&self, round: u64) {
        self.state.lock().rounds.end(round);
    }

    fn origin(&self) -> Origin {
        Origin {
            rank: self.rank,
            member: self.id,
        }
    }

    fn other_ranks(&self) -> impl Iterator<Item = usize> {
        (0..self.size()).filter(|rank| *rank != self.rank)
    }

    fn post_to_others(&self, body: impl Fn() -> Body) {
        for rank in self.other_ranks() {
            self.post(rank, body());
        }
    }

    /// Runs a task that nobody waits for.
    fn spawn(&self, task: impl Future<Output: Send> + Send + 'static) {
        if let Ok(runtime) = self.runtime() {
            runtime.spawn(task);
        }
    }
}
