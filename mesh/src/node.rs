//! The untyped core of a proc: its links and mailboxes, and the routing between them.

use std::{
    any::{Any, TypeId},
    collections::HashMap,
    sync::Arc,
    time::Duration,
};

use actix_mesh_runtime::ForkGuard;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    runtime,
    sync::{mpsc, oneshot, watch},
    task::JoinHandle,
    time::{Instant, timeout, timeout_at},
};
use tokio_util::sync::CancellationToken;

use crate::{
    ActorId, Cause, ProcId, Rejection, SendError,
    codec::Payload,
    error::Failure,
    link::{self, Body, Connections, Link, MailHeader, Router},
    mail::{Batch, Mail, Mailboxes, Origin},
    net::{Acceptor, Connection, Credentials, Listener, PeerStream, Purpose},
    recent::Recent,
    trace,
};

/// A child's sockets close a moment before its exit status can be had.
const EXIT_STATUS_WAIT: Duration = Duration::from_millis(700);
/// The least time that a stopping proc gives its last replies and its goodbyes.
const LAST_WORDS: Duration = Duration::from_millis(500);

pub(crate) type Service = Arc<dyn Fn(ProcId, Connection) + Send + Sync>;

/// A process that this proc spawned.
#[derive(Clone)]
pub(crate) struct Child {
    /// Cancelling it makes the child stop.
    pub dismiss: CancellationToken,
    pub exit: watch::Receiver<Option<Cause>>,
}

impl Child {
    /// Waits until it has ended, what it started has too, and its last output has been passed on.
    pub async fn finished(mut self) -> Cause {
        while self.exit.changed().await.is_ok() {}
        self.exited().await
    }

    pub async fn exited(mut self) -> Cause {
        self.exit
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|cause| cause.clone())
            .unwrap_or(Cause::LocalStop)
    }
}

#[derive(Default)]
struct Peers {
    dialled: HashMap<ProcId, Arc<Link>>,
    accepted: HashMap<ProcId, (Arc<Link>, mpsc::Sender<PeerStream>)>,
    dead: Recent<ProcId, Cause>,
    closed: bool,
}

/// Facts about a proc that are settled when it starts.
pub(crate) struct NodeSettings {
    pub credentials: Credentials,
    pub stop_timeout: Duration,
    pub device: Option<u32>,
    pub launcher_pid: u32,
}

pub(crate) struct Node {
    pub settings: NodeSettings,
    pub fork_guard: ForkGuard,
    pub started: Instant,
    pub io: runtime::Handle,
    pub mailboxes: Mailboxes,
    peers: Mutex<Peers>,
    pub children: Mutex<HashMap<ProcId, Child>>,
    /// Held while a child is being spawned.
    pub spawning: tokio::sync::Mutex<()>,
    pub services: Mutex<HashMap<String, Service>>,
    pub extensions: Mutex<HashMap<TypeId, Arc<dyn Any + Send + Sync>>>,
    /// The listeners' tasks.
    listening: Mutex<Vec<JoinHandle<()>>>,
    pub stopping: CancellationToken,
    pub stopped: CancellationToken,
    /// The I/O thread outlives the stop, until this is dropped, because deadlines use its timers.
    _io_thread: oneshot::Sender<()>,
}

impl Node {
    /// Must run on the I/O thread.
    pub fn new(settings: NodeSettings, io_thread: oneshot::Sender<()>) -> Arc<Self> {
        Arc::new(Self {
            mailboxes: Mailboxes::new(settings.credentials.id),
            settings,
            fork_guard: ForkGuard::new(),
            started: Instant::now(),
            io: runtime::Handle::current(),
            peers: Mutex::default(),
            children: Mutex::default(),
            spawning: Default::default(),
            services: Mutex::default(),
            extensions: Mutex::default(),
            listening: Mutex::default(),
            stopping: CancellationToken::new(),
            stopped: CancellationToken::new(),
            _io_thread: io_thread,
        })
    }

    pub fn id(&self) -> ProcId {
        self.settings.credentials.id
    }

