//! Shorthand for the actors that tests drive.

/// Declares each message, with its fields, its reply and its handler.
///
/// An entry is `Name { field: Type } -> Reply = |this| body;`. The body sees the fields as
/// variables and the actor as `this`, and gives a `Response<Reply>`.
macro_rules! messages {
    (
        $actor:ty:
        $(
            $(#[$doc:meta])*
            $name:ident { $($field:ident: $type:ty),* } -> $reply:ty
                = |$this:pat_param| $body:expr;
        )*
    ) => {
        $(
            $(#[$doc])*
            #[derive(Serialize, Deserialize)]
            pub struct $name { $(pub $field: $type),* }

            impl Message for $name {
                type Result = $reply;
            }

            impl Handler<$name> for $actor {
                type Result = Response<$reply>;

                fn handle(&mut self, message: $name, _: &mut Context<Self>) -> Self::Result {
                    let $name { $($field),* } = message;
                    let $this = self;
                    $body
                }
            }
        )*
        remote!($actor: $($name),*);
    };
}

pub(crate) use messages;
