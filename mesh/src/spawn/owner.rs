//! The owner's side of spawning.

use std::ffi::OsString;

use futures_util::{
    FutureExt, TryFutureExt, TryStreamExt, future::BoxFuture, stream::FuturesUnordered,
};
use tokio::sync::{oneshot, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    layout::Layout,
    monitor::Monitor,
    order::{Order, Variables},
    remote::RemoteMonitor,
};
use crate::{Cause, Error, Point, Proc, ProcId, ProcMesh, Shape, ShapeError, ValueMesh, actor};

type VariablesAt = Box<dyn Fn(&Point) -> Variables + Send + Sync>;

impl Proc {
    /// Starts a proc in a new process for each point of a shape, such as `[("hosts", 1), ("gpus",
    /// 4)]`.
    ///
    /// They have this proc's plugins and settings, and never outlive it. If this is called on the
    /// thread of an actor that the mesh started, they stop when that actor ends. They run on this
    /// host, unless [`on`](SpawnProcs::on) names others.
    pub fn spawn<S: Into<String>>(
        &self,
        dimensions: impl IntoIterator<Item = (S, usize)>,
    ) -> SpawnProcs {
        SpawnProcs {
            owner: self.borrowed(),
            shape: Shape::new(dimensions),
            hosts: None,
            environment: Vec::new(),
            actor_ended: actor::end_of_this_threads_actor(),
        }
    }
}

/// Procs about to be spawned. Await it for their [`ProcMesh`].
///
/// # Cancel safety
///
/// If one fails, or the future is dropped, all are ended.
#[must_use = "nothing starts until this is awaited"]
pub struct SpawnProcs {
    owner: Proc,
    /// That of one host's procs.
    shape: Result<Shape, ShapeError>,
    hosts: Option<ValueMesh<ProcId>>,
    /// Each gives some of a child's variables, and the later ones win.
    environment: Vec<VariablesAt>,
    /// Cancelled once the actor that they belong to has ended.
    actor_ended: Option<CancellationToken>,
}

impl SpawnProcs {
    /// Has each proc of `hosts` start the procs of the shape, on its own host. The hosts are a
    /// launcher's ranks, or procs that were spawned, and may include this one.
    ///
    /// The new mesh has the hosts' dimensions and then the shape's. Those of size 1 after the hosts'
    /// first are left out, such as the `gpus=1` of a launcher that starts one rank on each host.
    ///
    /// Each proc has its host's program, settings and environment, without the variables that make
    /// a process a launcher's rank. It is this proc's all the same: this one gets its output and its
    /// exit status, and can stop it even if it hangs. It outlives neither this proc nor its host.
    ///
    /// ```
    /// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
    /// # let proc = actix_mesh::Proc::builder().start().await?;
    /// // Under a launcher, these would come from `join`.
    /// let hosts = proc.spawn([("hosts", 2)]).await?;
    ///
    /// let procs = proc.spawn([("gpus", 2)]).on(&hosts).await?;
    /// assert_eq!(procs.shape().to_string(), "hosts=2, gpus=2");
    /// # Ok(()) }
    /// ```
    pub fn on(mut self, hosts: &ProcMesh) -> Self {
        self.hosts = Some(ValueMesh::clone(hosts));
        self
    }

    /// Sets an environment variable in the children.
    pub fn env(self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        let variable: (OsString, OsString) = (name.into(), value.into());
        self.env_with(move |_| [variable.clone()])
    }

    /// Sets the variables that `variables_at` gives for each child's point. Where calls of this and
    /// of [`env`](Self::env) name one variable, the last wins.
    ///
    /// ```
    /// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
    /// # let proc = actix_mesh::Proc::builder().start().await?;
    /// let procs = proc
    ///     .spawn([("gpus", 2)])
    ///     .env_with(|point| [("LOG_FILE", format!("rank-{}.log", point.rank()))])
    ///     .await?;
    /// # Ok(()) }
    /// ```
    pub fn env_with<I, K, V>(
        mut self,
        variables_at: impl Fn(&Point) -> I + Send + Sync + 'static,
    ) -> Self
    where
        I: IntoIterator<Item = (K, V)>,
        K: Into<OsString>,
        V: Into<OsString>,
    {
        self.environment.push(Box::new(move |point| {
            let variables = variables_at(point).into_iter();
            Vec::from_iter(variables.map(|(name, value)| (name.into(), value.into())))
        }));
        self
    }

    /// Makes them stop when the actor that has `name` on this proc ends, as at once if there is
    /// none.
    ///
    /// An exported actor needs this, since it has no thread of its own to be known by.
    pub fn owned_by(mut self, name: &str) -> Self {
        let ended = match self.owner.node.mailboxes.find(name) {
            Ok(inbox) => inbox.closed.clone(),
            Err(_) => {
                let ended = CancellationToken::new();
                ended.cancel();
                ended
            }
        };

        self.actor_ended = Some(ended);
        self
    }

