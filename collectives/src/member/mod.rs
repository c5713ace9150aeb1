//! One proc's part in one group: its peers, and all that waits for them.

mod inbox;
mod join;
mod rounds;

use std::sync::{Arc, OnceLock};

use actix_mesh::RemoteAddr;
use actix_mesh_runtime::ForkGuard;
use actix_rdma::{Buffer, Location, RdmaClient, Region};
use futures_util::{FutureExt, future::join_all};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

pub(crate) use self::inbox::{Arrival, Lane};
use self::{inbox::Inbox, rounds::Rounds};
use crate::{
    Error, Source,
    hub::{Hub, Mailbox, Resident},
    limit::Limit,
    wire::{Body, Flush, Key, Packet, Payload, Seat},
};

/// The inline bytes that one rank may have waiting for receives at another. Further sends wait in their own memory.
const WINDOW: usize = 4 << 20;
/// What a message counts for beyond its payload, so that empty ones are bounded too.
const MESSAGE_OVERHEAD: usize = 128;

struct Peer {
    mailbox: RemoteAddr<Mailbox>,
    /// Its number for the group, once the two have met.
    member: OnceLock<u64>,
}

#[derive(Clone, Default)]
struct Standing {
    gone: Option<Error>,
    /// The part of our window there that is in use.
    spent: usize,
    /// The part of its window here that is free, and that it has not been told of.
    owed: usize,
}

/// A send that waits for [`Body::Done`].
pub(crate) type Receipt = oneshot::Receiver<Result<(), Error>>;

#[derive(Default)]
struct State {
    peers: Vec<Standing>,
    tagged: Inbox,
    rounds: Rounds,
    receipts: FxHashMap<u64, (usize, oneshot::Sender<Result<(), Error>>)>,
    last_ticket: u64,
}

impl State {
    fn ticket(&mut self) -> u64 {
        self.last_ticket += 1;
        self.last_ticket
    }
}

pub(crate) struct Member {
    pub rank: usize,
    pub hub: Arc<Hub>,
    pub rdma: RdmaClient,
    pub fork_guard: ForkGuard,
    /// Buffers that reductions read into, kept so that they stay mapped, registered and in cache.
    pub scratch: Mutex<Vec<Buffer>>,
    number: u64,
    key: Key,
    peers: Vec<Peer>,
    state: Mutex<State>,
    /// Rung when a peer is met or lost.
    roll_changed: Notify,
    left: CancellationToken,
}

impl Member {
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    pub fn name(&self) -> &str {
        &self.key.name
    }

    pub fn invalid(&self, reason: impl ToString) -> Error {
        Error::Invalid {
            rank: self.rank,
            reason: reason.to_string(),
        }
    }

    pub fn check_rank(&self, rank: usize) -> Result<(), Error> {
        match self.size() {
            size if rank < size => Ok(()),
            size => Err(self.invalid(format_args!("there is no rank {rank} in a group of {size}"))),
        }
    }

    pub fn check_memory(&self, region: &Region) -> Result<(), Error> {
        match region.location() {
            Location::Host | Location::Pinned => Ok(()),
            _ => {
                Err(self
                    .invalid("a group takes only host memory, not a GPU's; copy it to the host"))
            }
        }
    }

    fn seat(&self) -> Seat {
        Seat {
            rank: self.rank,
            member: self.number,
        }
    }

    /// Sends now, in order. It fails only if the peer is gone, which its watcher reports.
    pub fn post(&self, rank: usize, body: Body) {
        let Some(&to) = self.peers[rank].member.get() else {
            return;
        };
        let mut posted = self.peers[rank].mailbox.post(Packet {
            to,
            from: self.seat(),
            body,
        });
        if (&mut posted).now_or_never().is_none() {
            self.hub.runtime.spawn(posted);
        }
    }

    fn tell_others(&self, body: impl Fn() -> Body) {
        (0..self.size())
            .filter(|rank| *rank != self.rank)
            .for_each(|rank| self.post(rank, body()));
    }

    /// Takes room for an inline send in the window at `rank`, if there is any.
    pub fn reserve(&self, rank: usize, len: usize) -> bool {
        let spent = &mut self.state.lock().peers[rank].spent;
        let fits = *spent + len + MESSAGE_OVERHEAD <= WINDOW;
        *spent += if fits { len + MESSAGE_OVERHEAD } else { 0 };
        fits
    }

    /// Frees the room that a send from `rank` took.
    pub fn repay(&self, rank: usize, payload: &Payload) {
        let Payload::Inline(bytes) = payload else {
            return;
        };
        let owed = &mut self.state.lock().peers[rank].owed;
        *owed += bytes.len() + MESSAGE_OVERHEAD;
        if *owed >= WINDOW / 8 {
            self.post(rank, Body::Credit(std::mem::take(owed)));
        }
    }

    /// A ticket for a parcel to `rank`, and the news of its fate.
    pub fn expect_receipt(&self, rank: usize) -> Result<(u64, Receipt), Error> {
        let mut state = self.state.lock();
        state.peers[rank].gone.clone().map_or(Ok(()), Err)?;
        let (ticket, (sender, receipt)) = (state.ticket(), oneshot::channel());
        state.receipts.insert(ticket, (rank, sender));
        Ok((ticket, receipt))
    }

    pub async fn await_receipt(
        &self,
        rank: usize,
        (ticket, receipt): (u64, Receipt),
        limit: &Limit,
    ) -> Result<(), Error> {
        let result = limit.wait(receipt, || vec![rank]).await;
        if result.is_err() {
            self.state.lock().receipts.remove(&ticket);
        }
        result?.expect("a receipt is settled before it is dropped")
    }

