//! The steps of one attempt at a pull: it plans, reads, confirms and completes.

use std::{sync::Arc, time::Instant};

use actix_mesh_runtime::Deadline;
use actix_rdma::ErrorKind;
use futures_util::future::try_join_all;

use super::{
    landing::{Landing, Read},
    patch::DeltaBase,
    pins::Pinned,
    plan::Plan,
    protocol::Holding,
    pulled::Pulled,
    puller::{Attempt, Contents, Puller, source_lost},
    relay::Whole,
    request::{Request, Role},
    route::{Target, Terms},
    server::Confirmation,
    source::Source,
};
use crate::{
    deadline::DeadlineExt,
    error::{Error, Result},
};

impl Puller {
    pub async fn run_steps(
        &self,
        last_plan: &mut Option<Plan>,
        request: &Request,
        source: Source,
    ) -> Result<Attempt> {
        let began = Instant::now();
        let epoch = source.epoch();
        let version = epoch.version;

        // The caller may have brought other tensors than those that the holders were found for.
        let layout = request.dest.layout;
        self.report
            .send_if_modified(|report| std::mem::replace(&mut report.layout, layout) != layout);
        if matches!(&source, Source::Holders(holders) if holders.layout != layout) {
            return Err(source_lost(Error::invalid(
                "its holders have other tensors",
            )));
        }

        // Plan. Nothing is written yet.
        let planning = Plan::reuse_or_make(last_plan, &self.worker, &request.dest, &source, || {
            self.terms(request, &source)
        });
        let plan = request.unless_cancelled(planning).await?;
        check_pins_last(request.deadline, version)?;
        let Some(plan) = plan else {
            return Ok(Attempt::Overtaken);
        };
        let target = Target {
            route: plan.route.clone(),
            tensors: request.dest.tensors.tensors.clone(),
        };

        // Holders have had their version compared already.
        if let Source::Trainer(pinned) = &source {
            let comparisons = target.route.twins.iter().map(|twins| pinned.compare(twins));
            let compared = request
                .unless_cancelled(try_join_all(Vec::from_iter(comparisons)))
                .await;
            check_pins_last(request.deadline, version)?;
            compared?;
        }

        // Read. A read fails too when its version goes, and only the publishers can name that
        // cause. So an error is kept for later, unless there is no time left to ask them.
        let read = match self.read(plan, request, &target, &source).await {
            Err(error) if request.deadline.has_passed() => return Err(error),
            read => read,
        };

        // Confirm. The bytes are good only if every rank has had the version all along. Those from
        // holders have matched their checksums.
        if let Source::Trainer(pinned) = &source {
            let owners = read.as_ref().ok().map(|read| &*read.owners);
            let confirming = pinned.confirm(layout, owners, began.elapsed());
            let answers = request.unless_cancelled(confirming).await?;

            if let Some(rank) = answers.iter().position(|answer| !answer.has_version) {
                check_pins_last(request.deadline, version)?;
                if target.route.manifests[rank].is_direct() {
                    return Ok(Attempt::Overtaken);
                }
                return Err(Error::VersionGone(version));
            }
            self.send_wants(pinned, &answers, &target, layout).await?;
        }
        let Read {
            mut pulled,
            checksums,
            ..
        } = read.map_err(explain_stale)?;
        if request.is_detour {
            pulled.count_as_staged();
        }
        pulled.version = version;
        pulled.trainer = epoch.trainer.0;
        pulled.attachments = source.attachments();
        pulled.untaken = target.route.untaken.clone();

        // Complete. What is left is local, so the publishers can have their snapshots back.
        let holding = Holding {
            epoch,
            layout,
            pull_id: source.pull_id(),
        };
        drop(source);
        plan.base = self
            .complete(request, target, holding, checksums, &pulled)
            .await?;

        pulled.duration = began.elapsed();
        self.resolver.note_pulled(epoch);
        self.report
            .send_modify(|report| report.last_pull = Some(pulled.status()));
        if request.dest.role != Role::Staging {
            self.set_contents(Contents::Version(epoch));
        }
        Ok(Attempt::Done(epoch, pulled))
    }

