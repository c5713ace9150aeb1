//! Lands the bytes of a version, by the cheapest way that is open.
//!
//! 1. *Deltas*, if the subscriber has the version before and little has changed (`patch.rs`).
//! 2. *Relays*, if they are in use and another subscriber has the same layout (`relayed.rs`).
//! 3. Otherwise, every byte from the trainer.
//!
//! Without a trainer, only the second is open.

use std::{sync::Arc, time::Duration};

use actix_mesh::{ProcId, plugin::ProcExt};
use actix_mesh_runtime::Deadline;
use actix_rdma::Handle;

use super::{
    pace::Pace,
    patch::{DeltaBase, Patches},
    pins::Pinned,
    protocol::{JoinRelays, RelayedPull, Upstreams},
    pulled::Pulled,
    relay::RelayHandle,
    relayed::{Origin, RelayedRead},
    request::Request,
    resolver::Resolver,
    route::Target,
    source::{Holders, Source},
};
use crate::{
    error::Result,
    transfer::{Move, Reader, Spilled, Traffic},
    worker::Worker,
};

/// What a read has brought.
pub(super) struct Read {
    pub pulled: Pulled,
    /// Of the route's chunks, if the read has needed them anyway.
    pub checksums: Option<Vec<u32>>,
    /// The bytes that came from the trainer, by its procs.
    pub owners: Vec<(ProcId, usize)>,
}

impl From<Traffic> for Read {
    fn from(mut traffic: Traffic) -> Self {
        Self {
            owners: std::mem::take(&mut traffic.owners),
            pulled: Pulled::of(traffic),
            checksums: None,
        }
    }
}

/// The read of one attempt at a pull.
pub(super) struct Landing<'a> {
    pub worker: &'a Arc<Worker>,
    pub resolver: &'a Resolver,
    /// This subscriber's own.
    pub relay: &'a RelayHandle,
    pub relay_patience: Duration,
    pub pace: &'a Pace,
    pub request: &'a Request,
    pub target: &'a Target,
    pub source: &'a Source,
}