    /// Runs `task` on the I/O thread, until the proc has stopped.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.io
            .spawn(self.stopped.clone().run_until_cancelled_owned(task));
    }

    /// Accepts connections until the proc stops.
    pub fn listen(self: &Arc<Self>, listener: Listener) {
        self.listening
            .lock()
            .push(self.io.spawn(listener.serve(self.clone())));
    }

    /// Runs `task` on the I/O thread, to its end, for a caller on any executor.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        task: impl Future<Output = T> + Send + 'static,
    ) -> T {
        let keep_io_thread = self.clone();
        let task = self.io.spawn(async move { (task.await, keep_io_thread).0 });
        task.await
            .unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }

    /// The link that carries this proc's messages to `peer`. It is dialled on first use.
    pub fn link_to(self: &Arc<Self>, peer: ProcId) -> Result<Arc<Link>, Cause> {
        let mut peers = self.peers.lock();
        if let Some(cause) = peers
            .dead
            .get(&peer)
            .or(peers.closed.then_some(&Cause::LocalStop))
        {
            return Err(cause.clone());
        }
        let link = peers.dialled.entry(peer).or_insert_with(|| {
            let link = Link::new(peer);
            self.io
                .spawn(link::drive(link.clone(), self.clone(), Connections::Dial));
            link
        });
        Ok(link.clone())
    }

    pub fn links(&self) -> Vec<Arc<Link>> {
        let peers = self.peers.lock();
        peers
            .dialled
            .values()
            .chain(peers.accepted.values().map(|(link, _)| link))
            .cloned()
            .collect()
    }

    pub fn linked_since(&self, peer: ProcId) -> Option<std::time::Instant> {
        let peers = self.peers.lock();
        let accepted = peers.accepted.get(&peer).map(|(link, _)| link);
        let links = peers.dialled.get(&peer).into_iter().chain(accepted);
        links.map(|link| link.opened).min()
    }

    pub async fn gone(self: &Arc<Self>, peer: ProcId) -> Cause {
        if self.fork_guard.is_forked() {
            return Cause::Forked;
        }
        if peer == self.id() {
            self.stopped.cancelled().await;
            return Cause::LocalStop;
        }
        match self.link_to(peer) {
            Ok(link) => link.ended().await,
            Err(cause) => cause,
        }
    }

    /// Declares `peer` dead, for good. The first cause stands.
    pub fn mark_dead(&self, peer: ProcId, cause: Cause) {
        let mut peers = self.peers.lock();
        if peers.dead.get(&peer).is_some() {
            return;
        }
        peers.dead.insert(peer, cause.clone());
        let (dialled, accepted) = (peers.dialled.remove(&peer), peers.accepted.remove(&peer));
        drop(peers);
        tracing::debug!(%peer, %cause, "a peer is gone");
        dialled
            .iter()
            .chain(accepted.as_ref().map(|(link, _)| link))
            .for_each(|link| link.end(&cause, self));
    }

    pub async fn flush(&self) {
        join_all(self.links().iter().map(|link| link.flushed())).await;
    }

    /// Waits, for the stop timeout at most, until `peer` holds all that was sent to it.
    pub async fn flush_to(&self, peer: ProcId) {
        let link = self.peers.lock().dialled.get(&peer).cloned();
        if let Some(link) = link {
            let _ = timeout(self.settings.stop_timeout, link.flushed()).await;
        }
    }

    /// Waits for the request to stop, and carries it out. Every step is bounded, so that it always ends.
    pub async fn stop_when_asked(self: Arc<Self>) {
        self.stopping.cancelled().await;
        let grace = self.settings.stop_timeout;
        let _ = timeout(grace, self.flush()).await;
        // Children go first, so that their last calls to this proc's actors are still answered.
        let children: Vec<Child> = self.children.lock().values().cloned().collect();
        children.iter().for_each(|child| child.dismiss.cancel());
        join_all(children.into_iter().map(Child::finished)).await;

        let deadline = Instant::now() + grace;
        let users: Vec<_> = self
            .mailboxes
            .all()
            .into_iter()
            .filter(|inbox| !inbox.id.name().starts_with('$'))
            .collect();
        users.iter().for_each(|inbox| inbox.drain());
        let _ = timeout_at(
            deadline,
            join_all(users.iter().map(|inbox| inbox.closed.cancelled())),
        )
        .await;
        self.mailboxes.close();
        let _ = timeout_at(deadline.max(Instant::now() + LAST_WORDS), self.flush()).await;

        self.peers.lock().closed = true;
        let links = self.links();
        let _ = timeout(LAST_WORDS, join_all(links.iter().map(|link| link.leave()))).await;
        links
            .iter()
            .for_each(|link| self.mark_dead(link.peer, Cause::LocalStop));
        // The port is free again by the time that anyone here learns of the stop.
        let listeners = std::mem::take(&mut *self.listening.lock());
        listeners.iter().for_each(JoinHandle::abort);
        join_all(listeners).await;
        // Plugins hold the proc, so the proc must let go of them.
        let plugins = (
            std::mem::take(&mut *self.services.lock()),
            std::mem::take(&mut *self.extensions.lock()),
        );
        self.stopped.cancel();
        drop(plugins);
    }
}

