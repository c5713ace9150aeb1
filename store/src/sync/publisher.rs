//! The trainer's side, as its users see it.

use std::{
    fmt,
    sync::{Arc, OnceLock},
    time::SystemTime,
};

use actix_mesh::{Proc, plugin::JobRank};
use actix_mesh_dtype::Dtype;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    attendance::{Attendance, Reported},
    budget::Budget,
    capture::SnapshotMode,
    demand::Demand,
    direct::DirectMode,
    feed::{Feed, HubClient},
    meters::PublisherMeters,
    protocol::{PublisherState, Role},
    recipe::{Recipe, Selector},
    server::{SharedSnapshots, VersionServer},
    update::{Mode, Shared, Update},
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
    recipe: Recipe,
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

    /// The most that snapshots may take of each GPU's memory, in bytes. Those of a GPU's tensors
    /// that don't fit there go to pinned memory, which is slower to fill and to read.
    ///
    /// The default is half of what the GPU has free, and at most a quarter of all that it has. For
    /// the first version, it is half of that.
    pub fn device_memory_limit(mut self, bytes: usize) -> Self {
        self.budget.device_limit = Some(bytes);
        self
    }

    /// Snapshots hold `F32` tensors as `dtype`, `BF16` or `F16`, so half the bytes travel.
    pub fn cast(mut self, dtype: Dtype) -> Self {
        self.recipe.cast = Some(dtype);
        self
    }

    /// Snapshots hold the matrices whose names it `chooses` as `F8_E4M3`, with an `F32` scale for
    /// each block of 128 x 128. The scales of `name` are published as `name_scale_inv`.
    ///
    /// A rank's shard of such a matrix must be whole blocks.
    pub fn fp8(mut self, chooses: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.recipe.fp8 = Some(Selector(Arc::new(chooses)));
        self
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
        let Budget {
            keep,
            limit,
            device_limit,
            ..
        } = self.budget;

        if self.first_version > u64::MAX / 2 {
            return Err(Error::invalid("the first version must be below 2^63"));
        }

        if self.is_direct {
            let converts = self.recipe.cast.is_some() || self.recipe.fp8.is_some();
            if keep.is_some() || limit.or(device_limit).is_some() || converts || self.deltas {
                return Err(Error::invalid(
                    "a number of snapshots, a memory limit, a cast, FP8 or deltas is for \
                     snapshots, and direct mode has none; leave one of the settings out",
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
        if let Some(dtype) = self.recipe.cast
            && !is_castable(dtype)
        {
            let reason = format!("F32 can be cast to BF16 or F16, but not to {dtype}");
            return Err(Error::Invalid(reason));
        }

        let mode = SnapshotMode::new(self.budget.clone(), self.recipe.clone(), self.deltas);
        Ok(Mode::Snapshots(mode))
    }

    /// Publishes `tensors`, as they are now, as the first version. They may be shards, and tied
    /// ones are sent once.
    pub async fn start(self, proc: &Proc, tensors: &StateDict) -> Result<Publisher> {
        self.prepare(proc, tensors).await?.join().await
    }

    /// The first half of [`start`](Self::start): it makes the first version, which no subscriber
    /// can see yet.
    pub async fn prepare(mut self, proc: &Proc, tensors: &StateDict) -> Result<PreparedPublisher> {
        let attachment = std::mem::take(&mut self.attachment);
        let prepared = self.open(proc).await?;
        *prepared.publisher.shared.bound.lock() = Some(Arc::new(DistinctTensors::of(tensors)));

        let mut first = prepared.update()?;
        first.attach(attachment);
        first.commit().await?;
        Ok(prepared)
    }

    /// Like [`prepare`](Self::prepare), but it leaves the first version to
    /// [`PreparedPublisher::update`], which can take its tensors a few at a time.
    pub async fn open(self, proc: &Proc) -> Result<PreparedPublisher> {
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

        // Deltas need the same layout in each version.
        let demand = (!self.is_direct && !self.deltas).then(Demand::default);
        let snapshots = SharedSnapshots::new(rank.index, self.first_version, demand);
        let meters = PublisherMeters::new(proc, &self.feed);
        let served_pulls = meters.served_pulls.clone();
        let server = VersionServer::new(worker.proc.clone(), snapshots.clone(), served_pulls);
        let server = OwnedActor::start(worker, "$publisher", server).await?;

        let shared = Arc::new(Shared {
            snapshots,
            is_direct: self.is_direct,
            has_peers: rank.has_peers(),
            bound: Mutex::new(None),
            mode: Arc::new(mode.into()),
            state: watch::Sender::new(state),
            attendance: OnceLock::new(),
            meters,
            server,
        });

        let publisher = Publisher { shared };
        Ok(PreparedPublisher { publisher, hub })
    }
}

/// Where the ranks differ from the launcher's, a trainer may well span several of its jobs.
fn launchers_job(rank: Rank) -> Option<String> {
    let launched = JobRank::of_this_process()?;
    (launched.rank == rank.index && launched.world_size == rank.count).then_some(launched.job)
}

/// A publisher that has not joined its feed.
#[must_use = "subscribers see nothing until it has joined"]
pub struct PreparedPublisher {
    publisher: Publisher,
    hub: HubClient,
}

impl PreparedPublisher {
    /// Begins a version, as [`Publisher::update`] does. One must be committed before the join.
    pub fn update(&self) -> Result<Update> {
        self.publisher.update()
    }

    /// Takes its rank's place on the feed. If that is of an [attached](crate::Store::attach) store
    /// which is away, this returns, and the publisher joins when the store comes.
    pub async fn join(self) -> Result<Publisher> {
        let inner = &self.publisher.shared;
        if inner.snapshots.lock()?.usage().held == 0 {
            return Err(Error::invalid("commit a first version before the join"));
        }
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
pub struct Publisher {
    shared: Arc<Shared>,
}

impl Publisher {
    /// Starts describing a publisher for `feed`.
    pub fn builder(feed: &Feed) -> PublisherBuilder {
        PublisherBuilder {
            feed: feed.clone(),
            rank: Rank::ONLY,
            job: None,
            is_direct: false,
            budget: Budget::default(),
            recipe: Recipe::default(),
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
        Update::begin(&self.shared)
    }

    /// Publishes the tensors as they are now, and returns the version's number. Direct mode needs
    /// an update instead.
    pub async fn publish(&self) -> Result<u64> {
        if self.shared.is_direct {
            return Err(Error::invalid(
                "in direct mode, wrap each change in update(); publish() is for snapshots",
            ));
        }
        self.update()?.commit().await
    }

    /// Moves this rank to another [job](PublisherBuilder::job), as when the ranks that are left
    /// form a new group with a replacement.
    pub fn set_job(&self, job: &str) {
        let job = Some(job.to_owned());
        self.shared.state.send_modify(|state| state.job = job);
    }

    /// Lets go of the tensors that it started with. Each later update names its own, with
    /// [`Update::capture`].
    pub fn unbind(&self) {
        // Their destructors may be anybody's code, so they run after the lock has been let go.
        let bound = self.shared.bound.lock().take();
        drop(bound);
    }

    /// The last version that was committed.
    pub fn version(&self) -> u64 {
        let snapshots = self.shared.snapshots.lock();
        snapshots.map_or(0, |snapshots| snapshots.last_published())
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rank = self.shared.snapshots.rank;
        write!(f, "Publisher(rank {rank} at version {})", self.version())
    }
}
