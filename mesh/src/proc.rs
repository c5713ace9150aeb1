//! The handle to a running proc.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{Addr, Recipient};
use actix_mesh_runtime::ForkGuarded;
use futures_util::{FutureExt, Stream};

use crate::{
    ActorId, BoxError, Cause, Ended, Error, ProcId, RemoteActor, RemoteAddr, SendError,
    Undelivered,
    actor::{self, Ownership},
    node::Node,
};

struct StopOnDrop(Arc<Node>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.request_stop();
    }
}

/// One member of a mesh: a listener, an I/O thread and the actors exported there. A process can
/// hold several.
///
/// It stops when the value from [`ProcBuilder::start`](crate::ProcBuilder::start) and all its
/// clones are dropped. The copies given to plugins and spawned actors don't keep it running.
///
/// ```
/// # use actix::prelude::*;
/// # use actix_mesh::{Proc, RemoteAddr, remote};
/// #[derive(Message, serde::Serialize, serde::Deserialize)]
/// #[rtype(result = "String")]
/// struct Greet(String);
///
/// struct Greeter;
/// # impl Actor for Greeter { type Context = Context<Self>; }
/// # impl Handler<Greet> for Greeter {
/// #     type Result = String;
/// #     fn handle(&mut self, Greet(name): Greet, _: &mut Context<Self>) -> String {
/// #         format!("hello, {name}")
/// #     }
/// # }
/// remote!(Greeter: Greet);
///
/// # #[actix::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let server = Proc::builder().secret("shared").start().await?;
/// server.export("greeter", Greeter.start())?;
///
/// let client = Proc::builder().secret("shared").start().await?;
/// let peer = client.connect(server.id().address()).await?;
/// let greeter: RemoteAddr<Greeter> = client.lookup(peer, "greeter").await?;
/// assert_eq!(greeter.send(Greet("mesh".into())).await?, "hello, mesh");
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Proc {
    pub(crate) node: Arc<Node>,
    /// `None` in a copy that doesn't keep the proc running. A fork never drops the value, and so
    /// never the node either, whose locks and threads are its parent's.
    _owner: Option<Arc<ForkGuarded<StopOnDrop>>>,
}

/// A proc's counters at one moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct ProcStats {
    /// Live links, dialled and accepted.
    pub links: usize,
    /// Open mailboxes, the mesh's and plugins' own among them.
    pub actors: usize,
    /// Running processes that it spawned on its own host, for itself or for another proc.
    pub children: usize,
    /// One-way messages that have failed since it started.
    pub undelivered: u64,
}

impl Proc {
    /// The handle that keeps `node` running.
    pub(crate) fn owning(node: Arc<Node>) -> Self {
        let owner = ForkGuarded::new(StopOnDrop(node.clone()));
        Self {
            node,
            _owner: Some(Arc::new(owner)),
        }
    }

    /// A copy that doesn't keep the proc running.
    pub(crate) fn borrowed(&self) -> Self {
        Self::borrowing(self.node.clone())
    }

    /// A handle that doesn't keep `node` running.
    pub(crate) fn borrowing(node: Arc<Node>) -> Self {
        Self { node, _owner: None }
    }

    /// Its address and its latest incarnation. That changes only if the proc is declared dead and
    /// [comes back](Self::reconnect).
    pub fn id(&self) -> ProcId {
        self.node.id()
    }

    /// The GPU that is this proc's: its coordinate in a `gpus` dimension, or its local rank under a
    /// launcher. Every proc sees all GPUs, so this is the number to give to CUDA. Nothing checks
    /// that there are so many.
    pub fn gpu(&self) -> Option<u32> {
        self.node.settings.device
    }

    /// The address that this proc, or the one that spawned it, is a
    /// [client of](crate::ProcBuilder::client_of).
    pub fn server_address(&self) -> Option<&str> {
        self.node.settings.server.as_deref()
    }

    /// Lets other procs reach a running actor as `name`, until it stops. Names that start with `$`
    /// are for plugins.
    pub fn export<A: RemoteActor>(
        &self,
        name: &str,
        actor: Addr<A>,
    ) -> Result<RemoteAddr<A>, Error> {
        self.node.check_running()?;
        actor::export(&self.node, name, actor, Ownership::Exported)?;
        Ok(self.addr(ActorId::new(self.id(), name)))
    }

