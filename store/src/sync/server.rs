//! The actor that answers pulls for one rank of a trainer.
//!
//! It shares the rank's snapshot store with the publisher, and runs on another thread than the
//! trainer does, so a busy trainer delays no pull. A pull sends it [`Pin`], perhaps [`Describe`]
//! and [`Compare`], then [`Confirm`], perhaps [`NoteWants`], and at last [`Release`].
//!
//! Every pin has a lease. It ends at the pull's deadline, or when the pull's proc is gone, so a
//! subscriber that dies or hangs holds no snapshot for ever.

use std::{collections::HashMap, sync::Arc, time::Duration};

use actix::{
    Actor, ActorFutureExt, AsyncContext, Context, Handler, Message, ResponseActFuture,
    ResponseFuture, SpawnHandle, WrapFuture,
};
use actix_mesh::{Cause, Proc, ProcId, remote};
use actix_mesh_metrics::Meter;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::{
    demand::{Demand, Wants},
    manifest::Manifest,
    snapshot::Snapshot,
    snapshot_store::{PinResult, Refusal, SnapshotStore, VersionReq},
    twins::{Comparisons, PartPair},
};
use crate::{
    error::{Error, Result},
    observe::{Took, count_served},
    worker::join,
};

/// What a rank holds of one version.
pub(super) struct VersionData {
    pub manifest: Arc<Manifest>,
    /// It is empty in direct mode, where a version has no memory but the trainer's.
    pub snapshot: Snapshot,
    comparisons: Arc<Comparisons>,
}

impl VersionData {
    pub fn new(manifest: Arc<Manifest>, snapshot: Snapshot) -> Self {
        Self {
            manifest,
            snapshot,
            comparisons: Arc::default(),
        }
    }
}

/// One rank's snapshot store, as its publisher and its server share it.
///
/// The publisher takes a version out before it touches that version's memory. So if the version is
/// still here after a read has ended, that read saw nothing else.
#[derive(Clone)]
pub(super) struct SharedSnapshots {
    pub rank: usize,
    /// `None` once the publisher is dropped.
    store: Arc<Mutex<Option<SnapshotStore<VersionData>>>>,
    /// `None` if the publisher can't suit its subscribers.
    pub demand: Option<Arc<Mutex<Demand>>>,
}

impl SharedSnapshots {
    pub fn new(rank: usize, first_version: u64, demand: Option<Demand>) -> Self {
        let store = SnapshotStore::new(first_version);
        Self {
            rank,
            store: Arc::new(Mutex::new(Some(store))),
            demand: demand.map(|demand| Arc::new(Mutex::new(demand))),
        }
    }

    /// Fails once the publisher is dropped.
    pub fn lock(&self) -> Result<MappedMutexGuard<'_, SnapshotStore<VersionData>>> {
        MutexGuard::try_map(self.store.lock(), Option::as_mut).map_err(|_| Error::PublisherGone {
            rank: self.rank,
            cause: Cause::Stopped,
        })
    }

    /// Takes out every version, and ends every wait.
    pub fn close(&self) {
        // The snapshots are freed after the lock has been let go.
        let store = self.store.lock().take();
        drop(store);
    }
}

pub(super) struct VersionServer {
    proc: Proc,
    snapshots: SharedSnapshots,
    /// By the pull's id: the future that releases its pin when the lease ends.
    leases: HashMap<u64, SpawnHandle>,
    pulls: Meter,
}

impl VersionServer {
    pub fn new(proc: Proc, snapshots: SharedSnapshots, pulls: Meter) -> Self {
        Self {
            proc,
            snapshots,
            leases: HashMap::new(),
            pulls,
        }
    }

    /// Starts the pull's lease, unless an earlier request of the same pull has.
    fn start_lease(&mut self, pin: &Pin, ctx: &mut Context<Self>) {
        let pull_id = pin.pull_id;
        if self.leases.contains_key(&pull_id) {
            return;
        }

        let lapsed = tokio::time::timeout(pin.limit, self.proc.ended(pin.puller));
        let release = lapsed.into_actor(self).map(move |lapsed, server, _| {
            // A pull that is only late will say so, or has merely waited in vain.
            let has_lost_its_proc = lapsed.is_ok();
            if has_lost_its_proc {
                server.pulls.failed();
            }

            server.leases.remove(&pull_id);
            server.release(pull_id);
        });
        self.leases.insert(pull_id, ctx.spawn(release));
    }

    fn release(&self, pull_id: u64) {
        let unneeded = match self.snapshots.lock() {
            Ok(mut snapshots) => snapshots.release(pull_id),
            Err(_) => return,
        };

        // Freeing a snapshot takes a while, and other pulls are waiting for answers.
        if !unneeded.is_empty() {
            tokio::task::spawn_blocking(move || drop(unneeded));
        }
    }
}

impl Actor for VersionServer {
    type Context = Context<Self>;
}

