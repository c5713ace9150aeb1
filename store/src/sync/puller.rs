//! One pull, from finding the publishers to the word that what was read is one version.

use std::{sync::Arc, time::Duration};

use actix_mesh::RemoteAddr;
use actix_rdma::{Handle, Transport};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::{
    Feed,
    agree::{Pins, ask_all},
    feed::{Edition, Enlist, Roster},
    manifest::Grant,
    patch::{self, Patch},
    relay::{Board, Chain, Relay},
    route::{Destination, Route, fingerprint},
    shelf::Want,
    source::{Describe, Source},
};
use crate::{
    Error,
    error::Result,
    transfer::{Reader, Traffic},
    worker::{Deadline, Owned, cancelled},
};

/// How long the feed has, beyond a deadline, to say which ranks are missing.
const GRACE: Duration = Duration::from_secs(1);
/// The longest that one question waits at the feed, where it outlasts a pull that is dropped.
const ROSTER_WAIT: Duration = Duration::from_secs(1);

/// How a pull went. Its counts are of the attempt that succeeded.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Pulled {
    version: u64,
    bytes: usize,
    relayed_bytes: usize,
    is_delta: bool,
    retries: usize,
    transports: Vec<Transport>,
}

impl Pulled {
    fn of(traffic: Traffic) -> Self {
        Self {
            bytes: traffic.bytes,
            transports: traffic.transports,
            ..Self::default()
        }
    }

    /// The version that every tensor now holds.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The bytes that were read from other tensors' memory.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// How many of them came from other subscribers.
    pub fn relayed_bytes(&self) -> usize {
        self.relayed_bytes
    }

    /// Whether deltas saved any bytes.
    pub fn is_delta(&self) -> bool {
        self.is_delta
    }

    /// How often it started again because it overlapped an update.
    pub fn retries(&self) -> usize {
        self.retries
    }

    /// The transports that carried the bytes.
    pub fn transports(&self) -> &[Transport] {
        &self.transports
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) enum Wish {
    Latest,
    Next,
    Version(u64),
}

#[derive(Clone)]
pub(super) struct Order {
    pub wish: Wish,
    pub deadline: Deadline,
    pub cancel: CancellationToken,
}

impl Order {
    /// For steps that write nothing, and so can be dropped.
    pub async fn unless_cancelled<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        self.cancel
            .run_until_cancelled(step)
            .await
            .unwrap_or_else(|| Err(cancelled()))
    }
}

/// What the destination holds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Contents {
    Untouched,
    Mixed,
    Version(u64),
}

/// What a subscriber knows of its present publishers.
pub(super) struct Session {
    route: Arc<Route>,
    patches: Arc<[Patch]>,
    last_version: Option<u64>,
    /// The chunks' checksums at that version, if deltas are in use.
    sums: Vec<u32>,
}

pub(super) struct Puller {
    pub feed: Feed,
    pub dest: Arc<Destination>,
    pub relay: Owned<Relay>,
    pub relays: Option<bool>,
    pub patience: Duration,
    pub board: watch::Sender<Board>,
    pub contents: watch::Sender<Contents>,
    pub session: Option<Session>,
}

impl Puller {
    /// Waits until the wish could be met, and tells with which version. Nothing is read.
    pub async fn wait(&mut self, order: &Order) -> Result<u64> {
        Ok(order.unless_cancelled(self.pin(order)).await?.2[0].version)
    }

    pub async fn pull(&mut self, order: &Order) -> Result<Pulled> {
        let mut retries = 0;
        loop {
            match self.attempt(order).await {
                Ok(Some(pulled)) => return Ok(Pulled { retries, ..pulled }),
                Ok(None) => retries += 1,
                Err(error) if *self.contents.borrow() != Contents::Mixed => return Err(error),
                Err(_) if retries > 0 && order.deadline.has_passed() => {
                    let cure = format!(
                        "a pause between updates, after {retries} tries; snapshots need none"
                    );
                    return Err(Error::Mixed(Box::new(order.deadline.missed(cure))));
                }
                Err(error) => return Err(Error::Mixed(Box::new(error))),
            }
        }
    }