    /// Tells the ranks that have asked what this pull took, so that their next snapshots suit it.
    async fn send_wants(
        &self,
        pinned: &Pinned,
        answers: &[Confirmation],
        target: &Target,
        layout: u64,
    ) -> Result<()> {
        if !answers.iter().any(|answer| answer.lacks_wants) {
            return Ok(());
        }

        let route = target.route.clone();
        let by_rank = self.worker.compute(move || Ok(route.wants())).await?;
        for (rank, wants) in by_rank.into_iter().enumerate() {
            if answers[rank].lacks_wants {
                pinned.send_wants(rank, layout, wants);
            }
        }
        Ok(())
    }

    fn terms(&self, request: &Request, source: &Source) -> Terms {
        let is_remote = source.is_remote(self.worker.proc.id());

        // An offer takes checksums, for which a device's tensors would have to visit the host.
        let mut tensors = request.dest.tensors.tensors.iter();
        let is_cheap = !tensors.any(|tensor| tensor.region().is_on_device());
        let is_worth_offering = self.resolver.waits_for_parties() && is_cheap;

        Terms {
            may_cast: self.settings.may_cast,
            is_strict: self.settings.is_strict,
            uses_relays: self
                .settings
                .use_relays
                .unwrap_or(is_remote.contains(&true)),
            keeps_offer: self.settings.use_relays.unwrap_or(is_worth_offering),
            is_remote,
        }
    }

    /// Lands the bytes. Whether they are all of one version is not known yet.
    async fn read(
        &self,
        plan: &mut Plan,
        request: &Request,
        target: &Target,
        source: &Source,
    ) -> Result<Read> {
        if let Some(read) = self.read_nothing(request, target, source).await? {
            request.progress.begin(|| 0);
            return Ok(read);
        }

        // This comes first, since other subscribers may ask as soon as the hub hears of this pull.
        self.relay.begin_pull(source.pull_id(), &request.dest);
        if request.dest.role == Role::Live {
            self.set_contents(Contents::Mixed);
        }

        let landing = Landing {
            worker: &self.worker,
            resolver: &self.resolver,
            relay: &self.relay,
            relay_patience: self.settings.relay_patience,
            pace: &self.pace,
            request,
            target,
            source,
        };
        landing.run(&plan.patches, plan.base.take()).await
    }

    /// If the trainer is away, and the destination itself is known to hold the version, that is
    /// all. It may be the only copy.
    async fn read_nothing(
        &self,
        request: &Request,
        target: &Target,
        source: &Source,
    ) -> Result<Option<Read>> {
        let (Source::Holders(holders), Some((held, role))) = (source, self.relay.held()) else {
            return Ok(None);
        };
        if held.holding.epoch != holders.epoch || role != request.dest.role {
            return Ok(None);
        }

        let target = target.clone();
        let checksums = self.worker.compute(move || target.checksums()).await?;
        Ok((*checksums == *held.checksums).then(|| Read {
            pulled: Pulled::default(),
            checksums: Some(checksums),
            owners: Vec::new(),
        }))
    }

    /// Fills the tensors that are copies of others here, offers the version, and gives what the
    /// next pull's deltas would apply to.
    async fn complete(
        &self,
        request: &Request,
        target: Target,
        holding: Holding,
        known_checksums: Option<Vec<u32>>,
        pulled: &Pulled,
    ) -> Result<Option<DeltaBase>> {
        let route = target.route.clone();
        if route.has_local_copies() {
            let target = target.clone();
            self.worker
                .compute(move || target.make_local_copies())
                .await?;
        }

        let is_offered = route.terms.keeps_offer || known_checksums.is_some();
        let checksums: Arc<[u32]> = match known_checksums {
            Some(checksums) => checksums.into(),
            None if is_offered || route.has_deltas() => {
                let target = target.clone();
                self.worker
                    .compute(move || target.checksums())
                    .await?
                    .into()
            }
            None => Arc::default(),
        };

        let base = route.has_deltas().then(|| DeltaBase {
            version: holding.epoch.version,
            checksums: checksums.clone(),
            address: target.address(),
        });

        if is_offered {
            let whole = Whole {
                holding,
                target,
                checksums,
                attachments: pulled.attachments.clone(),
            };
            self.relay.hold(whole, &request.dest).await?;
        } else {
            self.relay.end_offers();
        }
        Ok(base)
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
