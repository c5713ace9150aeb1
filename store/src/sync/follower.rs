//! A subscriber that pulls by itself, each version into memory that no request uses.

use std::{fmt, sync::Arc, time::Duration};

use actix_mesh::Cause;
use actix_mesh_runtime::Deadline;
use tokio::{sync::watch, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{
    catalog::catalog,
    feed::Feed,
    manifest::Manifest,
    model::{Model, Pool},
    plan::Plan,
    puller::{Attempt, Puller, Settings},
    request::{Request, VersionSelector},
    source::Source,
};
use crate::{
    deadline::DEFAULT_TIMEOUT,
    error::{Error, Result},
    geometry::Layout,
    home::RETRY_PAUSE,
    progress::Tracker,
    tensor::Schema,
    worker::{Task, Worker},
};

/// The layout of followers that take all that is published. They have the same tensors for the same
/// version, though none knows them beforehand.
const ALL_PUBLISHED: u64 = 0;
/// One try's limit. Half of it is for the wait for a version.
const ROUND: Duration = DEFAULT_TIMEOUT.saturating_mul(2);

#[derive(Default)]
struct State {
    model: Option<Model>,
    /// Why the last try has failed, if it has.
    error: Option<Error>,
}

/// Keeps the latest version of a feed at hand, through every restart of the trainer or the store.
/// It stops when its last clone is dropped.
///
/// ```
/// # use actix_tensor_store::*;
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(actix_rdma::Rdma::default()).start().await?;
/// # let feed = Feed::start(&proc, "policy").await?;
/// let weight = Tensor::new(1.5f32.to_le_bytes().to_vec(), Dtype::F32, &[1])?;
/// let tensors = StateDict::from([("w".into(), weight.clone())]);
/// let publisher = Publisher::builder(&feed).start(&proc, &tensors).await?;
///
/// let follower = Subscriber::builder(&feed).follow(&proc).await?;
/// let first = follower.latest().await?;
///
/// weight.copy_from_slice(&2.5f32.to_le_bytes())?;
/// publisher.publish().await?;
/// let second = follower.after(&first).await?;
/// assert_eq!([first.slice::<f32>("w")?, second.slice("w")?], [[1.5], [2.5]]);
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Follower {
    state: watch::Receiver<State>,
    worker: Arc<Worker>,
    _task: Arc<Task>,
}

impl Follower {
    /// With no `schema`, it takes all that is published.
    pub(super) async fn start(
        worker: Arc<Worker>,
        feed: &Feed,
        schema: Option<Schema>,
        settings: Settings,
    ) -> Result<Self> {
        let layout = schema.as_ref().map_or(ALL_PUBLISHED, Schema::fingerprint);
        let (state, watched) = watch::channel(State::default());

        let following = Following {
            puller: Puller::start(worker.clone(), feed, layout, settings).await?,
            pool: Pool::new(worker.clone()),
            plan: None,
            layout,
            schema: schema.map(Arc::new),
            manifest_ids: Vec::new(),
            state,
        };
        Ok(Self {
            state: watched,
            _task: Arc::new(worker.spawn(following.run())?),
            worker,
        })
    }

    /// The latest version that has arrived, unless none has.
    pub fn current(&self) -> Option<Model> {
        self.worker.check_not_forked().ok()?;
        self.state.borrow().model.clone()
    }

    /// The latest version that has arrived. It waits only for the first, with no limit.
    ///
    /// # Errors
    ///
    /// Until then, as soon as a version doesn't fit the tensors that were asked for, or the store
    /// refuses this proc.
    pub async fn latest(&self) -> Result<Model> {
        self.wait_for(|state| match (&state.model, &state.error) {
            (Some(model), _) => Some(Ok(model.clone())),
            (None, error) => error.clone().map(Err),
        })
        .await
    }

    /// Waits, with no limit, until the latest version is another than `model`.
    ///
    /// # Errors
    ///
    /// Only if the proc has stopped.
    pub async fn after(&self, model: &Model) -> Result<Model> {
        self.wait_for(|state| {
            state
                .model
                .clone()
                .filter(|new| !new.is_same(model))
                .map(Ok)
        })
        .await
    }

    /// Why the last version could not be taken, if it could not. That is logged too. A party that
    /// is only away is no error.
    pub fn error(&self) -> Option<Error> {
        self.worker.check_not_forked().ok()?;
        self.state.borrow().error.clone()
    }

    /// Waits until the state has an `outcome`.
    async fn wait_for(&self, outcome: impl Fn(&State) -> Option<Result<Model>>) -> Result<Model> {
        self.worker.check_not_forked()?;
        let mut state = self.state.clone();

        loop {
            if let Some(outcome) = outcome(&state.borrow_and_update()) {
                return outcome;
            }
            if state.changed().await.is_err() {
                return Err(Error::NotRunning(Cause::LocalStop));
            }
        }
    }
}

impl fmt::Debug for Follower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Follower({:?})", self.current())
    }
}

