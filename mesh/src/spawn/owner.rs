//! The owner's side of spawning.

use std::{ffi::OsString, net::SocketAddr};

use futures_util::{
    FutureExt,
    future::{BoxFuture, try_join_all},
};
use tokio::sync::oneshot;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::monitor::Monitor;
use crate::{
    Cause, Error, Point, Proc, ProcId, ProcMesh, Shape, ShapeError, ValueMesh, actor, boot::Config,
    plugin::ProcExt,
};

impl Proc {
    /// Starts a proc in a new process for each point of a shape, such as `[("hosts", 1), ("gpus", 4)]`.
    ///
    /// They run on this host, have this proc's plugins and settings, and never outlive it. If this is called on the
    /// thread of an actor that the mesh started, they stop when that actor ends.
    pub fn spawn<S: Into<String>>(
        &self,
        dimensions: impl IntoIterator<Item = (S, usize)>,
    ) -> SpawnProcs {
        SpawnProcs {
            owner: self.borrowed(),
            shape: Shape::new(dimensions),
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
    shape: Result<Shape, ShapeError>,
    environment: Vec<(OsString, OsString)>,
    /// Cancelled once the actor that they belong to has ended.
    actor_ended: Option<CancellationToken>,
}

impl SpawnProcs {
    /// Sets an environment variable in the children.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// Makes them stop when the actor that has `name` on this proc ends, as at once if there is none.
    ///
    /// An exported actor needs this, since it has no thread of its own to be known by.
    pub fn owned_by(mut self, name: &str) -> Self {
        let mailbox = self.owner.node.mailboxes.find(name);
        let ended = mailbox
            .map(|inbox| inbox.closed.clone())
            .unwrap_or_else(|_| {
                let ended = CancellationToken::new();
                ended.cancel();
                ended
            });
        self.actor_ended = Some(ended);
        self
    }

    /// Spawns only the proc of one rank, to take a dead one's place. See [`ProcMesh::replace`].
    pub async fn at_rank(self, rank: usize) -> Result<ProcId, Error> {
        let (id, dismiss) = self.start(self.shape.clone()?.point(rank)?).await?;
        dismiss.disarm();
        Ok(id)
    }

    async fn start(&self, point: Point) -> Result<(ProcId, DropGuard), Error> {
        self.owner.check_running()?;
        let ours = self
            .owner
            .extension::<Config>()
            .ok_or(Error::NotRunning(Cause::LocalStop))?;
        let config = Config {
            bind: SocketAddr::new(ours.bind.ip(), 0),
            announce: SocketAddr::new(ours.announce.ip(), 0),
            device: point.get("gpus").map(|index| index as u32).or(ours.device),
            ..Config::clone(&ours)
        };
        let (rank, dismiss, (report, started)) =
            (point.rank(), CancellationToken::new(), oneshot::channel());
        let guard = dismiss.clone().drop_guard();
        let monitor = Monitor {
            node: self.owner.node.clone(),
            config,
            point,
            dismiss,
            actor_ended: self.actor_ended.clone().unwrap_or_default(),
        };
        // The kernel ties a child to the thread that spawned it, so that must be one that lasts.
        self.owner
            .node
            .io
            .spawn(monitor.run(self.environment.clone(), report));
        let started = started
            .await
            .unwrap_or_else(|_| Err(Cause::LocalStop.to_string()));
        started
            .map(|id| (id, guard))
            .map_err(|reason| Error::Spawn { rank, reason })
    }
}

impl IntoFuture for SpawnProcs {
    type Output = Result<ProcMesh, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        async move {
            let shape = self.shape.clone()?;
            let started = try_join_all(shape.points().map(|point| self.start(point))).await?;
            let ids = started
                .into_iter()
                .map(|(id, dismiss)| (id, dismiss.disarm()).0)
                .collect();
            Ok(ProcMesh::new(&self.owner, ValueMesh::new(shape, ids)?))
        }
        .boxed()
    }
}
