//! The trainer's side, as its users see it.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::SystemTime,
};

use actix_mesh::{Proc, plugin::JobRank};
use actix_mesh_dtype::Dtype;
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, watch};

use super::{
    attendance::{Attendance, Reported},
    budget::Budget,
    capture::{Captured, DirectMode, Mode, SnapshotMode},
    feed::{Feed, HubClient},
    protocol::{PublisherState, Role},
    server::{SharedSnapshots, VersionServer},
};
use crate::{
    cast::is_castable,
    error::{Error, Result},
    owned_actor::OwnedActor,
    rank::Rank,
    tensor::{DistinctTensors, StateDict},
    worker::Worker,
};

/// Describes a [`Publisher`]. With no settings it is the only rank, and publishes snapshots.
#[derive(Debug, Clone)]
#[must_use]
pub struct PublisherBuilder {
    feed: Feed,
    rank: Rank,
    job: Option<String>,
    is_direct: bool,
    budget: Budget,
    cast: Option<Dtype>,
    deltas: bool,
    first_version: u64,
    attachment: Vec<u8>,
}

impl PublisherBuilder {
    /// Makes it one of `ranks` publishers that hold the model between them. Each must make the same
    /// updates.
    pub fn rank(self, rank: usize, ranks: usize) -> Self {
        Self {
            rank: Rank {
                index: rank,
                count: ranks,
            },
            ..self
        }
    }

    /// Names the job that this rank is of. No version is made of the ranks of two jobs, so each
    /// launch needs a new name, even if it resumes a run. The default is the launcher's id, if the
    /// launcher gave this process the same rank among as many.
    pub fn job(self, job: impl Into<String>) -> Self {
        Self {
            job: Some(job.into()),
            ..self
        }
    }

    /// Direct mode: subscribers read the tensors themselves, which takes no memory for snapshots.
    /// Every change must be inside an [`update`](Publisher::update), and a pull needs a pause
    /// between updates that is as long as itself.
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

    /// The most that snapshots may take, in bytes. At the limit, new pulls wait for earlier ones to
    /// end. The default is half of the memory that is free in the host or container, or two
    /// snapshots if that is more and they fit.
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

    /// The number of the first version, in place of 0. A rank that replaces another must go on from
    /// where that was.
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

    /// Checks that the settings fit together, and gives the mode that they describe.
    fn mode(&self) -> Result<Mode> {
        let Budget { keep, limit, .. } = self.budget;

        if self.first_version > u64::MAX / 2 {
            return Err(Error::invalid("the first version must be below 2^63"));
        }

        if self.is_direct {
            if keep.is_some() || limit.is_some() || self.cast.is_some() || self.deltas {
                return Err(Error::invalid(
                    "a number of snapshots, a memory limit, a cast or deltas is for snapshots, \
                     and direct mode has none; leave one of the settings out",
                ));
            }
            return Ok(Mode::Direct(DirectMode::default()));
        }

        if keep == Some(0) {
            let reason = "a publisher keeps at least one snapshot, unless it is direct";
            return Err(Error::invalid(reason));
        }
        if keep == Some(1) && self.deltas {
            return Err(Error::invalid("deltas need at least two snapshots"));
        }
        if let Some(dtype) = self.cast
            && !is_castable(dtype)
        {
            let reason = format!("F32 can be cast to BF16 or F16, but not to {dtype}");
            return Err(Error::Invalid(reason));
        }

        Ok(Mode::Snapshots(SnapshotMode {
            budget: self.budget.clone(),
            cast: self.cast,
            has_deltas: self.deltas,
            writer: None,
        }))
    }

    /// Publishes `tensors`, as they are now, as the first version. They may be shards, and tied
    /// ones are sent once.
    pub async fn start(self, proc: &Proc, tensors: &StateDict) -> Result<Publisher> {
        self.prepare(proc, tensors).await?.join().await
    }

