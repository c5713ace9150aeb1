//! Looks after one child on another host, as a task on its owner's I/O thread.
//!
//! It gives the child the same entry in the owner's table as a [monitor](super::monitor) does, so
//! stops and verdicts need not know where a child runs. Each of its waits is a call to the
//! [host](super::host), and so ends with that: a child whose host is gone is dead.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use tokio::sync::{oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::{
    host::{AwaitExit, AwaitShutdown, Release, Spawner, Start, Stop, Ticket},
    monitor::declare_dead,
    order::Order,
};
use crate::{
    Cause, Error, Fault, ProcId, RemoteAddr, SendError,
    node::{Child, Node},
};

pub(super) struct RemoteMonitor {
    /// The owner.
    node: Arc<Node>,
    spawner: RemoteAddr<Spawner>,
    ticket: Ticket,
    /// Cancelling it makes the child stop.
    stop: CancellationToken,
    /// Cancelled once the actor that the child belongs to has ended.
    pub actor_ended: CancellationToken,
}

impl RemoteMonitor {
    pub fn new(node: &Arc<Node>, host: ProcId, stop: CancellationToken) -> Self {
        static NUMBERS: AtomicU64 = AtomicU64::new(0);

        Self {
            node: node.clone(),
            spawner: Spawner::on(host, node),
            ticket: Ticket {
                owner: node.id(),
                number: NUMBERS.fetch_add(1, Relaxed),
            },
            stop,
            actor_ended: CancellationToken::new(),
        }
    }

    fn host(&self) -> ProcId {
        self.spawner.id().proc()
    }

    /// Starts the child, tells `report` how that went, and stays until the child is gone.
    pub async fn run(self, order: Order, report: oneshot::Sender<Result<ProcId, Error>>) {
        let coordinates = order.point.coordinates().collect();
        let id = match self.start(order).await {
            Ok(id) => id,
            Err(error) => {
                let _ = report.send(Err(error));
                let _ = tokio::join!(
                    self.spawner.send(Stop(self.ticket)),
                    self.spawner.send(Release(self.ticket))
                );
                return;
            }
        };

        let (exited, exit) = watch::channel(None);
        let child = Child {
            pid: None,
            coordinates,
            stop: self.stop.clone(),
            exit,
            is_local: false,
            has_remote_owner: false,
        };
        self.node.children.insert(id, child);
        let _ = report.send(Ok(id));

        // The eviction is made known at once, since the child's goodbye would pass for a stop.
        let (end, eviction) = tokio::join!(self.await_end(id), self.await_eviction(&exited));
        let cause = eviction.unwrap_or(end);
        let _ = exited.send(Some(cause.clone()));
        declare_dead(&self.node, id, cause).await;

        let _ = self.spawner.send(Release(self.ticket)).await;
        self.node.children.remove(&id);
    }

    async fn start(&self, order: Order) -> Result<ProcId, Error> {
        let rank = order.point.rank();
        let host = self.host();
        let start = self.spawner.send(Start(self.ticket, order));

        let answer = tokio::select! {
            biased;
            () = self.node.stopping.cancelled() => Ok(Err(Cause::LocalStop.to_string())),
            () = self.stop.cancelled() => Ok(Err("it was no longer wanted".to_owned())),
            answer = start => answer,
        };

        let reason = match answer.as_ref().map_err(SendError::fault) {
            Ok(Ok(id)) => return Ok(*id),
            Ok(Err(reason)) => format!("on the host {host}, {reason}"),
            Err(Fault::Ended(cause)) => {
                let cause = cause.clone();
                return Err(Error::HostGone { rank, host, cause });
            }
            Err(Fault::NoSuchActor) => format!(
                "{host} is no host; spawn on a launcher's ranks, or on procs that were spawned"
            ),
            Err(fault) => format!("the host {host} didn't take the request: {fault}"),
        };
        Err(Error::Spawn { rank, reason })
    }

    /// Waits until the child has ended, and has it stopped if there is a reason to.
    async fn await_end(&self, id: ProcId) -> Cause {
        let mut exit = pin!(self.await_exit());
        let orphaned = async {
            self.actor_ended.cancelled().await;
            self.node.flush_to(id).await;
        };

        tokio::select! {
            cause = &mut exit => return cause,
            () = self.stop.cancelled() => {}
            () = orphaned => {}
        }

        // If this fails, the host is gone, and the other call says so.
        let _ = self.spawner.send(Stop(self.ticket)).await;
        exit.await
    }

    /// A child that ends because its host shuts down is dead to its owner, who didn't ask for that.
    async fn await_eviction(&self, exited: &watch::Sender<Option<Cause>>) -> Option<Cause> {
        let is_host_leaving = self.spawner.send(AwaitShutdown(self.ticket)).await.ok()?;
        let is_wanted = !self.stop.is_cancelled() && !self.node.stopping.is_cancelled();
        if !(is_host_leaving && is_wanted) {
            return None;
        }

        let cause = Cause::Unreachable(format!("its host {} has shut down", self.host()));
        let _ = exited.send(Some(cause.clone()));
        Some(cause)
    }

    async fn await_exit(&self) -> Cause {
        let answer = self.spawner.send(AwaitExit(self.ticket)).await;

        let reason = match answer.as_ref().map_err(SendError::fault) {
            Ok(Some(cause)) => return cause.clone(),
            Err(Fault::Ended(Cause::LocalStop)) => return Cause::LocalStop,
            Ok(None) => "it has declared this proc dead".to_owned(),
            Err(Fault::Ended(Cause::Unreachable(reason))) => reason.clone(),
            Err(fault) => fault.to_string(),
        };
        Cause::Unreachable(format!("its host {} is gone ({reason})", self.host()))
    }
}
