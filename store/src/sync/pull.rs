//! A pull or a fetch, from its builder to the work that writes. `weights.rs` explains the locks.

use std::{fmt, future::pending, sync::Arc, time::Duration};

use actix_mesh_runtime::Deadline;
use futures_util::{FutureExt, future::BoxFuture};
use tokio::sync::OwnedMutexGuard;

use super::{
    catalog::{TensorInfo, catalog},
    plan::Plan,
    pulled::Pulled,
    request::{Destination, Request, Role, VersionSelector},
    source::Source,
    weights::{Staged, Weights},
};
use crate::{
    deadline::{DEFAULT_TIMEOUT, DeadlineExt},
    error::{Error, Result},
    home::RETRY_PAUSE,
    progress::{Progress, Tracker},
    tensor::{StateDict, Tensor},
};

/// A pull or a fetch that has not started. Await it for a [`Pulled`]. An error that is not
/// [`Mixed`](crate::Error::Mixed) has left the tensors as they were.
///
/// # Cancel safety
///
/// It begins to write only while it is being polled. Dropping it blocks for the moment that it
/// takes to stop writing, so nothing changes afterwards. That may leave the tensors mixed, which
/// [`Subscriber::hold`](crate::Subscriber::hold) then refuses. To give up only on the wait for a
/// version, put the timeout on [`reserve`](Self::reserve).
///
/// Since a drop blocks, a pull that a plugin awaits on the proc's shared thread fails.
#[derive(Clone)]
#[must_use = "nothing happens until this is awaited"]
pub struct Pull {
    weights: Arc<Weights>,
    role: Role,
    selector: VersionSelector,
    limit: Duration,
    progress: Tracker,
}

impl Pull {
    pub(super) fn new(weights: Arc<Weights>, role: Role) -> Self {
        Self {
            weights,
            role,
            selector: VersionSelector::Latest,
            limit: DEFAULT_TIMEOUT,
            progress: Tracker::default(),
        }
    }

    /// Waits for a later version than the last that was pulled or fetched from these publishers.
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

    /// Has it report how many bytes it has read, and how many it will read.
    pub fn progress(self, progress: &Progress) -> Self {
        let progress = Tracker::of(progress);
        Self { progress, ..self }
    }

    /// Only waits until there is such a version, and gives its number. The tensors can be used
    /// meanwhile.
    pub async fn available(self) -> Result<u64> {
        let deadline = Deadline::after(self.limit);
        let worker = self.weights.puller.worker.clone();

        let source = worker.run(async move { self.find(deadline).await }).await?;
        Ok(source.epoch().version)
    }

    async fn find(&self, deadline: Deadline) -> Result<Source> {
        let layout = self.weights.shape().layout(self.role);
        self.weights
            .puller
            .find(self.selector, layout, deadline)
            .await
    }

    /// Waits for the version, and has the trainer keep it until the deadline. Nothing is written
    /// yet.
    pub async fn reserve(self) -> Result<Reserved> {
        let deadline = Deadline::after(self.limit);
        self.reserve_by(deadline).await
    }

    /// Reserves and reads, as often as a source goes during the read.
    async fn run(self) -> Result<Pulled> {
        let deadline = Deadline::after(self.limit);
        let mut sources_lost = 0;

        loop {
            match self.clone().reserve_by(deadline).await?.read().await {
                Ok(mut pulled) => {
                    pulled.retries += sources_lost;
                    return Ok(pulled);
                }
                Err(error) if error.is_source_lost() && !deadline.has_passed() => sources_lost += 1,
                Err(error) => return Err(error),
            }

            let pause = Deadline::after(RETRY_PAUSE);
            self.weights
                .puller
                .worker
                .within(pause, pending::<()>())
                .await?;
        }
    }

    async fn reserve_by(self, deadline: Deadline) -> Result<Reserved> {
        let weights = self.weights.clone();
        let role = self.role;

        let reserve = async move {
            let Some(plan) = deadline.run(self.weights.plan.clone().lock_owned()).await else {
                return Err(deadline.missed("this subscriber's earlier pull to end"));
            };

            Ok(Reserved {
                source: self.find(deadline).await?,
                weights: self.weights,
                role,
                selector: self.selector,
                deadline,
                progress: self.progress,
                plan,
            })
        };

        let reserved = weights.puller.worker.run(reserve).await;
        match reserved.inspect_err(|error| weights.puller.note_early_failure(role, error)) {
            Err(error) if role == Role::Live => Err(weights.puller.wrap_if_mixed(error)),
            reserved => reserved,
        }
    }
}

impl fmt::Debug for Pull {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pull({:?} into {:?})", self.selector, self.role)
    }
}

impl IntoFuture for Pull {
    type Output = Result<Pulled>;
    type IntoFuture = BoxFuture<'static, Result<Pulled>>;

    fn into_future(self) -> Self::IntoFuture {
        self.run().boxed()
    }
}

/// A [`Pull`] that has its version, and has written nothing. The subscriber's other pulls wait
/// until it has ended.
#[must_use = "dropping it gives the version up"]
pub struct Reserved {
    weights: Arc<Weights>,
    role: Role,
    selector: VersionSelector,
    deadline: Deadline,
    progress: Tracker,
    source: Source,
    plan: OwnedMutexGuard<Option<Plan>>,
}

impl Reserved {
    /// The version. From a direct publisher, the read takes a later one if this one is replaced
    /// meanwhile.
    pub fn version(&self) -> u64 {
        self.source.epoch().version
    }

