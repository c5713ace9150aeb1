//! The trainer's side.

use std::{fmt, sync::Arc};

use actix_mesh::Proc;
use actix_rdma::{Exposure, Location, Region};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{
    Feed,
    feed::Join,
    manifest::{Grant, Manifest},
    shelf::Shelf,
    snapshot::Camera,
    source::Source,
};
use crate::{
    Dtype, Error, StateDict,
    cast::is_castable,
    error::Result,
    group::Seat,
    tensor::untie,
    worker::{Deadline, Owned, Worker, fresh_id},
};

/// Snapshots beyond those kept that the default memory limit leaves for slow pulls.
const SPARE_SNAPSHOTS: usize = 2;

/// Describes a [`Publisher`]. With no settings it is the only rank, in direct mode.
#[derive(Debug, Clone)]
#[must_use]
pub struct PublisherBuilder {
    feed: Feed,
    seat: Seat,
    keep: Option<usize>,
    memory_limit: Option<usize>,
    cast: Option<Dtype>,
    deltas: bool,
    first_version: u64,
}

impl PublisherBuilder {
    /// Makes it one of `ranks` publishers that hold the model between them. Each must make the same updates.
    pub fn rank(self, rank: usize, ranks: usize) -> Self {
        Self {
            seat: Seat { rank, ranks },
            ..self
        }
    }

    /// Snapshot mode: each version is a local copy, and the last `keep` can be pulled while the trainer goes on.
    pub fn snapshots(self, keep: usize) -> Self {
        Self {
            keep: Some(keep),
            ..self
        }
    }

    /// The most that snapshots may take, in bytes. Beyond it the oldest goes, and pulls of it fail. The default has
    /// room for two more than are kept.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self {
            memory_limit: Some(bytes),
            ..self
        }
    }

    /// Snapshots hold `F32` tensors as `dtype`, `BF16` or `F16`, so half the bytes travel. It implies two snapshots.
    pub fn cast(self, dtype: Dtype) -> Self {
        Self {
            cast: Some(dtype),
            ..self
        }
    }

    /// Subscribers that hold the version before read only the elements that changed. It implies two snapshots.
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

    /// How many snapshots to keep, unless it is in direct mode.
    fn check(&self) -> Result<Option<usize>> {
        self.seat.check()?;
        let keep = self
            .keep
            .or((self.deltas || self.cast.is_some()).then_some(2));
        Err(Error::Invalid(match (keep, self.cast) {
            (Some(0), _) => {
                "a publisher keeps at least one snapshot; leave the setting out for direct mode"
                    .into()
            }
            (Some(1), _) if self.deltas => "deltas need at least two snapshots".into(),
            (None, _) if self.memory_limit.is_some() => {
                "a memory limit is for snapshots; turn them on, or leave it out".into()
            }
            (_, Some(dtype)) if !is_castable(dtype) => {
                format!("F32 can be cast to BF16 or F16, but not to {dtype}")
            }
            _ if self.first_version > u64::MAX / 2 => "the first version must be below 2^63".into(),
            _ => return Ok(keep),
        }))
    }

    /// Publishes `tensors`, as they are now, as the first version. They may be shards, and tied ones are sent once.
    pub async fn start(self, proc: &Proc, tensors: &StateDict) -> Result<Publisher> {
        let (keep, worker) = (self.check()?, Worker::of(proc)?);
        let (names, tensors): (Vec<_>, Vec<_>) = untie(tensors).into_iter().unzip();
        let exposures = worker
            .expose(if keep.is_none() { &tensors } else { &[] })
            .await?;
        let layouts = tensors.iter().map(|tensor| match (keep, self.cast) {
            (None, _) => tensor.layout.clone(),
            (_, Some(dtype)) if tensor.dtype() == Dtype::F32 => tensor.layout.repacked(dtype),
            _ => tensor.layout.repacked(tensor.dtype()),
        });
        let live = keep
            .is_none()
            .then(|| exposures.iter().map(Exposure::handle).collect());
        let manifest = Arc::new(Manifest::new(
            names.into_iter().zip(layouts),
            live,
            self.deltas,
        ));
        let mode = match keep {
            None => Mode::Direct {
                exposures: exposures.into(),
            },
            Some(keep) => {
                let capacity = self.capacity(keep, manifest.snapshot_len())?;
                Mode::Snapshots {
                    camera: Arc::new(Camera::new(manifest.clone(), tensors)),
                    keep,
                    capacity,
                }
            }
        };
        let shelf = Arc::new(Mutex::new(Some(Shelf::new(self.first_version))));
        let source = Source {
            rank: self.seat.rank,
            manifest,
            shelf,
        };
        let (name, actor) = (format!("publisher-{:016x}", fresh_id()), source.clone());
        let actor = Owned {
            addr: proc.start_actor(&name, || async { Ok(actor) }).await?,
            worker,
        };
        let join = Join {
            seat: self.seat,
            source: actor.addr.id().clone(),
        };
        let publisher = Publisher(Arc::new(Inner {
            source,
            mode,
            has_peers: self.seat.ranks > 1,
            turn: Arc::new(Semaphore::new(1)),
            actor,
        }));
        publisher.update()?.commit().await?;
        self.feed
            .ask(proc, join, Deadline::after(Deadline::DEFAULT))
            .await??;
        Ok(publisher)
    }

    fn capacity(&self, keep: usize, snapshot_len: usize) -> Result<usize> {
        let Some(limit) = self.memory_limit else {
            return Ok(keep.saturating_add(SPARE_SNAPSHOTS));
        };
        match limit / snapshot_len.max(1) {
            capacity if capacity >= keep => Ok(capacity),
            _ => Err(Error::Invalid(format!(
                "a memory limit of {limit} bytes can't hold {keep} snapshots of {snapshot_len}; raise it or keep fewer"
            ))),
        }
    }
}

