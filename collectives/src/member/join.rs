//! Forms a group: each pair of ranks swaps the numbers that their procs have given it.
//!
//! Numbers are never reused, so nothing of one group reaches another, even one of the same name and ranks.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use actix_mesh::{Cause, Proc, ProcId};
use actix_mesh_runtime::ForkGuard;
use actix_rdma::Rdma;
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::{Member, Peer, Standing, State};
use crate::{
    Error,
    hub::{Claim, Hub, Mailbox},
    limit::Limit,
    wire::{Flush, Key, Meet},
};

const LONGEST_PAUSE: Duration = Duration::from_millis(100);

impl Member {
    /// A member that has met nobody yet, and the claim to hold until its join ends.
    pub async fn new(
        proc: &Proc,
        procs: &[ProcId],
        name: &str,
    ) -> Result<(Arc<Self>, Claim), Error> {
        let Some(rank) = procs.iter().position(|id| *id == proc.id()) else {
            return Err(Error::join(format!(
                "this proc, {}, is not among its ranks",
                proc.id()
            )));
        };
        let mut sorted = procs.to_vec();
        sorted.sort_unstable();
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::join(format!(
                "{} is listed twice; a proc has one rank in a group",
                pair[0]
            )));
        }
        let rdma = Rdma::of(proc).map_err(|error| Error::join(error.to_string()))?;
        let hub = Hub::of(proc).await?;
        // Incarnations are random, so any mix that minds their order will do.
        let procs_digest = procs.iter().fold(0u64, |sum, id| {
            sum.wrapping_mul(0x100_0000_01b3) ^ id.incarnation()
        });
        let key = Key {
            name: name.to_owned(),
            procs_digest,
        };
        let claim = hub.claim(&key)?;
        let member = hub.admit(|number| {
            let peer = |id: &ProcId| Peer {
                mailbox: Mailbox::on(*id, proc),
                member: if *id == proc.id() {
                    number.into()
                } else {
                    OnceLock::new()
                },
            };
            Self {
                rank,
                hub: hub.clone(),
                rdma,
                fork_guard: ForkGuard::new(),
                scratch: Mutex::default(),
                number,
                key,
                peers: procs.iter().map(peer).collect(),
                state: Mutex::new(State {
                    peers: vec![Standing::default(); procs.len()],
                    ..State::default()
                }),
                roll_changed: Default::default(),
                left: Default::default(),
            }
        });
        procs
            .iter()
            .enumerate()
            .for_each(|(rank, id)| member.watch(rank, proc.ended(*id)));
        Ok((member, claim))
    }

    fn watch(self: &Arc<Self>, rank: usize, ended: impl Future<Output = Cause> + Send + 'static) {
        let (member, own) = (Arc::downgrade(self), self.peers[self.rank].mailbox.clone());
        self.hub
            .runtime
            .spawn(self.left.clone().run_until_cancelled_owned(async move {
                let cause = ended.await;
                // Its last packets may still be in the mailbox.
                let _ = own.send(Flush).await;
                if let Some(member) = member.upgrade() {
                    member.bury(
                        if cause == Cause::LocalStop {
                            member.rank
                        } else {
                            rank
                        },
                        cause.to_string(),
                    );
                }
            }));
    }

    fn strangers(&self) -> Vec<usize> {
        (0..self.size())
            .filter(|rank| self.peers[*rank].member.get().is_none())
            .collect()
    }

    /// Waits until every rank has been met. The lower rank of each pair asks.
    pub async fn meet_all(&self, limit: &Limit) -> Result<(), Error> {
        let ask_all = async {
            join_all((self.rank + 1..self.size()).map(|rank| self.ask(rank))).await;
            std::future::pending().await
        };
        let met = async {
            tokio::select! {
                result = self.roll_call() => result,
                never = ask_all => never,
            }
        };
        limit.wait(met, || self.strangers()).await?
    }

    async fn roll_call(&self) -> Result<(), Error> {
        loop {
            {
                // In this order: a rank that was met before it went is no stranger.
                let (state, strangers) = (self.state.lock(), self.strangers());
                if strangers.is_empty() {
                    return Ok(());
                }
                strangers
                    .into_iter()
                    .find_map(|rank| state.peers[rank].gone.clone())
                    .map_or(Ok(()), Err)?;
            }
            self.roll_changed.notified().await;
        }
    }

    async fn ask(&self, rank: usize) {
        let (peer, mut pause) = (&self.peers[rank], Duration::from_millis(1));
        // Until the peer joins, it has no number, and perhaps no mailbox.
        while peer.member.get().is_none() {
            if let Ok(Some(number)) = peer
                .mailbox
                .send(Meet {
                    key: self.key.clone(),
                    from: self.seat(),
                })
                .await
            {
                peer.member.get_or_init(|| number);
                return self.roll_changed.notify_one();
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}
