//! Addresses of actors in any proc.

use std::{
    fmt,
    hash::{Hash, Hasher},
    marker::PhantomData,
    sync::{Arc, OnceLock},
};

use actix::{Message, Recipient};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Accepts, RemoteActor, RemoteMessage, Request, current_node, envelope, request::Local};
use crate::{
    ActorId, Cause, Fault, SendError,
    codec::{Envelope, Form, Payload},
    error::Failure,
    link::{Body, Link, Mode, Outgoing, Pending},
    mail::{ActorType, LOOKUP, STOP, WATCH},
    node::Node,
    trace,
};

type Sent = Result<Option<Pending>, Failure>;

/// A mailbox, as seen from one proc.
pub(crate) struct Target {
    pub node: Arc<Node>,
    pub id: ActorId,
    /// The form that its proc reads.
    pub form: Form,
    link: OnceLock<Result<Arc<Link>, Cause>>,
}

impl Target {
    pub fn new(node: Arc<Node>, id: ActorId) -> Arc<Self> {
        Arc::new(Self {
            node,
            form: Form::towards(id.proc()),
            id,
            link: OnceLock::new(),
        })
    }

    pub fn is_local(&self) -> bool {
        self.id.proc() == self.node.id()
    }

    /// Sends `value` to a receiver of the type `A`.
    #[inline]
    pub(super) fn send<A: 'static, T: Serialize + Send + 'static>(
        &self,
        message: &'static str,
        envelope: Envelope,
        value: T,
        mode: Mode,
    ) -> Sent {
        let body = if self.is_local() {
            Body::Value(Box::new(Local::<A, T>(value, PhantomData)))
        } else {
            let payload = envelope.seal(self.form, &value);
            Body::Wire(payload.map_err(Failure::undelivered)?)
        };
        self.send_body(message, body, mode)
    }

    /// The form of the answer to a user's message. A one-way send ends with the mesh's own empty one.
    pub fn reply_form(&self, mode: Mode) -> Form {
        match mode {
            Mode::Call => self.form,
            Mode::Post | Mode::Try => Form::Compact,
        }
    }

    fn send_body(&self, message: &'static str, body: Body, mode: Mode) -> Sent {
        let ended = |cause| Failure::undelivered(Fault::Ended(cause));
        if self.node.fork_guard.is_forked() {
            return Err(ended(Cause::Forked));
        }
        match body {
            Body::Wire(payload) if !self.is_local() => {
                let link = self.link.get_or_init(|| self.node.link_to(self.id.proc()));
                let link = link.as_ref().map_err(|cause| ended(cause.clone()))?;
                link.send(
                    &self.id.name,
                    Outgoing {
                        message,
                        trace: trace::context(),
                        payload,
                        mode,
                    },
                )
            }
            body => self
                .node
                .mailboxes
                .find(self.id.name())
                .map_err(Failure::undelivered)?
                .push_local(message, body, mode),
        }
    }

    /// Sends what is serialized already, as a cast does.
    pub fn request<R>(
        self: &Arc<Self>,
        message: &'static str,
        payload: Result<Payload, Fault>,
        mode: Mode,
    ) -> Request<R> {
        let sent = payload
            .map_err(Failure::undelivered)
            .and_then(|payload| self.send_body(message, Body::Wire(payload), mode));
        Request::new(self, message, self.reply_form(mode), sent)
    }

    /// Sends one of the messages that every mailbox takes.
    fn ask<R>(self: &Arc<Self>, message: &'static str) -> Request<R> {
        let sent = self.send_body(message, Body::Wire(Payload::default()), Mode::Call);
        Request::new(self, message, Form::Compact, sent)
    }

    /// True if the message will never be handled.
    pub(super) fn withdraw(&self, ticket: u64) -> bool {
        if self.node.fork_guard.is_forked() {
            return false;
        }
        match self.link.get() {
            Some(link) => link
                .as_ref()
                .is_ok_and(|link| link.withdraw(self.id.name(), ticket)),
            None => self
                .node
                .mailboxes
                .find(self.id.name())
                .is_ok_and(|inbox| inbox.withdraw(None, ticket)),
        }
    }

