//! The actor that answers for one rank of a trainer. It has a thread of its own, so a busy trainer delays no pull.

use std::{collections::HashMap, sync::Arc, time::Duration};

use actix::{
    Actor, ActorFutureExt, AsyncContext, Context, Handler, Message, ResponseFuture, SpawnHandle,
    WrapFuture,
};
use actix_mesh::{Cause, ProcId, remote};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::{
    manifest::Manifest,
    snapshot::Snapshot,
    versions::{Answer, Refusal, Versions, Want},
};
use crate::{Error, error::Result, worker::Worker};

/// What a rank holds of one version.
pub(super) struct Held {
    pub manifest: Arc<Manifest>,
    /// In direct mode a version has no memory but the trainer's.
    pub snapshot: Option<Snapshot>,
}

/// The publisher takes a version off before it touches that version's memory. So if a rank still has a version after a
/// read has ended, that read saw nothing else.
#[derive(Clone)]
pub(super) struct SharedVersions {
    pub rank: usize,
    /// `None` once the publisher is dropped.
    versions: Arc<Mutex<Option<Versions<Held>>>>,
}

impl SharedVersions {
    pub fn new(rank: usize, first_version: u64) -> Self {
        let versions = Arc::new(Mutex::new(Some(Versions::new(first_version))));
        Self { rank, versions }
    }

    pub fn lock(&self) -> Result<MappedMutexGuard<'_, Versions<Held>>> {
        MutexGuard::try_map(self.versions.lock(), Option::as_mut).map_err(|_| {
            Error::PublisherGone {
                rank: self.rank,
                cause: Cause::Stopped,
            }
        })
    }

    pub fn close(&self) {
        let _dropped_unlocked = self.versions.lock().take();
    }
}

pub(super) struct Source {
    worker: Arc<Worker>,
    versions: SharedVersions,
    /// By ticket: what releases it at the pull's deadline, or when the pull's proc is gone.
    leases: HashMap<u64, SpawnHandle>,
}

impl Source {
    pub fn new(worker: Arc<Worker>, versions: SharedVersions) -> Self {
        Self {
            worker,
            versions,
            leases: HashMap::new(),
        }
    }

    fn lease(&mut self, pin: &Pin, ctx: &mut Context<Self>) {
        if self.leases.contains_key(&pin.ticket) {
            return;
        }
        let ticket = pin.ticket;
        let lapsed = tokio::time::timeout(pin.limit, self.worker.proc.ended(pin.puller));
        let release = lapsed.into_actor(self).map(move |_, source, _| {
            source.leases.remove(&ticket);
            source.release(ticket);
        });
        self.leases.insert(ticket, ctx.spawn(release));
    }

    fn release(&self, ticket: u64) {
        let Ok(unneeded) = self
            .versions
            .lock()
            .map(|mut versions| versions.release(ticket))
        else {
            return;
        };
        if !unneeded.is_empty() {
            // Freeing a snapshot takes a while, and other pulls are waiting for answers.
            tokio::task::spawn_blocking(move || drop(unneeded));
        }
    }
}

impl Actor for Source {
    type Context = Context<Self>;
}

/// What the rank has published as this version, if it still has that.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Option<Arc<Manifest>>>")]
pub(super) struct Describe(pub u64);

impl Handler<Describe> for Source {
    type Result = Result<Option<Arc<Manifest>>>;

    fn handle(&mut self, Describe(version): Describe, _: &mut Context<Self>) -> Self::Result {
        let versions = self.versions.lock()?;
        Ok(versions.get(version).map(|held| held.manifest.clone()))
    }
}

/// Waits for a version, and pins it for at most `limit`. A version that doesn't come in that time counts as gone.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Answer>")]
pub(super) struct Pin {
    pub ticket: u64,
    pub puller: ProcId,
    pub want: Want,
    pub may_queue: bool,
    pub limit: Duration,
}

impl Handler<Pin> for Source {
    type Result = ResponseFuture<Result<Answer>>;

    fn handle(&mut self, pin: Pin, ctx: &mut Context<Self>) -> Self::Result {
        self.lease(&pin, ctx);
        let versions = self.versions.clone();
        let answered = versions
            .lock()
            .map(|mut versions| versions.pin(pin.ticket, pin.want, pin.may_queue));
        Box::pin(async move {
            match answered?.await {
                Ok(answer) => Ok(answer),
                Err(_) => versions.lock().map(|_| Err(Refusal::Gone)),
            }
        })
    }
}

/// Whether the rank still has this version.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<bool>")]
pub(super) struct Confirm(pub u64);

impl Handler<Confirm> for Source {
    type Result = Result<bool>;

    fn handle(&mut self, Confirm(version): Confirm, _: &mut Context<Self>) -> Result<bool> {
        Ok(self.versions.lock()?.get(version).is_some())
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct Release(pub u64);

impl Handler<Release> for Source {
    type Result = ();

    fn handle(&mut self, Release(ticket): Release, ctx: &mut Context<Self>) {
        if let Some(lease) = self.leases.remove(&ticket) {
            ctx.cancel_future(lease);
        }
        self.release(ticket);
    }
}

remote!(Source: Describe, Pin, Confirm, Release);