enum Mode {
    Direct {
        exposures: Arc<[Exposure<Region>]>,
    },
    Snapshots {
        camera: Arc<Camera>,
        keep: usize,
        capacity: usize,
    },
}

struct Inner {
    source: Source,
    mode: Mode,
    has_peers: bool,
    /// Held by the open update.
    turn: Arc<Semaphore>,
    actor: Owned<Source>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        // From now on the tensors may change with no update, so no pull may be confirmed.
        self.source.shelf.lock().take();
    }
}

/// Offers one rank's tensors on a [`Feed`], a version at a time, until it is dropped. It never waits for a subscriber.
///
/// In direct mode, subscribers read the tensors themselves, so every change must be inside an [`update`](Self::update).
/// In snapshot mode they read copies, and the tensors may change at any time except during a commit.
///
/// ```
/// # use actix_tensor_store::*;
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(actix_rdma::Rdma::default()).start().await?;
/// # let (rdma, feed) = (actix_rdma::Rdma::of(&proc)?, Feed::start(&proc, "policy").await?);
/// let weight = Tensor::alloc(&rdma, Dtype::F32, &[4])?;
/// let tensors = StateDict::from([("w".into(), weight.clone())]);
/// let publisher = Publisher::builder(&feed).snapshots(2).cast(Dtype::BF16).start(&proc, &tensors).await?;
///
/// weight.copy_from_slice(&1.5f32.to_le_bytes().repeat(4))?;
/// assert_eq!(publisher.publish().await?, 1);
/// # Ok(()) }
/// ```
pub struct Publisher(Arc<Inner>);

impl Publisher {
    /// Starts describing a publisher for `feed`.
    pub fn builder(feed: &Feed) -> PublisherBuilder {
        let (feed, seat) = (feed.clone(), Seat::ALONE);
        PublisherBuilder {
            feed,
            seat,
            keep: None,
            memory_limit: None,
            cast: None,
            deltas: false,
            first_version: 0,
        }
    }

