//! The handle to a running proc.

use std::{
    fmt,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{Addr, Recipient};
use actix_mesh_runtime::ForkGuarded;
use futures_util::{FutureExt, Stream};
use socket2::SockAddr;
use tokio::{task::spawn_blocking, time::timeout};

use crate::{
    ActorId, BoxError, Cause, Ended, Error, ProcId, RemoteActor, RemoteAddr, SendError,
    SettingError, Undelivered, actor,
    limits::HANDSHAKE_TIMEOUT,
    net::{DialError, Endpoint, PeerStream, Purpose, is_own},
    node::Node,
};

struct StopOnDrop(Arc<Node>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        self.0.request_stop();
    }
}

/// One attempt to connect to another proc.
pub(crate) struct Dial {
    pub address: SockAddr,
    /// How an error names the address.
    pub shown_as: String,
    /// The incarnation that is meant, or `None` for whichever proc listens.
    pub incarnation: Option<u64>,
    pub purpose: Purpose,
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
    /// Running processes that it spawned.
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
        Self {
            node: self.node.clone(),
            _owner: None,
        }
    }

    /// Its address and incarnation.
    pub fn id(&self) -> ProcId {
        self.node.id()
    }

    /// The GPU that is this proc's: its coordinate in a `gpus` dimension, or its local rank under a
    /// launcher.
    pub fn gpu(&self) -> Option<u32> {
        self.node.settings.device
    }

    /// Lets other procs reach a running actor as `name`, until it stops. Names that start with `$`
    /// are for plugins.
    pub fn export<A: RemoteActor>(
        &self,
        name: &str,
        actor: Addr<A>,
    ) -> Result<RemoteAddr<A>, Error> {
        self.node.check_running()?;
        actor::export(&self.node, name, actor)?;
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

    /// Finds out which proc listens at `host:port`. That is all it takes to join a running mesh.
    pub async fn connect(&self, address: impl ToString) -> Result<ProcId, Error> {
        let text = address.to_string();
        let endpoint = Endpoint::parse("the address", &text)?;
        if endpoint.port.is_none() {
            let expected = "a host and a port, such as node1:4000";
            return Err(SettingError::new("the address", text, expected).into());
        }
        self.node.check_running()?;

        let resolve = async { spawn_blocking(move || endpoint.resolve()).await? };
        let resolved = self.node.run(resolve).await;
        let address = resolved.map_err(Error::io(format!("resolve {text:?}")))?;
        self.check_reachable_from(address, &text)?;

        let dial = Dial {
            address: address.into(),
            shown_as: text,
            incarnation: None,
            purpose: Purpose::Identify,
        };
        self.dial(dial, |peer| peer.id).await
    }

    /// Fails if this proc announces loopback and `peer` is on another host, which could never dial
    /// it back.
    fn check_reachable_from(&self, peer: SocketAddr, shown_as: &str) -> Result<(), SettingError> {
        let ours = self.id().address().ip();
        if !ours.is_loopback() || peer.ip().is_loopback() || is_own(peer.ip()) {
            return Ok(());
        }

        let expected = format!("an address that {shown_as} can reach, since procs dial each other");
        Err(SettingError::new(
            "ACTIX_MESH_BIND",
            ours.to_string(),
            expected,
        ))
    }

    /// One try at a handshake. `keep` takes what is wanted from it, still on the I/O thread.
    pub(crate) async fn dial<T: Send + 'static>(
        &self,
        dial: Dial,
        keep: fn(PeerStream) -> T,
    ) -> Result<T, Error> {
        self.node.check_not_forked()?;

        let node = self.node.clone();
        let attempt = async move {
            let credentials = &node.settings.credentials;
            let handshake = credentials.dial(&dial.address, dial.incarnation, dial.purpose);

            match timeout(HANDSHAKE_TIMEOUT, handshake).await {
                Ok(dialled) => dialled.map(keep),
                Err(elapsed) => Err(DialError::Io(elapsed.into())),
            }
        };
        let dialled = self.node.run(attempt).await;

        let address = dial.shown_as;
        dialled.map_err(|error| match error {
            DialError::Rejected(reason) => Error::Rejected { address, reason },
            DialError::Io(error) => Error::io(format!("connect to {address}"))(error),
        })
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

    /// Waits until `proc` is gone. The verdict is final.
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
        ProcStats {
            links: self.node.links().len(),
            actors: self.node.mailboxes.all().len(),
            children: self.node.children.len(),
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
