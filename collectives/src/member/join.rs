//! Forms a group: each pair of ranks swaps the ids that their procs have given to their members.
//!
//! The lower rank of a pair sends its id in a handshake, again and again until the higher one has
//! joined too and answers with its own. The two have then *met*. A join ends once its rank has met
//! all the others.
//!
//! Packets are addressed by id, and ids are never reused. So nothing of one group reaches another,
//! even one of the same name and ranks.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use actix_mesh::{Proc, ProcId};
use actix_rdma::Rdma;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{Member, Peer, memory::is_behind_nic, state::State};
use crate::{
    Error,
    context::OpContext,
    dispatcher::{Dispatcher, JoinGuard, Mailbox},
    outgoing::kept_outbox_bytes,
    pool::{KEPT, Pool},
    wire::{GroupKey, Handshake},
};

/// The pause between two handshakes doubles from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

impl Member {
    /// A member that has met nobody yet, and the guard to hold until its join ends.
    pub async fn new(
        proc: &Proc,
        procs: &[ProcId],
        name: &str,
    ) -> Result<(Arc<Self>, JoinGuard), Error> {
        let rank = rank_among(proc.id(), procs)?;
        let rdma = Rdma::of(proc).map_err(Error::join)?;
        let dispatcher = Dispatcher::of(proc).await?;

        let key = GroupKey {
            name: name.to_owned(),
            procs_digest: digest(procs),
        };
        let join_guard = dispatcher.begin_join(&key)?;

        let id = dispatcher.new_id();
        let transports = rdma.transports();
        let unmet_peer = |peer: &ProcId| Peer {
            mailbox: Mailbox::address(proc, *peer),
            member: OnceLock::new(),
            is_behind_nic: is_behind_nic(&transports, proc.id(), *peer),
        };
        let mut peers: Vec<_> = procs.iter().map(unmet_peer).collect();
        peers[rank].member = OnceLock::from(id);

        let member = Arc::new(Self {
            rank,
            rdma,
            outboxes: Pool::new(kept_outbox_bytes(procs.len())),
            temporaries: Pool::new(KEPT),
            bounce_buffers: Pool::new(KEPT),
            bytes_read: Mutex::default(),
            dispatcher,
            id,
            key,
            peers,
            state: Mutex::new(State::new(rank, procs.len())),
            peers_changed: Notify::new(),
            left: CancellationToken::new(),
        });

        member.dispatcher.register(id, Arc::downgrade(&member));
        for (rank, peer) in procs.iter().enumerate() {
            member.watch(rank, proc.ended(*peer));
        }
        Ok((member, join_guard))
    }

    /// Waits until every rank has been met.
    pub async fn meet_all(&self, ctx: &OpContext) -> Result<(), Error> {
        let greet_higher_ranks = async {
            let higher_ranks = self.rank + 1..self.size();
            join_all(higher_ranks.map(|rank| self.shake_hands(rank))).await;

            // The lower ranks may be yet to come.
            std::future::pending().await
        };

        let met = async {
            tokio::select! {
                result = self.all_met() => result,
                never = greet_higher_ranks => never,
            }
        };
        ctx.wait(met, || self.unmet_ranks()).await?
    }

    /// Waits until no rank is left to meet. It fails if one of those is gone.
    async fn all_met(&self) -> Result<(), Error> {
        while !self.has_met_all()? {
            self.peers_changed.notified().await;
        }
        Ok(())
    }

    fn has_met_all(&self) -> Result<bool, Error> {
        // The lock comes first, so that a rank that was met before it went doesn't count as unmet.
        let state = self.state.lock();
        let unmet = self.unmet_ranks();

        for &rank in &unmet {
            if let Some(error) = state.peers.gone(rank) {
                return Err(error.clone());
            }
        }
        Ok(unmet.is_empty())
    }

    fn unmet_ranks(&self) -> Vec<usize> {
        (0..self.size())
            .filter(|rank| self.peers[*rank].member.get().is_none())
            .collect()
    }

    /// Sends handshakes to `rank` until the two have met.
    async fn shake_hands(&self, rank: usize) {
        let peer = &self.peers[rank];
        let mut pause = FIRST_PAUSE;

        while peer.member.get().is_none() {
            let handshake = Handshake {
                key: self.key.clone(),
                from: self.origin(),
            };

            // Until the peer joins, it has no id to give, and perhaps no mailbox.
            if let Ok(Some(id)) = peer.mailbox.send(handshake).await {
                peer.member.get_or_init(|| id);
                self.peers_changed.notify_one();
                return;
            }

            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}

/// The rank of `own`, if the list is one that makes a group.
fn rank_among(own: ProcId, procs: &[ProcId]) -> Result<usize, Error> {
    let Some(rank) = procs.iter().position(|id| id.is_same_proc(own)) else {
        return Err(Error::join(format!(
            "this proc, {own}, is not among its ranks"
        )));
    };

    let mut sorted = Vec::from_iter(procs.iter().map(|id| id.first()));
    sorted.sort_unstable();
    if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
        return Err(Error::join(format!(
            "{} is listed twice; a proc has one rank in a group",
            pair[0]
        )));
    }

    Ok(rank)
}

/// A hash of the list. Incarnations are random, so any mix that minds their order will do. It takes
/// the first of each proc, since ranks that have come back know each other by later ones.
fn digest(procs: &[ProcId]) -> u64 {
    const FNV_PRIME: u64 = 0x100_0000_01b3;

    procs.iter().fold(0, |digest: u64, id| {
        digest.wrapping_mul(FNV_PRIME) ^ id.first().incarnation()
    })
}