    /// What [`Pulled::trainer`] will be.
    pub fn trainer(&self) -> u64 {
        self.source.epoch().trainer.0
    }

    /// As [`Pull::progress`].
    pub fn progress(self, progress: &Progress) -> Self {
        let progress = Tracker::of(progress);
        Self { progress, ..self }
    }

    /// Every tensor that the version has, in the order of their names.
    pub async fn describe(&self) -> Result<Vec<TensorInfo>> {
        let worker = &self.weights.puller.worker;

        let manifests = match worker
            .within(self.deadline, self.source.manifests())
            .await?
        {
            Some(manifests) => manifests?.ok_or(Error::VersionGone(self.version()))?,
            None => return Err(self.deadline.missed("the list of tensors")),
        };
        worker.compute(move || Ok(catalog(&manifests))).await
    }

    /// Reads it into the tensors that the subscriber started with, or for a fetch into its copy.
    pub async fn read(self) -> Result<Pulled> {
        if self.role == Role::Staging {
            return self.fetch().await;
        }

        let dest = self.weights.bound("read_into")?;
        self.write(dest).await
    }

    /// Reads it into `tensors` instead. They may be in other memory, and have other names, types
    /// and shards.
    pub async fn read_into(self, tensors: &StateDict) -> Result<Pulled> {
        let dest = self.weights.destination(tensors)?;
        self.write(dest).await
    }

    /// The second half of a pull.
    async fn write(mut self, mut dest: Destination) -> Result<Pulled> {
        let worker = self.weights.puller.worker.clone();
        let locked = self.weights.lock_for_writing(&mut dest, self.deadline);
        let note = |error: &Error| self.weights.puller.note_early_failure(self.role, error);
        let exclusive = locked.await.inspect_err(note)?;

        let pull = move |cancel| async move {
            let _exclusive = exclusive;
            let puller = &self.weights.puller;
            let request = Request {
                selector: self.selector,
                dest,
                previous: None,
                is_detour: false,
                deadline: self.deadline,
                progress: self.progress,
                cancel,
            };

            let pulled = puller.pull(&mut self.plan, &request, self.source).await;
            let (_, pulled) = pulled.map_err(|error| puller.wrap_if_mixed(error))?;

            // To apply what was fetched before would now be a step back.
            self.weights.set_staged(None);
            Ok(pulled)
        };
        worker.write(pull).await
    }

    /// The second half of a fetch.
    async fn fetch(mut self) -> Result<Pulled> {
        let worker = self.weights.puller.worker.clone();

        let unused = self.weights.staging.clone().lock_owned();
        let Some(mut staging) = worker.within(self.deadline, unused).await? else {
            return Err(self.deadline.missed("this subscriber's apply to end"));
        };

        let fetch = move |cancel| async move {
            let weights = &self.weights;
            let dest = prepare_staging(weights, &mut staging).await?;

            // Nobody else writes to the copy, so it needs no second read of the same version.
            if let Some(staged) = weights.staged()
                && staged.epoch == self.source.epoch()
            {
                let pulled = staged.pulled.repeated();
                weights.set_staged(Some(staged));
                self.progress.begin(|| 0);
                return Ok(pulled);
            }

            let request = Request {
                selector: self.selector,
                dest,
                previous: live_tensors(weights),
                is_detour: weights.shape().gpu.is_some(),
                deadline: self.deadline,
                progress: self.progress,
                cancel,
            };
            weights.set_staged(None);

            let (epoch, pulled) = weights
                .puller
                .pull(&mut self.plan, &request, self.source)
                .await?;
            let staged = Staged {
                epoch,
                pulled: pulled.clone(),
                offer: weights.puller.relay.held().map(|(whole, _)| whole),
            };
            weights.set_staged(Some(Arc::new(staged)));
            Ok(pulled)
        };
        worker.write(fetch).await
    }
}

/// The memory of the last fetch, or new memory if the caller's tensors have changed their shape.
async fn prepare_staging(
    weights: &Weights,
    staging: &mut Option<Destination>,
) -> Result<Destination> {
    let shape = weights.shape();
    if shape.is_unknown() {
        return Err(Error::invalid(
            "this subscriber has had no tensors, so it doesn't know what to fetch; give some to \
             read_into first",
        ));
    }

    if let Some(dest) = staging
        && shape.packed.describes(&dest.tensors)
    {
        return Ok(dest.clone());
    }

    weights.set_staged(None);
    let worker = &weights.puller.worker;
    worker.drop_elsewhere(staging.take());

    // An engine leaves no room on its GPU for a second copy of its weights.
    let len = shape.packed.padded_len();
    let memory = match shape.gpu {
        Some(gpu) => {
            let rdma = worker.rdma.clone();
            worker
                .compute(move || Ok(rdma.alloc_pinned(gpu, len)?))
                .await?
        }
        None => worker.rdma.alloc(len)?.into(),
    };
    let dest = Destination {
        tensors: Arc::new(shape.packed.lay_out(&memory)?),
        role: Role::Staging,
        layout: shape.layout(Role::Staging),
    };
    Ok(staging.insert(dest).clone())
}

/// The caller's tensors, if the subscriber has them at hand.
fn live_tensors(weights: &Weights) -> Option<Arc<[Tensor]>> {
    let bound = weights
        .bound_if_any()
        .map(|dest| dest.tensors.tensors.clone());
    bound.or_else(|| weights.puller.relay.held_tensors())
}

impl fmt::Debug for Reserved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reserved(version {})", self.version())
    }
}
