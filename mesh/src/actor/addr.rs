//! Addresses of actors in any proc.

use std::{
    fmt,
    hash::{Hash, Hasher},
    marker::PhantomData,
    sync::Arc,
};

use actix::{Message, Recipient};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{
    binding::current_node,
    remote::{Accepts, RemoteActor, RemoteMessage, envelope},
    request::{Request, await_end},
    target::Target,
};
use crate::{
    ActorId, Cause, Fault, ProcId, SendError,
    codec::Form,
    error::Failure,
    link::Mode,
    mail::{ActorType, LOOKUP, STOP, WATCH},
    node::Node,
};

/// Tells a watcher that an actor or a proc is gone.
#[derive(Debug, Clone, PartialEq, Message, Serialize, Deserialize)]
#[rtype(result = "()")]
#[non_exhaustive]
pub struct Ended {
    /// The proc.
    pub proc: ProcId,
    /// The actor, if an actor was watched rather than a proc.
    pub actor: Option<ActorId>,
    /// How it ended.
    pub cause: Cause,
}

impl Ended {
    /// Sends the news to `watcher` once there is any.
    pub(crate) fn tell(
        node: &Node,
        watcher: Recipient<Self>,
        proc: ProcId,
        actor: Option<ActorId>,
        cause: impl Future<Output = Cause> + Send + 'static,
    ) {
        node.spawn(async move {
            let cause = cause.await;
            watcher.do_send(Self { proc, actor, cause });
        });
    }
}

/// The address of an actor in any proc. It can be cloned, and sent in messages.
///
/// Messages from one proc to one actor are handled at most once, in the order of the calls that
/// sent them, through whichever address and method.
///
/// ```
/// # use actix::prelude::*;
/// # use actix_mesh::*;
/// # #[derive(Message, serde::Serialize, serde::Deserialize)]
/// # #[rtype(result = "usize")]
/// # struct Rank;
/// # struct Worker(usize);
/// # impl Actor for Worker { type Context = Context<Self>; }
/// # impl Handler<Rank> for Worker {
/// #     type Result = usize;
/// #     fn handle(&mut self, _: Rank, _: &mut Context<Self>) -> usize {
/// #         self.0
/// #     }
/// # }
/// # remote!(Worker: Rank);
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = Proc::builder().start().await?;
/// let worker: RemoteAddr<Worker> = proc.export("worker", Worker(7).start())?;
/// assert_eq!(worker.send(Rank).await?, 7);
/// assert_eq!(worker.stop().await, Cause::Stopped);
/// assert!(worker.send(Rank).await.unwrap_err().is_undelivered());
/// # Ok(()) }
/// ```
pub struct RemoteAddr<A> {
    pub(crate) target: Arc<Target>,
    actor: PhantomData<fn() -> A>,
}

impl<A> RemoteAddr<A> {
    pub(crate) fn new(node: Arc<Node>, id: ActorId) -> Self {
        Self {
            target: Target::new(node, id),
            actor: PhantomData,
        }
    }

    /// Fails unless the actor is there, and is an `A`.
    pub(crate) async fn check_type(&self) -> Result<(), SendError>
    where
        A: RemoteActor,
    {
        let found: ActorType = Request::send_built_in(&self.target, LOOKUP).await?;
        let expected = ActorType::of::<A>(A::wire_name());

        // Another build can be compared only by the type's name.
        let is_same = match self.target.form {
            Form::Compact => found == expected,
            Form::Described => found.name == expected.name,
        };
        if is_same {
            return Ok(());
        }

        let fault = Fault::wrong_actor(&found.name, Some(&expected.name));
        Err(SendError::new(
            self.id().clone(),
            LOOKUP,
            Failure::undelivered(fault),
        ))
    }

    /// The actor's proc and name.
    pub fn id(&self) -> &ActorId {
        &self.target.id
    }

    /// Sends a message now, and gives a future of its reply. If the actor is behind, the message
    /// waits for room.
    pub fn send<M: RemoteMessage>(&self, message: M) -> Request<M::Result>
    where
        A: Accepts<M>,
    {
        self.request(message, Mode::Call)
    }

    /// Sends a one-way message now, and gives a future that ends once there is room for it.
    pub fn post<M: RemoteMessage>(&self, message: M) -> Request<()>
    where
        A: Accepts<M>,
    {
        self.request(message, Mode::Post)
    }

    #[inline]
    fn request<M: RemoteMessage, R>(&self, message: M, mode: Mode) -> Request<R>
    where
        A: Accepts<M>,
    {
        let target = &self.target;
        let sent = target.send::<A, M>(A::MESSAGE, envelope::<A, M>(), message, mode);
        Request::new(target, A::MESSAGE, target.reply_form(mode), sent)
    }

    /// Sends a one-way message without waiting. It fails if the actor is far behind, or known to be
    /// gone.
    pub fn try_send<M: RemoteMessage>(&self, message: M) -> Result<(), SendError>
    where
        A: Accepts<M>,
    {
        let target = &self.target;
        match target.send::<A, M>(A::MESSAGE, envelope::<A, M>(), message, Mode::Try) {
            Ok(_) => Ok(()),
            Err(failure) => Err(SendError::new(self.id().clone(), A::MESSAGE, failure)),
        }
    }

    /// Like [`try_send`](Self::try_send), but any failure goes to
    /// [`Proc::undelivered`](crate::Proc::undelivered).
    pub fn do_send<M: RemoteMessage>(&self, message: M)
    where
        A: Accepts<M>,
    {
        if let Err(error) = self.try_send(message) {
            self.target.node.mailboxes.reports.report(error, 1);
        }
    }

    /// Waits until the actor or its proc is gone. An actor that never existed counts as stopped.
    pub fn ended(&self) -> impl Future<Output = Cause> + Send + use<A> {
        await_end(&self.target, WATCH)
    }

    /// Sends [`Ended`] to `watcher` when the actor or its proc is gone.
    pub fn watch(&self, watcher: Recipient<Ended>) {
        let proc = self.id().proc();
        let actor = Some(self.id().clone());
        let ended = await_end(&self.target, WATCH);
        Ended::tell(&self.target.node, watcher, proc, actor, ended);
    }

    /// Stops the actor after this proc's earlier messages to it, and waits until it is gone. Async
    /// handlers that are running get the stop timeout to finish.
    pub fn stop(&self) -> impl Future<Output = Cause> + Send + use<A> {
        await_end(&self.target, STOP)
    }
}

impl<A> Clone for RemoteAddr<A> {
    fn clone(&self) -> Self {
        Self {
            target: self.target.clone(),
            actor: PhantomData,
        }
    }
}

impl<A> PartialEq for RemoteAddr<A> {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl<A> Eq for RemoteAddr<A> {}

impl<A> Hash for RemoteAddr<A> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl<A> fmt::Debug for RemoteAddr<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemoteAddr({})", self.id())
    }
}

impl<A> Serialize for RemoteAddr<A> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // The proc may have a new incarnation since this address of its own actor was made.
        if self.target.is_local() {
            let mut id = self.id().clone();
            id.proc = self.target.node.id();
            return id.serialize(serializer);
        }
        self.id().serialize(serializer)
    }
}

impl<'de, A> Deserialize<'de> for RemoteAddr<A> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let node = current_node()?;
        let id = ActorId::deserialize(deserializer)?;
        Ok(Self::new(node, id))
    }
}
