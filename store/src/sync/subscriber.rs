//! The generator's side, as its users see it.

use std::{fmt, sync::Arc, time::Duration};

use actix_mesh::Proc;
use actix_rdma::Exposure;
use futures_util::future::try_join_all;
use tokio::sync::OwnedRwLockReadGuard;

use super::{
    apply::Fetched,
    destination::check_destination,
    feed::Feed,
    follower::Follower,
    pull::Pull,
    puller::{Contents, Puller, Settings},
    request::Role,
    weights::Weights,
};
use crate::{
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

    /// Makes a pull fail, before it writes anything, if the version has a name that this subscriber
    /// doesn't take.
    pub fn strict(mut self, on: bool) -> Self {
        self.settings.is_strict = on;
        self
    }

    /// Whether it reads from, and serves, subscribers that have the same tensors and shards. By
    /// default it does if any publisher is on another host, or if the trainer is a separate program
    /// and is away.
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
        self.join(proc, check_destination(tensors)?).await
    }

    /// Starts with no tensors, for a program that learns their names and shapes from the feed. It
    /// [describes](crate::Reserved::describe) a version, and gives tensors to
    /// [`read_into`](crate::Reserved::read_into).
    ///
    /// If the trainer is away, the first such read fails as [`SourceLost`](Error::SourceLost), and
    /// writes nothing. The next pull then looks for subscribers that have the same tensors.
    pub async fn start_unbound(self, proc: &Proc) -> Result<Subscriber> {
        let no_tensors = DistinctTensors::of(&StateDict::new());
        let subscriber = self.join(proc, no_tensors).await?;

        subscriber.0.unbind();
        Ok(subscriber)
    }

    async fn join(self, proc: &Proc, tensors: DistinctTensors) -> Result<Subscriber> {
        let layout = tensors.schema().fingerprint();
        let puller = Puller::start(Worker::of(proc)?, &self.feed, layout, self.settings).await?;
        Ok(Subscriber(Arc::new(Weights::new(puller, tensors))))
    }

    /// Follows the feed in the background, and gives each version as a [`Model`](crate::Model) with
    /// all the published tensors, whole.
    pub async fn follow(self, proc: &Proc) -> Result<Follower> {
        Follower::start(Worker::of(proc)?, &self.feed, None, self.settings).await
    }

    /// Like [`follow`](Self::follow), for models that have the names, types and shards of
    /// `tensors`. Their memory is neither used nor kept.
    pub async fn follow_like(self, proc: &Proc, tensors: &StateDict) -> Result<Follower> {
        if tensors.is_empty() {
            return Err(Error::no_tensors("follow"));
        }

        let schema = DistinctTensors::of(tensors).schema().packed();
        Follower::start(Worker::of(proc)?, &self.feed, Some(schema), self.settings).await
    }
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
pub struct Subscriber(Arc<Weights>);

impl Subscriber {
    /// Starts describing a subscriber to `feed`.
    pub fn builder(feed: &Feed) -> SubscriberBuilder {
        SubscriberBuilder {
            feed: feed.clone(),
            settings: Settings {
                may_cast: false,
                is_strict: false,
                use_relays: None,
                relay_patience: Duration::from_secs(1),
            },
        }
    }

    /// Pulls the latest version that all the trainer's ranks have, once it is awaited.
    pub fn pull(&self) -> Pull {
        Pull::new(self.0.clone(), Role::Live)
    }

    /// Like [`pull`](Self::pull), but into a copy in host memory, so that the tensors can be used
    /// all the while. [`apply`](Self::apply) then brings them up to date.
    ///
    /// The copy is kept for the next fetch, to which deltas apply.
    pub fn fetch(&self) -> Pull {
        Pull::new(self.0.clone(), Role::Staging)
    }

    /// Copies the version that was last fetched into the tensors, once no hold is left, and gives
    /// its number.
    ///
    /// # Cancel safety
    ///
    /// Once the copy has begun, dropping the future blocks until it has ended.
    pub async fn apply(&self) -> Result<u64> {
        self.fetched().await?.apply().await
    }

    /// The first half of [`apply`](Self::apply): it waits for a fetch that is writing, and writes
    /// nothing. It fails if no fetch has succeeded since the last pull or the last failed fetch.
    pub async fn fetched(&self) -> Result<Fetched> {
        Fetched::take(self.0.clone()).await
    }

    /// Whether a version has been fetched, and not yet applied.
    pub fn has_fetched(&self) -> bool {
        self.0.puller.report.borrow().fetched.is_some()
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
    /// later pull names its own, with [`read_into`](crate::Reserved::read_into).
    pub async fn unbind(&self) -> Result<()> {
        self.0.unbind();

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
            Contents::Version(epoch) => Some(epoch.version),
            Contents::Untouched | Contents::Mixed => None,
        }
    }
}

impl fmt::Debug for Subscriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.puller.contents() {
            Contents::Version(epoch) => write!(f, "Subscriber(at version {})", epoch.version),
            other => write!(f, "Subscriber({other:?})"),
        }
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
