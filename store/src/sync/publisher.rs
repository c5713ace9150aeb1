//! The trainer's side.

use std::{fmt, sync::Arc};

use actix_mesh::Proc;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use super::{
    Feed,
    budget::Budget,
    capture::{Captured, Direct, Mode, Snapshots},
    feed::Join,
    source::{SharedVersions, Source},
};
use crate::{
    Dtype, Error, StateDict,
    cast::is_castable,
    error::Result,
    group::Seat,
    tensor::Distinct,
    worker::{Deadline, Owned, Worker, fresh_id},
};

/// Describes a [`Publisher`]. With no settings it is the only rank, and publishes snapshots.
#[derive(Debug, Clone)]
#[must_use]
pub struct PublisherBuilder {
    feed: Feed,
    seat: Seat,
    is_direct: bool,
    budget: Budget,
    cast: Option<Dtype>,
    deltas: bool,
    first_version: u64,
    attachment: Vec<u8>,
}

impl PublisherBuilder {
    /// Makes it one of `ranks` publishers that hold the model between them. Each must make the same updates.
    pub fn rank(self, rank: usize, ranks: usize) -> Self {
        Self {
            seat: Seat { rank, ranks },
            ..self
        }
    }

    /// Direct mode: subscribers read the tensors themselves, which takes no memory for snapshots. Every change must be
    /// inside an [`update`](Publisher::update), and a pull needs a pause between updates that is as long as itself.
    pub fn direct(self) -> Self {
        Self {
            is_direct: true,
            ..self
        }
    }

    /// Keeps the last `keep` versions for pulls that name them, in place of the last two.
    pub fn snapshots(mut self, keep: usize) -> Self {
        self.budget.keep = Some(keep);
        self
    }

    /// The most that snapshots may take, in bytes. At the limit, new pulls wait for earlier ones to end. The default is
    /// half of the memory that is free in the host or container, or two snapshots if that is more and they fit.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.budget.limit = Some(bytes);
        self
    }

    /// Snapshots hold `F32` tensors as `dtype`, `BF16` or `F16`, so half the bytes travel.
    pub fn cast(self, dtype: Dtype) -> Self {
        Self {
            cast: Some(dtype),
            ..self
        }
    }

    /// Subscribers that hold the version before read only the elements that changed.
    pub fn deltas(self, on: bool) -> Self {
        Self { deltas: on, ..self }
    }

    /// The number of the first version, in place of 0. A rank that replaces another must go on from where that was.
    pub fn first_version(self, version: u64) -> Self {
        Self {
            first_version: version,
            ..self
        }
    }

    /// What [`Update::attach`] is to later versions, for the first.
    pub fn attach(self, attachment: Vec<u8>) -> Self {
        Self { attachment, ..self }
    }

    fn mode(&self) -> Result<Mode> {
        let refuse = |reason: &str| Err(Error::Invalid(reason.to_owned()));
        let Budget { keep, limit, .. } = self.budget;
        if self.first_version > u64::MAX / 2 {
            return refuse("the first version must be below 2^63");
        }
        if self.is_direct {
            if keep.is_some() || limit.is_some() || self.cast.is_some() || self.deltas {
                return refuse(
                    "a number of snapshots, a memory limit, a cast or deltas is for snapshots, and direct mode \
                     has none; leave one of the settings out",
                );
            }
            return Ok(Mode::Direct(Direct::default()));
        }

        match (keep, self.cast) {
            (Some(0), _) => refuse("a publisher keeps at least one snapshot, unless it is direct"),
            (Some(1), _) if self.deltas => refuse("deltas need at least two snapshots"),
            (_, Some(dtype)) if !is_castable(dtype) => refuse(&format!(
                "F32 can be cast to BF16 or F16, but not to {dtype}"
            )),
            _ => Ok(Mode::Snapshots(Snapshots {
                budget: self.budget.clone(),
                cast: self.cast,
                deltas: self.deltas,
                camera: None,
            })),
        }
    }

    /// Publishes `tensors`, as they are now, as the first version. They may be shards, and tied ones are sent once.
    pub async fn start(self, proc: &Proc, tensors: &StateDict) -> Result<Publisher> {
        self.prepare(proc, tensors).await?.join().await
    }

    /// The first half of [`start`](Self::start): it makes the first version, which no subscriber can see yet.
    pub async fn prepare(self, proc: &Proc, tensors: &StateDict) -> Result<PreparedPublisher> {
        let seat = self.seat.check()?;
        let mode = self.mode()?;
        let worker = Worker::of(proc)?;

        let versions = SharedVersions::new(seat.rank, self.first_version);
        let source = Source::new(worker.clone(), versions.clone());
        let name = format!("publisher-{:016x}", fresh_id());
        let addr = proc.start_actor(&name, || async { Ok(source) }).await?;

        let publisher = Publisher(Arc::new(Inner {
            versions,
            is_direct: self.is_direct,
            has_peers: seat.ranks > 1,
            bound: Mutex::new(Some(Arc::new(Distinct::of(tensors)))),
            mode: Arc::new(mode.into()),
            actor: Owned { addr, worker },
        }));

        let mut first = publisher.update()?;
        first.attach(self.attachment);
        first.commit().await?;
        Ok(PreparedPublisher {
            publisher,
            feed: self.feed,
            seat,
        })
    }
}

