//! The second half of a pull: from a pinned version to the word that what was read is that version.

use std::{sync::Arc, time::Duration};

use actix_rdma::{ErrorKind, Handle};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{
    Pulled,
    feed::{Edition, Enlist},
    finder::{Finder, Pinned, Selector},
    patch::{self, Patch},
    relay::{Board, Chain, Relay},
    route::{Destination, Route, Target, fingerprint, layout_of},
};
use crate::{
    Error,
    error::Result,
    tensor::Distinct,
    transfer::Reader,
    worker::{Deadline, Owned, cancelled},
};

pub(super) struct Order {
    pub selector: Selector,
    pub weights: Arc<Distinct>,
    pub deadline: Deadline,
    pub cancel: CancellationToken,
}

impl Order {
    /// For steps that write nothing, and so can be dropped.
    async fn unless_cancelled<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = self.cancel.run_until_cancelled(step).await;
        outcome.unwrap_or_else(|| Err(cancelled()))
    }

    /// A pin lapses at the deadline, and its version may then go.
    fn check_pin_lasts(&self, version: u64) -> Result<()> {
        match self.deadline.has_passed() {
            true => Err(self
                .deadline
                .missed(format!("version {version} to be read"))),
            false => Ok(()),
        }
    }
}

/// What the destination holds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Contents {
    Untouched,
    Mixed,
    Version(u64),
}

/// It serves every pull for as long as both sides keep their names and layouts.
pub(super) struct Plan {
    route: Arc<Route>,
    patches: Arc<[Patch]>,
    /// If deltas are in use: the last version that was pulled, and the chunks' checksums at that version.
    base: Option<(u64, Vec<u32>)>,
}

pub(super) struct Puller {
    pub finder: Finder,
    pub relay: Owned<Relay>,
    pub may_cast: bool,
    pub relays: Option<bool>,
    pub patience: Duration,
    pub board: watch::Sender<Board>,
    pub contents: watch::Sender<Contents>,
}

impl Puller {
    pub async fn pull(
        &self,
        plan: &mut Option<Plan>,
        order: &Order,
        pinned: Pinned,
    ) -> Result<Pulled> {
        let mut first = Some(pinned);
        let mut retries = 0;
        loop {
            match self.attempt(plan, order, first.take()).await {
                Ok(Some(mut pulled)) => {
                    pulled.retries = retries;
                    return Ok(pulled);
                }
                Ok(None) => retries += 1,
                Err(_) if retries > 0 && order.deadline.has_passed() => {
                    let cure = format!(
                        "a pause between updates, after {retries} tries; snapshots need none"
                    );
                    return Err(self.with_contents(order.deadline.missed(cure)));
                }
                Err(error) => return Err(self.with_contents(error)),
            }
        }
    }

    /// Makes an error say so if the destination holds no single version.
    pub fn with_contents(&self, error: Error) -> Error {
        match *self.contents.borrow() {
            Contents::Mixed => Error::Mixed(Box::new(error)),
            Contents::Untouched | Contents::Version(_) => error,
        }
    }

    /// `None` if it overlapped an update in direct mode.
    async fn attempt(
        &self,
        plan: &mut Option<Plan>,
        order: &Order,
        pinned: Option<Pinned>,
    ) -> Result<Option<Pulled>> {
        let pinned = match pinned {
            Some(pinned) => pinned,
            None => {
                let pinning = self.finder.pin(order.selector, order.deadline);
                order.unless_cancelled(pinning).await?
            }
        };
        let version = pinned.version();
        let plan = self.plan(plan, order, &pinned);
        let plan = order.unless_cancelled(plan).await?;
        order.check_pin_lasts(version)?;
        let Some(plan) = plan else {
            return Ok(None);
        };
        let target = Target {
            route: plan.route.clone(),
            tensors: order.weights.tensors.clone(),
        };

        // Followers may ask as soon as the feed has heard of this pull.
        self.board.send_modify(|board| {
            board.ticket = Some(pinned.pins.ticket);
            board.sums.clear();
        });
        self.contents.send_replace(Contents::Mixed);
        let read = self.read(plan, order, &target, &pinned).await;
        if read.is_err() {
            self.board.send_modify(|board| board.ticket = None);
        }

        let intact = match read {
            Err(error) if order.deadline.has_passed() => return Err(error),
            // A read fails too when its version goes, and the publishers can name that cause.
            _ => order.unless_cancelled(pinned.pins.confirm(version)).await?,
        };
        if let Some(rank) = intact.iter().position(|is_intact| !is_intact) {
            order.check_pin_lasts(version)?;
            let is_direct = target.route.manifests[rank].live.is_some();
            return if is_direct {
                Ok(None)
            } else {
                Err(Error::VersionGone(version))
            };
        }
        let mut pulled = read.map_err(explain_stale)?;
        pulled.version = version;
        pulled.attachments = pinned
            .grants
            .iter()
            .map(|grant| grant.attachment.to_vec())
            .collect();
        drop(pinned);

        if target.route.has_echoes() || target.route.has_deltas() {
            let sums = self.relay.worker.compute(move || finish(&target)).await?;
            plan.base = sums.map(|sums| (version, sums));
        }
        self.finder.note_pulled(&plan.route.ranks, version);
        self.contents.send_replace(Contents::Version(version));
        Ok(Some(pulled))
    }

