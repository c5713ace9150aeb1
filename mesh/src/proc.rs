//! The handle to a running proc.

use std::{
    fmt,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use actix::{Addr, Recipient};
use futures_util::{Stream, StreamExt};
use tokio::sync::broadcast::error::RecvError;

use crate::{
    ActorId, BoxError, Cause, Ended, Error, ProcId, RemoteActor, RemoteAddr, SendError,
    Undelivered, actor,
    limits::HANDSHAKE_TIMEOUT,
    net::{DialError, Endpoint, PeerStream, Purpose, is_own},
    node::Node,
};

struct StopOnDrop(Arc<Node>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        if self.0.fork_guard.is_forked() {
            // Its locks and its thread are the parent's: leave them be.
            std::mem::forget(self.0.clone());
        } else {
            self.0.stopping.cancel();
        }
    }
}

/// One member of a mesh: a listener, an I/O thread and the actors exported there. A process can hold several.
///
/// It stops when the value from [`ProcBuilder::start`](crate::ProcBuilder::start) and all its clones are dropped.
/// The copies given to plugins and spawned actors don't keep it running.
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
/// #     fn handle(&mut self, Greet(name): Greet, _: &mut Context<Self>) -> String { format!("hello, {name}") }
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
    _owner: Option<Arc<StopOnDrop>>,
}

/// A proc's counters at one moment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct ProcStats {
    /// Live links, dialled and accepted.
    pub links: usize,
    /// Open mailboxes, the mesh's and plugins' own among them.
    pub actors: usize,
    /// Running processes that it spawned.
    pub children: usize,
    /// One-way messages that have failed since it started.
    pub undelivered: u64,
}

impl Proc {
    pub(crate) fn owning(node: Arc<Node>) -> Self {
        Self {
            _owner: Some(Arc::new(StopOnDrop(node.clone()))),
            node,
        }
    }

    pub(crate) fn borrowed(&self) -> Self {
        Self {
            node: self.node.clone(),
            _owner: None,
        }
    }

    /// Fails if the proc can't take on anything new.
    pub(crate) fn check_running(&self) -> Result<(), Error> {
        match self.node.fork_guard.is_forked() {
            true => Err(Error::NotRunning(Cause::Forked)),
            false if self.node.stopping.is_cancelled() => Err(Error::NotRunning(Cause::LocalStop)),
            false => Ok(()),
        }
    }

    /// Its address and incarnation.
    pub fn id(&self) -> ProcId {
        self.node.id()
    }

    /// The GPU that is this proc's: its coordinate in a `gpus` dimension, or its local rank under a launcher.
    pub fn gpu(&self) -> Option<u32> {
        self.node.settings.device
    }

    /// Lets other procs reach a running actor as `name`, until it stops. Names that start with `$` are for plugins.
    pub fn export<A: RemoteActor>(
        &self,
        name: &str,
        actor: Addr<A>,
    ) -> Result<RemoteAddr<A>, Error> {
        self.check_running()?;
        actor::export(&self.node, name, &actor)?;
        Ok(self.addr(ActorId::new(self.id(), name)))
    }

    /// Builds an actor on a thread of its own and exports it. The caller needs no actix system.
    pub async fn start_actor<A: RemoteActor, F: Future<Output = Result<A, BoxError>>>(
        &self,
        name: &str,
        create: impl FnOnce() -> F + Send + 'static,
    ) -> Result<RemoteAddr<A>, Error> {
        self.check_running()?;
        let mut create = Some(create);
        actor::start_on_thread(&self.node, name, 0, move || {
            create.take().expect("it is never restarted")()
        })
        .await?;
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
        addr.target.check_type::<A>().await.map(|()| addr)
    }

