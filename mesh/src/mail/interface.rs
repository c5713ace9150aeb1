//! What a mailbox's owner is, and which messages it takes.

use std::{any::TypeId, borrow::Cow, fmt};

use serde::{Deserialize, Serialize};

use crate::{Fault, codec::build, error::Failure, names::is_same_name};

// Every mailbox takes these four messages.

/// It is answered at once, with the [`ActorType`].
pub(crate) const LOOKUP: &str = "$lookup";
/// It is answered at once, with the [`Description`].
pub(crate) const DESCRIBE: &str = "$describe";
/// It is never answered. It fails when the mailbox ends, and so tells the cause.
pub(crate) const WATCH: &str = "$watch";
/// Like [`WATCH`], but it first waits in the queue, and then asks the actor to stop.
pub(crate) const STOP: &str = "$stop";

pub(super) const STOP_ROUTE: usize = usize::MAX;

/// The answer to a lookup.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ActorType {
    /// How other builds know it.
    pub name: Cow<'static, str>,
    /// How its own build does, where two crates may each have a type of that name.
    stamp: u64,
}

impl ActorType {
    pub fn of<A: 'static>(name: &'static str) -> Self {
        Self {
            name: name.into(),
            stamp: build::stamp(TypeId::of::<A>()),
        }
    }
}

/// What a client that lacks the actor's type needs to know of it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Description {
    /// The wire name of the actor's type.
    pub name: String,
    pub rust_type: String,
    pub messages: Vec<Listed>,
}

/// One of an actor's messages.
#[derive(Serialize, Deserialize)]
pub(crate) struct Listed {
    /// Its name in `remote!`.
    pub name: String,
    pub rust_type: String,
}

impl fmt::Display for Listed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} ({})", self.name, self.rust_type)
    }
}

/// The full paths of an actor's type and, by route, of its messages' types. A port has none.
#[derive(Default)]
pub(crate) struct RustTypes {
    pub actor: &'static str,
    pub messages: Vec<&'static str>,
}

pub(crate) struct Interface {
    pub actor: ActorType,
    pub rust_types: RustTypes,
    /// Their names. An index into this is called a *route*.
    pub messages: Vec<&'static str>,
}

impl Interface {
    /// The route of a message that goes into the queue, or `None` for any other.
    pub(super) fn route(&self, message: &str) -> Option<usize> {
        if let Some(route) = self.messages.iter().position(|name| *name == message) {
            return Some(route);
        }
        if message == STOP {
            return Some(STOP_ROUTE);
        }

        // Another compiler may have spaced the name differently.
        self.messages
            .iter()
            .position(|name| is_same_name(name, message))
    }

    pub(super) fn describe(&self) -> Description {
        let messages = self.messages.iter().zip(&self.rust_types.messages);
        let messages = messages.map(|(&name, &rust_type)| Listed {
            name: name.to_owned(),
            rust_type: rust_type.to_owned(),
        });

        Description {
            name: self.actor.name.to_string(),
            rust_type: self.rust_types.actor.to_owned(),
            messages: messages.collect(),
        }
    }

    pub(super) fn name_of(&self, route: usize) -> &'static str {
        self.messages.get(route).unwrap_or(&STOP)
    }

    /// The same text as `message`, but borrowed for good.
    pub(super) fn own_name_for(&self, message: &str) -> Option<&'static str> {
        self.messages.iter().copied().find(|name| *name == message)
    }

    /// The failure of a message that is not among them. The sender may only have another name for
    /// it.
    pub(super) fn no_handler(&self) -> Failure {
        let note = format!("it is a {}, and takes {:?}", self.actor.name, self.messages);
        Failure {
            note: Some(note.into()),
            ..Failure::undelivered(Fault::NoHandler)
        }
    }
}
