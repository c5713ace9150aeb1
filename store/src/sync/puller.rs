//! The second half of a pull: from a pinned version to tensors that are known to hold it.
//!
//! An attempt plans, reads, confirms and completes, in that order: see [`Puller::attempt`]. With
//! snapshots there is only ever one attempt. A direct publisher may begin an update at any time,
//! and an attempt that overlaps one starts again with a later version.
//!
//! The destination counts as [`Contents::Mixed`] from before the first byte can land until every
//! rank has confirmed the version. So a pull that ends in between, for any reason, leaves it so.

use std::{sync::Arc, time::Duration};

use actix_mesh_runtime::Deadline;
use actix_rdma::ErrorKind;
use tokio::sync::watch;

use super::{
    fetch::Fetch,
    patch::{DeltaBase, Patches},
    pins::Pinned,
    pulled::Pulled,
    relay::RelayHandle,
    request::Request,
    resolver::Resolver,
    route::{Destination, Route, Target},
};
use crate::{
    deadline::DeadlineExt,
    error::{Error, Result},
    worker::Worker,
};

/// A subscriber's settings. Its builder explains them.
#[derive(Debug, Clone, Copy)]
pub(super) struct Settings {
    pub may_cast: bool,
    /// If this is not set, relays are used when any publisher is on another host.
    pub use_relays: Option<bool>,
    pub relay_patience: Duration,
}

/// What a subscriber's tensors hold.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Contents {
    /// No pull has begun to write.
    Untouched,
    /// A pull is writing, or has ended midway.
    Mixed,
    Version(u64),
}

/// What one pull leaves for the next. It serves for as long as both sides keep their names and
/// layouts.
pub(super) struct Plan {
    route: Arc<Route>,
    /// Empty unless a publisher offers deltas.
    patches: Patches,
    /// What the last pull left in the destination, if it succeeded and deltas are on offer.
    base: Option<DeltaBase>,
}

/// How an attempt has ended, if not with an error.
enum Attempt {
    Done(Pulled),
    /// A direct publisher began an update meanwhile, so its version is gone.
    Overtaken,
}

/// Carries out one subscriber's pulls, which take place one at a time.
pub(super) struct Puller {
    pub worker: Arc<Worker>,
    pub resolver: Resolver,
    pub relay: RelayHandle,
    settings: Settings,
    contents: watch::Sender<Contents>,
}

impl Puller {
    pub fn new(
        worker: Arc<Worker>,
        resolver: Resolver,
        relay: RelayHandle,
        settings: Settings,
    ) -> Self {
        Self {
            worker,
            resolver,
            relay,
            settings,
            contents: watch::Sender::new(Contents::Untouched),
        }
    }

    pub fn contents(&self) -> Contents {
        *self.contents.borrow()
    }

    /// Makes an error say so if the destination holds no single version.
    pub fn wrap_if_mixed(&self, error: Error) -> Error {
        match self.contents() {
            Contents::Mixed => Error::Mixed(Box::new(error)),
            Contents::Untouched | Contents::Version(_) => error,
        }
    }

    /// Reads the version that is `pinned`, or a later one if a direct publisher replaces that.
    pub async fn pull(
        &self,
        plan: &mut Option<Plan>,
        request: &Request,
        pinned: Pinned,
    ) -> Result<Pulled> {
        let mut retries = 0;
        let mut attempt = self.attempt(plan, request, pinned).await;

        let error = loop {
            match attempt {
                Ok(Attempt::Done(mut pulled)) => {
                    pulled.retries = retries;
                    return Ok(pulled);
                }
                Ok(Attempt::Overtaken) => {
                    retries += 1;
                    attempt = self.retry(plan, request).await;
                }
                Err(_) if retries > 0 && request.deadline.has_passed() => {
                    break request.deadline.missed(format!(
                        "a pause between updates, after {retries} tries; snapshots need none"
                    ));
                }
                Err(error) => break error,
            }
        };
        Err(self.wrap_if_mixed(error))
    }

    /// Pins a version anew, and makes an attempt at that.
    async fn retry(&self, plan: &mut Option<Plan>, request: &Request) -> Result<Attempt> {
        let pinning = self.resolver.pin(request.selector, request.deadline);
        let pinned = request.unless_cancelled(pinning).await?;
        self.attempt(plan, request, pinned).await
    }