/// Waits for a version and pins it, in place of whatever this pull had pinned here before.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<PinResult>")]
pub(super) struct Pin {
    pub pull_id: u64,
    pub puller: ProcId,
    pub wanted: VersionReq,
    /// Whether it waits if there is no room for another pin, or is refused.
    pub may_queue: bool,
    /// How long the lease lasts. A version that doesn't come in that time counts as gone.
    pub limit: Duration,
}

impl Handler<Pin> for VersionServer {
    // The wait belongs to the actor, so that its caller hears if the actor is stopped.
    type Result = ResponseActFuture<Self, Result<PinResult>>;

    fn handle(&mut self, pin: Pin, ctx: &mut Context<Self>) -> Self::Result {
        self.start_lease(&pin, ctx);

        let snapshots = self.snapshots.clone();
        let pending = snapshots
            .lock()
            .map(|mut snapshots| snapshots.pin(pin.pull_id, pin.wanted, pin.may_queue));

        let answer = async move {
            if let Ok(answer) = pending?.await {
                return Ok(answer);
            }

            // The wait was ended with no answer: by the publisher's drop, which makes this lock
            // fail, or else by the pull's release or its next request.
            drop(snapshots.lock()?);
            Ok(Err(Refusal::Gone))
        };
        Box::pin(answer.into_actor(self))
    }
}

/// Asks for a version's manifest. The answer is `None` if the rank no longer has that version.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Option<Arc<Manifest>>>")]
pub(super) struct Describe {
    pub version: u64,
}

impl Handler<Describe> for VersionServer {
    type Result = Result<Option<Arc<Manifest>>>;

    fn handle(&mut self, Describe { version }: Describe, _: &mut Context<Self>) -> Self::Result {
        let snapshots = self.snapshots.lock()?;
        Ok(snapshots.get(version).map(|data| data.manifest.clone()))
    }
}

/// Asks whether some parts of a version are equal, pair by pair. The answer is `None` if the rank
/// no longer has that version.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Option<Vec<bool>>>")]
pub(super) struct Compare {
    pub version: u64,
    pub pairs: Vec<PartPair>,
}

impl Handler<Compare> for VersionServer {
    type Result = ResponseFuture<Result<Option<Vec<bool>>>>;

    fn handle(
        &mut self,
        Compare { version, pairs }: Compare,
        _: &mut Context<Self>,
    ) -> Self::Result {
        let snapshots = self.snapshots.clone();

        Box::pin(join(tokio::task::spawn_blocking(move || {
            let copy = |data: &VersionData| {
                (
                    data.manifest.clone(),
                    data.snapshot.regions(),
                    data.comparisons.clone(),
                )
            };
            let Some((manifest, segments, comparisons)) = snapshots.lock()?.get(version).map(copy)
            else {
                return Ok(None);
            };

            let compare = |pair| comparisons.are_equal(pair, &manifest, &segments);
            let verdicts = pairs.into_iter().map(compare).collect::<Result<_>>()?;

            // If the pin has lapsed, the memory may have been reused meanwhile.
            Ok(snapshots.lock()?.get(version).is_some().then_some(verdicts))
        })))
    }
}

/// Asks whether the rank still has a version, which a subscriber of this `layout` has read.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Confirmation>")]
pub(super) struct Confirm {
    pub version: u64,
    pub layout: u64,
    /// What it has read from this rank. `None` if the read failed.
    pub took: Option<Took>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Confirmation {
    pub has_version: bool,
    /// Whether the rank asks for [`NoteWants`].
    pub lacks_wants: bool,
}

impl Handler<Confirm> for VersionServer {
    type Result = Result<Confirmation>;

    fn handle(&mut self, confirm: Confirm, _: &mut Context<Self>) -> Self::Result {
        let has_version = self.snapshots.lock()?.get(confirm.version).is_some();
        let demand = self.snapshots.demand.as_ref();
        count_served(&self.pulls, confirm.took.filter(|_| has_version));

        Ok(Confirmation {
            has_version,
            lacks_wants: demand.is_some_and(|demand| demand.lock().note_pull(confirm.layout)),
        })
    }
}

/// Tells the rank what subscribers of this `layout` take from it.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct NoteWants {
    pub layout: u64,
    pub wants: Wants,
}

impl Handler<NoteWants> for VersionServer {
    type Result = ();

    fn handle(&mut self, NoteWants { layout, wants }: NoteWants, _: &mut Context<Self>) {
        if let Some(demand) = &self.snapshots.demand {
            demand.lock().insert(layout, wants);
        }
    }
}

/// Ends a pull's pin or its wait, and its lease.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct Release {
    pub pull_id: u64,
}

impl Handler<Release> for VersionServer {
    type Result = ();

    fn handle(&mut self, Release { pull_id }: Release, ctx: &mut Context<Self>) {
        if let Some(lease) = self.leases.remove(&pull_id) {
            ctx.cancel_future(lease);
        }
        self.release(pull_id);
    }
}

remote!(VersionServer: Pin, Describe, Compare, Confirm, NoteWants, Release);
