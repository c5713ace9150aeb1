//! The generator's side, as its users see it.
//!
//! A pull takes two locks, in this order. It holds `Inner::plan` from the start, so that pulls run
//! one at a time. It takes `Inner::in_use` only once its version is pinned, so that the tensors can
//! be used while it waits. Both move into the work that writes, and are let go when that has ended.

use std::{fmt, sync::Arc, time::Duration};

use actix_mesh::Proc;
use actix_mesh_runtime::Deadline;
use actix_rdma::Exposure;
use futures_util::{
    FutureExt,
    future::{BoxFuture, try_join_all},
};
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, OwnedRwLockReadGuard, RwLock};

use super::{
    feed::Feed,
    hub::AddSubscriber,
    pins::Pinned,
    pulled::Pulled,
    puller::{Contents, Plan, Puller, Settings},
    relay::RelayHandle,
    request::{Request, VersionSelector},
    resolver::Resolver,
    route::layout_fingerprint,
};
use crate::{
    deadline::{DEFAULT_TIMEOUT, DeadlineExt},
    error::{Error, Result},
    tensor::{DistinctTensors, StateDict},
    worker::Worker,
};

/// Describes a [`Subscriber`].
#[derive(Debug, Clone)]
#[must_use]
pub struct SubscriberBuilder {
    feed: Feed,
    settings: Settings,
}

impl SubscriberBuilder {
    /// Lets a tensor take one of another float type, among `F32`, `BF16` and `F16`. It is converted
    /// as it arrives.
    pub fn cast(mut self, on: bool) -> Self {
        self.settings.may_cast = on;
        self
    }

    /// Whether it reads from, and serves, subscribers that have the same tensors and shards. By
    /// default it does if any publisher is on another host.
    pub fn relay(mut self, on: bool) -> Self {
        self.settings.use_relays = Some(on);
        self
    }

    /// How long a relay may be silent, or take over one chunk, before it is routed around. The
    /// default is 1 s.
    pub fn relay_patience(mut self, limit: Duration) -> Self {
        self.settings.relay_patience = limit;
        self
    }

    /// Pulls will land in `tensors`, which may be shards, and any subset of what is published.
    /// Nothing is read yet, and the publishers may start later.
    pub async fn start(self, proc: &Proc, tensors: &StateDict) -> Result<Subscriber> {
        let worker = Worker::of(proc)?;
        let dest = destination(tensors)?;

        let relay = RelayHandle::start(worker.clone()).await?;
        let add = |topic| AddSubscriber {
            topic,
            relay: relay.id().clone(),
            layout: layout_fingerprint(&dest),
        };
        let deadline = Deadline::after(DEFAULT_TIMEOUT);
        self.feed.ask(proc, add, deadline).await?;

        let resolver = Resolver::new(self.feed, worker.clone());
        Ok(Subscriber(Arc::new(Inner {
            puller: Puller::new(worker, resolver, relay, self.settings),
            bound: Mutex::new(Some(dest)),
            plan: Arc::default(),
            in_use: Arc::default(),
        })))
    }
}

/// Checks that a pull can write to `tensors`.
fn destination(tensors: &StateDict) -> Result<Arc<DistinctTensors>> {
    if tensors.is_empty() {
        return Err(Error::no_tensors("pull into"));
    }
    for (name, tensor) in tensors {
        tensor.check_destination(name)?;
    }

    Ok(Arc::new(DistinctTensors::of(tensors)))
}

/// What a subscriber's clones and its pulls share.
struct Inner {
    puller: Puller,
    /// The tensors that it started with, until it is unbound.
    bound: Mutex<Option<Arc<DistinctTensors>>>,
    /// What the last pull left for the next. The pull that is under way holds this lock.
    plan: Arc<tokio::sync::Mutex<Option<Plan>>>,
    /// Shared by holds, and exclusive to the pull that writes.
    in_use: Arc<RwLock<()>>,
}

