//! One version of a publisher, from its beginning to its commit.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::SystemTime,
};

use actix_mesh_runtime::Deadline;
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, watch};
use tracing::{Instrument, Span};

use super::{
    attendance::Attendance,
    capture::{Captured, Draft, SnapshotMode},
    direct::DirectMode,
    meters::PublisherMeters,
    protocol::PublisherState,
    server::{SharedSnapshots, VersionServer},
    streams::settle,
};
use crate::{
    deadline::DEFAULT_TIMEOUT,
    error::{Error, Result},
    observe::Observed,
    owned_actor::OwnedActor,
    tensor::{DistinctTensors, StateDict},
    transfer::Traffic,
};

/// How a publisher captures, with what it keeps from one capture to the next.
pub(super) enum Mode {
    Direct(DirectMode),
    Snapshots(SnapshotMode),
}

/// What a publisher and its open update share.
pub(super) struct Shared {
    pub snapshots: SharedSnapshots,
    pub is_direct: bool,
    /// Whether it is one of several ranks.
    pub has_peers: bool,
    /// The tensors that it started with, until it is unbound.
    pub bound: Mutex<Option<Arc<DistinctTensors>>>,
    /// The open update holds this lock, so there is only one at a time.
    pub mode: Arc<tokio::sync::Mutex<Mode>>,
    /// What the hub is told.
    pub state: watch::Sender<PublisherState>,
    /// Set once it has joined its feed.
    pub attendance: OnceLock<Attendance>,
    pub meters: PublisherMeters,
    pub server: OwnedActor<VersionServer>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        // From now on the tensors may change with no update, so no pull may be confirmed.
        self.snapshots.close();
    }
}

/// What an update has been given so far.
#[derive(Default)]
enum Contents {
    #[default]
    Nothing,
    Whole(Captured),
    Some(Draft),
    /// Adding tensors has failed, or was cancelled.
    Broken,
}

/// A version in the making.
#[must_use = "subscribers see nothing new until an update is committed"]
pub struct Update {
    publisher: Arc<Shared>,
    version: u64,
    contents: Contents,
    attachment: Vec<u8>,
    /// It begins with the first copy, since the trainer may take a whole step before that.
    observed: Option<Observed>,
    mode: OwnedMutexGuard<Mode>,
}

impl Drop for Update {
    fn drop(&mut self) {
        // If it was published, the next version is a later one, and the update has ended already.
        if let Ok(mut snapshots) = self.publisher.snapshots.lock()
            && snapshots.next_version() == self.version
        {
            snapshots.end_update(self.publisher.has_peers);
        }
    }
}

impl Update {
    pub(super) fn begin(publisher: &Arc<Shared>) -> Result<Self> {
        if let Some(attendance) = publisher.attendance.get()
            && let Some(refusal) = attendance.refusal.get()
        {
            return Err(refusal.clone());
        }

        let Ok(mode) = publisher.mode.clone().try_lock_owned() else {
            let reason = "this publisher's last update is still open; commit it first";
            return Err(Error::invalid(reason));
        };

        // In direct mode the last version's memory is about to change.
        let mut snapshots = publisher.snapshots.lock()?;
        if publisher.is_direct {
            snapshots.withdraw();
        }

        Ok(Self {
            publisher: publisher.clone(),
            version: snapshots.next_version(),
            contents: Contents::Nothing,
            attachment: Vec::new(),
            observed: None,
            mode,
        })
    }

    /// Makes `tensors`, as they are now, this version, in place of those that the publisher started
    /// with. They may be in other memory, and have other names, types and shards. Subscribers see
    /// nothing until the commit.
    pub async fn capture(&mut self, tensors: &StateDict) -> Result<()> {
        let span = self.span();
        let weights = Arc::new(DistinctTensors::of(tensors));

        let captured = self.capture_distinct(&weights).instrument(span).await;
        self.note(captured)
    }

    /// That of the commit, which begins now unless it has begun.
    fn span(&mut self) -> Span {
        let begin = || self.publisher.meters.begin_commit(self.version);
        self.observed.get_or_insert_with(begin).span.clone()
    }

    /// Passes a step's result on. If that is an error, the commit counts as failed.
    fn note(&mut self, result: Result<()>) -> Result<()> {
        if let Err(error) = &result
            && let Some(observed) = self.observed.take()
        {
            observed.fail(error);
        }
        result
    }

    async fn capture_distinct(&mut self, weights: &Arc<DistinctTensors>) -> Result<()> {
        self.check_has_tensors(weights.tensors.is_empty())?;

        // An earlier capture's snapshot is freed before the next is taken.
        self.contents = Contents::Nothing;

        let worker = &self.publisher.server.worker;
        let snapshots = &self.publisher.snapshots;
        let weights = &*settle(worker, weights, Deadline::after(DEFAULT_TIMEOUT)).await?;

        let captured = match &mut *self.mode {
            Mode::Direct(mode) => mode.capture(worker, weights).await?,
            Mode::Snapshots(mode) => {
                let mut draft = mode.begin(snapshots, false);
                mode.add(&mut draft, worker, snapshots, weights).await?;
                mode.finish(draft, worker, snapshots).await?
            }
        };
        self.contents = Contents::Whole(captured);
        Ok(())
    }