    /// Spawns only the proc of one rank, to take a dead one's place. See [`ProcMesh::replace`].
    pub async fn at_rank(self, rank: usize) -> Result<ProcId, Error> {
        let layout = self.layout()?;
        let point = layout.shape.point(rank)?;

        let host = layout.host_of(&point);
        Ok(self.start(&layout, point, host).await?.keep())
    }

    /// Like [`at_rank`](Self::at_rank), but on `host`, as when the rank's own host has died. The
    /// proc has the rank's point, and so its GPU's number too.
    pub async fn at_rank_on(self, rank: usize, host: ProcId) -> Result<ProcId, Error> {
        let layout = self.layout()?;
        let point = layout.shape.point(rank)?;

        Ok(self.start(&layout, point, Some(host)).await?.keep())
    }

    fn layout(&self) -> Result<Layout, ShapeError> {
        Layout::new(self.shape.clone()?, self.hosts.as_ref())
    }

    async fn start(
        &self,
        layout: &Layout,
        point: Point,
        host: Option<ProcId>,
    ) -> Result<NewChild, Error> {
        self.owner.node.check_running()?;

        let order = Order {
            gpu: layout.gpu_of(&point),
            server: self.owner.server_address().map(str::to_owned),
            environment: self.environment.iter().flat_map(|at| at(&point)).collect(),
            is_on_host: host.is_some(),
            point,
        };
        let stop = CancellationToken::new();
        let stop_on_drop = stop.clone().drop_guard();

        let id = match host {
            Some(host) if !host.is_same_proc(self.owner.id()) => {
                self.start_on(host, order, stop).await?
            }
            _ => self.start_here(order, stop).await?,
        };
        Ok(NewChild { id, stop_on_drop })
    }

    async fn start_here(&self, order: Order, stop: CancellationToken) -> Result<ProcId, Error> {
        let node = &self.owner.node;
        let rank = order.point.rank();

        let mut monitor = Monitor::new(node, order, None, stop)?;
        monitor.actor_ended = self.actor_ended.clone().unwrap_or_default();

        let (report, started) = oneshot::channel();
        node.io.spawn(monitor.run(report, watch::Sender::new(None)));

        let reason = match started.await {
            Ok(Ok(id)) => return Ok(id),
            Ok(Err(reason)) => reason,
            Err(_) => Cause::LocalStop.to_string(),
        };
        Err(Error::Spawn { rank, reason })
    }

    async fn start_on(
        &self,
        host: ProcId,
        order: Order,
        stop: CancellationToken,
    ) -> Result<ProcId, Error> {
        let node = &self.owner.node;

        let mut monitor = RemoteMonitor::new(node, host, stop);
        monitor.actor_ended = self.actor_ended.clone().unwrap_or_default();

        let (report, started) = oneshot::channel();
        node.io.spawn(monitor.run(order, report));
        started
            .await
            .unwrap_or(Err(Error::NotRunning(Cause::LocalStop)))
    }
}

/// A child that has started, but that stops again if this is dropped.
struct NewChild {
    id: ProcId,
    stop_on_drop: DropGuard,
}

impl NewChild {
    fn keep(self) -> ProcId {
        self.stop_on_drop.disarm();
        self.id
    }
}

/// Unlike `try_join_all` of many futures, this doesn't keep an error waiting for those before it.
async fn all_or_first_error<T>(
    starts: impl Iterator<Item = impl Future<Output = Result<T, Error>>>,
) -> Result<Vec<T>, Error> {
    let numbered = |(rank, start)| TryFutureExt::map_ok(start, move |child| (rank, child));
    let starts: FuturesUnordered<_> = starts.enumerate().map(numbered).collect();

    let mut started: Vec<(usize, T)> = starts.try_collect().await?;
    started.sort_unstable_by_key(|(rank, _)| *rank);
    Ok(started.into_iter().map(|(_, child)| child).collect())
}

impl IntoFuture for SpawnProcs {
    type Output = Result<ProcMesh, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        async move {
            let layout = self.layout()?;
            let starts = layout.shape.points().map(|point| {
                let host = layout.host_of(&point);
                self.start(&layout, point, host)
            });
            let started = all_or_first_error(starts).await?;

            let ids = started.into_iter().map(NewChild::keep).collect();
            Ok(ProcMesh::new(
                &self.owner,
                ValueMesh::new(layout.shape, ids)?,
            ))
        }
        .boxed()
    }
}
