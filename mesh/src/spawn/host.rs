//! A host's side of spawning: the actor by which other procs have this one start children.
//!
//! The host is such a child's parent, and runs its [monitor](super::monitor). The proc that asked
//! is its owner, and [follows it](super::remote) with messages that name it by a ticket:
//! [`Start`], then [`AwaitExit`] and [`AwaitShutdown`], then [`Release`], and [`Stop`] at any time.
//!
//! The host keeps a ticket until the owner releases it, so no exit status is lost. If the owner is
//! gone first, the host kills the child.

use std::{collections::HashMap, sync::Arc};

use actix::{
    Actor, ActorFutureExt, AsyncContext, Context, Handler, Message, ResponseFuture, WrapFuture,
};
use serde::{Deserialize, Serialize};
use tokio::sync::{oneshot, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{lifeline::Started, monitor::Monitor, order::Order};
use crate::{
    ActorId, BoxError, Cause, Plugin, Proc, ProcId, RemoteAddr,
    node::{Child, Node},
};

/// Names one child, from before it has an id.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Ticket {
    pub owner: ProcId,
    pub number: u64,
}

/// It is answered once the child serves, or nothing is left of it.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Started")]
pub(super) struct Start(pub Ticket, pub Order);

/// Has the child stop, or give up its start.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct Stop(pub Ticket);

/// It is answered as soon as the child's process has ended.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Option<Cause>")]
pub(super) struct AwaitExit(pub Ticket);

/// It is answered with true if the host begins to shut down while the child runs.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "bool")]
pub(super) struct AwaitShutdown(pub Ticket);

/// It is answered once what the child started has ended too, and its output has been passed on.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct Release(pub Ticket);

/// Makes a proc a host. A launcher's ranks and spawned procs have it. Others, such as servers, run
/// no program for their peers.
pub(crate) struct Hosting;

impl Plugin for Hosting {
    async fn start(&self, proc: Proc) -> Result<(), BoxError> {
        let spawner = Spawner {
            node: proc.node.clone(),
            hosted: HashMap::new(),
        };
        proc.export(Spawner::NAME, spawner.start())?;
        Ok(())
    }
}

struct Hosted {
    child: Child,
    /// Ends the watch on the owner.
    _release: DropGuard,
}

pub(super) struct Spawner {
    node: Arc<Node>,
    hosted: HashMap<Ticket, Hosted>,
}

impl Spawner {
    const NAME: &str = "$spawner";

    pub fn on(host: ProcId, from: &Arc<Node>) -> RemoteAddr<Self> {
        RemoteAddr::new(from.clone(), ActorId::new(host, Self::NAME))
    }

    /// Keeps the ticket until it is released. If its owner is gone first, this cancels `kill`.
    fn keep(
        &mut self,
        ticket: Ticket,
        child: Child,
        kill: CancellationToken,
        ctx: &mut Context<Self>,
    ) {
        let released = CancellationToken::new();
        let _release = released.clone().drop_guard();
        self.hosted.insert(ticket, Hosted { child, _release });

        let node = self.node.clone();
        let watch_owner = async move {
            let gone = released.run_until_cancelled(node.gone(ticket.owner)).await;
            if gone.is_some() {
                kill.cancel();
            }
        };
        ctx.spawn(watch_owner.into_actor(self).map(move |(), this, _| {
            this.hosted.remove(&ticket);
        }));
    }
}

impl Actor for Spawner {
    type Context = Context<Self>;
}

impl Handler<Start> for Spawner {
    type Result = ResponseFuture<Started>;

    fn handle(&mut self, Start(ticket, order): Start, ctx: &mut Context<Self>) -> Self::Result {
        const STOPPING: &str = "its proc is shutting down";

        let (exited, exit) = watch::channel(None);
        let child = Child {
            pid: None,
            coordinates: order.point.coordinates().collect(),
            stop: CancellationToken::new(),
            exit,
            is_local: true,
            has_remote_owner: true,
        };
        let Ok(monitor) = Monitor::new(&self.node, order, Some(ticket.owner), child.stop.clone())
        else {
            return Box::pin(async { Err(STOPPING.to_owned()) });
        };
        self.keep(ticket, child, monitor.kill.clone(), ctx);

        let (report, started) = oneshot::channel();
        self.node.io.spawn(monitor.run(report, exited));
        Box::pin(async { started.await.unwrap_or_else(|_| Err(STOPPING.to_owned())) })
    }
}

impl Handler<Stop> for Spawner {
    type Result = ();

    fn handle(&mut self, Stop(ticket): Stop, _: &mut Context<Self>) {
        if let Some(hosted) = self.hosted.get(&ticket) {
            hosted.child.stop.cancel();
        }
    }
}

impl Handler<AwaitExit> for Spawner {
    type Result = ResponseFuture<Option<Cause>>;

    fn handle(&mut self, AwaitExit(ticket): AwaitExit, _: &mut Context<Self>) -> Self::Result {
        let child = self.hosted.get(&ticket).map(|hosted| hosted.child.clone());
        Box::pin(async { Some(child?.exited().await) })
    }
}

impl Handler<AwaitShutdown> for Spawner {
    type Result = ResponseFuture<bool>;

    fn handle(
        &mut self,
        AwaitShutdown(ticket): AwaitShutdown,
        _: &mut Context<Self>,
    ) -> Self::Result {
        let child = self.hosted.get(&ticket).map(|hosted| hosted.child.clone());
        let stopping = self.node.stopping.clone();

        Box::pin(async move {
            if let Some(child) = child {
                stopping.run_until_cancelled(child.exited()).await;
            }
            stopping.is_cancelled()
        })
    }
}

impl Handler<Release> for Spawner {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, Release(ticket): Release, _: &mut Context<Self>) -> Self::Result {
        let hosted = self.hosted.remove(&ticket);

        // The owner is watched for as long as the child may run.
        Box::pin(async move {
            if let Some(hosted) = &hosted {
                hosted.child.clone().finished().await;
            }
        })
    }
}

crate::remote!(Spawner: Start, Stop, AwaitExit, AwaitShutdown, Release);
