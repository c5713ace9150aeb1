//! Finds one version that every rank of the trainer has, and checks afterwards that they still do.
//!
//! A pull queues for room at one rank only, and with nothing pinned at the others. So no two pulls wait for each other.

use std::{sync::Arc, time::Instant};

use actix_mesh::{Accepts, Fault, RemoteAddr, RemoteMessage};
use futures_util::future::{join_all, try_join_all};

use super::{
    manifest::{Grant, Manifest},
    source::{Confirm, Describe, Pin, Release, Source},
    versions::{Refusal, Want},
};
use crate::{
    Error,
    error::Result,
    worker::{Deadline, Worker, fresh_id},
};

/// One set of publishers, by rank.
pub(super) type Ranks = Arc<[RemoteAddr<Source>]>;

/// Why a round of pins has ended early.
enum Setback {
    Gone,
    Busy { rank: usize },
    Failed(Error),
}

/// One pull's pins, which end when this is dropped.
pub(super) struct Pins {
    pub ranks: Ranks,
    pub ticket: u64,
    worker: Arc<Worker>,
    deadline: Deadline,
}

impl Pins {
    pub fn new(ranks: Ranks, worker: Arc<Worker>, deadline: Deadline) -> Self {
        Self {
            ranks,
            ticket: fresh_id(),
            worker,
            deadline,
        }
    }

    /// A grant from each rank, all of one version.
    pub async fn agree(&self, mut want: Want) -> Result<Vec<Grant>> {
        let mut last_round: Option<(u64, Instant)> = None;
        loop {
            let began = Instant::now();
            let grants = self.pin(want).await?;
            let grants = grants.ok_or(Error::VersionGone(want.lowest()))?;
            let versions = || grants.iter().map(|grant| grant.version);
            let oldest = versions().min().unwrap_or(0);
            let newest = versions().max().unwrap_or(0);
            if oldest == newest {
                return Ok(grants);
            }

            // The ranks that are ahead may still keep the older version. If not, the others will reach the newer.
            for version in [oldest, newest] {
                if let Some(grants) = self.pin(Want::Exactly(version)).await? {
                    return Ok(grants);
                }
            }

            // Versions come and go faster than questions travel. One that is still to come is pinned as it is
            // published, so aim ahead, for as long as the trainer should need to get there at this pace.
            if let Some((newest_before, since)) = last_round {
                let ahead = newest + 2 * newest.saturating_sub(newest_before) + 1;
                let aimed =
                    tokio::time::timeout(4 * since.elapsed(), self.pin(Want::Exactly(ahead)));
                if let Some(grants) = aimed.await.unwrap_or(Ok(None))? {
                    return Ok(grants);
                }
            }
            last_round = Some((newest, began));
            want = Want::AtLeast(newest);
        }
    }

    /// `None` if the version is gone at some rank.
    async fn pin(&self, want: Want) -> Result<Option<Vec<Grant>>> {
        let mut round = self.pin_all(want).await;
        loop {
            round = match round {
                Ok(grants) => return Ok(Some(grants)),
                Err(Setback::Failed(error)) => return Err(error),
                Err(Setback::Busy { rank }) => self.pin_from_queue(rank, want).await,
                Err(Setback::Gone) => match want {
                    Want::Exactly(_) => return Ok(None),
                    Want::AtLeast(_) => self.pin_all(want).await,
                },
            };
        }
    }

    async fn pin_all(&self, want: Want) -> Result<Vec<Grant>, Setback> {
        let may_queue = self.ranks.len() == 1;
        try_join_all((0..self.ranks.len()).map(|rank| self.pin_at(rank, want, may_queue))).await
    }

    async fn pin_from_queue(&self, rank: usize, want: Want) -> Result<Vec<Grant>, Setback> {
        // These must arrive before the next pins do. Those will tell of a rank that doesn't answer.
        let release = |source: &RemoteAddr<Source>| {
            source
                .send(Release(self.ticket))
                .timeout(self.deadline.left())
        };
        join_all(self.ranks.iter().map(release)).await;
        let first = self.pin_at(rank, want, true).await?;
        self.pin_all(Want::Exactly(first.version)).await
    }

    async fn pin_at(&self, rank: usize, want: Want, may_queue: bool) -> Result<Grant, Setback> {
        let what = match want {
            Want::AtLeast(0) => "a committed version".to_owned(),
            Want::AtLeast(version) | Want::Exactly(version) => format!("version {version}"),
        };
        let pin = Pin {
            ticket: self.ticket,
            puller: self.worker.proc.id(),
            want,
            may_queue,
            limit: self.deadline.left(),
        };
        match self.ask(rank, pin, &what).await.map_err(Setback::Failed)? {
            Ok(grant) => Ok(grant),
            Err(_) if self.deadline.has_passed() => {
                let missed = self.deadline.missed(format!("{what} from rank {rank}"));
                Err(Setback::Failed(missed))
            }
            Err(Refusal::Gone) => Err(Setback::Gone),
            Err(Refusal::Busy) => Err(Setback::Busy { rank }),
        }
    }

    /// What each rank has published as `version`. `None` if one of them has lost it.
    pub async fn describe(&self, version: u64) -> Result<Option<Vec<Arc<Manifest>>>> {
        let ask = |rank| self.ask(rank, Describe(version), "the list of tensors");
        let manifests = try_join_all((0..self.ranks.len()).map(ask)).await?;
        Ok(manifests.into_iter().collect())
    }

    /// For each rank, whether it still has `version`.
    pub async fn confirm(&self, version: u64) -> Result<Vec<bool>> {
        let ask = |rank| self.ask(rank, Confirm(version), "word that the version was intact");
        try_join_all((0..self.ranks.len()).map(ask)).await
    }

    /// `what` is what a rank that doesn't answer in time has failed to give.
    async fn ask<T, M>(&self, rank: usize, message: M, what: &str) -> Result<T>
    where
        M: RemoteMessage<Result = Result<T>>,
        T: serde::de::DeserializeOwned + 'static,
        Source: Accepts<M>,
    {
        let answer = self.ranks[rank].send(message).timeout(self.deadline.left());
        answer.await.map_err(|error| match error.fault() {
            Fault::Ended(cause) => Error::PublisherGone {
                rank,
                cause: cause.clone(),
            },
            Fault::NoSuchActor => Error::PublisherGone {
                rank,
                cause: actix_mesh::Cause::Stopped,
            },
            Fault::Timeout(_) => {
                let proc = error.actor().proc();
                self.deadline
                    .missed(format!("{what} from rank {rank}, on {proc}"))
            }
            _ => error.into(),
        })?
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        for source in self.ranks.iter() {
            self.worker.tell(source, || Release(self.ticket));
        }
    }
}
