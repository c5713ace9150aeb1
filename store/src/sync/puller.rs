//! The second half of a pull: from a source to tensors that are known to hold its version.
//!
//! An attempt plans, reads, confirms and completes, in that order, which is in `attempt.rs`. It
//! starts again with a later version if a direct publisher begins an update meanwhile. If its
//! source goes, and another may come, it fails as [`Error::SourceLost`], so that the wait for that
//! one holds no lock.
//!
//! The caller's weights count as [`Contents::Mixed`] from before the first byte can land in them
//! until the version is confirmed. So a pull that ends in between, for any reason, leaves them so.

use std::{future::pending, sync::Arc, time::Duration};

use actix_mesh_runtime::Deadline;
use parking_lot::Mutex;
use tokio::sync::watch;
use tracing::Instrument;

use super::{
    attendance::{Attendance, Reported},
    feed::Feed,
    meters::SubscriberMeters,
    pace::Pace,
    plan::Plan,
    protocol::{self, Epoch, SubscriberState},
    pulled::Pulled,
    relay::RelayHandle,
    request::{Request, Role, VersionSelector},
    resolver::{Resolver, Search},
    source::Source,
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
    pub is_strict: bool,
    /// If this is not set, relays are used when any publisher is on another host.
    pub use_relays: Option<bool>,
    pub relay_patience: Duration,
}

/// What a subscriber's weights hold.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Contents {
    /// No pull has begun to write.
    Untouched,
    /// A pull is writing, or has ended midway.
    Mixed,
    Version(Epoch),
}

/// How an attempt has ended, if not with an error.
pub(super) enum Attempt {
    Done(Epoch, Pulled),
    /// A direct publisher began an update meanwhile, so its version is gone.
    Overtaken,
}

/// Carries out one subscriber's pulls, which take place one at a time.
pub(super) struct Puller {
    pub worker: Arc<Worker>,
    pub resolver: Resolver,
    pub relay: RelayHandle,
    /// What the hub is told.
    pub report: watch::Sender<SubscriberState>,
    pub settings: Settings,
    pub pace: Pace,
    meters: SubscriberMeters,
    contents: Mutex<Contents>,
    _attendance: Attendance,
}

impl Reported for SubscriberState {
    fn into_role(self) -> protocol::Role {
        protocol::Role::Subscriber(self)
    }
}

impl Puller {
    /// Joins the feed, as a subscriber of this `layout`.
    pub async fn start(
        worker: Arc<Worker>,
        feed: &Feed,
        layout: u64,
        settings: Settings,
    ) -> Result<Self> {
        let report = watch::Sender::new(SubscriberState {
            layout,
            ..SubscriberState::default()
        });
        let relay = RelayHandle::start(worker.clone(), report.clone()).await?;
        let relay_id = relay.id();
        let name = relay_id.name();

        let hub = feed.client(&worker.proc)?;
        let attendance = Attendance::start(&worker, hub.clone(), name, report.subscribe()).await?;

        Ok(Self {
            resolver: Resolver::new(hub, attendance.news.clone(), worker.clone(), name),
            meters: SubscriberMeters::new(&worker.proc, feed),
            worker,
            relay,
            report,
            settings,
            pace: Pace::default(),
            contents: Mutex::new(Contents::Untouched),
            _attendance: attendance,
        })
    }

    pub fn contents(&self) -> Contents {
        *self.contents.lock()
    }

    pub fn set_contents(&self, contents: Contents) {
        *self.contents.lock() = contents;

        // The hub is not told of the moment for which a pull writes, but only of its failure.
        if let Contents::Version(epoch) = contents {
            self.report.send_modify(|report| report.live = Some(epoch));
            self.meters.version.set(Some(epoch.version));
        }
    }

    /// Makes an error say so if the weights hold no single version.
    pub fn wrap_if_mixed(&self, error: Error) -> Error {
        if self.contents() != Contents::Mixed {
            return error;
        }

        self.report
            .send_if_modified(|report| report.live.take().is_some());
        self.meters.version.set(None);
        Error::Mixed(Box::new(error))
    }