    /// `None` if it overlapped an update.
    async fn attempt(&mut self, order: &Order) -> Result<Option<Pulled>> {
        let (route, pins, grants) = order.unless_cancelled(self.pin(order)).await?;
        let version = grants[0].version;
        // Followers may ask as soon as the feed has heard of this pull.
        self.board
            .send_modify(|board| (board.ticket, board.sums) = (Some(pins.ticket), Vec::new()));
        let before = self.contents.send_replace(Contents::Mixed);
        let read = self.read(order, &grants, pins.ticket, before).await;
        if read.is_err() {
            self.board.send_modify(|board| board.ticket = None);
        }
        let intact = match read {
            Err(error) if order.deadline.has_passed() => return Err(error),
            // A read fails too when its version goes, and the publishers can name that cause.
            _ => order.unless_cancelled(pins.confirm(version)).await?,
        };
        let lost = intact
            .iter()
            .zip(&route.manifests)
            .filter(|(intact, _)| !**intact);
        match lost.map(|(_, manifest)| manifest.live.is_some()).min() {
            Some(true) => return Ok(None),
            Some(false) => return Err(Error::VersionGone(version)),
            None => drop(pins),
        }
        let pulled = Pulled { version, ..read? };
        let sums = match route.has_echoes() || route.has_deltas() {
            true => self.relay.worker.compute(move || finish(&route)).await?,
            false => Vec::new(),
        };
        // The owner of a dropped pull may have been writing to its tensors under those checksums.
        if order.cancel.is_cancelled() {
            return Err(cancelled());
        }
        self.session.iter_mut().for_each(|session| {
            (session.last_version, session.sums) = (Some(version), sums.clone())
        });
        self.contents.send_replace(Contents::Version(version));
        Ok(Some(pulled))
    }

    async fn pin(&mut self, order: &Order) -> Result<(Arc<Route>, Pins, Vec<Grant>)> {
        let mut lost = None;
        loop {
            let session = match &self.session {
                Some(session) if lost.is_none() => session,
                _ => self.connect(order.deadline, lost.take()).await?,
            };
            let want = match (order.wish, session.last_version) {
                (Wish::Version(version), _) => Want::Exactly(version),
                (Wish::Next, Some(last)) => Want::AtLeast(last + 1),
                _ => Want::AtLeast(0),
            };
            let pins = Pins::new(&session.route.ranks, order.deadline);
            match pins.agree(want).await {
                Ok(grants) => return Ok((session.route.clone(), pins, grants)),
                Err(error @ Error::PublisherGone { .. }) => lost = Some(error),
                Err(error) => return Err(error),
            }
        }
    }

    /// Plans for the feed's present publishers. If they are still those that failed with `lost`, that is the error.
    async fn connect(&mut self, deadline: Deadline, lost: Option<Error>) -> Result<&Session> {
        let worker = &self.relay.worker;
        let roster = loop {
            let (ask, limit) = (
                Roster(deadline.left().min(ROSTER_WAIT)),
                Deadline::after(deadline.left() + GRACE),
            );
            match self.feed.ask(&worker.proc, ask, limit).await {
                Ok(Ok(roster)) => break roster,
                Ok(Err(missing)) if deadline.has_passed() => return Err(deadline.missed(missing)),
                Ok(Err(_)) => {}
                Err(error) => return Err(lost.unwrap_or(error)),
            }
        };
        let ranks: Vec<RemoteAddr<Source>> =
            roster.into_iter().map(|id| worker.proc.addr(id)).collect();
        if let Some(error) = lost.filter(|_| {
            self.session
                .as_ref()
                .is_some_and(|old| old.route.ranks == ranks)
        }) {
            return Err(error);
        }
        let manifests = ask_all(&ranks, || Describe, deadline, "the list of tensors").await?;
        let (dest, home, relays) = (self.dest.clone(), worker.proc.id(), self.relays);
        let plan = move || {
            let route = Route::plan(&dest, (ranks, manifests), home, relays)?;
            let patches = if route.has_deltas() {
                patch::plan(&route)
            } else {
                Arc::default()
            };
            Ok(Session {
                route: Arc::new(route),
                patches,
                last_version: None,
                sums: Vec::new(),
            })
        };
        let session = worker.compute(plan).await?;
        Ok(self.session.insert(session))
    }