/// A publisher that has its first version, and has not joined its feed.
#[derive(Debug)]
#[must_use = "subscribers see nothing until it has joined"]
pub struct PreparedPublisher {
    publisher: Publisher,
    feed: Feed,
    seat: Seat,
}

impl PreparedPublisher {
    /// Takes its rank's place on the feed.
    pub async fn join(self) -> Result<Publisher> {
        let Owned { addr, worker } = &self.publisher.0.actor;
        let join = |topic| Join {
            topic,
            seat: self.seat,
            source: addr.id().clone(),
        };
        let deadline = Deadline::after(Deadline::DEFAULT);
        self.feed.ask(&worker.proc, join, deadline).await??;
        Ok(self.publisher)
    }
}

struct Inner {
    versions: SharedVersions,
    is_direct: bool,
    has_peers: bool,
    /// The tensors that it started with.
    bound: Mutex<Option<Arc<Distinct>>>,
    /// Held by the open update.
    mode: Arc<tokio::sync::Mutex<Mode>>,
    actor: Owned<Source>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        // From now on the tensors may change with no update, so no pull may be confirmed.
        self.versions.close();
    }
}

/// Offers one rank's tensors on a [`Feed`], a version at a time, until it is dropped.
///
/// Subscribers read snapshots, so the tensors may change freely between commits. A commit during which they change
/// fails, and publishes nothing. It waits for no subscriber, unless memory has room for only one snapshot.
///
/// ```
/// # use actix_tensor_store::*;
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(actix_rdma::Rdma::default()).start().await?;
/// # let (rdma, feed) = (actix_rdma::Rdma::of(&proc)?, Feed::start(&proc, "policy").await?);
/// let weight = Tensor::alloc(&rdma, Dtype::F32, &[4])?;
/// let tensors = StateDict::from([("w".into(), weight.clone())]);
/// let publisher = Publisher::builder(&feed).cast(Dtype::BF16).start(&proc, &tensors).await?;
///
/// weight.copy_from_slice(&1.5f32.to_le_bytes().repeat(4))?;
/// assert_eq!(publisher.publish().await?, 1);
/// # Ok(()) }
/// ```
pub struct Publisher(Arc<Inner>);

impl Publisher {
    /// Starts describing a publisher for `feed`.
    pub fn builder(feed: &Feed) -> PublisherBuilder {
        PublisherBuilder {
            feed: feed.clone(),
            seat: Seat::ALONE,
            is_direct: false,
            budget: Budget::default(),
            cast: None,
            deltas: false,
            first_version: 0,
            attachment: Vec::new(),
        }
    }