    async fn attempt(
        &self,
        last_plan: &mut Option<Plan>,
        request: &Request,
        pinned: Pinned,
    ) -> Result<Attempt> {
        let version = pinned.version();

        // Plan. Nothing is written yet.
        let planning = self.plan(last_plan, request, &pinned);
        let plan = request.unless_cancelled(planning).await?;
        check_pins_last(request.deadline, version)?;
        let Some(plan) = plan else {
            return Ok(Attempt::Overtaken);
        };
        let target = Target {
            route: plan.route.clone(),
            tensors: request.dest.tensors.clone(),
        };

        // Read. A read fails too when its version goes, and only the publishers can name that
        // cause. So an error is kept for later, unless there is no time left to ask them.
        let read = match self.read(plan, request, &target, &pinned).await {
            Err(error) if request.deadline.has_passed() => return Err(error),
            read => read,
        };

        // Confirm. The bytes are good only if every rank has had the version all along.
        if let Some(rank) = request.unless_cancelled(pinned.confirm()).await? {
            check_pins_last(request.deadline, version)?;
            if target.route.manifests[rank].is_direct() {
                return Ok(Attempt::Overtaken);
            }
            return Err(Error::VersionGone(version));
        }
        let mut pulled = read.map_err(explain_stale)?;
        pulled.version = version;
        pulled.attachments = pinned.attachments();

        // Complete. What is left is local, so the publishers can have their snapshots back.
        drop(pinned);
        plan.base = self.complete(target, version).await?;
        self.resolver.note_pulled(&plan.route.servers, version);
        self.contents.send_replace(Contents::Version(version));
        Ok(Attempt::Done(pulled))
    }

    /// The last plan if it still fits, or else a new one, which takes its place. `None` if a rank
    /// has lost the version meanwhile.
    async fn plan<'a>(
        &self,
        last: &'a mut Option<Plan>,
        request: &Request,
        pinned: &Pinned,
    ) -> Result<Option<&'a mut Plan>> {
        last.take_if(|plan| !plan.route.fits(&pinned.versions, &request.dest));
        if let Some(plan) = last {
            return Ok(Some(plan));
        }

        let Some(manifests) = pinned.describe().await? else {
            return Ok(None);
        };

        let dest = Destination::new(&request.dest, self.settings.may_cast);
        let servers = pinned.servers().clone();
        let home = self.worker.proc.id();
        let use_relays = self.settings.use_relays;
        let make_plan = move || {
            let route = Route::plan(dest, servers, manifests, home, use_relays)?;
            Ok(Plan {
                patches: Patches::plan(&route),
                route: Arc::new(route),
                base: None,
            })
        };

        let plan = self.worker.compute(make_plan).await?;
        Ok(Some(last.insert(plan)))
    }

    /// Lands the bytes. Whether they are all of one version is not known yet.
    async fn read(
        &self,
        plan: &mut Plan,
        request: &Request,
        target: &Target,
        pinned: &Pinned,
    ) -> Result<Pulled> {
        // This comes first, since other subscribers may ask as soon as the hub hears of this pull.
        self.relay.begin_pull(pinned.pull_id());
        self.contents.send_replace(Contents::Mixed);

        let fetch = Fetch {
            worker: &self.worker,
            feed: &self.resolver.feed,
            relay: &self.relay,
            relay_patience: self.settings.relay_patience,
            request,
            target,
            pinned,
        };
        let read = fetch.run(&plan.patches, plan.base.take()).await;

        if read.is_err() {
            self.relay.abandon_pull();
        }
        read
    }

    /// Fills the tensors that are copies of others here, and notes what the next pull's deltas
    /// would apply to.
    async fn complete(&self, target: Target, version: u64) -> Result<Option<DeltaBase>> {
        let has_deltas = target.route.has_deltas();
        if !has_deltas && !target.route.has_local_copies() {
            return Ok(None);
        }

        let complete = move || {
            target.make_local_copies()?;
            if !has_deltas {
                return Ok(None);
            }

            let checksums = target.checksums()?;
            Ok(Some(DeltaBase { version, checksums }))
        };
        self.worker.compute(complete).await
    }
}

/// Pins lapse at the pull's deadline. If the version has gone since, the deadline is to blame.
fn check_pins_last(deadline: Deadline, version: u64) -> Result<()> {
    if deadline.has_passed() {
        return Err(deadline.missed(format!("version {version} to be read")));
    }
    Ok(())
}

/// Explains the error of a read whose version every rank still has. If that read was stale, the
/// memory changed though no update was open.
fn explain_stale(error: Error) -> Error {
    match error {
        Error::Rdma(error) if *error.kind() == ErrorKind::Stale => Error::invalid(
            "a direct publisher's tensors were changed outside an update; wrap each change in \
             update(), or publish snapshots",
        ),
        other => other,
    }
}
