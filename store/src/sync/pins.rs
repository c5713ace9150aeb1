//! Pins one version at every rank of the trainer, and checks after the read that they all kept it.
//!
//! The ranks commit independently, so their latest versions may differ. A pull therefore asks in
//! rounds, until all ranks answer with the same version. Its id is the same in every round, and a
//! rank keeps one pin for each id, so each request replaces the one before.
//!
//! A rank may have no room for another pin. A pull then queues at that rank only, with nothing
//! pinned at the others, so no two pulls wait for each other.
//!
//! A rank that has only one snapshot gives it up as it begins a commit, and may then wait in a
//! collective for a rank whose commit waits for this pull's pin. So the pull doesn't wait there
//! with the old version pinned elsewhere: it asks all the ranks for the next.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use actix_mesh::{Accepts, Cause, Fault, ProcId, RemoteAddr, RemoteMessage, SendError};
use actix_mesh_runtime::Deadline;
use futures_util::future::{join_all, try_join_all};
use serde::de::DeserializeOwned;

use super::{
    demand::Wants,
    manifest::{Manifest, VersionInfo},
    protocol::{Epoch, TrainerId},
    server::{Compare, Confirm, Confirmation, Describe, NoteWants, Pin, Release, VersionServer},
    snapshot_store::{Refusal, VersionReq},
    twins::{PartPair, Twins},
};
use crate::{
    deadline::DeadlineExt,
    error::{Error, Result},
    id::fresh_id,
    observe::Took,
    worker::Worker,
};

/// The servers of one set of publishers, by rank.
pub(super) type Servers = Arc<[RemoteAddr<VersionServer>]>;

pub(super) fn trainer_of(servers: &Servers) -> TrainerId {
    TrainerId::of(servers.iter().map(RemoteAddr::id))
}

/// One version, pinned at every rank until this is dropped or the pull's deadline passes.
pub(super) struct Pinned {
    pins: Pins,
    /// What each rank has said of the version.
    pub versions: Vec<VersionInfo>,
}

impl Pinned {
    /// Waits until all `servers` have pinned the same version, which meets `wanted`.
    pub async fn acquire(
        servers: Servers,
        wanted: VersionReq,
        worker: Arc<Worker>,
        deadline: Deadline,
    ) -> Result<Self> {
        let pins = Pins {
            servers,
            pull_id: fresh_id(),
            worker,
            deadline,
        };
        let versions = pins.agree(wanted).await?;
        Ok(Self { pins, versions })
    }

    pub fn version(&self) -> u64 {
        self.versions[0].version
    }

    /// What the ranks, the hub and other subscribers know this attempt at a pull by.
    pub fn pull_id(&self) -> u64 {
        self.pins.pull_id
    }

    pub fn epoch(&self) -> Epoch {
        Epoch {
            trainer: trainer_of(self.servers()),
            version: self.version(),
            committed: self.versions[0].committed.unwrap_or(SystemTime::UNIX_EPOCH),
        }
    }

    pub fn servers(&self) -> &Servers {
        &self.pins.servers
    }

    pub fn attachments(&self) -> Vec<Vec<u8>> {
        let attachment = |info: &VersionInfo| info.attachment.to_vec();
        self.versions.iter().map(attachment).collect()
    }

    /// Each rank's manifest for the version. `None` if one of them has lost the version.
    pub async fn describe(&self) -> Result<Option<Vec<Arc<Manifest>>>> {
        let version = self.version();
        let ask = |rank| {
            self.pins
                .ask(rank, Describe { version }, "the list of tensors")
        };

        let manifests = try_join_all(self.pins.ranks().map(ask)).await?;
        Ok(manifests.into_iter().collect())
    }

    /// Fails unless the twins are equal in this version.
    pub async fn compare(&self, twins: &Twins) -> Result<()> {
        let version = self.version();
        let ask = |of_rank: &[(usize, PartPair)]| {
            let pairs = of_rank.iter().map(|(_, pair)| *pair).collect();
            self.pins.ask(
                of_rank[0].0,
                Compare { version, pairs },
                "tied weights to be compared",
            )
        };

        let by_rank = twins.pairs.chunk_by(|one, next| one.0 == next.0);
        for verdicts in try_join_all(Vec::from_iter(by_rank.map(ask))).await? {
            if verdicts
                .ok_or(Error::VersionGone(version))?
                .contains(&false)
            {
                return Err(twins.differ());
            }
        }
        Ok(())
    }