    /// The first half of [`start`](Self::start): it makes the first version, which no subscriber
    /// can see yet.
    pub async fn prepare(self, proc: &Proc, tensors: &StateDict) -> Result<PreparedPublisher> {
        let rank = self.rank.check()?;
        let mode = self.mode()?;
        let worker = Worker::of(proc)?;

        let hub = self.feed.client(proc)?;
        let state = PublisherState {
            rank,
            version: self.first_version,
            job: self.job.or_else(|| launchers_job(rank)),
            started: SystemTime::now(),
            is_attached: hub.is_attached(),
        };

        let snapshots = SharedSnapshots::new(rank.index, self.first_version);
        let server = VersionServer::new(worker.proc.clone(), snapshots.clone());
        let server = OwnedActor::start(worker, "$publisher", server).await?;

        let publisher = Publisher(Arc::new(Inner {
            snapshots,
            is_direct: self.is_direct,
            has_peers: rank.has_peers(),
            bound: Mutex::new(Some(Arc::new(DistinctTensors::of(tensors)))),
            mode: Arc::new(mode.into()),
            state: watch::Sender::new(state),
            attendance: OnceLock::new(),
            server,
        }));

        let mut first = publisher.update()?;
        first.attach(self.attachment);
        first.commit().await?;

        Ok(PreparedPublisher { publisher, hub })
    }
}

/// Where the ranks differ from the launcher's, a trainer may well span several of its jobs.
fn launchers_job(rank: Rank) -> Option<String> {
    let launched = JobRank::of_this_process()?;
    (launched.rank == rank.index && launched.world_size == rank.count).then_some(launched.job)
}

/// A publisher that has its first version, and has not joined its feed.
#[must_use = "subscribers see nothing until it has joined"]
pub struct PreparedPublisher {
    publisher: Publisher,
    hub: HubClient,
}

impl PreparedPublisher {
    /// Takes its rank's place on the feed. If that is of an [attached](crate::Store::attach) store
    /// which is away, this returns, and the publisher joins when the store comes.
    pub async fn join(self) -> Result<Publisher> {
        let inner = &self.publisher.0;
        let OwnedActor { addr, worker } = &inner.server;

        let state = inner.state.subscribe();
        let attendance = Attendance::start(worker, self.hub, addr.id().name(), state).await?;
        let _ = inner.attendance.set(attendance);
        Ok(self.publisher)
    }
}

impl fmt::Debug for PreparedPublisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Prepared{:?}", self.publisher)
    }
}

impl Reported for PublisherState {
    fn into_role(self) -> Role {
        Role::Publisher(self)
    }
}

/// What a publisher and its open update share.
struct Inner {
    snapshots: SharedSnapshots,
    is_direct: bool,
    /// Whether it is one of several ranks.
    has_peers: bool,
    /// The tensors that it started with, until it is unbound.
    bound: Mutex<Option<Arc<DistinctTensors>>>,
    /// The open update holds this lock, so there is only one at a time.
    mode: Arc<tokio::sync::Mutex<Mode>>,
    /// What the hub is told.
    state: watch::Sender<PublisherState>,
    /// Set once it has joined its feed.
    attendance: OnceLock<Attendance>,
    server: OwnedActor<VersionServer>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        // From now on the tensors may change with no update, so no pull may be confirmed.
        self.snapshots.close();
    }
}

