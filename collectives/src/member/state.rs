//! All that a member's lock covers. It has no I/O.

use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

use super::{inbox::Inbox, rounds::Rounds};
use crate::{Error, Source, wire::SendId};

pub(super) struct State {
    pub peers: Peers,
    pub rounds: Rounds,
    /// The inbox of [`TagSpace::User`].
    pub tagged: Inbox,
    pub unacked: FxHashMap<SendId, UnackedSend>,
    last_id: u64,
}

/// Each collective has tags of its own, which are the numbers of its steps.
#[derive(Clone, Copy)]
pub(crate) enum TagSpace {
    /// The tags of `Group::send` and `Group::recv`.
    User,
    Round(u64),
}

/// A send that waits to be acknowledged.
pub(super) struct UnackedSend {
    pub to: usize,
    pub reply: oneshot::Sender<Result<(), Error>>,
}

impl State {
    pub fn new(own_rank: usize, size: usize) -> Self {
        Self {
            peers: Peers {
                own_rank,
                by_rank: vec![PeerState::default(); size],
            },
            rounds: Rounds::default(),
            tagged: Inbox::default(),
            unacked: FxHashMap::default(),
            last_id: 0,
        }
    }

    /// A number for a send or a receive. It is never zero, and never given twice.
    pub fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub fn inbox(&mut self, space: TagSpace) -> &mut Inbox {
        match space {
            TagSpace::User => &mut self.tagged,
            TagSpace::Round(round) => self.rounds.inbox(round),
        }
    }

    /// Fails all that depends on `rank`, and the collectives from `first_round` on. What the rank
    /// has sent can still be received.
    pub fn mark_gone(&mut self, rank: usize, first_round: u64, error: &Error) {
        // When this rank is the one that goes, all others are lost to it.
        let loses_all = rank == self.peers.own_rank;
        let is_lost = |peer: usize| loses_all || peer == rank;

        for (peer, state) in self.peers.by_rank.iter_mut().enumerate() {
            if is_lost(peer) && state.gone.is_none() {
                state.gone = Some(error.clone());
            }
        }

        self.rounds.fail_from(first_round, error);

        for inbox in self.rounds.inboxes().chain([&mut self.tagged]) {
            inbox.fail_receives(|source| self.peers.all_gone(source).is_some(), error);
        }

        for (_, send) in self.unacked.extract_if(|_, send| is_lost(send.to)) {
            let _ = send.reply.send(Err(error.clone()));
        }
    }
}

/// What is known of each rank, this one included.
pub(super) struct Peers {
    own_rank: usize,
    pub by_rank: Vec<PeerState>,
}

#[derive(Clone, Default)]
pub(super) struct PeerState {
    /// Why it can no longer be reached, if that is so.
    pub gone: Option<Error>,
    /// The part of our window there that is in use.
    pub window_used: usize,
    /// The part of its window here that is free again, and that it has not been told of.
    pub credit_due: usize,
}

impl Peers {
    pub fn gone(&self, rank: usize) -> Option<&Error> {
        self.by_rank[rank].gone.as_ref()
    }

    /// Why nothing more can come from `source`, if that is so.
    ///
    /// That this rank could still send to itself counts only where `source` has no other.
    pub fn all_gone(&self, source: &Source) -> Option<&Error> {
        if let Some(error) = self.gone(self.own_rank) {
            return Some(error);
        }

        match source.ranks() {
            Some(ranks) => self.all_others_gone(ranks.iter().copied()),
            None => self.all_others_gone(0..self.by_rank.len()),
        }
    }

    /// If all of `ranks` but this one are gone, the error of the first.
    fn all_others_gone(&self, ranks: impl Iterator<Item = usize>) -> Option<&Error> {
        let mut first_error = None;

        for rank in ranks.filter(|rank| *rank != self.own_rank) {
            let error = self.gone(rank)?;
            first_error.get_or_insert(error);
        }
        first_error
    }
}
