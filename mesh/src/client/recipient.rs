//! The address that takes one type of message, and follows its actor from one proc to the next.

use std::{any::type_name, fmt, marker::PhantomData, sync::Arc};

use actix::Recipient;
use futures_util::FutureExt;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::{
    lookup::Location,
    matching::is_counterpart,
    outbox::{Outbox, Sealed},
    request::RecipientRequest,
};
use crate::{
    Accepts, Error, ProcId, RemoteAddr, RemoteMessage, SendError,
    actor::{Destination, current_node, start_proxy},
    codec::seal_described,
    error::Failure,
    link::Mode,
    names::intern,
    node::Node,
};

/// Sends messages of the type `M` to an actor whose own type it doesn't know. It can be cloned, and
/// sent in messages.
///
/// It stands for whichever actor has a name at an address. If that actor's proc dies, restarts or
/// is declared dead, it connects again by itself, and messages wait for that. Only those that are
/// known not to have been delivered are sent again. So messages are handled at most once, and in
/// the order of the calls on all of this proc's recipients for that address and name.
///
/// ```
/// # use actix::prelude::*;
/// # use actix_mesh::{Proc, RemoteRecipient, remote};
/// #[derive(Message, serde::Serialize, serde::Deserialize)]
/// #[rtype(result = "String")]
/// struct Greet(String);
/// # struct Greeter;
/// # impl Actor for Greeter { type Context = Context<Self>; }
/// # impl Handler<Greet> for Greeter {
/// #     type Result = String;
/// #     fn handle(&mut self, Greet(name): Greet, _: &mut Context<Self>) -> String {
/// #         format!("hello, {name}")
/// #     }
/// # }
/// # remote!(Greeter: Greet);
///
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let server = Proc::builder().secret("shared").start().await?;
/// # server.export("greeter", Greeter.start())?;
/// # let address = server.id().address();
/// let client = Proc::builder().secret("shared").start().await?;
/// let greeter: RemoteRecipient<Greet> = client.recipient(address, "greeter").await?;
/// assert_eq!(greeter.send(Greet("mesh".into())).await?, "hello, mesh");
/// # Ok(()) }
/// ```
pub struct RemoteRecipient<M> {
    outbox: Arc<Outbox>,
    /// The wire names of the actor's type and of the message, which every receiver checks.
    actor_type: Arc<str>,
    message: &'static str,
    message_type: PhantomData<fn(M)>,
}

impl<M> RemoteRecipient<M> {
    pub(super) fn new(
        node: &Arc<Node>,
        location: Location,
        last_seen: ProcId,
        actor_type: &str,
        message: &str,
    ) -> Self {
        Self {
            outbox: Outbox::of(node, location, last_seen),
            actor_type: actor_type.into(),
            message: intern(message),
            message_type: PhantomData,
        }
    }

    /// Its `host:port`. A host's name is resolved anew for each connection.
    pub fn address(&self) -> &str {
        &self.outbox.location.address
    }

    /// The name that the actor is exported under.
    pub fn actor_name(&self) -> &str {
        &self.outbox.location.actor
    }

    /// The name that the actor's `remote!` has for the message.
    pub fn message_name(&self) -> &str {
        self.message
    }
}

impl<M: RemoteMessage> RemoteRecipient<M> {
    /// Sends a message now, or as soon as the actor is back, and gives a future of its reply.
    pub fn send(&self, message: M) -> RecipientRequest<M::Result> {
        self.request(&message, Mode::Call)
    }

    /// Likewise for a one-way message. The future ends once the actor is there, as far as this proc
    /// knows, and has room. A later failure goes to
    /// [`Proc::undelivered`](crate::Proc::undelivered).
    pub fn post(&self, message: M) -> RecipientRequest<()> {
        self.request(&message, Mode::Post)
    }