    /// Reads by the cheapest way that is open: deltas, then relays, then the trainer alone.
    async fn read(
        &self,
        order: &Order,
        grants: &[Grant],
        ticket: u64,
        before: Contents,
    ) -> Result<Pulled> {
        let session = self.session.as_ref().expect("grants come from a session");
        let (worker, route, version) = (&self.relay.worker, &session.route, grants[0].version);
        let handles = route.handles(grants)?;
        let mut reader = Reader::new(worker, order.deadline, order.cancel.clone());

        let holds_base = session
            .last_version
            .is_some_and(|last| last + 1 == version && before == Contents::Version(last));
        let is_sparse = grants
            .iter()
            .flat_map(|grant| &grant.deltas)
            .any(|deltas| is_mostly_sparse(deltas, route.relays));
        if holds_base && is_sparse {
            // The owner may have changed its tensors since.
            let checked = route.clone();
            if worker.compute(move || checked.checksums()).await? == session.sums {
                let is_delta =
                    patch::read(&mut reader, (route, &session.patches), grants, &handles).await?;
                return Ok(Pulled {
                    is_delta,
                    ..Pulled::of(reader.traffic)
                });
            }
        }
        if route.relays
            && let Some(pulled) = self
                .read_relayed(order, route, &handles, (version, ticket))
                .await?
        {
            return Ok(pulled);
        }
        reader.read(&route.moves, &handles, &route.tensors).await?;
        Ok(Pulled::of(reader.traffic))
    }

    /// `None` if there is nobody to relay to or from.
    async fn read_relayed(
        &self,
        order: &Order,
        route: &Arc<Route>,
        handles: &[Handle],
        (version, ticket): (u64, u64),
    ) -> Result<Option<Pulled>> {
        let (worker, edition) = (
            &self.relay.worker,
            Edition {
                roster: fingerprint(&route.ranks),
                version,
            },
        );
        let enlist = Enlist {
            relay: self.relay.addr.id().clone(),
            edition,
            ticket,
        };
        let enlisted = self.feed.ask(
            &worker.proc,
            enlist,
            Deadline::after(self.patience.min(order.deadline.left())),
        );
        // The trainer can be read with no feed.
        let Ok(Some(ahead)) = order.unless_cancelled(enlisted).await else {
            self.board.send_modify(|board| board.ticket = None);
            return Ok(None);
        };
        if self.board.borrow().exposures.is_empty() {
            let exposures = worker.expose(&route.tensors).await?;
            self.board.send_modify(|board| board.exposures = exposures);
        }
        let (deadline, cancel) = (order.deadline, order.cancel.child_token());
        let chain = Chain {
            worker,
            route,
            handles,
            deadline,
            patience: self.patience,
            cancel,
        };
        let (traffic, relayed_bytes) = chain.read(ahead, &self.board).await?;
        Ok(Some(Pulled {
            relayed_bytes,
            ..Pulled::of(traffic)
        }))
    }
}

/// Pieces with no delta come straight from the trainer, so where relays could share that load, they must be few.
fn is_mostly_sparse(deltas: &[Option<u32>], relays: bool) -> bool {
    let sparse = deltas.iter().flatten().count();
    sparse > if relays { deltas.len() / 2 } else { 0 }
}

/// Completes the destination, and gives the checksums that the next delta is held against.
fn finish(route: &Route) -> Result<Vec<u32>> {
    route.echo()?;
    if route.has_deltas() {
        route.checksums()
    } else {
        Ok(Vec::new())
    }
}