    /// Begins the next version. In direct mode, pulls wait or start again until it is committed; if it is dropped
    /// instead, they wait for a later one.
    ///
    /// With several ranks, an update that is dropped or fails uses up its number, so that the ranks stay in step.
    pub fn update(&self) -> Result<Update> {
        let open = |_| {
            Error::Invalid("this publisher's last update is still open; commit it first".into())
        };
        let turn = self.0.turn.clone().try_acquire_owned().map_err(open)?;
        if let Mode::Direct { .. } = self.0.mode {
            self.0.source.shelf()?.withdraw();
        }
        let version = self.0.source.shelf()?.next_version();
        Ok(Update {
            publisher: self.0.clone(),
            version,
            _turn: turn,
        })
    }

    /// Publishes the tensors as they are now, and returns the version's number. It is for snapshot mode.
    pub async fn publish(&self) -> Result<u64> {
        if let Mode::Direct { .. } = self.0.mode {
            return Err(Error::Invalid(
                "in direct mode, wrap each change in update(); publish() is for snapshots".into(),
            ));
        }
        self.update()?.commit().await
    }

    /// The last version that was committed.
    pub fn version(&self) -> u64 {
        self.0
            .source
            .shelf()
            .map_or(0, |shelf| shelf.last_published)
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Publisher(rank {} at version {})",
            self.0.source.rank,
            self.version()
        )
    }
}

/// A version in the making.
#[must_use = "subscribers see nothing new until an update is committed"]
pub struct Update {
    publisher: Arc<Inner>,
    version: u64,
    _turn: OwnedSemaphorePermit,
}

impl Drop for Update {
    fn drop(&mut self) {
        if let Ok(mut shelf) = self.publisher.source.shelf()
            && self.publisher.has_peers
            && shelf.next_version() == self.version
        {
            shelf.advance();
        }
    }
}

impl Update {
    /// Publishes the version, and returns its number. It waits for the work on device tensors' streams.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, nothing is published.
    pub async fn commit(self) -> Result<u64> {
        let Inner {
            source,
            mode,
            actor: Owned { worker, .. },
            ..
        } = &*self.publisher;
        let version = self.version;
        let (camera, keep, capacity) = match mode {
            Mode::Snapshots {
                camera,
                keep,
                capacity,
            } => (camera, keep, capacity),
            Mode::Direct { exposures } => {
                if exposures
                    .iter()
                    .any(|exposure| exposure.region().location() != Location::Host)
                {
                    let exposures = exposures.clone();
                    worker
                        .compute(move || {
                            Ok(exposures
                                .iter()
                                .try_for_each(|exposure| exposure.region().synchronize())?)
                        })
                        .await?;
                }
                source.shelf()?.publish(
                    Grant {
                        version,
                        snapshot: None,
                        deltas: None,
                    },
                    None,
                );
                return Ok(version);
            }
        };
        let freed = source.shelf()?.make_room(*keep, *capacity);
        let snapshot = match freed.into_iter().flatten().next_back() {
            Some(snapshot) => snapshot,
            None => {
                let memory = Region::from(worker.rdma.alloc(camera.manifest.snapshot_len())?);
                worker
                    .rdma
                    .expose(memory)
                    .await
                    .map_err(|failed| failed.error)?
            }
        };
        let base = source
            .shelf()?
            .base()
            .and_then(Option::as_ref)
            .map(|base| base.region().clone());
        let (camera, target, base) = (
            camera.clone(),
            snapshot.region().clone(),
            base.filter(|_| camera.manifest.deltas),
        );
        let deltas = worker
            .compute(move || camera.shoot(&target, base.as_ref()))
            .await?;
        source.shelf()?.publish(
            Grant {
                version,
                snapshot: Some(snapshot.handle()),
                deltas,
            },
            Some(snapshot),
        );
        Ok(version)
    }
}

impl fmt::Debug for Update {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Update(rank {})", self.publisher.source.rank)
    }
}
