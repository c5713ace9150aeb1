//! Clients that have an actor's messages but not its type, and that outlive its proc.
//!
//! A [`RemoteRecipient`] names its actor by an address as the user typed it and by a name, and not
//! by an incarnation. A [lookup] finds the actor, and [matching] picks the listed message that the
//! client's type stands for. The names of that message and of the actor's type are then fixed. Each
//! message carries both in the described form, so whichever proc has the address by then checks
//! them itself.
//!
//! Messages pass through an [outbox], which connects again when the actor is gone. The sender gets
//! a [`RecipientRequest`] to await.

mod lookup;
mod matching;
mod outbox;
mod recipient;
mod request;

pub use self::{lookup::FindRecipient, recipient::RemoteRecipient, request::RecipientRequest};