/// Pulls whole versions from a [`Feed`] into tensors of its own. Clones are the same subscriber,
/// whose pulls run one at a time.
///
/// ```
/// # use actix_tensor_store::*;
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(actix_rdma::Rdma::default()).start().await?;
/// # let rdma = actix_rdma::Rdma::of(&proc)?;
/// # let feed = Feed::start(&proc, "policy").await?;
/// # let weight = || Tensor::alloc(&rdma, Dtype::BF16, &[4]);
/// # let model = || weight().map(|weight| StateDict::from([("w".into(), weight)]));
/// # let publisher = Publisher::builder(&feed).start(&proc, &model()?).await?;
/// let subscriber = Subscriber::builder(&feed).start(&proc, &model()?).await?;
/// assert_eq!(subscriber.pull().await?.version(), 0);
///
/// publisher.publish().await?;
/// let pulled = subscriber.pull().next().timeout(std::time::Duration::from_secs(60)).await?;
/// assert_eq!((pulled.version(), pulled.bytes()), (1, 8));
///
/// let request = subscriber.hold().await?; // no pull writes until it is dropped
/// assert_eq!(request.version(), Some(1));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Subscriber(Arc<Inner>);

impl Subscriber {
    /// Starts describing a subscriber to `feed`.
    pub fn builder(feed: &Feed) -> SubscriberBuilder {
        SubscriberBuilder {
            feed: feed.clone(),
            settings: Settings {
                may_cast: false,
                use_relays: None,
                relay_patience: Duration::from_secs(1),
            },
        }
    }

    /// Pulls the latest version that all the trainer's ranks have, once it is awaited.
    pub fn pull(&self) -> Pull {
        Pull {
            subscriber: self.clone(),
            selector: VersionSelector::Latest,
            limit: DEFAULT_TIMEOUT,
        }
    }

    /// Keeps the tensors as they are, for a request. It waits for a pull that is writing or about
    /// to, and later pulls wait for it. It fails if the tensors are [`Mixed`](Error::Mixed).
    pub async fn hold(&self) -> Result<Hold> {
        let guard = self.0.in_use.clone().read_owned().await;
        if self.0.puller.contents() == Contents::Mixed {
            let cause = Error::invalid("a pull failed or was dropped midway");
            return Err(Error::Mixed(Box::new(cause)));
        }

        Ok(Hold {
            version: self.version(),
            _guard: guard,
        })
    }

    /// Waits until no pull is writing.
    pub async fn idle(&self) {
        drop(self.0.in_use.read().await);
    }

    /// Lets go of all tensors, and serves other subscribers from none until its next pull. Each
    /// later pull names its own, with [`Reserved::read_into`].
    pub async fn unbind(&self) -> Result<()> {
        // Their destructors may be anybody's code, so they run after the lock has been let go.
        let bound = self.0.bound.lock().take();
        drop(bound);

        let exposures = self.0.puller.relay.withdraw();
        try_join_all(exposures.into_iter().map(Exposure::revoke)).await?;
        Ok(())
    }

    /// Whether it keeps the tensors of its last pull, to serve other subscribers from them.
    pub fn is_relaying(&self) -> bool {
        self.0.puller.relay.has_tensors()
    }

    /// The version that the tensors hold. It is `None` before the first pull, during one, and while
    /// they are mixed.
    pub fn version(&self) -> Option<u64> {
        match self.0.puller.contents() {
            Contents::Version(version) => Some(version),
            Contents::Untouched | Contents::Mixed => None,
        }
    }
}

impl fmt::Debug for Subscriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Subscriber({:?})", self.0.puller.contents())
    }
}

/// While this lives, no pull changes its subscriber's tensors.
#[derive(Debug)]
#[must_use = "pulls may write again as soon as this is dropped"]
pub struct Hold {
    version: Option<u64>,
    _guard: OwnedRwLockReadGuard<()>,
}

impl Hold {
    /// The version that they hold. It is `None` before the first pull.
    pub fn version(&self) -> Option<u64> {
        self.version
    }
}

/// A pull that has not started. Await it for a [`Pulled`]. An error that is not
/// [`Mixed`](Error::Mixed) has left the tensors as they were.
///
/// # Cancel safety
///
/// It begins to write only while it is being polled. Dropping it blocks for the moment that it
/// takes to stop writing, so nothing changes afterwards. That may leave the tensors mixed, which
/// [`Subscriber::hold`] then refuses. To give up only on the wait for a version, put the timeout on
/// [`reserve`](Self::reserve).
///
/// Since a drop blocks, a pull that a plugin awaits on the proc's shared thread fails.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Pull {
    subscriber: Subscriber,
    selector: VersionSelector,
    limit: Duration,
}