    /// The last plan if it still fits, or else a new one. `None` if the version was lost meanwhile.
    async fn plan<'a>(
        &self,
        last: &'a mut Option<Plan>,
        order: &Order,
        pinned: &Pinned,
    ) -> Result<Option<&'a mut Plan>> {
        last.take_if(|plan| !plan.route.fits(&pinned.grants, &order.weights));
        if let Some(plan) = last {
            return Ok(Some(plan));
        }
        let Some(manifests) = pinned.pins.describe(pinned.version()).await? else {
            return Ok(None);
        };

        let worker = &self.relay.worker;
        let ranks = pinned.pins.ranks.clone();
        let home = worker.proc.id();
        let destination = Destination::new(&order.weights, self.may_cast);
        let relays = self.relays;
        let plan = worker.compute(move || {
            let route = Route::plan(destination, ranks, manifests, home, relays)?;
            let patches = if route.has_deltas() {
                patch::plan(&route)
            } else {
                Arc::default()
            };
            Ok(Plan {
                route: Arc::new(route),
                patches,
                base: None,
            })
        });
        Ok(Some(last.insert(plan.await?)))
    }

    /// Reads by the cheapest way that is open: deltas, then relays, then the trainer alone.
    async fn read(
        &self,
        plan: &mut Plan,
        order: &Order,
        target: &Target,
        pinned: &Pinned,
    ) -> Result<Pulled> {
        let worker = &self.relay.worker;
        let route = &target.route;
        let handles = route.handles(&pinned.grants)?;
        let mut reader = Reader::new(worker, order.deadline, order.cancel.clone());

        let mut deltas = pinned.grants.iter().flat_map(|grant| &grant.deltas);
        if let Some((base, sums)) = plan.base.take()
            && base + 1 == pinned.version()
            && deltas.any(|deltas| is_mostly_sparse(deltas, route.relays))
        {
            // The owner may have changed its tensors since.
            let checked = target.clone();
            if worker.compute(move || checked.checksums()).await? == sums {
                let is_delta =
                    patch::read(&mut reader, target, &plan.patches, &pinned.grants, &handles)
                        .await?;
                let mut pulled = Pulled::of(reader.traffic);
                pulled.is_delta = is_delta;
                return Ok(pulled);
            }
        }

        if route.relays
            && let Some(pulled) = self.read_relayed(order, target, &handles, pinned).await?
        {
            return Ok(pulled);
        }
        reader.read(&route.moves, &handles, &target.tensors).await?;
        Ok(Pulled::of(reader.traffic))
    }

    /// `None` if there is nobody to relay to or from.
    async fn read_relayed(
        &self,
        order: &Order,
        target: &Target,
        handles: &[Handle],
        pinned: &Pinned,
    ) -> Result<Option<Pulled>> {
        let worker = &self.relay.worker;
        let enlist = |topic| Enlist {
            topic,
            relay: self.relay.addr.id().clone(),
            layout: layout_of(&order.weights),
            edition: Edition {
                roster: fingerprint(&pinned.pins.ranks),
                version: pinned.version(),
            },
            ticket: pinned.pins.ticket,
        };
        let limit = Deadline::after(self.patience.min(order.deadline.left()));
        let enlisted = self.finder.feed.ask(&worker.proc, enlist, limit);
        // The trainer can be read with no feed.
        let Ok(Some(ahead)) = order.unless_cancelled(enlisted).await else {
            self.board.send_modify(|board| {
                board.ticket = None;
                board.exposures.clear();
            });
            return Ok(None);
        };

        if !order.weights.lie_in(&self.board.borrow().exposures) {
            let exposures = worker.expose_unversioned(&target.tensors).await?;
            self.board.send_modify(|board| board.exposures = exposures);
        }
        let chain = Chain {
            worker,
            target,
            handles,
            deadline: order.deadline,
            patience: self.patience,
            cancel: order.cancel.child_token(),
        };
        let (traffic, relayed_bytes) = chain.read(ahead, &self.board).await?;
        let mut pulled = Pulled::of(traffic);
        pulled.relayed_bytes = relayed_bytes;
        Ok(Some(pulled))
    }
}

/// For the read of a version that every rank still has.
fn explain_stale(error: Error) -> Error {
    match error {
        Error::Rdma(error) if *error.kind() == ErrorKind::Stale => Error::Invalid(
            "a direct publisher's tensors were changed outside an update; wrap each change in update(), \
             or publish snapshots"
                .into(),
        ),
        other => other,
    }
}

/// Pieces with no delta come straight from the trainer, so where relays could share that load, they must be few.
fn is_mostly_sparse(deltas: &[Option<u32>], relays: bool) -> bool {
    let sparse = deltas.iter().flatten().count();
    sparse > if relays { deltas.len() / 2 } else { 0 }
}

/// Completes the destination, and gives the checksums that the next delta is held against.
fn finish(target: &Target) -> Result<Option<Vec<u32>>> {
    target.echo()?;
    target
        .route
        .has_deltas()
        .then(|| target.checksums())
        .transpose()
}