/// Offers one rank's tensors on a [`Feed`], a version at a time, until it is dropped.
///
/// Subscribers read snapshots, so the tensors may change freely between commits. A commit during
/// which they change fails, and publishes nothing. It never waits for the feed's proc. It waits
/// for no subscriber, unless memory has room for only one snapshot.
///
/// ```
/// # use actix_tensor_store::*;
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(actix_rdma::Rdma::default()).start().await?;
/// # let rdma = actix_rdma::Rdma::of(&proc)?;
/// # let feed = Feed::start(&proc, "policy").await?;
/// let weight = Tensor::alloc(&rdma, Dtype::F32, &[4])?;
/// let tensors = StateDict::from([("w".into(), weight.clone())]);
/// let builder = Publisher::builder(&feed).cast(Dtype::BF16);
/// let publisher = builder.start(&proc, &tensors).await?;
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
            rank: Rank::ONLY,
            job: None,
            is_direct: false,
            budget: Budget::default(),
            cast: None,
            deltas: false,
            first_version: 0,
            attachment: Vec::new(),
        }
    }

    /// Begins the next version. Until it is committed, pulls get the last one. In direct mode they
    /// wait or start again instead, and if it is dropped, they wait for a later one.
    ///
    /// With several ranks, an update that is dropped or fails uses up its number, so that the ranks
    /// stay in step. Once another publisher has taken this one's rank, every update fails.
    pub fn update(&self) -> Result<Update> {
        if let Some(attendance) = self.0.attendance.get()
            && let Some(refusal) = attendance.refusal.get()
        {
            return Err(refusal.clone());
        }

        let Ok(mode) = self.0.mode.clone().try_lock_owned() else {
            let reason = "this publisher's last update is still open; commit it first";
            return Err(Error::invalid(reason));
        };

        // In direct mode the last version's memory is about to change.
        let mut snapshots = self.0.snapshots.lock()?;
        if self.0.is_direct {
            snapshots.withdraw();
        }

        Ok(Update {
            publisher: self.0.clone(),
            version: snapshots.next_version(),
            captured: None,
            attachment: Vec::new(),
            mode,
        })
    }

    /// Publishes the tensors as they are now, and returns the version's number. Direct mode needs
    /// an update instead.
    pub async fn publish(&self) -> Result<u64> {
        if self.0.is_direct {
            return Err(Error::invalid(
                "in direct mode, wrap each change in update(); publish() is for snapshots",
            ));
        }
        self.update()?.commit().await
    }

    /// Moves this rank to another [job](PublisherBuilder::job), as when the ranks that are left form
    /// a new group with a replacement.
    pub fn set_job(&self, job: &str) {
        let job = Some(job.to_owned());
        self.0.state.send_modify(|state| state.job = job);
    }

    /// Lets go of the tensors that it started with. Each later update names its own, with
    /// [`Update::capture`].
    pub fn unbind(&self) {
        // Their destructors may be anybody's code, so they run after the lock has been let go.
        let bound = self.0.bound.lock().take();
        drop(bound);
    }

    /// The last version that was committed.
    pub fn version(&self) -> u64 {
        let snapshots = self.0.snapshots.lock();
        snapshots.map_or(0, |snapshots| snapshots.last_published())
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.0.snapshots.rank;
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
        // If it was published, the next version is a later one, and the update has ended already.
        if let Ok(mut snapshots) = self.publisher.snapshots.lock()
            && snapshots.next_version() == self.version
        {
            snapshots.end_update(self.publisher.has_peers);
        }
    }
}

impl Update {
    /// Makes `tensors`, as they are now, this version, in place of those that the publisher started
    /// with. They may be in other memory, and have other names, types and shards. Subscribers see
    /// nothing until the commit.
    pub async fn capture(&mut self, tensors: &StateDict) -> Result<()> {
        self.capture_distinct(&DistinctTensors::of(tensors)).await
    }

    async fn capture_distinct(&mut self, weights: &DistinctTensors) -> Result<()> {
        // One of several ranks may well have none.
        if weights.tensors.is_empty() && !self.publisher.has_peers {
            return Err(Error::no_tensors("publish"));
        }

        // An earlier capture's snapshot is freed before the next is taken.
        self.captured = None;

        let worker = &self.publisher.server.worker;
        let snapshots = &self.publisher.snapshots;
        let captured = match &mut *self.mode {
            Mode::Direct(mode) => mode.capture(worker, weights).await?,
            Mode::Snapshots(mode) => mode.capture(worker, snapshots, weights).await?,
        };
        self.captured = Some(captured);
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
        let bound = self.publisher.bound.lock().clone();
        if let Some(weights) = bound
            && self.captured.is_none()
        {
            self.capture_distinct(&weights).await?;
        }

        let Some(Captured { mut info, data }) = self.captured.take() else {
            let reason = "this publisher has let go of its tensors; capture some before the commit";
            return Err(Error::invalid(reason));
        };
        info.version = self.version;
        info.committed = Some(SystemTime::now());
        info.attachment = std::mem::take(&mut self.attachment).into();

        self.publisher.snapshots.lock()?.publish(info, data);
        let state = &self.publisher.state;
        state.send_modify(|state| state.version = self.version);
        Ok(self.version)
    }
}

impl fmt::Debug for Update {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Update(rank {})", self.publisher.snapshots.rank)
    }
}