    /// Finds out which proc listens at `host:port`. That is all it takes to join a running mesh.
    pub async fn connect(&self, address: impl ToString) -> Result<ProcId, Error> {
        let text = address.to_string();
        let endpoint = Endpoint::parse("the address", &text)?;
        if endpoint.port.is_none() {
            return Err(crate::SettingError::new(
                "the address",
                text,
                "a host and a port, such as node1:4000",
            )
            .into());
        }
        let resolved = self
            .node
            .run(async { tokio::task::spawn_blocking(move || endpoint.resolve()).await? });
        self.check_running()?;
        let address = resolved
            .await
            .map_err(Error::io(format!("resolve {text:?}")))?;
        if self.id().address().ip().is_loopback()
            && !address.ip().is_loopback()
            && !is_own(address.ip())
        {
            let expected = format!("an address that {text} can reach, since procs dial each other");
            return Err(crate::SettingError::new(
                "ACTIX_MESH_BIND",
                self.id().address().ip().to_string(),
                expected,
            )
            .into());
        }
        self.dial(address.into(), text, None, Purpose::Identify, |caller| {
            caller.id
        })
        .await
    }

    /// One try at a handshake. `keep` takes what is wanted from it, still on the I/O thread.
    pub(crate) async fn dial<T: Send + 'static>(
        &self,
        socket: socket2::SockAddr,
        address: String,
        incarnation: Option<u64>,
        purpose: Purpose,
        keep: fn(PeerStream) -> T,
    ) -> Result<T, Error> {
        if self.node.fork_guard.is_forked() {
            return Err(Error::NotRunning(Cause::Forked));
        }
        let node = self.node.clone();
        let dialled = self.node.run(async move {
            let handshake = node
                .settings
                .credentials
                .dial(&socket, incarnation, purpose);
            let ended = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await;
            ended
                .unwrap_or_else(|elapsed| Err(DialError::Io(elapsed.into())))
                .map(keep)
        });
        dialled.await.map_err(|error| match error {
            DialError::Rejected(reason) => Error::Rejected { address, reason },
            DialError::Io(error) => Error::Io {
                action: format!("connect to {address}"),
                error,
            },
        })
    }

    /// How long it has been running.
    pub fn uptime(&self) -> Duration {
        self.node.started.elapsed()
    }

    /// When this proc first sent to `proc` or heard from it, which had started by then. `None` if they have no link.
    pub fn linked_since(&self, proc: ProcId) -> Option<std::time::Instant> {
        self.node.linked_since(proc)
    }

    /// Waits until `proc` is gone. The verdict is final.
    pub fn ended(&self, proc: ProcId) -> impl Future<Output = Cause> + Send + use<> {
        let node = self.node.clone();
        async move { node.gone(proc).await }
    }

    /// Sends [`Ended`] to `watcher` when `proc` is gone.
    pub fn watch(&self, proc: ProcId, watcher: Recipient<Ended>) {
        Ended::tell(&self.node, watcher, (proc, None), self.ended(proc));
    }

    /// Reports of this proc's one-way messages that fail from now on. A reader more than 256 reports behind misses
    /// the oldest; [`stats`](Self::stats) counts them all, and they are logged too.
    pub fn undelivered(&self) -> impl Stream<Item = Undelivered> + Send + Unpin + use<> {
        let reports = futures_util::stream::unfold(
            self.node.mailboxes.reports.listeners.subscribe(),
            |mut reports| async {
                loop {
                    match reports.recv().await {
                        Ok(report) => return Some((report, reports)),
                        Err(RecvError::Lagged(_)) => {}
                        Err(RecvError::Closed) => return None,
                    }
                }
            },
        );
        reports.boxed()
    }

    /// Its counters.
    pub fn stats(&self) -> ProcStats {
        ProcStats {
            links: self.node.links().len(),
            actors: self.node.mailboxes.all().len(),
            children: self.node.children.lock().len(),
            undelivered: self.node.mailboxes.reports.total.load(Relaxed),
        }
    }

    /// Shuts down in good order: it delivers what was sent, stops the procs that it spawned, lets its actors finish
    /// their mail, and tells its peers. Each step waits at most the stop timeout.
    ///
    /// # Cancel safety
    ///
    /// The shutdown starts with the call, and goes on if the future is dropped.
    pub fn stop(&self) -> impl Future<Output = ()> + Send + use<> {
        if !self.node.fork_guard.is_forked() {
            self.node.stopping.cancel();
        }
        self.stopped()
    }

    /// Waits until this proc has stopped.
    pub fn stopped(&self) -> impl Future<Output = ()> + Send + use<> {
        futures_util::FutureExt::map(self.ended(self.id()), drop)
    }
}

impl fmt::Debug for Proc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Proc({})", self.id())
    }
}