    /// Asks every rank whether it still has the version, which was read into this `layout`.
    ///
    /// It also tells each how the read went. Unless that failed, `owners` has its bytes by proc.
    pub async fn confirm(
        &self,
        layout: u64,
        owners: Option<&[(ProcId, usize)]>,
        time: Duration,
    ) -> Result<Vec<Confirmation>> {
        let mut by_proc = HashMap::<_, usize>::new();
        for (owner, bytes) in owners.unwrap_or_default() {
            *by_proc.entry(owner.first()).or_default() += bytes;
        }

        // Ranks that share a proc share its metrics too, so the first takes all their bytes.
        let ask = |rank: usize| {
            let proc = self.servers()[rank].id().proc();
            let bytes = by_proc.remove(&proc.first()).unwrap_or(0);
            let confirm = Confirm {
                version: self.version(),
                layout,
                took: owners.map(|_| Took { bytes, time }),
            };
            self.pins
                .ask(rank, confirm, "word that the version was intact")
        };

        try_join_all(self.pins.ranks().map(ask)).await
    }

    /// Tells a rank what this `layout` takes from it. If that is lost, the rank asks again.
    pub fn send_wants(&self, rank: usize, layout: u64, wants: Wants) {
        let request = self.pins.servers[rank].send(NoteWants { layout, wants });
        let _ = self.pins.worker.detach(request);
    }
}

/// Why a round of requests has ended before every rank had pinned a version.
enum RoundError {
    /// Some rank no longer has the version.
    Gone,
    /// This rank has no room for another pin.
    Busy { rank: usize },
    /// Some rank has no version until it publishes this one.
    NoneBefore(u64),
    /// The pull can't go on.
    Failed(Error),
}

/// Whatever one pull has pinned or waits for, at any rank. Dropping it releases all of that.
struct Pins {
    servers: Servers,
    pull_id: u64,
    worker: Arc<Worker>,
    deadline: Deadline,
}

/// What an earlier round of [`Pins::agree`] saw, from which the trainer's pace can be told.
struct Sighting {
    newest: u64,
    at: Instant,
}

impl Pins {
    fn ranks(&self) -> std::ops::Range<usize> {
        0..self.servers.len()
    }

    /// Goes on until every rank has pinned the same version, and gives their answers.
    async fn agree(&self, mut wanted: VersionReq) -> Result<Vec<VersionInfo>> {
        let mut last_sighting = None;

        loop {
            let began = Instant::now();
            let Some(pinned) = self.pin(wanted).await? else {
                return Err(Error::VersionGone(wanted.lowest()));
            };

            let versions = pinned.iter().map(|info| info.version);
            let oldest = versions.clone().min().unwrap_or(0);
            let newest = versions.max().unwrap_or(0);
            if oldest == newest {
                return Ok(pinned);
            }

            // The ranks that are ahead may still keep the older version. If not, the others will
            // reach the newer.
            for version in [oldest, newest] {
                if let Some(pinned) = self.pin(VersionReq::Exactly(version)).await? {
                    return Ok(pinned);
                }
            }

            // Both are gone, so versions come and go faster than questions travel.
            if let Some(before) = &last_sighting
                && let Some(pinned) = self.pin_ahead(before, newest).await?
            {
                return Ok(pinned);
            }

            last_sighting = Some(Sighting { newest, at: began });
            wanted = VersionReq::AtLeast(newest);
        }
    }

    /// Asks for a version that is still to come, which each rank pins as it publishes it.
    ///
    /// It waits only for as long as the trainer should need to get there at its present pace.
    async fn pin_ahead(&self, before: &Sighting, newest: u64) -> Result<Option<Vec<VersionInfo>>> {
        let versions_per_round = newest.saturating_sub(before.newest);
        let ahead = newest + 2 * versions_per_round + 1;
        let limit = Deadline::after(4 * before.at.elapsed());

        let pinning = self.pin(VersionReq::Exactly(ahead));
        limit.run(pinning).await.unwrap_or(Ok(None))
    }

