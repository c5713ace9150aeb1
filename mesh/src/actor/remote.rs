//! How an actor declares which messages it takes from other procs.

use std::{any::type_name, sync::Arc};

use actix::{Actor, Addr, Context, Handler, Message};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    dispatch::dispatch,
    pump::{Attach, Dispatch, OnEnd, Ownership, Pump},
};
use crate::{
    Error,
    codec::Envelope,
    mail::{ActorType, Inbox, Interface, RustTypes},
    node::Node,
};

/// A message that can cross procs: it and its result are serde types.
pub trait RemoteMessage:
    Message<Result: Serialize + DeserializeOwned + Send> + Serialize + DeserializeOwned + Send + 'static
{
}

impl<M> RemoteMessage for M where
    M: Message<Result: Serialize + DeserializeOwned + Send>
        + Serialize
        + DeserializeOwned
        + Send
        + 'static
{
}

/// An actor that other procs can reach. Implement it only with [`remote!`](crate::remote).
#[diagnostic::on_unimplemented(
    note = "declare its messages: `remote!({Self}: FirstMessage, SecondMessage);`"
)]
pub trait RemoteActor: Actor<Context = Context<Self>> + Handler<Attach<Self>> {
    /// For `remote!` alone: the name by which other builds know the actor's type.
    #[doc(hidden)]
    fn wire_name() -> &'static str;

    /// For `remote!` alone: the messages that it lists.
    #[doc(hidden)]
    fn routes() -> Routes<Self>;
}

/// Says that an actor takes `M` from other procs. Implement it only with
/// [`remote!`](crate::remote).
#[diagnostic::on_unimplemented(note = "add `{M}` to `remote!({Self}: ...)`")]
pub trait Accepts<M: RemoteMessage>: RemoteActor + Handler<M> {
    /// For `remote!` alone: the message's name on the wire.
    #[doc(hidden)]
    const MESSAGE: &'static str;
}

/// What an `M` for an `A` is sealed in.
pub(crate) fn envelope<A: Accepts<M>, M: RemoteMessage>() -> Envelope {
    Envelope::message::<A, M>(A::wire_name)
}

/// An actor's messages and their handlers, in the order in which `remote!` lists them.
pub struct Routes<A: RemoteActor> {
    names: Vec<&'static str>,
    rust_types: Vec<&'static str>,
    handlers: Vec<Dispatch<A>>,
}

impl<A: RemoteActor> Default for Routes<A> {
    fn default() -> Self {
        Self {
            names: Vec::new(),
            rust_types: Vec::new(),
            handlers: Vec::new(),
        }
    }
}

impl<A: RemoteActor> Routes<A> {
    /// Adds the route for `M`.
    pub fn with<M: RemoteMessage>(mut self) -> Self
    where
        A: Accepts<M>,
    {
        self.names.push(<A as Accepts<M>>::MESSAGE);
        self.rust_types.push(type_name::<M>());
        self.handlers.push(|actor, ctx, mail, inbox| {
            dispatch::<A, M>(actor, ctx, mail, inbox, envelope::<A, M>())
        });
        self
    }
}

/// Opens a mailbox for an `A`. Its mail waits until an actor is [attached](attach).
pub(super) fn open_mailbox<A: RemoteActor>(node: &Node, name: &str) -> Result<Arc<Inbox>, Error> {
    let routes = A::routes();
    let interface = Interface {
        actor: ActorType::of::<A>(A::wire_name()),
        rust_types: RustTypes {
            actor: type_name::<A>(),
            messages: routes.rust_types,
        },
        messages: routes.names,
    };
    node.mailboxes.open(name, interface)
}

/// Feeds the mailbox to a running actor, and calls `on_end` once that has ended.
pub(super) fn attach<A: RemoteActor>(
    node: &Arc<Node>,
    inbox: &Arc<Inbox>,
    actor: Addr<A>,
    ownership: Ownership,
    on_end: OnEnd,
) {
    let handlers = A::routes().handlers;
    Pump::attach(node, inbox, &actor.recipient(), handlers, ownership, on_end);
}

