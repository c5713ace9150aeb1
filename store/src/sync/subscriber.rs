//! The generator's side.

use std::{fmt, sync::Arc, time::Duration};

use actix_mesh::Proc;
use actix_rdma::Exposure;
use futures_util::{
    FutureExt,
    future::{BoxFuture, try_join_all},
};
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, OwnedRwLockReadGuard, RwLock, watch};

use super::{
    Feed, Pulled,
    feed::Subscribe,
    finder::{Finder, Pinned, Selector},
    puller::{Contents, Order, Plan, Puller},
    relay::Relay,
    route::layout_of,
};
use crate::{
    Error, StateDict,
    error::Result,
    tensor::Distinct,
    worker::{Deadline, Owned, Worker, fresh_id},
};

/// Describes a [`Subscriber`].
#[derive(Debug, Clone)]
#[must_use]
pub struct SubscriberBuilder {
    feed: Feed,
    cast: bool,
    relays: Option<bool>,
    patience: Duration,
}

impl SubscriberBuilder {
    /// Lets a tensor take one of another float type, among `F32`, `BF16` and `F16`. It is converted as it arrives.
    pub fn cast(self, on: bool) -> Self {
        Self { cast: on, ..self }
    }

    /// Whether it reads from, and serves, subscribers that have the same tensors and shards. By default it does if any
    /// publisher is on another host.
    pub fn relay(self, on: bool) -> Self {
        Self {
            relays: Some(on),
            ..self
        }
    }

    /// How long a relay may be silent, or take over one chunk, before it is routed around. The default is 1 s.
    pub fn relay_patience(self, limit: Duration) -> Self {
        Self {
            patience: limit,
            ..self
        }
    }

    /// Pulls will land in `tensors`, which may be shards, and any subset of what is published. Nothing is read yet,
    /// and the publishers may start later.
    pub async fn start(self, proc: &Proc, tensors: &StateDict) -> Result<Subscriber> {
        let worker = Worker::of(proc)?;
        let weights = destination(tensors)?;

        let (board, posted) = watch::channel(Default::default());
        let name = format!("subscriber-{:016x}", fresh_id());
        let addr = proc
            .start_actor(&name, || async { Ok(Relay(posted)) })
            .await?;
        let relay = Owned {
            addr,
            worker: worker.clone(),
        };
        let subscribe = |topic| Subscribe {
            topic,
            relay: relay.addr.id().clone(),
            layout: layout_of(&weights),
        };
        let deadline = Deadline::after(Deadline::DEFAULT);
        self.feed.ask(proc, subscribe, deadline).await?;

        let puller = Puller {
            finder: Finder::new(self.feed, worker.clone()),
            relay,
            may_cast: self.cast,
            relays: self.relays,
            patience: self.patience,
            board,
            contents: watch::Sender::new(Contents::Untouched),
        };
        Ok(Subscriber(Arc::new(Inner {
            worker,
            puller,
            bound: Mutex::new(Some(weights)),
            plan: Arc::default(),
            in_use: Arc::default(),
        })))
    }
}

fn destination(tensors: &StateDict) -> Result<Arc<Distinct>> {
    if tensors.is_empty() {
        return Err(Error::no_tensors("pull into"));
    }
    for (name, tensor) in tensors {
        tensor.check_destination(name)?;
    }
    Ok(Arc::new(Distinct::of(tensors)))
}

struct Inner {
    worker: Arc<Worker>,
    puller: Puller,
    /// The tensors that it started with.
    bound: Mutex<Option<Arc<Distinct>>>,
    /// Held by the pull whose turn it is.
    plan: Arc<tokio::sync::Mutex<Option<Plan>>>,
    /// Shared by holds, and exclusive to the pull that writes.
    in_use: Arc<RwLock<()>>,
}