impl Router for Node {
    type Batch = Batch;

    fn credentials(&self) -> &Credentials {
        &self.settings.credentials
    }

    fn deliver(
        &self,
        batch: &mut Batch,
        link: &Arc<Link>,
        label: MailHeader<'_>,
        payload: Payload,
    ) {
        let (origin, cost) = (
            Origin::Remote {
                link: link.clone(),
                call: label.call,
            },
            link::cost(&payload),
        );
        let mail = Mail {
            route: 0,
            body: Body::Wire(payload),
            origin,
            cost,
            span: trace::span(&label, link.peer),
        };
        if batch.are_like(label.actor, label.message) {
            return batch.add(mail);
        }
        batch.deliver();
        match self.mailboxes.find(label.actor) {
            Ok(inbox) => batch.begin(inbox, label.message, mail),
            Err(fault) => {
                let origin = mail.origin;
                origin.return_credit(label.actor, cost);
                let actor = ActorId::new(self.id(), label.actor);
                origin.fail(
                    &actor,
                    label.message,
                    Failure::undelivered(fault),
                    &self.mailboxes.reports,
                );
            }
        }
    }

    fn cancel(&self, link: &Arc<Link>, actor: &str, call: u64) {
        if let Ok(inbox) = self.mailboxes.find(actor) {
            inbox.withdraw(Some(link), call);
        }
    }

    fn report(&self, error: SendError, count: u64) {
        self.mailboxes.reports.report(error, count);
    }

    async fn peer_lost(&self, peer: ProcId, mut cause: Cause) {
        let child = self.children.lock().get(&peer).cloned();
        if let (Some(child), Cause::Unreachable(_)) = (child, &cause) {
            cause = timeout(EXIT_STATUS_WAIT, child.clone().exited())
                .await
                .unwrap_or(cause);
            // The verdict is final, so a child that still runs only holds memory and a device.
            child.dismiss.cancel();
        }
        // After this proc's goodbye, peers turn it away; that says nothing about them.
        if self.peers.lock().closed {
            cause = Cause::LocalStop;
        }
        self.mark_dead(peer, cause);
    }
}

impl Acceptor for Node {
    fn credentials(&self) -> &Credentials {
        &self.settings.credentials
    }

    fn admit(&self, caller: ProcId, purpose: &Purpose) -> Result<(), Rejection> {
        match purpose {
            _ if self.peers.lock().dead.get(&caller).is_some() => Err(Rejection::Expelled),
            Purpose::Service(name) if !self.services.lock().contains_key(name) => {
                Err(Rejection::NoService(name.clone()))
            }
            _ => Ok(()),
        }
    }

    fn take_over(self: Arc<Self>, caller: PeerStream, purpose: Purpose) {
        match purpose {
            Purpose::Identify => {}
            Purpose::Service(name) => {
                let service = self.services.lock().get(&name).cloned();
                if let Some(service) = service {
                    service(caller.id, Connection::from_stream(caller.stream));
                }
            }
            Purpose::Link => {
                let mut peers = self.peers.lock();
                if peers.closed || peers.dead.get(&caller.id).is_some() {
                    return;
                }
                let (_, connections) = peers.accepted.entry(caller.id).or_insert_with(|| {
                    let (link, (connections, incoming)) = (Link::new(caller.id), mpsc::channel(2));
                    self.io.spawn(link::drive(
                        link.clone(),
                        self.clone(),
                        Connections::Accept(incoming),
                    ));
                    (link, connections)
                });
                // If there is no room, the connection closes and its proc dials again.
                let _ = connections.try_send(caller);
            }
        }
    }
}
