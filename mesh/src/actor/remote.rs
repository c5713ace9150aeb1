//! How an actor declares which messages it takes from other procs.

use actix::{Actor, Context, Handler, Message};
use serde::{Serialize, de::DeserializeOwned};

use super::{Attach, Routes};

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
    const NAME: &'static str;

    #[doc(hidden)]
    fn routes() -> Routes<Self>;
}

/// Says that an actor takes `M` from other procs. Implement it only with [`remote!`](crate::remote).
#[diagnostic::on_unimplemented(note = "add `{M}` to `remote!({Self}: ...)`")]
pub trait Accepts<M: RemoteMessage>: RemoteActor + Handler<M> {
    #[doc(hidden)]
    const MESSAGE: &'static str;
}

/// Lists the messages that an actor takes from other procs.
///
/// A message's name on the wire is its type as written here, so it is the same in every build. To keep a name when
/// the type is renamed, give it: `Add as "Increment"`.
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
#[macro_export]
macro_rules! remote {
    ($actor:ty : $($message:ty $(as $name:literal)?),* $(,)?) => {
        impl $crate::RemoteActor for $actor {
            const NAME: &'static str = stringify!($actor);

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
    };
}
