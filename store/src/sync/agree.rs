//! Finds one version that every rank of the trainer has, and checks afterwards that they still do.

use actix_mesh::{Accepts, Fault, RemoteAddr, RemoteMessage};
use futures_util::future::try_join_all;

use super::{
    manifest::Grant,
    shelf::Want,
    source::{Confirm, Pin, Release, Source},
};
use crate::{
    Error,
    error::Result,
    worker::{Deadline, fresh_id},
};

/// Sends a message to every rank. `what` is what a rank that doesn't answer in time has failed to give.
pub(super) async fn ask_all<T, M: RemoteMessage<Result = Result<T>>>(
    ranks: &[RemoteAddr<Source>],
    message: impl Fn() -> M,
    deadline: Deadline,
    what: &str,
) -> Result<Vec<T>>
where
    Source: Accepts<M>,
    T: serde::de::DeserializeOwned + 'static,
{
    let mut answers = Vec::new();
    for (rank, source) in ranks.iter().enumerate() {
        let answer = source.send(message()).timeout(deadline.left());
        answers.push(async move {
            answer.await.map_err(|error| match error.fault() {
                Fault::Ended(cause) => Error::PublisherGone {
                    rank,
                    cause: cause.clone(),
                },
                Fault::NoSuchActor => Error::PublisherGone {
                    rank,
                    cause: actix_mesh::Cause::Stopped,
                },
                Fault::Timeout(_) => deadline.missed(format!(
                    "{what} from rank {rank}, on {}",
                    error.actor().proc()
                )),
                _ => error.into(),
            })?
        });
    }
    try_join_all(answers).await
}

/// One pull's pins, which end when this is dropped.
pub(super) struct Pins {
    ranks: Vec<RemoteAddr<Source>>,
    deadline: Deadline,
    pub ticket: u64,
}

impl Pins {
    pub fn new(ranks: &[RemoteAddr<Source>], deadline: Deadline) -> Self {
        Self {
            ranks: ranks.to_vec(),
            deadline,
            ticket: fresh_id(),
        }
    }

    /// A grant from each rank, all of one version.
    pub async fn agree(&self, mut want: Want) -> Result<Vec<Grant>> {
        loop {
            let grants = self
                .pin(want)
                .await?
                .ok_or(Error::VersionGone(want.lowest()))?;
            let versions = grants.iter().map(|grant| grant.version);
            let (oldest, newest) = (
                versions.clone().min().unwrap_or(0),
                versions.max().unwrap_or(0),
            );
            if oldest == newest {
                return Ok(grants);
            }
            // The ranks that are ahead may still keep the older version. If not, the others will reach the newer.
            for version in [oldest, newest] {
                if let Some(grants) = self.pin(Want::Exactly(version)).await? {
                    return Ok(grants);
                }
            }
            want = Want::AtLeast(newest);
        }
    }

    async fn pin(&self, want: Want) -> Result<Option<Vec<Grant>>> {
        let what = match want {
            Want::AtLeast(0) => "a committed version".to_owned(),
            Want::AtLeast(version) | Want::Exactly(version) => format!("version {version}"),
        };
        let pin = || Pin {
            ticket: self.ticket,
            want,
            limit: self.deadline.left(),
        };
        let grants = ask_all(&self.ranks, pin, self.deadline, &what).await?;
        match grants.iter().position(Option::is_none) {
            Some(rank) if self.deadline.has_passed() => {
                Err(self.deadline.missed(format!("{what} from rank {rank}")))
            }
            _ => Ok(grants.into_iter().collect()),
        }
    }

    /// For each rank, whether it still has `version`.
    pub async fn confirm(&self, version: u64) -> Result<Vec<bool>> {
        ask_all(
            &self.ranks,
            || Confirm(version),
            self.deadline,
            "word that the version was intact",
        )
        .await
    }
}

impl Drop for Pins {
    fn drop(&mut self) {
        self.ranks
            .iter()
            .for_each(|source| drop(source.try_send(Release(self.ticket))));
    }
}
