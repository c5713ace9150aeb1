//! The state of one proc, and how its listeners and links reach that.

use std::{
    panic::resume_unwind,
    sync::{
        Arc, Once,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use actix_mesh_runtime::{ForkGuard, Forked, SharedThread};
use dashmap::DashMap;
use parking_lot::Mutex;
use socket2::SockAddr;
use tokio::{runtime, sync::oneshot, task::JoinHandle, time::timeout};
use tokio_util::sync::CancellationToken;

use super::{
    child::Child,
    peers::{Links, Peers},
    roster::{Coordinates, Roster},
    tables::PluginTables,
    thread::LazyThread,
};
use crate::{
    ActorId, Cause, Error, ProcId, Rejection, SendError,
    codec::Payload,
    error::Failure,
    link::{self, Body, Connections, Link, MailHeader, Router},
    mail::{Batch, Mail, Mailboxes, Origin},
    net::{Acceptor, Connection, Credentials, Listener, PeerStream, Purpose, Terms, local_address},
    trace,
};

/// A child's sockets close a moment before its exit status can be had.
const EXIT_STATUS_WAIT: Duration = Duration::from_millis(700);

/// Facts about a proc that are settled when it starts.
pub(crate) struct NodeSettings {
    pub credentials: Credentials,
    pub server: Option<String>,
    pub stop_timeout: Duration,
    /// The GPU that is this proc's.
    pub device: Option<u32>,
    pub launcher_pid: u32,
    /// Its place in its mesh, if another proc spawned it.
    pub spawned_at: Option<Coordinates>,
}

/// One proc.
///
/// A forked child has a copy of this, with none of its threads and with its locks in any state. So
/// whatever would lock or wait there calls [`Self::check_not_forked`] first.
pub(crate) struct Node {
    pub settings: NodeSettings,
    fork_guard: ForkGuard,
    pub started: Instant,
    /// The I/O thread's runtime.
    pub io: runtime::Handle,

    pub mailboxes: Mailboxes,
    pub(super) peers: Mutex<Peers>,
    /// It rises under the lock of `peers`, so whoever knows of a verdict sees it counted.
    verdict_count: AtomicU64,
    /// The listeners' tasks.
    pub(super) listeners: Mutex<Vec<JoinHandle<()>>>,
    unix_listener: Once,

    pub children: DashMap<ProcId, Child>,
    /// Held while a child is being spawned.
    pub spawning: tokio::sync::Mutex<()>,
    pub roster: Mutex<Roster>,

    pub plugins: PluginTables,
    pub(super) plugin_thread: LazyThread,
    pub(super) proxy_thread: LazyThread,

    /// Cancelling it asks the proc to stop.
    pub stopping: CancellationToken,
    /// Cancelled once it has.
    pub stopped: CancellationToken,
    /// The I/O thread outlives the stop, until this is dropped, because deadlines use its timers.
    _io_thread: oneshot::Sender<()>,
}

impl Node {
    /// Must run on the I/O thread.
    pub fn new(settings: NodeSettings, io_thread: oneshot::Sender<()>) -> Arc<Self> {
        Arc::new(Self {
            mailboxes: Mailboxes::new(settings.credentials.id()),
            settings,
            fork_guard: ForkGuard::new(),
            started: Instant::now(),
            io: runtime::Handle::current(),
            peers: Mutex::default(),
            verdict_count: AtomicU64::new(0),
            listeners: Mutex::default(),
            unix_listener: Once::new(),
            children: DashMap::new(),
            spawning: tokio::sync::Mutex::default(),
            roster: Mutex::default(),
            plugins: PluginTables::default(),
            plugin_thread: LazyThread::new("mesh-plugins"),
            proxy_thread: LazyThread::new("mesh-proxies"),
            stopping: CancellationToken::new(),
            stopped: CancellationToken::new(),
            _io_thread: io_thread,
        })
    }

    #[inline]
    pub fn id(&self) -> ProcId {
        self.settings.credentials.id()
    }

    #[inline]
    pub fn check_not_forked(&self) -> Result<(), Forked> {
        self.fork_guard.check()
    }

    /// Fails if the proc can't take on anything new.
    pub fn check_running(&self) -> Result<(), Error> {
        self.check_not_forked()?;

        if self.stopping.is_cancelled() {
            return Err(Error::NotRunning(Cause::LocalStop));
        }
        Ok(())
    }

    /// Asks the proc to stop. In a fork it does nothing, since the proc is the parent's.
    pub fn request_stop(&self) {
        if self.check_not_forked().is_ok() {
            self.stopping.cancel();
        }
    }

    /// The thread that the proc's plugins share.
    pub fn plugin_thread(&self) -> Result<SharedThread, Error> {
        self.check_not_forked()?;
        self.plugin_thread.get()
    }

    /// The thread of the proxies behind actix `Recipient`s. They serialize users' messages, which
    /// may take long, so they are kept apart from the plugins.
    pub fn proxy_thread(&self) -> Result<SharedThread, Error> {
        self.check_not_forked()?;
        self.proxy_thread.get()
    }

    /// Runs `task` on the I/O thread, until the proc has stopped.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        let task = self.stopped.clone().run_until_cancelled_owned(task);
        self.io.spawn(task);
    }

    /// Runs `task` on the I/O thread, to its end, for a caller on any executor.
    pub async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        task: impl Future<Output = T> + Send + 'static,
    ) -> T {
        let node = self.clone();
        let task = self.io.spawn(async move {
            let _keeps_io_thread = node;
            task.await
        });

        match task.await {
            Ok(output) => output,
            Err(error) => resume_unwind(error.into_panic()),
        }
    }

    /// Accepts connections until the proc stops.
    pub fn listen(self: &Arc<Self>, listener: Listener) {
        let task = self.io.spawn(listener.serve(self.clone()));
        self.listeners.lock().push(task);
    }

    /// Accepts connections at one more address. Any thread may call this.
    pub fn listen_on(self: &Arc<Self>, address: &SockAddr) -> std::io::Result<()> {
        let _io = self.io.enter();
        self.listen(Listener::bind(address)?);
        Ok(())
    }

    /// Opens the proc's Unix socket, unless that has been done. Only plugins' streams use it.
    pub fn listen_on_unix_socket(self: &Arc<Self>) {
        self.unix_listener.call_once(|| {
            let opened = local_address(self.id()).and_then(|address| self.listen_on(&address));
            if let Err(error) = opened {
                tracing::warn!(%error, "no Unix socket: procs on this host will count as remote");
            }
        });
    }

    /// The link that carries this proc's messages to `peer`. It is dialled on first use.
    pub fn link_to(self: &Arc<Self>, peer: ProcId) -> Result<Arc<Link>, Cause> {
        let drive = |link, connections| self.drive(link, connections);

        let mut peers = self.peers.lock();
        let link = peers.dial(peer, drive)?;
        let own_floor = peers.own_floor_at(peer);
        drop(peers);

        self.settings.credentials.rise_to(own_floor);
        Ok(link)
    }

    fn drive(self: &Arc<Self>, link: Arc<Link>, connections: Connections) {
        self.io.spawn(link::drive(link, self.clone(), connections));
    }

    pub fn links(&self) -> Vec<Arc<Link>> {
        self.peers.lock().links().cloned().collect()
    }

    /// One of the links with `peer`, if there is any.
    pub fn any_link_with(&self, peer: ProcId) -> Option<Arc<Link>> {
        self.peers.lock().links_with(peer).next().cloned()
    }

    pub fn linked_since(&self, peer: ProcId) -> Option<Instant> {
        let peers = self.peers.lock();
        peers.links_with(peer).map(|link| link.opened).min()
    }

    /// Waits, for the stop timeout at most, until `peer` holds all that was sent to it.
    pub async fn flush_to(&self, peer: ProcId) {
        let link = self.peers.lock().dialled(peer).cloned();
        if let Some(link) = link {
            let _ = timeout(self.settings.stop_timeout, link.flushed()).await;
        }
    }

    /// Waits until `peer` is gone, which for this proc itself means that it has stopped.
    pub async fn gone(self: &Arc<Self>, peer: ProcId) -> Cause {
        if let Err(forked) = self.check_not_forked() {
            return forked.into();
        }

        if peer.is_same_proc(self.id()) {
            self.stopped.cancelled().await;
            return Cause::LocalStop;
        }

        match self.link_to(peer) {
            Ok(link) => link.ended().await,
            Err(cause) => cause,
        }
    }

    /// This proc's rank under a launcher, and its coordinates there or where it was spawned.
    pub fn place(&self) -> (Option<usize>, Coordinates) {
        let roster = self.roster.lock();
        match roster.rank_of(self.id()) {
            Some(rank) => (Some(rank), roster.coordinates_of(rank)),
            None => (None, self.settings.spawned_at.clone().unwrap_or_default()),
        }
    }

    pub fn terms_with(&self, peer: ProcId) -> Terms {
        self.peers.lock().terms_with(peer)
    }

    /// Takes a new incarnation, if the latest is dead to `peer`.
    pub fn rise_for(&self, peer: ProcId) {
        let own_floor = self.peers.lock().own_floor_at(peer);
        self.settings.credentials.rise_to(own_floor);
    }

    pub fn cause_of_death(&self, peer: ProcId) -> Option<Cause> {
        self.peers.lock().cause_of_death(peer).cloned()
    }

    #[inline]
    pub fn verdict_count(&self) -> u64 {
        self.verdict_count.load(Relaxed)
    }

    /// Runs `judge`, which gives a peer's links if it has come to a verdict on that peer.
    fn count_verdict(&self, judge: impl FnOnce(&mut Peers) -> Option<Links>) -> Option<Links> {
        let mut peers = self.peers.lock();
        let links = judge(&mut peers)?;
        self.verdict_count.fetch_add(1, Relaxed);
        Some(links)
    }

    /// Has the next verdict on `peer` cover this id of it. A fork may take no lock, and needs none.
    pub fn note_incarnation(&self, peer: ProcId) {
        if self.check_not_forked().is_ok() && !peer.is_same_proc(self.id()) {
            self.peers.lock().note_generation(peer);
        }
    }

    /// Declares this incarnation of `peer` dead, for good. The first cause stands.
    pub fn mark_dead(&self, peer: ProcId, cause: Cause) {
        let links = self.count_verdict(|peers| peers.mark_dead(peer, self.id(), cause.clone()));
        if let Some(links) = links {
            self.log_end(peer, &links, &cause);
            self.end_links(peer, &links, &cause);
        }
    }

    /// Follows a peer that has these terms. If its epoch is ahead, it has declared this proc dead.
    pub fn catch_up(&self, peer: ProcId, theirs: Terms) {
        let cause = Cause::Rejected(Rejection::Expelled);
        let links = self.count_verdict(|peers| peers.catch_up(peer, theirs, cause.clone()));

        // Whoever hears of the links' end finds the new id.
        self.settings.credentials.rise_to(theirs.floor);
        if let Some(links) = links {
            self.end_links(peer, &links, &cause);
        }
    }

    fn end_links(&self, peer: ProcId, links: &Links, cause: &Cause) {
        tracing::trace!(%peer, %cause, "a peer is gone");
        for link in links.iter() {
            link.end(cause, |error, count| self.report(error, count));
        }
    }

    /// The process of `proc`, if this proc spawned it and it still runs.
    pub fn child(&self, proc: ProcId) -> Option<Child> {
        self.children.get(&proc.first()).map(|child| child.clone())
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
        header: MailHeader<'_>,
        payload: Payload,
    ) {
        let mail = Mail {
            route: 0,
            cost: link::cost(&payload),
            body: Body::Wire(payload),
            origin: Origin::Remote {
                link: link.clone(),
                call: header.call,
            },
            span: trace::span(&header, link.peer),
        };

        if batch.takes(header.actor, header.message) {
            batch.add(mail);
            return;
        }

        // What came before this message must be delivered before it.
        batch.deliver();
        match self.mailboxes.find(header.actor) {
            Ok(inbox) => batch.begin(inbox, header.message, mail),
            Err(fault) => {
                mail.origin.return_credit(header.actor, mail.cost);

                let actor = ActorId::new(self.id(), header.actor);
                let failure = Failure::undelivered(fault);
                let reports = &self.mailboxes.reports;
                mail.origin.fail(&actor, header.message, failure, reports);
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

    fn expelled_by(&self, peer: ProcId, terms: Terms) {
        // After this proc's goodbye, peers turn it away; that says nothing about them.
        if !self.peers.lock().is_closed {
            self.catch_up(peer, terms);
        }
    }

    async fn peer_lost(&self, peer: ProcId, mut cause: Cause) {
        if matches!(cause, Cause::Unreachable(_))
            && let Some(child) = self.child(peer)
        {
            // A child's exit status says more than its silence does.
            if let Ok(exit) = timeout(EXIT_STATUS_WAIT, child.clone().exited()).await {
                cause = exit;
            }

            // The verdict is final, so a child that still runs only holds memory and a device.
            child.stop.cancel();
        }

        // A child on another host may have said goodbye only because that host is leaving.
        if cause == Cause::ShutDown
            && let Some(child) = self.child(peer)
            && !child.is_local
            && !child.stop.is_cancelled()
            && let Ok(exit @ Cause::Unreachable(_)) =
                timeout(EXIT_STATUS_WAIT, child.exited()).await
        {
            cause = exit;
        }

        // After this proc's goodbye, peers turn it away; that says nothing about them.
        if self.peers.lock().is_closed {
            cause = Cause::LocalStop;
        }
        self.mark_dead(peer, cause);
    }
}

impl Acceptor for Node {
    fn credentials(&self) -> &Credentials {
        &self.settings.credentials
    }

    fn admit(
        &self,
        peer: ProcId,
        theirs: Option<Terms>,
        purpose: &Purpose,
    ) -> Option<Result<Terms, Rejection>> {
        // A proc that leaves ends all its epochs, which a live peer would take for its expulsion.
        if self.peers.lock().is_closed {
            return None;
        }

        if let Purpose::Service(name) = purpose
            && !self.plugins.has_service(name)
        {
            return Some(Err(Rejection::NoService(name.clone())));
        }

        self.catch_up(peer, theirs.unwrap_or_default());

        let ours = self.terms_with(peer);
        if theirs.is_some_and(|theirs| theirs.epoch == ours.epoch) {
            self.note_incarnation(peer.at_least(ours.floor));
            self.rise_for(peer);
        }
        Some(Ok(ours))
    }

    fn take_over(self: Arc<Self>, peer: PeerStream, purpose: Purpose) {
        match purpose {
            Purpose::Identify => {}
            Purpose::Link => {
                let drive = |link, connections| self.drive(link, connections);
                self.peers.lock().accept(peer, drive);
            }
            Purpose::Service(name) => {
                if let Some(service) = self.plugins.service(&name) {
                    service(peer.id, Connection::from_stream(peer.stream));
                }
            }
        }
    }
}