/// Gives a running actor a mailbox, which ends when the actor does.
pub(crate) fn export<A: RemoteActor>(
    node: &Arc<Node>,
    name: &str,
    actor: Addr<A>,
    ownership: Ownership,
) -> Result<(), Error> {
    let inbox = open_mailbox::<A>(node, name)?;

    let to_end = inbox.clone();
    let on_end = Box::new(move |cause| to_end.end(cause));
    attach(node, &inbox, actor, ownership, on_end);
    Ok(())
}

/// Lists the messages that an actor takes from other procs.
///
/// Other builds know a message by its type as written here, and the actor by its type's path within
/// its crate, such as `train::Worker`. To keep a name when a type is renamed or moved, give it:
/// `remote!(Counter as "Tally": Add as "Increment")`.
///
/// ```
/// # use actix::prelude::*;
/// # #[derive(Message, serde::Serialize, serde::Deserialize)]
/// # #[rtype(result = "u32")]
/// # struct Add(u32);
/// struct Counter(u32);
/// # impl Actor for Counter { type Context = Context<Self>; }
/// impl Handler<Add> for Counter {
///     type Result = u32;
///     fn handle(&mut self, Add(n): Add, _: &mut Context<Self>) -> u32 {
///         self.0 += n;
///         self.0
///     }
/// }
/// actix_mesh::remote!(Counter: Add);
/// ```
///
/// A message with no `Handler` doesn't compile:
///
/// ```compile_fail,E0277
/// # use actix::prelude::*;
/// # #[derive(Message, serde::Serialize, serde::Deserialize)]
/// # #[rtype(result = "u32")]
/// # struct Add(u32);
/// struct Counter(u32);
/// # impl Actor for Counter { type Context = Context<Self>; }
/// actix_mesh::remote!(Counter: Add);
/// ```
///
/// Nor do two messages with one name:
///
/// ```compile_fail,E0080
/// # use actix::prelude::*;
/// # #[derive(Message, serde::Serialize, serde::Deserialize)]
/// # #[rtype(result = "()")]
/// # struct Clear;
/// # #[derive(Message, serde::Serialize, serde::Deserialize)]
/// # #[rtype(result = "()")]
/// # struct Refund;
/// # struct Shop;
/// # impl Actor for Shop { type Context = Context<Self>; }
/// # impl Handler<Clear> for Shop {
/// #     type Result = ();
/// #     fn handle(&mut self, _: Clear, _: &mut Context<Self>) {}
/// # }
/// # impl Handler<Refund> for Shop {
/// #     type Result = ();
/// #     fn handle(&mut self, _: Refund, _: &mut Context<Self>) {}
/// # }
/// actix_mesh::remote!(Shop: Clear as "Reset", Refund as "Reset");
/// ```
#[macro_export]
macro_rules! remote {
    ($actor:ty $(as $actor_name:literal)? : $($message:ty $(as $name:literal)?),* $(,)?) => {
        impl $crate::RemoteActor for $actor {
            fn wire_name() -> &'static str {
                static PATH: ::std::sync::LazyLock<::std::string::String> =
                    ::std::sync::LazyLock::new($crate::__private::actor_name::<$actor>);
                // The name that was given, or else the path.
                [$($actor_name,)? PATH.as_str()][0]
            }

            fn routes() -> $crate::__private::Routes<Self> {
                $crate::__private::Routes::default()$(.with::<$message>())*
            }
        }

        impl $crate::__private::Handler<$crate::__private::Attach<Self>> for $actor {
            type Result = ();

            fn handle(&mut self, attach: $crate::__private::Attach<Self>, ctx: &mut Self::Context) {
                attach.run(ctx);
            }
        }

        $(impl $crate::Accepts<$message> for $actor {
            const MESSAGE: &'static str = [$($name,)? stringify!($message)][0];
        })*

        // Checks at compile time that no two messages share a name.
        const _: () = {
            let _all: &[&str] = &[$(<$actor as $crate::Accepts<$message>>::MESSAGE),*];
            $(assert!(
                $crate::__private::is_unique(<$actor as $crate::Accepts<$message>>::MESSAGE, _all),
                "{}",
                concat!(
                    "the name of `", stringify!($message), "` in remote!(", stringify!($actor),
                    ": ...) is taken, or starts with $; give it another with `as \"Name\"`"
                ),
            );)*
        };
    };
}