    /// Sends a one-way message without waiting. It is held for 30 s if the actor is gone. Any
    /// failure goes to [`Proc::undelivered`](crate::Proc::undelivered).
    pub fn do_send(&self, message: M) {
        let node = &self.outbox.node;
        let reports = node.mailboxes.reports.clone();
        let report = move |outcome: Result<(), SendError>| {
            if let Err(error) = outcome {
                reports.report(error, 1);
            }
        };

        let mut request = self.request(&message, Mode::Try);
        match (&mut request).now_or_never() {
            Some(outcome) => report(outcome),
            None => drop(node.io.spawn(request.map(report))),
        }
    }

    /// A plain actix [`Recipient`], for code that knows nothing of the mesh.
    ///
    /// Its calls fail with `MailboxError::Closed`, and the real cause is logged. It stays open when
    /// the actor is gone. Its messages keep their order among themselves only.
    pub fn recipient(&self) -> Result<Recipient<M>, Error> {
        start_proxy(&self.outbox.node, self.clone())
    }

    fn request<R>(&self, message: &M, mode: Mode) -> RecipientRequest<R> {
        let sent = match seal_described(&self.actor_type, message) {
            Ok(payload) => self.outbox.send(Sealed {
                name: self.message,
                payload,
                mode,
            }),
            Err(fault) => Err(Failure::undelivered(fault)),
        };
        RecipientRequest::new(self.outbox.clone(), self.message, mode, sent)
    }
}

impl<M: RemoteMessage> Destination<M> for RemoteRecipient<M> {
    const MAY_COME_BACK: bool = true;
    type Request = RecipientRequest<M::Result>;

    fn call(&self, message: M) -> Self::Request {
        self.send(message)
    }

    fn tell(&self, message: M) {
        self.do_send(message);
    }
}

impl<A> RemoteAddr<A> {
    /// A recipient for whichever `A` has this actor's name at its proc's address, now or later.
    /// Those who get it in a message need only the type `M`.
    pub fn remote_recipient<M: RemoteMessage>(&self) -> RemoteRecipient<M>
    where
        A: Accepts<M>,
    {
        let proc = self.id().proc();
        let location = Location {
            address: proc.address().to_string(),
            actor: self.id().name().to_owned(),
        };
        RemoteRecipient::new(
            &self.target.node,
            location,
            proc,
            A::wire_name(),
            A::MESSAGE,
        )
    }
}

impl<M> Clone for RemoteRecipient<M> {
    fn clone(&self) -> Self {
        Self {
            outbox: self.outbox.clone(),
            actor_type: self.actor_type.clone(),
            message: self.message,
            message_type: PhantomData,
        }
    }
}

impl<M> fmt::Debug for RemoteRecipient<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Location { address, actor } = &self.outbox.location;
        write!(
            f,
            "RemoteRecipient({} to {actor:?} at {address})",
            self.message
        )
    }
}

/// A recipient in a message.
#[derive(Serialize, Deserialize)]
#[serde(rename = "RemoteRecipient")]
struct Serialized {
    address: String,
    actor: String,
    last_seen: ProcId,
    actor_type: String,
    message: String,
    /// The sender's `M`, so that the receiver can't take the recipient for one of another message.
    rust_type: String,
}

impl<M> Serialize for RemoteRecipient<M> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let serialized = Serialized {
            address: self.address().to_owned(),
            actor: self.actor_name().to_owned(),
            last_seen: self.outbox.actor().proc(),
            actor_type: self.actor_type.to_string(),
            message: self.message.to_owned(),
            rust_type: type_name::<M>().to_owned(),
        };
        serialized.serialize(serializer)
    }
}

impl<'de, M> Deserialize<'de> for RemoteRecipient<M> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let node = current_node()?;
        let sent = Serialized::deserialize(deserializer)?;

        let ours = type_name::<M>();
        if !is_counterpart(ours, &sent.rust_type, &sent.message) {
            return Err(de::Error::custom(format_args!(
                "a recipient of {} was sent, and the reader has one of {ours}",
                sent.rust_type
            )));
        }

        let location = Location {
            address: sent.address,
            actor: sent.actor,
        };
        Ok(Self::new(
            &node,
            location,
            sent.last_seen,
            &sent.actor_type,
            &sent.message,
        ))
    }
}