    /// Fails unless the actor is there, and is an `A`.
    pub async fn check_type<A: RemoteActor>(self: &Arc<Self>) -> Result<(), SendError> {
        let found: ActorType = self.ask(LOOKUP).await?;
        let expected = ActorType::of::<A>(A::wire_name());
        let is_same = match self.form {
            Form::Compact => found == expected,
            Form::Described => found.name == expected.name,
        };
        if is_same {
            return Ok(());
        }
        let fault = Fault::wrong_actor(&found.name, Some(&expected.name));
        Err(SendError::new(
            self.id.clone(),
            LOOKUP,
            Failure::undelivered(fault),
        ))
    }

    /// Sends `message`, which is never answered, and waits for its failure to tell how the mailbox ended.
    fn end_of(
        self: &Arc<Self>,
        message: &'static str,
    ) -> impl Future<Output = Cause> + Send + use<> {
        let request = self.ask::<()>(message);
        async {
            match request.await.as_ref().map_err(SendError::fault) {
                Err(Fault::Ended(cause)) => cause.clone(),
                _ => Cause::Stopped,
            }
        }
    }

    pub(super) fn ended(self: &Arc<Self>) -> impl Future<Output = Cause> + Send + use<> {
        self.end_of(WATCH)
    }
}

/// Tells a watcher that an actor or a proc is gone.
#[derive(Debug, Clone, PartialEq, Message, Serialize, Deserialize)]
#[rtype(result = "()")]
#[non_exhaustive]
pub struct Ended {
    /// The proc.
    pub proc: crate::ProcId,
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
        (proc, actor): (crate::ProcId, Option<ActorId>),
        cause: impl Future<Output = Cause> + Send + 'static,
    ) {
        node.spawn(async move {
            watcher.do_send(Self {
                proc,
                actor,
                cause: cause.await,
            })
        });
    }
}

/// The address of an actor in any proc. It can be cloned, and sent in messages.
///
/// Messages from one proc to one actor are handled at most once, in the order of the calls that sent them, through
/// whichever address and method.
///
/// ```
/// # use actix::prelude::*;
/// # use actix_mesh::*;
/// # #[derive(Message, serde::Serialize, serde::Deserialize)] #[rtype(result = "usize")] struct Rank;
/// # struct Worker(usize);
/// # impl Actor for Worker { type Context = Context<Self>; }
/// # impl Handler<Rank> for Worker { type Result = usize; fn handle(&mut self, _: Rank, _: &mut Context<Self>) -> usize { self.0 } }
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

    /// The actor's proc and name.
    pub fn id(&self) -> &ActorId {
        &self.target.id
    }

    /// Sends a message now, and gives a future of its reply. If the actor is behind, the message waits for room.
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

    /// Sends a one-way message without waiting. It fails if the actor is far behind, or known to be gone.
    pub fn try_send<M: RemoteMessage>(&self, message: M) -> Result<(), SendError>
    where
        A: Accepts<M>,
    {
        let sent = self
            .target
            .send::<A, M>(A::MESSAGE, envelope::<A, M>(), message, Mode::Try);
        sent.map(drop)
            .map_err(|failure| SendError::new(self.id().clone(), A::MESSAGE, failure))
    }

    /// Like [`try_send`](Self::try_send), but any failure goes to [`Proc::undelivered`](crate::Proc::undelivered).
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
        self.target.ended()
    }

    /// Sends [`Ended`] to `watcher` when the actor or its proc is gone.
    pub fn watch(&self, watcher: Recipient<Ended>) {
        Ended::tell(
            &self.target.node,
            watcher,
            (self.id().proc(), Some(self.id().clone())),
            self.target.ended(),
        );
    }

    /// Stops the actor after this proc's earlier messages to it, and waits until it is gone. Async handlers that are
    /// running get the stop timeout to finish.
    pub fn stop(&self) -> impl Future<Output = Cause> + Send + use<A> {
        self.target.end_of(STOP)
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
        self.id().serialize(serializer)
    }
}

impl<'de, A> Deserialize<'de> for RemoteAddr<A> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::new(
            current_node()?,
            ActorId::deserialize(deserializer)?,
        ))
    }
}