    /// Counts a pull that has failed before its first attempt.
    pub fn note_early_failure(&self, role: Role, error: &Error) {
        self.meters.begin_pull(role, None).fail(error);
    }

    /// Waits for a version for tensors of this `layout`.
    pub async fn find(
        &self,
        selector: VersionSelector,
        layout: u64,
        deadline: Deadline,
    ) -> Result<Source> {
        let may_use_peers = self.settings.use_relays != Some(false);
        let search = Search {
            selector,
            layout: may_use_peers.then_some(layout),
            deadline,
        };
        // Unboxed, these deeply nested futures overflow the stack of an unoptimised build.
        Box::pin(self.resolver.find(search)).await
    }

    /// Reads the version of `source`, or a later one if a direct publisher replaces that.
    pub async fn pull(
        &self,
        plan: &mut Option<Plan>,
        request: &Request,
        source: Source,
    ) -> Result<(Epoch, Pulled)> {
        let mut retries = 0;
        let mut attempt = self.attempt(plan, request, source).await;

        loop {
            match attempt {
                Ok(Attempt::Done(epoch, mut pulled)) => {
                    pulled.retries = retries;
                    return Ok((epoch, pulled));
                }
                Ok(Attempt::Overtaken) => {
                    retries += 1;
                    attempt = self.retry(plan, request).await;
                }
                Err(_) if retries > 0 && request.deadline.has_passed() => {
                    return Err(request.deadline.missed(format!(
                        "a pause between updates, after {retries} tries; snapshots need none"
                    )));
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Finds a source anew, and makes an attempt at that.
    async fn retry(&self, plan: &mut Option<Plan>, request: &Request) -> Result<Attempt> {
        let finding = self.find(request.selector, request.dest.layout, request.deadline);
        let source = request.unless_cancelled(finding).await?;
        self.attempt(plan, request, source).await
    }

    /// Makes one attempt, which has a span of its own, and counts as one pull.
    pub async fn attempt(
        &self,
        plan: &mut Option<Plan>,
        request: &Request,
        source: Source,
    ) -> Result<Attempt> {
        let version = source.epoch().version;
        let observed = self.meters.begin_pull(request.dest.role, Some(version));

        let attempting = self.unless_superseded(plan, request, source);
        let attempt = attempting.instrument(observed.span.clone()).await;

        match &attempt {
            Ok(Attempt::Done(_, pulled)) => {
                request.progress.finish();
                self.meters.relayed_bytes.add(pulled.relayed_bytes as u64);
                observed.succeed(&pulled.traffic());
            }
            Ok(Attempt::Overtaken) => observed.fail(&Error::VersionGone(version)),
            Err(error) => observed.fail(error),
        }
        attempt
    }

    /// Runs an attempt's steps, and breaks off if another trainer takes the place of its source.
    async fn unless_superseded(
        &self,
        plan: &mut Option<Plan>,
        request: &Request,
        source: Source,
    ) -> Result<Attempt> {
        let trainer = source.epoch().trainer;
        let is_from_holders = matches!(source, Source::Holders(_));
        let own_request = Request {
            cancel: request.cancel.child_token(),
            ..request.clone()
        };

        let break_off = async {
            self.resolver.superseded(trainer).await;
            own_request.cancel.cancel();
            pending().await
        };
        let attempt = tokio::select! {
            biased;
            attempt = Box::pin(self.run_steps(plan, &own_request, source)) => attempt,
            () = break_off => unreachable!("it never ends"),
        };

        if !matches!(attempt, Ok(Attempt::Done(..))) {
            self.relay.abandon_pull();
        }

        match attempt {
            Err(error) if request.cancel.is_cancelled() => Err(error),
            Err(_) if own_request.cancel.is_cancelled() => Err(source_lost(Error::invalid(
                "another trainer has taken its place",
            ))),
            Err(gone @ Error::PublisherGone { .. }) if self.resolver.waits_for_parties() => {
                Err(source_lost(gone))
            }
            Err(gone @ Error::VersionGone(_)) if is_from_holders => Err(source_lost(gone)),
            attempt => attempt,
        }
    }
}

pub(super) fn source_lost(cause: Error) -> Error {
    Error::SourceLost(Box::new(cause))
}