impl Landing<'_> {
    /// Fills the target. The last pull has left `base`. When this returns, with an error too,
    /// nothing more will land.
    pub async fn run(&self, patches: &Patches, base: Option<DeltaBase>) -> Result<Read> {
        let pinned = match self.source {
            Source::Trainer(pinned) => pinned,
            Source::Holders(holders) => return self.read_from_holders(holders).await,
        };
        let route = &self.target.route;
        let sources = route.handles(&pinned.versions)?;
        let spilled = route.spilled(&pinned.versions);

        if let Some(base) = base
            && self.can_patch(pinned, &base).await?
        {
            return self.read_deltas(pinned, patches, &sources, spilled).await;
        }

        if route.terms.uses_relays
            && let Some(upstreams) = self.join_relays().await
        {
            let procs = pinned.servers().iter().map(|server| server.id().proc());
            let round_trips = procs.filter_map(|proc| self.worker.proc.round_trip(proc));
            let origin = Origin::Trainer {
                handles: &sources,
                spilled: &spilled,
                round_trip: round_trips.max().unwrap_or_default(),
            };
            return self.read_relayed(upstreams, origin).await;
        }

        self.read_from_trainer(&sources, spilled).await
    }

    fn reader(&self, spilled: Spilled) -> Reader {
        let cancel = self.request.cancel.clone();
        let mut reader = Reader::new(self.worker, self.request.deadline, cancel);
        reader.spilled = spilled;
        reader.progress = self.request.progress.clone();
        reader
    }

    async fn read_from_trainer(&self, sources: &[Handle], spilled: Spilled) -> Result<Read> {
        let Target { route, tensors } = self.target;

        let mut reader = self.reader(spilled);
        reader
            .progress
            .begin(|| route.moves.iter().map(Move::byte_len).sum());
        reader.read(&route.moves, sources, tensors).await?;
        Ok(reader.traffic.into())
    }

    /// Whether this version's deltas are worth using, and the destination now has what they apply
    /// to.
    async fn can_patch(&self, pinned: &Pinned, base: &DeltaBase) -> Result<bool> {
        if base.version + 1 != pinned.version() {
            return Ok(false);
        }

        let uses_relays = self.target.route.terms.uses_relays;
        let mut deltas_by_rank = pinned.versions.iter().flat_map(|info| &info.deltas);
        if !deltas_by_rank.any(|deltas| has_enough_deltas(deltas, uses_relays)) {
            return Ok(false);
        }

        let is_elsewhere = base.address != self.target.address();
        let previous = self.request.previous.clone().filter(|_| is_elsewhere);
        let dest = self.request.dest.tensors.clone();
        let target = self.target.clone();

        // The tensors' owner may have changed them since the last pull.
        let checksums = move || {
            if let Some(previous) = previous
                && dest.has_elements_of(&previous)
            {
                dest.copy_from(&previous)?;
            }
            target.checksums()
        };
        Ok(*self.worker.compute(checksums).await? == *base.checksums)
    }

    async fn read_deltas(
        &self,
        pinned: &Pinned,
        patches: &Patches,
        sources: &[Handle],
        spilled: Spilled,
    ) -> Result<Read> {
        let mut reader = self.reader(spilled);
        let saved_bytes = patches
            .read(&mut reader, self.target, &pinned.versions, sources)
            .await?;

        let mut read = Read::from(reader.traffic);
        read.pulled.is_delta = saved_bytes;
        Ok(read)
    }

    /// Tells the hub of this pull, and gives the earlier pulls that it can read from. `None` if
    /// there is nobody to relay to or from.
    async fn join_relays(&self) -> Option<Upstreams> {
        // A hub that doesn't answer is no error, since the source can be read without it.
        let is_hub_there = self.resolver.news.borrow().is_some();
        if !is_hub_there {
            return None;
        }

        let join = |topic| JoinRelays {
            topic,
            layout: self.request.dest.layout,
            epoch: self.source.epoch(),
            pull: RelayedPull {
                relay: self.relay.id(),
                pull_id: self.source.pull_id(),
            },
        };
        let limit = Deadline::after(self.relay_patience.min(self.request.deadline.left()));
        let joining = self.resolver.hub.ask(join, limit);
        self.request.unless_cancelled(joining).await.ok().flatten()
    }

    /// Newcomers pass the version on to each other, and the holders take the trainer's place.
    async fn read_from_holders(&self, holders: &Holders) -> Result<Read> {
        let is_own = holders.pulls[0].relay.name() == self.relay.id().name();
        let joined = if is_own {
            None
        } else {
            self.join_relays().await
        };

        let mut upstreams = joined.unwrap_or_else(|| vec![Vec::new()]);
        for stripe in &mut upstreams {
            let others = holders.pulls.iter().filter(|pull| !stripe.contains(pull));
            stripe.extend(Vec::from_iter(others.cloned()));
        }

        let origin = Origin::Holder {
            version: holders.epoch.version,
            checksums: &holders.description.checksums,
        };
        self.read_relayed(upstreams, origin).await
    }

    async fn read_relayed(&self, upstreams: Upstreams, origin: Origin<'_>) -> Result<Read> {
        self.relay.expose(&self.request.dest.tensors).await?;

        let read = RelayedRead {
            worker: self.worker,
            relay: self.relay,
            target: self.target,
            origin,
            deadline: self.request.deadline,
            patience: self.relay_patience,
            pace: self.pace,
            progress: &self.request.progress,
            cancel: self.request.cancel.child_token(),
        };
        let totals = read.run(upstreams).await?;

        let mut read = Read::from(totals.traffic);
        read.pulled.relayed_bytes = totals.relayed_bytes;
        read.checksums = Some(totals.checksums);
        Ok(read)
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