/// Pulls whole versions from a [`Feed`] into tensors of its own. Clones are the same subscriber, and take turns.
///
/// ```
/// # use actix_tensor_store::*;
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(actix_rdma::Rdma::default()).start().await?;
/// # let (rdma, feed) = (actix_rdma::Rdma::of(&proc)?, Feed::start(&proc, "policy").await?);
/// # let model = || Tensor::alloc(&rdma, Dtype::BF16, &[4]).map(|weight| StateDict::from([("w".into(), weight)]));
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
            cast: false,
            relays: None,
            patience: Duration::from_secs(1),
        }
    }

    /// Pulls the latest version that all the trainer's ranks have, once it is awaited.
    pub fn pull(&self) -> Pull {
        Pull {
            subscriber: self.clone(),
            selector: Selector::Latest,
            limit: Deadline::DEFAULT,
        }
    }

    /// Keeps the tensors as they are, for a request. It waits for a pull that is writing or about to, and later pulls
    /// wait for it. It fails if the tensors are [`Mixed`](Error::Mixed).
    pub async fn hold(&self) -> Result<Hold> {
        let guard = self.0.in_use.clone().read_owned().await;
        if *self.0.puller.contents.borrow() == Contents::Mixed {
            let cause = Error::Invalid("a pull failed or was dropped midway".into());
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

    /// Lets go of all tensors, and serves other subscribers from none until its next pull. Each later pull names its
    /// own, with [`Reserved::read_into`].
    pub async fn unbind(&self) -> Result<()> {
        let bound = self.0.bound.lock().take();
        drop(bound);

        let mut exposures = Vec::new();
        self.0.puller.board.send_modify(|board| {
            board.ticket = None;
            exposures = std::mem::take(&mut board.exposures);
        });
        try_join_all(exposures.into_iter().map(Exposure::revoke)).await?;
        Ok(())
    }

    /// Whether it keeps the tensors of its last pull, to serve other subscribers from them.
    pub fn is_relaying(&self) -> bool {
        !self.0.puller.board.borrow().exposures.is_empty()
    }

    /// The version that the tensors hold. It is `None` before the first pull, during one, and while they are mixed.
    pub fn version(&self) -> Option<u64> {
        match *self.0.puller.contents.borrow() {
            Contents::Version(version) => Some(version),
            Contents::Untouched | Contents::Mixed => None,
        }
    }
}

impl fmt::Debug for Subscriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Subscriber({:?})", *self.0.puller.contents.borrow())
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

/// A pull that has not started. Await it for a [`Pulled`]. An error that is not [`Mixed`](Error::Mixed) has left the
/// tensors as they were.
///
/// # Cancel safety
///
/// It begins to write only while it is being polled. Dropping it blocks for the moment that it takes to stop writing, so
/// nothing changes afterwards. That may leave the tensors mixed, which [`Subscriber::hold`] then refuses. To give up
/// only on the wait for a version, put the timeout on [`reserve`](Self::reserve).
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Pull {
    subscriber: Subscriber,
    selector: Selector,
    limit: Duration,
}

impl Pull {
    /// Waits for a later version than the last that was pulled from these publishers.
    pub fn next(self) -> Self {
        Self {
            selector: Selector::Next,
            ..self
        }
    }

    /// Takes this version and no other, and waits for it if it is still to come.
    pub fn version(self, version: u64) -> Self {
        Self {
            selector: Selector::Version(version),
            ..self
        }
    }

    /// Sets the deadline, which covers waiting too. The default is 5 minutes.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Only waits until there is such a version, and gives its number. The tensors can be used meanwhile.
    pub async fn available(self) -> Result<u64> {
        let inner = self.subscriber.0.clone();
        let deadline = Deadline::after(self.limit);
        let pin = async move { inner.puller.finder.pin(self.selector, deadline).await };
        Ok(self.subscriber.0.worker.wait_for(pin).await?.version())
    }

    /// Waits for the version, and has the trainer keep it until the deadline. Nothing is written yet.
    pub async fn reserve(self) -> Result<Reserved> {
        let Self {
            subscriber,
            selector,
            limit,
        } = self;
        let deadline = Deadline::after(limit);
        let inner = subscriber.0.clone();
        let reserve = async move {
            let turn = inner
                .worker
                .within(deadline, inner.plan.clone().lock_owned());
            let Some(plan) = turn.await? else {
                return Err(deadline.missed("this subscriber's earlier pull to end"));
            };
            let pinned = inner.puller.finder.pin(selector, deadline).await?;
            Ok((plan, pinned))
        };

        let reserved = subscriber.0.worker.wait_for(reserve).await;
        let (plan, pinned) = reserved.map_err(|error| subscriber.0.puller.with_contents(error))?;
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

/// A [`Pull`] that has its version, and has written nothing. The subscriber's other pulls wait until it has ended.
#[must_use = "dropping it gives the version up"]
pub struct Reserved {
    subscriber: Subscriber,
    selector: Selector,
    deadline: Deadline,
    pinned: Pinned,
    plan: OwnedMutexGuard<Option<Plan>>,
}

impl Reserved {
    /// The version. From a direct publisher, the read takes a later one if this one is replaced meanwhile.
    pub fn version(&self) -> u64 {
        self.pinned.version()
    }

    /// Reads it into the tensors that the subscriber started with.
    pub async fn read(self) -> Result<Pulled> {
        let unbound = "this subscriber has let go of its tensors; give some to read_into";
        let bound = self.subscriber.0.bound.lock().clone();
        self.write(bound.ok_or(Error::Invalid(unbound.into()))?)
            .await
    }

    /// Reads it into `tensors` instead. They may be in other memory, and have other names, types and shards.
    pub async fn read_into(self, tensors: &StateDict) -> Result<Pulled> {
        self.write(destination(tensors)?).await
    }

    async fn write(self, weights: Arc<Distinct>) -> Result<Pulled> {
        let Self {
            subscriber: Subscriber(inner),
            selector,
            deadline,
            pinned,
            mut plan,
        } = self;
        let worker = inner.worker.clone();
        let unheld = inner.in_use.clone().write_owned();
        let Some(exclusive) = worker.within(deadline, unheld).await? else {
            let missed = deadline.missed("the holds of this subscriber to be dropped");
            return Err(inner.puller.with_contents(missed));
        };

        let pull = move |cancel| async move {
            let _exclusive = exclusive;
            let order = Order {
                selector,
                weights,
                deadline,
                cancel,
            };
            inner.puller.pull(&mut plan, &order, pinned).await
        };
        worker.write(pull).await
    }
}

impl fmt::Debug for Reserved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reserved(version {})", self.version())
    }
}