    /// Has each rank pin a version that meets `wanted`, though perhaps not the same one. `None` if
    /// an exact version is gone at some rank.
    async fn pin(&self, mut wanted: VersionReq) -> Result<Option<Vec<VersionInfo>>> {
        let mut round = self.pin_all(wanted).await;

        loop {
            round = match round {
                Ok(pinned) => return Ok(Some(pinned)),
                Err(RoundError::Failed(error)) => return Err(error),
                Err(RoundError::Busy { rank }) => self.queue_at(rank, wanted).await,
                Err(RoundError::NoneBefore(next)) => {
                    wanted = VersionReq::AtLeast(next);
                    self.pin_all(wanted).await
                }
                Err(RoundError::Gone) => match wanted {
                    VersionReq::Exactly(_) => return Ok(None),
                    VersionReq::AtLeast(_) => self.pin_all(wanted).await,
                },
            };
        }
    }

    /// One round, which asks all the ranks at once.
    async fn pin_all(&self, wanted: VersionReq) -> Result<Vec<VersionInfo>, RoundError> {
        // With only one rank, nothing can be pinned elsewhere while the pull queues.
        let may_queue = self.servers.len() == 1;

        let pin = |rank| self.pin_at(rank, wanted, may_queue);
        try_join_all(self.ranks().map(pin)).await
    }

    /// Lets go of everything, waits for room at `rank`, and asks all for the version pinned there.
    async fn queue_at(
        &self,
        rank: usize,
        wanted: VersionReq,
    ) -> Result<Vec<VersionInfo>, RoundError> {
        // The releases must arrive before the next pins do, so they are awaited. Their errors can
        // be ignored, since those pins will tell of a rank that doesn't answer.
        let pull_id = self.pull_id;
        let release = |server: &RemoteAddr<VersionServer>| {
            server
                .send(Release { pull_id })
                .timeout(self.deadline.left())
        };
        join_all(self.servers.iter().map(release)).await;

        let first = self.pin_at(rank, wanted, true).await?;
        self.pin_all(VersionReq::Exactly(first.version)).await
    }

    async fn pin_at(
        &self,
        rank: usize,
        wanted: VersionReq,
        may_queue: bool,
    ) -> Result<VersionInfo, RoundError> {
        let awaited = match wanted {
            VersionReq::AtLeast(0) => "a committed version".to_owned(),
            _ => format!("version {}", wanted.lowest()),
        };
        let pin = Pin {
            pull_id: self.pull_id,
            puller: self.worker.proc.id(),
            wanted,
            may_queue,
            limit: self.deadline.left(),
        };

        let answer = self.ask(rank, pin, &awaited).await;
        match answer.map_err(RoundError::Failed)? {
            Ok(info) => Ok(info),
            Err(_) if self.deadline.has_passed() => {
                let missed = self.deadline.missed(format!("{awaited} from rank {rank}"));
                Err(RoundError::Failed(missed))
            }
            Err(Refusal::Gone) => Err(RoundError::Gone),
            Err(Refusal::Busy) => Err(RoundError::Busy { rank }),
            Err(Refusal::NoneBefore(next)) => Err(RoundError::NoneBefore(next)),
        }
    }

    /// Asks one rank. If it doesn't answer in time, the error says that `awaited` didn't come.
    async fn ask<T, M>(&self, rank: usize, message: M, awaited: &str) -> Result<T>
    where
        M: RemoteMessage<Result = Result<T>>,
        T: DeserializeOwned + 'static,
        VersionServer: Accepts<M>,
    {
        let server = &self.servers[rank];
        match server.send(message).timeout(self.deadline.left()).await {
            Ok(answer) => answer,
            Err(error) => Err(self.explain_silence(rank, awaited, error)),
        }
    }

    fn explain_silence(&self, rank: usize, awaited: &str, error: SendError) -> Error {
        let gone = |cause| Error::PublisherGone { rank, cause };

        match error.fault() {
            Fault::Ended(cause @ (Cause::LocalStop | Cause::Forked)) => {
                Error::NotRunning(cause.clone())
            }
            Fault::Ended(cause) => gone(cause.clone()),
            Fault::NoSuchActor => gone(Cause::Stopped),
            Fault::Timeout(_) => {
                let proc = error.actor().proc();
                self.deadline
                    .missed(format!("{awaited} from rank {rank}, on {proc}"))
            }
            _ => error.into(),
        }
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        let pull_id = self.pull_id;
        for server in self.servers.iter() {
            // As a call, it is not logged if the trainer has gone, which then needs no release.
            let _ = self.worker.detach(server.send(Release { pull_id }));
        }
    }
}
