//! Hands each message that reaches a proc to the member that it is for.
//!
//! However many groups a proc is in, it has one [`Dispatcher`] and exports one [`Mailbox`] actor.
//! The actor and all ops run on the thread that the proc's plugins share, so none of them may
//! block, or compute for long without yielding.
//!
//! Every op holds its member, which holds the dispatcher, which holds the thread. So an op gets to
//! end even after the proc has stopped.

use std::sync::{
    Arc, Weak,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use actix::{Actor, Context, Handler};
use actix_mesh::{ActorId, Proc, ProcId, RemoteAddr, plugin::ProcExt, remote};
use actix_mesh_runtime::SharedThread;
use dashmap::{DashMap, DashSet};
use rustc_hash::FxBuildHasher;
use tokio::sync::oneshot;

use crate::{
    Error,
    idle_memory::IdleMemory,
    observe::Meters,
    wire::{Body, Flush, GroupKey, Handshake, MemberId, Origin, Packet},
};

/// The name under which every proc exports its mailbox.
const MAILBOX_NAME: &str = "$groups";

/// A member of a group, as far as the dispatcher knows it.
pub(crate) trait Endpoint: Send + Sync {
    fn deliver(&self, from: Origin, body: Body);

    /// True if it is forming the group `key`, and was waiting for this rank.
    fn accept_handshake(&self, key: &GroupKey, from: Origin) -> bool;

    /// Frees what it keeps for later ops.
    fn empty_pools(&self);
}

/// A member removes itself when it is dropped. So no reference into this map may be held while a
/// member is called or let go of.
type Members = DashMap<MemberId, Weak<dyn Endpoint>, FxBuildHasher>;

/// What all the groups of one proc share.
pub(crate) struct Dispatcher {
    pub thread: SharedThread,
    pub idle_memory: IdleMemory,
    pub meters: Meters,
    members: Arc<Members>,
    next_id: AtomicU64,
    /// The groups that this proc is in the midst of joining.
    joining: DashSet<GroupKey, FxBuildHasher>,
}

impl Dispatcher {
    /// The proc's dispatcher, which the first call starts.
    pub async fn of(proc: &Proc) -> Result<Arc<Self>, Error> {
        let thread = proc.shared_thread().map_err(Error::join)?;
        if let Some(dispatcher) = proc.extension::<Self>() {
            return Ok(dispatcher);
        }

        // The thread does the work. That takes callers who race one at a time, and a caller who
        // gives up can't leave it half done.
        let (reply, started) = oneshot::channel();
        let start = {
            let proc = proc.downgrade();
            let thread = thread.clone();
            move || {
                let _ = reply.send(Self::get_or_start(&proc, thread));
            }
        };
        thread.run(start).map_err(Error::join)?;

        match started.await {
            Ok(result) => result,
            Err(_) => Err(Error::join("starting its mailbox panicked")),
        }
    }

    /// This must run on `thread`.
    fn get_or_start(proc: &Proc, thread: SharedThread) -> Result<Arc<Self>, Error> {
        if let Some(dispatcher) = proc.extension::<Self>() {
            return Ok(dispatcher);
        }

        let members = Arc::<Members>::default();
        let mailbox = Mailbox {
            members: members.clone(),
        };
        proc.export(MAILBOX_NAME, mailbox.start())
            .map_err(Error::join)?;

        Ok(proc.insert_extension(Arc::new(Self {
            thread,
            idle_memory: IdleMemory::default(),
            meters: Meters::new(proc),
            members,
            next_id: AtomicU64::new(1),
            joining: DashSet::default(),
        })))
    }

    /// Fails while another join of this proc has the same key, since peers could not tell the two
    /// apart.
    pub fn begin_join(self: &Arc<Self>, key: &GroupKey) -> Result<JoinGuard, Error> {
        if !self.joining.insert(key.clone()) {
            return Err(Error::join(format!(
                "this proc is already joining {:?} with these procs; wait, or use another name",
                key.name
            )));
        }

        Ok(JoinGuard {
            dispatcher: self.clone(),
            key: key.clone(),
        })
    }

    /// An id that this proc has never used.
    pub fn new_id(&self) -> MemberId {
        self.next_id.fetch_add(1, Relaxed)
    }

    /// Delivers to `member` from now on.
    pub fn register(&self, id: MemberId, member: Weak<impl Endpoint + 'static>) {
        self.members.insert(id, member);
    }

    pub fn unregister(&self, id: MemberId) {
        self.members.remove(&id);
    }

    pub fn member(&self, id: MemberId) -> Option<Arc<dyn Endpoint>> {
        self.members.get(&id)?.upgrade()
    }
}

/// The sole right to join a group of one key on this proc, until it is dropped.
pub(crate) struct JoinGuard {
    dispatcher: Arc<Dispatcher>,
    key: GroupKey,
}

impl Drop for JoinGuard {
    fn drop(&mut self) {
        self.dispatcher.joining.remove(&self.key);
    }
}

/// The actor that receives for all the members on its proc.
pub(crate) struct Mailbox {
    members: Arc<Members>,
}

impl Mailbox {
    /// The address by which `proc` reaches the mailbox of `peer`.
    pub fn address(proc: &Proc, peer: ProcId) -> RemoteAddr<Self> {
        proc.addr(ActorId::new(peer, MAILBOX_NAME))
    }

    fn member(&self, id: MemberId) -> Option<Arc<dyn Endpoint>> {
        self.members.get(&id)?.upgrade()
    }
}

impl Actor for Mailbox {
    type Context = Context<Self>;
}

impl Handler<Packet> for Mailbox {
    type Result = ();

    fn handle(&mut self, packet: Packet, _: &mut Context<Self>) {
        if let Some(member) = self.member(packet.to) {
            member.deliver(packet.from, packet.body);
        }
    }
}

impl Handler<Handshake> for Mailbox {
    type Result = Option<MemberId>;

    /// Offers the handshake to each member, the oldest first, until one accepts it.
    fn handle(&mut self, handshake: Handshake, _: &mut Context<Self>) -> Option<MemberId> {
        let mut ids: Vec<_> = self.members.iter().map(|entry| *entry.key()).collect();
        ids.sort_unstable();

        ids.into_iter().find(|&id| {
            self.member(id)
                .is_some_and(|member| member.accept_handshake(&handshake.key, handshake.from))
        })
    }
}

impl Handler<Flush> for Mailbox {
    type Result = ();

    fn handle(&mut self, _: Flush, _: &mut Context<Self>) {}
}

remote!(Mailbox: Packet, Handshake, Flush);