    /// Begins the next version. Until it is committed, pulls get the last one. In direct mode they wait or start again
    /// instead, and if it is dropped, they wait for a later one.
    ///
    /// With several ranks, an update that is dropped or fails uses up its number, so that the ranks stay in step.
    pub fn update(&self) -> Result<Update> {
        let still_open = "this publisher's last update is still open; commit it first";
        let mode = self.0.mode.clone().try_lock_owned();
        let mode = mode.map_err(|_| Error::Invalid(still_open.into()))?;

        let mut versions = self.0.versions.lock()?;
        if self.0.is_direct {
            versions.withdraw();
        }
        Ok(Update {
            publisher: self.0.clone(),
            version: versions.next_version(),
            captured: None,
            attachment: Vec::new(),
            mode,
        })
    }

    /// Publishes the tensors as they are now, and returns the version's number. Direct mode needs an update instead.
    pub async fn publish(&self) -> Result<u64> {
        if self.0.is_direct {
            return Err(Error::Invalid(
                "in direct mode, wrap each change in update(); publish() is for snapshots".into(),
            ));
        }
        self.update()?.commit().await
    }

    /// Lets go of the tensors that it started with. Each later update names its own, with [`Update::capture`].
    pub fn unbind(&self) {
        let _dropped_unlocked = self.0.bound.lock().take();
    }

    /// The last version that was committed.
    pub fn version(&self) -> u64 {
        let versions = self.0.versions.lock();
        versions.map_or(0, |versions| versions.last_published())
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.0.versions.rank;
        write!(f, "Publisher(rank {rank} at version {})", self.version())
    }
}

/// A version in the making.
#[must_use = "subscribers see nothing new until an update is committed"]
pub struct Update {
    publisher: Arc<Inner>,
    version: u64,
    captured: Option<Captured>,
    attachment: Vec<u8>,
    mode: OwnedMutexGuard<Mode>,
}

impl Drop for Update {
    fn drop(&mut self) {
        if let Ok(mut versions) = self.publisher.versions.lock()
            && versions.next_version() == self.version
        {
            versions.end_update(self.publisher.has_peers);
        }
    }
}

impl Update {
    /// Makes `tensors`, as they are now, this version, in place of those that the publisher started with. They may be in
    /// other memory, and have other names, types and shards. Subscribers see nothing until the commit.
    pub async fn capture(&mut self, tensors: &StateDict) -> Result<()> {
        self.capture_distinct(&Distinct::of(tensors)).await
    }

    async fn capture_distinct(&mut self, weights: &Distinct) -> Result<()> {
        let Inner {
            versions,
            has_peers,
            actor: Owned { worker, .. },
            ..
        } = &*self.publisher;
        // One of several ranks may well have none.
        if weights.tensors.is_empty() && !has_peers {
            return Err(Error::no_tensors("publish"));
        }

        self.captured = None;
        self.captured = Some(match &mut *self.mode {
            Mode::Direct(direct) => direct.capture(worker, weights).await?,
            Mode::Snapshots(snapshots) => snapshots.capture(worker, versions, weights).await?,
        });
        Ok(())
    }

    /// Adds a few bytes that are no tensor. They travel in a message, and come out of
    /// [`Pulled::attachments`](crate::Pulled::attachments).
    pub fn attach(&mut self, attachment: Vec<u8>) {
        self.attachment = attachment;
    }

    /// Publishes the version, and returns its number. It waits for the work on device tensors' streams.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, nothing is published.
    pub async fn commit(mut self) -> Result<u64> {
        let bound = self.publisher.bound.lock().clone();
        if let (None, Some(weights)) = (&self.captured, bound) {
            self.capture_distinct(&weights).await?;
        }
        let unbound = "this publisher has let go of its tensors; capture some before the commit";
        let Captured { mut grant, held } =
            self.captured.take().ok_or(Error::Invalid(unbound.into()))?;

        grant.version = self.version;
        grant.attachment = std::mem::take(&mut self.attachment).into();
        self.publisher.versions.lock()?.publish(grant, held);
        Ok(self.version)
    }
}

impl fmt::Debug for Update {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Update(rank {})", self.publisher.versions.rank)
    }
}
