//! What a mailbox's owner is, and which messages it takes.

use std::{any::TypeId, borrow::Cow};

use serde::{Deserialize, Serialize};

use crate::{Fault, codec::build, error::Failure, names::is_same_name};

// Every mailbox takes these three messages.

/// It is answered at once, with the [`ActorType`].
pub(crate) const LOOKUP: &str = "$lookup";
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

pub(crate) struct Interface {
    pub actor: ActorType,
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