impl Pull {
    /// Waits for a later version than the last that was pulled from these publishers.
    pub fn next(self) -> Self {
        Self {
            selector: VersionSelector::Next,
            ..self
        }
    }

    /// Takes this version and no other, and waits for it if it is still to come.
    pub fn version(self, version: u64) -> Self {
        Self {
            selector: VersionSelector::Version(version),
            ..self
        }
    }

    /// Sets the deadline, which covers waiting too. The default is 5 minutes.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Only waits until there is such a version, and gives its number. The tensors can be used
    /// meanwhile.
    pub async fn available(self) -> Result<u64> {
        let deadline = Deadline::after(self.limit);
        let inner = self.subscriber.0.clone();
        let pin = async move { inner.puller.resolver.pin(self.selector, deadline).await };

        let pinned = self.subscriber.0.puller.worker.run(pin).await?;
        Ok(pinned.version())
    }

    /// Waits for the version, and has the trainer keep it until the deadline. Nothing is written
    /// yet.
    pub async fn reserve(self) -> Result<Reserved> {
        let Self {
            subscriber,
            selector,
            limit,
        } = self;
        let deadline = Deadline::after(limit);

        let inner = subscriber.0.clone();
        let reserve = async move {
            let Some(plan) = deadline.run(inner.plan.clone().lock_owned()).await else {
                return Err(deadline.missed("this subscriber's earlier pull to end"));
            };
            let pinned = inner.puller.resolver.pin(selector, deadline).await?;
            Ok((plan, pinned))
        };

        let puller = &subscriber.0.puller;
        let reserved = puller.worker.run(reserve).await;
        let (plan, pinned) = reserved.map_err(|error| puller.wrap_if_mixed(error))?;

        Ok(Reserved {
            subscriber,
            selector,
            deadline,
            pinned,
            plan,
        })
    }
}

impl IntoFuture for Pull {
    type Output = Result<Pulled>;
    type IntoFuture = BoxFuture<'static, Result<Pulled>>;

    fn into_future(self) -> Self::IntoFuture {
        async { self.reserve().await?.read().await }.boxed()
    }
}

/// A [`Pull`] that has its version, and has written nothing. The subscriber's other pulls wait
/// until it has ended.
#[must_use = "dropping it gives the version up"]
pub struct Reserved {
    subscriber: Subscriber,
    selector: VersionSelector,
    deadline: Deadline,
    pinned: Pinned,
    plan: OwnedMutexGuard<Option<Plan>>,
}

impl Reserved {
    /// The version. From a direct publisher, the read takes a later one if this one is replaced
    /// meanwhile.
    pub fn version(&self) -> u64 {
        self.pinned.version()
    }

    /// Reads it into the tensors that the subscriber started with.
    pub async fn read(self) -> Result<Pulled> {
        let bound = self.subscriber.0.bound.lock().clone();
        let Some(dest) = bound else {
            let reason = "this subscriber has let go of its tensors; give some to read_into";
            return Err(Error::invalid(reason));
        };

        self.write(dest).await
    }

    /// Reads it into `tensors` instead. They may be in other memory, and have other names, types
    /// and shards.
    pub async fn read_into(self, tensors: &StateDict) -> Result<Pulled> {
        self.write(destination(tensors)?).await
    }

    /// The second half of the pull.
    async fn write(self, dest: Arc<DistinctTensors>) -> Result<Pulled> {
        let Self {
            subscriber: Subscriber(inner),
            selector,
            deadline,
            pinned,
            mut plan,
        } = self;
        let worker = inner.puller.worker.clone();

        // This wait is in the caller's task, so that no write begins behind a caller who has
        // stopped polling.
        let unheld = inner.in_use.clone().write_owned();
        let Some(exclusive) = worker.within(deadline, unheld).await? else {
            let missed = deadline.missed("the holds of this subscriber to be dropped");
            return Err(inner.puller.wrap_if_mixed(missed));
        };

        let pull = move |cancel| async move {
            let _exclusive = exclusive;
            let request = Request {
                selector,
                dest,
                deadline,
                cancel,
            };
            inner.puller.pull(&mut plan, &request, pinned).await
        };
        worker.write(pull).await
    }
}

impl fmt::Debug for Reserved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reserved(version {})", self.version())
    }
}