/// The task behind a follower. Aborting it is safe, since what it writes to is nobody's yet.
struct Following {
    puller: Puller,
    pool: Arc<Pool>,
    plan: Option<Plan>,
    layout: u64,
    /// That which was given, or else that of the manifests that have `manifest_ids`.
    schema: Option<Arc<Schema>>,
    manifest_ids: Vec<u64>,
    state: watch::Sender<State>,
}

impl Following {
    async fn run(mut self) {
        let stopped = self.puller.worker.proc.stopped();

        let keep_pulling = async {
            loop {
                match self.pull_next().await {
                    Ok(Some(model)) => {
                        let model = Some(model);
                        self.state.send_replace(State { model, error: None });
                        continue;
                    }
                    Ok(None) => {}
                    Err(
                        Error::Timeout { .. }
                        | Error::PublisherGone { .. }
                        | Error::SourceLost(_)
                        | Error::Send(_),
                    ) => {}
                    Err(error) => self.note_error(error),
                }
                sleep(RETRY_PAUSE).await;
            }
        };

        tokio::select! {
            biased;
            () = stopped => {}
            () = keep_pulling => {}
        }
    }

    fn note_error(&self, error: Error) {
        let last = self.state.borrow().error.as_ref().map(Error::to_string);
        if last != Some(error.to_string()) {
            tracing::warn!(%error, "can't take the feed's latest version; trying again");
            self.state.send_modify(|state| state.error = Some(error));
        }
    }

    /// Makes one attempt. `None` if its version has gone meanwhile.
    async fn pull_next(&mut self) -> Result<Option<Model>> {
        let selector = VersionSelector::Next;
        let deadline = Deadline::after(ROUND);

        let finding = self.puller.find(selector, self.layout, deadline);
        let Ok(source) = tokio::time::timeout(ROUND / 2, finding).await else {
            return Ok(None);
        };
        let source = source?;
        let Some(schema) = self.schema_for(&source).await? else {
            return Ok(None);
        };

        let previous = self.state.borrow().model.as_ref().map(Model::tensors);
        let pull = |dest| async {
            let request = Request {
                selector,
                dest,
                previous,
                is_detour: false,
                deadline,
                progress: Tracker::default(),
                cancel: CancellationToken::new(),
            };

            match self
                .puller
                .attempt(&mut self.plan, &request, source)
                .await?
            {
                Attempt::Done(_, pulled) => Ok(Some(pulled)),
                Attempt::Overtaken => Ok(None),
            }
        };
        self.pool.fill(&schema, self.layout, pull).await
    }

    /// `None` if the source has lost its version.
    async fn schema_for(&mut self, source: &Source) -> Result<Option<Arc<Schema>>> {
        let manifest_ids = source.manifest_ids();

        if self.layout == ALL_PUBLISHED && manifest_ids != self.manifest_ids {
            let Some(manifests) = source.manifests().await? else {
                return Ok(None);
            };

            let schema = self
                .puller
                .worker
                .compute(move || all_published(&manifests));
            self.schema = Some(Arc::new(schema.await?));
            self.manifest_ids = manifest_ids;
        }
        Ok(self.schema.clone())
    }
}

/// Every published tensor, whole.
fn all_published(manifests: &[Arc<Manifest>]) -> Result<Schema> {
    let mut names = Vec::new();
    let mut layouts = Vec::new();

    for tensor in catalog(manifests) {
        let whole = Layout::whole(tensor.dtype, &tensor.shape);
        layouts.push(whole.map_err(|reason| Error::mismatch(&tensor.names[0], reason))?);
        names.push(tensor.names);
    }
    Ok(Schema { names, layouts })
}
