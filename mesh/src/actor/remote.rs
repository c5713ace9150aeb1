//! How an actor declares which messages it takes from other procs.

use actix::{Actor, Context, Handler, Message};
use serde::{Serialize, de::DeserializeOwned};

use super::{Attach, Routes};
use crate::codec::Envelope;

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
    #[doc(hidden)]
    fn wire_name() -> &'static str;

    #[doc(hidden)]
    fn routes() -> Routes<Self>;
}

/// Says that an actor takes `M` from other procs. Implement it only with [`remote!`](crate::remote).
#[diagnostic::on_unimplemented(note = "add `{M}` to `remote!({Self}: ...)`")]
pub trait Accepts<M: RemoteMessage>: RemoteActor + Handler<M> {
    #[doc(hidden)]
    const MESSAGE: &'static str;
}

pub(crate) fn envelope<A: Accepts<M>, M: RemoteMessage>() -> Envelope {
    Envelope::message::<A, M>(A::wire_name)
}

/// Lists the messages that an actor takes from other procs.
///
/// Other builds know a message by its type as written here, and the actor by its type's path within its crate, such as
/// `train::Worker`. To keep a name when a type is renamed or moved, give it:
/// `remote!(Counter as "Tally": Add as "Increment")`.
///
/// ```
/// # use actix::prelude::*;
/// # #[derive(Message, serde::Serialize, serde::Deserialize)] #[rtype(result = "u32")] struct Add(u32);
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
/// # #[derive(Message, serde::Serialize, serde::Deserialize)] #[rtype(result = "u32")] struct Add(u32);
/// struct Counter(u32);
/// # impl Actor for Counter { type Context = Context<Self>; }
/// actix_mesh::remote!(Counter: Add);
/// ```
///
/// Nor do two messages with one name:
///
/// ```compile_fail,E0080
/// # use actix::prelude::*;
/// # #[derive(Message, serde::Serialize, serde::Deserialize)] #[rtype(result = "()")] struct Clear;
/// # #[derive(Message, serde::Serialize, serde::Deserialize)] #[rtype(result = "()")] struct Refund;
/// # struct Shop;
/// # impl Actor for Shop { type Context = Context<Self>; }
/// # impl Handler<Clear> for Shop { type Result = (); fn handle(&mut self, _: Clear, _: &mut Context<Self>) {} }
/// # impl Handler<Refund> for Shop { type Result = (); fn handle(&mut self, _: Refund, _: &mut Context<Self>) {} }
/// actix_mesh::remote!(Shop: Clear as "Reset", Refund as "Reset");
/// ```
#[macro_export]
macro_rules! remote {
    ($actor:ty $(as $actor_name:literal)? : $($message:ty $(as $name:literal)?),* $(,)?) => {
        impl $crate::RemoteActor for $actor {
            fn wire_name() -> &'static str {
                static PATH: ::std::sync::LazyLock<::std::string::String> =
                    ::std::sync::LazyLock::new($crate::__private::actor_name::<$actor>);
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
