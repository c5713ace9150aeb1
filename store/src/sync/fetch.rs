//! Lands the bytes of a pinned version, by the cheapest way that is open.
//!
//! 1. *Deltas*, if the destination holds the version before and little has changed (`patch.rs`).
//! 2. *Relays*, if they are in use and another subscriber has the same layout (`chain.rs`).
//! 3. Otherwise, every byte from the trainer.

use std::{sync::Arc, time::Duration};

use actix_mesh_runtime::Deadline;
use actix_rdma::Handle;

use super::{
    chain::ChainRead,
    feed::Feed,
    hub::{Epoch, JoinChain, RelayedPull},
    patch::{DeltaBase, Patches},
    pins::Pinned,
    pulled::Pulled,
    relay::RelayHandle,
    request::Request,
    route::{Target, fingerprint, layout_fingerprint},
};
use crate::{error::Result, transfer::Reader, worker::Worker};

/// The read of one attempt at a pull.
pub(super) struct Fetch<'a> {
    pub worker: &'a Arc<Worker>,
    pub feed: &'a Feed,
    /// This subscriber's own.
    pub relay: &'a RelayHandle,
    pub relay_patience: Duration,
    pub request: &'a Request,
    pub target: &'a Target,
    pub pinned: &'a Pinned,
}

impl Fetch<'_> {
    /// Fills the target, in which the last pull left `base`. When this returns, with an error too,
    /// nothing more will land.
    pub async fn run(&self, patches: &Patches, base: Option<DeltaBase>) -> Result<Pulled> {
        let route = &self.target.route;
        let sources = route.handles(&self.pinned.versions)?;

        if let Some(base) = base
            && self.can_patch(&base).await?
        {
            return self.read_deltas(patches, &sources).await;
        }

        if route.uses_relays
            && let Some(upstreams) = self.join_chain().await
        {
            return self.read_relayed(upstreams, &sources).await;
        }

        self.read_from_trainer(&sources).await
    }

    fn reader(&self) -> Reader {
        let cancel = self.request.cancel.clone();
        Reader::new(self.worker, self.request.deadline, cancel)
    }

    async fn read_from_trainer(&self, sources: &[Handle]) -> Result<Pulled> {
        let Target { route, tensors } = self.target;

        let mut reader = self.reader();
        reader.read(&route.moves, sources, tensors).await?;
        Ok(Pulled::of(reader.traffic))
    }

    /// Whether this version's deltas apply to the destination, and are worth using.
    async fn can_patch(&self, base: &DeltaBase) -> Result<bool> {
        if base.version + 1 != self.pinned.version() {
            return Ok(false);
        }

        let uses_relays = self.target.route.uses_relays;
        let mut deltas_by_rank = self.pinned.versions.iter().flat_map(|info| &info.deltas);
        if !deltas_by_rank.any(|deltas| has_enough_deltas(deltas, uses_relays)) {
            return Ok(false);
        }

        // The tensors' owner may have changed them since the last pull.
        let target = self.target.clone();
        let checksums = self.worker.compute(move || target.checksums()).await?;
        Ok(checksums == base.checksums)
    }

    async fn read_deltas(&self, patches: &Patches, sources: &[Handle]) -> Result<Pulled> {
        let mut reader = self.reader();
        let saved_bytes = patches
            .read(&mut reader, self.target, &self.pinned.versions, sources)
            .await?;

        let mut pulled = Pulled::of(reader.traffic);
        pulled.is_delta = saved_bytes;
        Ok(pulled)
    }

    /// Tells the hub of this pull, and gives the earlier pulls that it can read from. `None` if
    /// there is nobody to relay to or from.
    async fn join_chain(&self) -> Option<Vec<RelayedPull>> {
        let join = |topic| JoinChain {
            topic,
            layout: layout_fingerprint(&self.request.dest),
            epoch: Epoch {
                publishers: fingerprint(self.pinned.servers()),
                version: self.pinned.version(),
            },
            pull: RelayedPull {
                relay: self.relay.id().clone(),
                pull_id: self.pinned.pull_id(),
            },
        };
        let limit = Deadline::after(self.relay_patience.min(self.request.deadline.left()));
        let joining = self.feed.ask(&self.worker.proc, join, limit);

        // A hub that doesn't answer is no error, since the trainer can be read without it.
        let upstreams = self.request.unless_cancelled(joining).await.ok().flatten();
        if upstreams.is_none() {
            self.relay.withdraw();
        }
        upstreams
    }

    async fn read_relayed(
        &self,
        upstreams: Vec<RelayedPull>,
        sources: &[Handle],
    ) -> Result<Pulled> {
        self.relay.expose(&self.request.dest).await?;

        let chain = ChainRead {
            worker: self.worker,
            relay: self.relay,
            target: self.target,
            trainer_handles: sources,
            deadline: self.request.deadline,
            patience: self.relay_patience,
            cancel: self.request.cancel.child_token(),
        };
        let totals = chain.run(upstreams).await?;

        let mut pulled = Pulled::of(totals.traffic);
        pulled.relayed_bytes = totals.relayed_bytes;
        Ok(pulled)
    }
}

/// Whether enough of one rank's pieces have a delta. Those with none come straight from the
/// trainer, so where relays could share that load, they must be the smaller part.
fn has_enough_deltas(deltas: &[Option<u32>], uses_relays: bool) -> bool {
    let with_delta = deltas.iter().flatten().count();
    if uses_relays {
        with_delta > deltas.len() / 2
    } else {
        with_delta > 0
    }
}