    /// [`Self::export`] for an actor that ends with this proc. The proc's stop also stops the
    /// actor, and waits for it within the stop timeout, so it can still send while it is stopping.
    pub fn adopt<A: RemoteActor>(
        &self,
        name: &str,
        actor: Addr<A>,
    ) -> Result<RemoteAddr<A>, Error> {
        self.node.check_running()?;
        actor::export(&self.node, name, actor, Ownership::Owned)?;
        Ok(self.addr(ActorId::new(self.id(), name)))
    }

    /// Builds an actor on a thread of its own and exports it. The caller needs no actix system.
    pub async fn start_actor<A: RemoteActor, F: Future<Output = Result<A, BoxError>>>(
        &self,
        name: &str,
        create: impl FnOnce() -> F + Send + 'static,
    ) -> Result<RemoteAddr<A>, Error> {
        self.node.check_running()?;

        let mut create = Some(create);
        let create_once = move || create.take().expect("it is never restarted")();
        actor::start_on_thread(&self.node, name, 0, create_once).await?;

        Ok(self.addr(ActorId::new(self.id(), name)))
    }

    /// The address of an actor. Nothing is checked until it is sent to.
    pub fn addr<A>(&self, id: ActorId) -> RemoteAddr<A> {
        RemoteAddr::new(self.node.clone(), id)
    }

    /// The address of the actor that has `name` on `proc`, if there is one now, and it is an `A`.
    pub async fn lookup<A: RemoteActor>(
        &self,
        proc: ProcId,
        name: &str,
    ) -> Result<RemoteAddr<A>, SendError> {
        let addr = self.addr(ActorId::new(proc, name));
        addr.check_type().await?;
        Ok(addr)
    }

    /// How long it has been running.
    pub fn uptime(&self) -> Duration {
        self.node.started.elapsed()
    }

    /// When this proc first sent to `proc` or heard from it, which had started by then. `None` if
    /// they have no link.
    pub fn linked_since(&self, proc: ProcId) -> Option<Instant> {
        self.node.linked_since(proc)
    }

    /// Why this incarnation of `proc` is gone, if it is known to be. It asks nobody.
    pub fn cause_of_death(&self, proc: ProcId) -> Option<Cause> {
        match self.node.check_not_forked() {
            Ok(()) => self.node.cause_of_death(proc),
            Err(forked) => Some(forked.into()),
        }
    }

    /// Waits until `proc` is gone. The verdict on that incarnation is final.
    pub fn ended(&self, proc: ProcId) -> impl Future<Output = Cause> + Send + use<> {
        let node = self.node.clone();
        async move { node.gone(proc).await }
    }

    /// Sends [`Ended`] to `watcher` when `proc` is gone.
    pub fn watch(&self, proc: ProcId, watcher: Recipient<Ended>) {
        Ended::tell(&self.node, watcher, proc, None, self.ended(proc));
    }

    /// Reports of this proc's one-way messages that fail from now on. A reader more than 256
    /// reports behind misses the oldest; [`stats`](Self::stats) counts them all, and they are
    /// logged too.
    pub fn undelivered(&self) -> impl Stream<Item = Undelivered> + Send + Unpin + use<> {
        self.node.mailboxes.reports.subscribe()
    }

    /// Its counters.
    pub fn stats(&self) -> ProcStats {
        let children = self.node.children.iter();
        ProcStats {
            links: self.node.links().len(),
            actors: self.node.mailboxes.all().len(),
            children: children.filter(|child| child.runs_here()).count(),
            undelivered: self.node.mailboxes.reports.total(),
        }
    }

    /// Shuts down in good order: it delivers what was sent, stops the procs that it spawned, lets
    /// its actors finish their mail, and tells its peers. Each step waits at most the stop timeout,
    /// except that a child which doesn't stop is killed after twice that and 10 s more.
    ///
    /// # Cancel safety
    ///
    /// The shutdown starts with the call, and goes on if the future is dropped.
    pub fn stop(&self) -> impl Future<Output = ()> + Send + use<> {
        self.node.request_stop();
        self.stopped()
    }

    /// Waits until this proc has stopped.
    pub fn stopped(&self) -> impl Future<Output = ()> + Send + use<> {
        self.ended(self.id()).map(drop)
    }
}

impl fmt::Debug for Proc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Proc({})", self.id())
    }
}
