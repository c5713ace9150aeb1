//! The generator's side.

use std::{fmt, sync::Arc, time::Duration};

use actix_mesh::Proc;
use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::{Mutex, OwnedMutexGuard, watch};

use super::{
    Feed, Pulled,
    feed::Subscribe,
    puller::{Contents, Order, Puller, Wish},
    relay::Relay,
    route::Destination,
};
use crate::{
    StateDict,
    error::Result,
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
        let Self {
            feed,
            cast,
            relays,
            patience,
        } = self;
        let (worker, dest) = (
            Worker::of(proc)?,
            Arc::new(Destination::new(tensors, cast)?),
        );
        let ((board, posted), (contents, held)) = (
            watch::channel(Default::default()),
            watch::channel(Contents::Untouched),
        );
        let addr = proc
            .start_actor(&format!("subscriber-{:016x}", fresh_id()), || async {
                Ok(Relay(posted))
            })
            .await?;
        let relay = Owned {
            addr,
            worker: worker.clone(),
        };
        let subscribe = Subscribe {
            relay: relay.addr.id().clone(),
            layout: dest.layout(),
        };
        feed.ask(proc, subscribe, Deadline::after(Deadline::DEFAULT))
            .await?;
        let puller = Puller {
            feed,
            dest,
            relay,
            relays,
            patience,
            board,
            contents,
            session: None,
        };
        Ok(Subscriber {
            worker,
            puller: Arc::new(Mutex::new(puller)),
            held,
        })
    }
}

/// Pulls whole versions from a [`Feed`] into tensors of its own. Clones are the same subscriber, and take turns.
///
/// ```
/// # use actix_tensor_store::*;
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(actix_rdma::Rdma::default()).start().await?;
/// # let (rdma, feed) = (actix_rdma::Rdma::of(&proc)?, Feed::start(&proc, "policy").await?);
/// # let model = || Tensor::alloc(&rdma, Dtype::BF16, &[4]).map(|weight| StateDict::from([("w".into(), weight)]));
/// # let publisher = Publisher::builder(&feed).snapshots(2).start(&proc, &model()?).await?;
/// let subscriber = Subscriber::builder(&feed).start(&proc, &model()?).await?;
/// assert_eq!(subscriber.pull().await?.version(), 0);
///
/// publisher.publish().await?;
/// let pulled = subscriber.pull().next().timeout(std::time::Duration::from_secs(60)).await?;
/// assert_eq!((pulled.version(), pulled.bytes()), (1, 8));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Subscriber {
    worker: Arc<Worker>,
    puller: Arc<Mutex<Puller>>,
    held: watch::Receiver<Contents>,
}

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
            wish: Wish::Latest,
            limit: Deadline::DEFAULT,
        }
    }

    /// Waits until the pulls that this proc has dropped have stopped writing.
    pub async fn idle(&self) {
        self.worker.idle().await;
    }

    /// The version that the tensors hold. It is `None` before the first pull, during one, and while they are mixed.
    pub fn version(&self) -> Option<u64> {
        match *self.held.borrow() {
            Contents::Version(version) => Some(version),
            Contents::Untouched | Contents::Mixed => None,
        }
    }
}

impl fmt::Debug for Subscriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Subscriber({:?})", *self.held.borrow())
    }
}

/// A pull that has not started. Await it for a [`Pulled`]. An error that is not [`Mixed`](crate::Error::Mixed) has
/// left the tensors as they were.
///
/// # Cancel safety
///
/// A pull that is dropped ends soon: before the next begins, and before [`Subscriber::idle`] returns.
/// It may leave the tensors mixed.
#[derive(Debug)]
#[must_use = "nothing happens until this is awaited"]
pub struct Pull {
    subscriber: Subscriber,
    wish: Wish,
    limit: Duration,
}

impl Pull {
    /// Waits for a later version than the last that was pulled from these publishers.
    pub fn next(self) -> Self {
        Self {
            wish: Wish::Next,
            ..self
        }
    }

    /// Takes this version and no other, and waits for it if it is still to come.
    pub fn version(self, version: u64) -> Self {
        Self {
            wish: Wish::Version(version),
            ..self
        }
    }

    /// Sets the deadline, which covers waiting too. The default is 5 minutes.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Only waits until there is such a version, and gives its number. The tensors can be used meanwhile.
    pub async fn available(self) -> Result<u64> {
        self.run(|mut puller, order| async move { puller.wait(&order).await })
            .await
    }

    /// The work is never dropped midway, so the next pull can't meet this one's bytes still landing.
    async fn run<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        self,
        work: impl FnOnce(OwnedMutexGuard<Puller>, Order) -> F + Send + 'static,
    ) -> Result<T> {
        let (Subscriber { worker, puller, .. }, deadline) =
            (self.subscriber, Deadline::after(self.limit));
        let in_turn = move |cancel| async move {
            let order = Order {
                wish: self.wish,
                deadline,
                cancel,
            };
            let turn = async {
                let turn = tokio::time::timeout(deadline.left(), puller.lock_owned()).await;
                turn.map_err(|_| deadline.missed("this subscriber's earlier pull to end"))
            };
            work(order.unless_cancelled(turn).await?, order).await
        };
        worker.run(in_turn).await
    }
}

impl IntoFuture for Pull {
    type Output = Result<Pulled>;
    type IntoFuture = BoxFuture<'static, Result<Pulled>>;

    fn into_future(self) -> Self::IntoFuture {
        self.run(|mut puller, order| async move { puller.pull(&order).await })
            .boxed()
    }
}