    /// Why nothing more can come from `source`, if that is so. This rank counts only where it is the only one.
    fn exhausted(&self, peers: &[Standing], source: &Source) -> Option<Error> {
        let gone = |rank: usize| peers[rank].gone.as_ref();
        let mut others: Box<dyn Iterator<Item = usize>> = match source.ranks() {
            Some(ranks) => Box::new(ranks.iter().copied().filter(|rank| *rank != self.rank)),
            None => Box::new((0..peers.len()).filter(|rank| *rank != self.rank)),
        };
        gone(self.rank)
            .or_else(|| {
                others
                    .next()
                    .and_then(gone)
                    .filter(|_| others.all(|rank| gone(rank).is_some()))
            })
            .cloned()
    }

    /// Fails all that depends on `rank`, and the collectives from `round` on. What it has sent can still be received.
    fn lose(&self, state: &mut State, rank: usize, round: u64, error: &Error) {
        let State {
            peers,
            tagged,
            rounds,
            receipts,
            ..
        } = state;
        // When this rank is the one that goes, all others are lost to it.
        let is_lost = |peer: usize| peer == rank || rank == self.rank;
        for (_, peer) in peers
            .iter_mut()
            .enumerate()
            .filter(|(peer, _)| is_lost(*peer))
        {
            peer.gone.get_or_insert_with(|| error.clone());
        }
        rounds.doom(round, error);
        for inbox in rounds.inboxes().chain([tagged]) {
            inbox.fail(|source| self.exhausted(peers, source).is_some(), error);
        }
        for (_, (_, receipt)) in receipts.extract_if(|_, (peer, _)| is_lost(*peer)) {
            let _ = receipt.send(Err(error.clone()));
        }
        self.roll_changed.notify_one();
    }

    /// Takes note that the proc of `rank` has ended.
    fn bury(&self, rank: usize, reason: String) {
        let mut state = self.state.lock();
        if state.peers[rank].gone.is_none() {
            // It may have finished any collective that this rank has begun, but no later one. Ranks that wait for
            // this one in that next collective can't know that, so they are told.
            let (round, error) = (state.rounds.next(), Error::Gone { rank, reason });
            self.lose(&mut state, rank, round, &error);
            self.tell_others(|| Body::Doom {
                round,
                error: error.clone(),
            });
        }
    }

    fn left_the_group(rank: usize) -> Error {
        Error::Gone {
            rank,
            reason: "it left the group".into(),
        }
    }

    pub fn leave(&self) {
        let mut state = self.state.lock();
        if !self.left.is_cancelled() {
            self.left.cancel();
            let round = state.rounds.first_unfinished();
            // A rank that has left may be stopping its proc, where a packet would fail.
            let present = (0..self.size())
                .filter(|rank| *rank != self.rank && state.peers[*rank].gone.is_none());
            present.for_each(|rank| self.post(rank, Body::Leave { round }));
            self.lose(
                &mut state,
                self.rank,
                round,
                &Self::left_the_group(self.rank),
            );
        }
    }

    /// Waits until every peer has handled what was sent to it, or is gone.
    pub async fn flush(&self, limit: &Limit) -> Result<(), Error> {
        let flush =
            |(rank, peer): (usize, &Peer)| limit.wait(peer.mailbox.send(Flush), move || vec![rank]);
        let flushes: Vec<_> = self.peers.iter().enumerate().map(flush).collect();
        join_all(flushes)
            .await
            .into_iter()
            .try_for_each(|flushed| flushed.map(drop))
    }
}

impl Resident for Member {
    fn deliver(&self, from: Seat, body: Body) {
        let Some(peer) = self
            .peers
            .get(from.rank)
            .filter(|_| !self.left.is_cancelled())
        else {
            return;
        };
        // A peer's first packet can overtake its answer to `Meet`.
        if peer.member.set(from.member).is_ok() {
            self.roll_changed.notify_one();
        }
        let (from, mut state) = (from.rank, self.state.lock());
        match body {
            Body::Tagged { tag, parcel } => {
                if let Payload::Inline(_) = parcel.payload {
                    self.post(
                        from,
                        Body::Done {
                            ticket: parcel.ticket,
                            result: Ok(()),
                        },
                    );
                }
                state.tagged.arrive(tag, Arrival { from, parcel });
            }
            Body::Withdraw { tag, ticket } => state.tagged.withdraw(tag, from, ticket),
            Body::Part {
                round,
                signature,
                step,
                parcel,
            } => {
                state
                    .rounds
                    .arrive(round, &signature, step, Arrival { from, parcel });
            }
            Body::Done { ticket, result } => {
                state
                    .receipts
                    .remove(&ticket)
                    .map(|(_, receipt)| receipt.send(result));
            }
            Body::Credit(bytes) => {
                state.peers[from].spent = state.peers[from].spent.saturating_sub(bytes)
            }
            Body::Fail { round, error } => state.rounds.fail(round, error),
            Body::Doom { round, error } => state.rounds.doom(round, &error),
            Body::Leave { round } => {
                self.lose(&mut state, from, round, &Self::left_the_group(from))
            }
        }
    }

    fn meet(&self, key: &Key, from: Seat) -> bool {
        // Under the lock, a rank that is met is sure to hear of a leave.
        let _state = self.state.lock();
        let is_wanted = *key == self.key && !self.left.is_cancelled();
        let met = is_wanted
            && self
                .peers
                .get(from.rank)
                .is_some_and(|peer| peer.member.set(from.member).is_ok());
        self.roll_changed.notify_one();
        met
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        if self.fork_guard.is_forked() {
            // Its locks and its thread are the parent's.
            return std::mem::forget(self.hub.clone());
        }
        self.leave();
        self.hub.forget(self.number);
    }
}
