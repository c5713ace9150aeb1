//! The actor that answers for one rank of a trainer. It has a thread of its own, so a busy trainer delays no pull.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{Actor, Context, Handler, Message, ResponseFuture};
use actix_mesh::{Cause, remote};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::{
    manifest::{Grant, Manifest},
    shelf::{Shelf, Want},
    snapshot::Snapshot,
};
use crate::{Error, error::Result};

/// In direct mode a version has no memory but the trainer's.
type Versions = Shelf<Option<Snapshot>>;

/// The publisher changes the shelf before it touches a version's memory. So if a rank still has a version after a
/// read has ended, that read saw nothing else.
#[derive(Clone)]
pub(super) struct Source {
    pub rank: usize,
    pub manifest: Arc<Manifest>,
    /// `None` once the publisher is dropped.
    pub shelf: Arc<Mutex<Option<Versions>>>,
}

impl Source {
    pub fn shelf(&self) -> Result<MappedMutexGuard<'_, Versions>> {
        let lost = |_| Error::PublisherGone {
            rank: self.rank,
            cause: Cause::Stopped,
        };
        let mut shelf = MutexGuard::try_map(self.shelf.lock(), Option::as_mut).map_err(lost)?;
        shelf.expire(Instant::now());
        Ok(shelf)
    }
}

impl Actor for Source {
    type Context = Context<Self>;
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Arc<Manifest>>")]
pub(super) struct Describe;

impl Handler<Describe> for Source {
    type Result = Result<Arc<Manifest>>;

    fn handle(&mut self, _: Describe, _: &mut Context<Self>) -> Self::Result {
        self.shelf().map(|_| self.manifest.clone())
    }
}

/// Waits for a version and pins it. The answer is `None` if it is gone, or the time is up.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Option<Grant>>")]
pub(super) struct Pin {
    pub ticket: u64,
    pub want: Want,
    pub limit: Duration,
}

impl Handler<Pin> for Source {
    type Result = ResponseFuture<Result<Option<Grant>>>;

    fn handle(
        &mut self,
        Pin {
            ticket,
            want,
            limit,
        }: Pin,
        _: &mut Context<Self>,
    ) -> Self::Result {
        let answered = self
            .shelf()
            .map(|mut shelf| shelf.pin(ticket, want, Instant::now() + limit));
        let source = self.clone();
        Box::pin(async move {
            match tokio::time::timeout(limit, answered?).await {
                Ok(Ok(grant)) => Ok(grant),
                _ => source.shelf().map(|_| None),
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
        Ok(self.shelf()?.has(version))
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct Release(pub u64);

impl Handler<Release> for Source {
    type Result = ();

    fn handle(&mut self, Release(ticket): Release, _: &mut Context<Self>) {
        if let Ok(mut shelf) = self.shelf() {
            shelf.release(ticket);
        }
    }
}

remote!(Source: Describe, Pin, Confirm, Release);