    /// One of several ranks may well have none.
    fn check_has_tensors(&self, is_empty: bool) -> Result<()> {
        if is_empty && !self.publisher.has_peers {
            return Err(Error::no_tensors("publish"));
        }
        Ok(())
    }

    /// Copies some tensors into this version, which then consists of all that were added. Once this
    /// has returned, their memory may be freed or filled anew. So a model that is gathered, merged
    /// or converted on the way never has to be in memory all at once.
    ///
    /// ```
    /// # use actix_tensor_store::*;
    /// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
    /// # let proc = actix_mesh::Proc::builder().plugin(actix_rdma::Rdma::default()).start().await?;
    /// # let feed = Feed::start(&proc, "policy").await?;
    /// let prepared = Publisher::builder(&feed).open(&proc).await?;
    ///
    /// let mut first = prepared.update()?;
    /// for layer in 0..3 {
    ///     let weight = Tensor::new(vec![layer; 16], Dtype::U8, &[4, 4])?;
    ///     first.add(&StateDict::from([(format!("{layer}.weight"), weight)])).await?;
    /// }
    /// first.commit().await?;
    ///
    /// let publisher = prepared.join().await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Cancel safety
    ///
    /// If it fails or is dropped, so does the commit.
    pub async fn add(&mut self, tensors: &StateDict) -> Result<()> {
        let span = self.span();
        let added = self.add_to_draft(tensors).instrument(span).await;
        self.note(added)
    }

    async fn add_to_draft(&mut self, tensors: &StateDict) -> Result<()> {
        let earlier = std::mem::replace(&mut self.contents, Contents::Broken);
        let Mode::Snapshots(mode) = &mut *self.mode else {
            return Err(Error::invalid(
                "tensors that come a few at a time need a snapshot; leave direct mode out",
            ));
        };

        let snapshots = &self.publisher.snapshots;
        let mut draft = match earlier {
            Contents::Nothing => mode.begin(snapshots, true),
            Contents::Some(draft) => draft,
            Contents::Whole(_) => {
                let reason = "this update has captured all its tensors; add or capture, not both";
                return Err(Error::invalid(reason));
            }
            Contents::Broken => return Err(broken()),
        };

        let worker = &self.publisher.server.worker;
        let weights = Arc::new(DistinctTensors::of(tensors));
        let weights = settle(worker, &weights, Deadline::after(DEFAULT_TIMEOUT)).await?;

        mode.add(&mut draft, worker, snapshots, &weights).await?;
        self.contents = Contents::Some(draft);
        Ok(())
    }

    /// Does all that is slow of the commit, which then has nothing to wait for. Subscribers still
    /// see nothing.
    pub async fn seal(&mut self) -> Result<()> {
        let span = self.span();
        let sealed = self.make_whole().instrument(span).await;
        self.note(sealed)
    }

    async fn make_whole(&mut self) -> Result<()> {
        if matches!(self.contents, Contents::Nothing) {
            let bound = self.publisher.bound.lock().clone();
            let reason = "this publisher has let go of its tensors; capture some before the commit";
            return self
                .capture_distinct(&bound.ok_or_else(|| Error::invalid(reason))?)
                .await;
        }

        let captured = match std::mem::replace(&mut self.contents, Contents::Broken) {
            Contents::Whole(captured) => captured,
            Contents::Some(draft) => {
                self.check_has_tensors(draft.is_empty())?;
                let Mode::Snapshots(mode) = &mut *self.mode else {
                    unreachable!("only snapshots have drafts");
                };
                let worker = &self.publisher.server.worker;
                mode.finish(draft, worker, &self.publisher.snapshots)
                    .await?
            }
            Contents::Nothing | Contents::Broken => return Err(broken()),
        };
        self.contents = Contents::Whole(captured);
        Ok(())
    }

    /// Adds a few bytes that are no tensor. They travel in a message, and come out of
    /// [`Pulled::attachments`](crate::Pulled::attachments).
    pub fn attach(&mut self, attachment: Vec<u8>) {
        self.attachment = attachment;
    }

    /// Publishes the version, and returns its number. It waits for the work on device tensors'
    /// streams.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, nothing is published.
    pub async fn commit(mut self) -> Result<u64> {
        self.seal().await?;
        let Contents::Whole(Captured { mut info, data }) = std::mem::take(&mut self.contents)
        else {
            unreachable!("it has been sealed");
        };

        info.version = self.version;
        info.committed = Some(SystemTime::now());
        info.attachment = std::mem::take(&mut self.attachment).into();

        let parts = data.manifest.parts.iter().filter(|part| !part.is_rounded);
        let published = Traffic {
            bytes: parts.map(|part| part.layout.grid.byte_len()).sum(),
            ..Traffic::default()
        };

        self.publisher.snapshots.lock()?.publish(info, data);
        let state = &self.publisher.state;
        state.send_modify(|state| state.version = self.version);

        self.publisher.meters.version.set(Some(self.version));
        if let Some(observed) = self.observed.take() {
            observed.succeed(&published);
        }
        Ok(self.version)
    }
}

fn broken() -> Error {
    Error::invalid("this update lacks tensors that could not be added; drop it, and begin another")
}

impl fmt::Debug for Update {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Update(rank {})", self.publisher.snapshots.rank)
    }
}
