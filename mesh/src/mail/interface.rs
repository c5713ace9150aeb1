//! What a mailbox's owner is, and which messages it takes.

use std::{any::TypeId, borrow::Cow};

use serde::{Deserialize, Serialize};

use crate::{Fault, codec::build, error::Failure};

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
    /// In the order of their routes.
    pub messages: Vec<&'static str>,
}

impl Interface {
    /// The failure of a message that is not among them. The sender may only have another name for it.
    pub(super) fn no_handler(&self) -> Failure {
        let note = format!("it is a {}, and takes {:?}", self.actor.name, self.messages);
        Failure {
            note: Some(note.into()),
            ..Failure::undelivered(Fault::NoHandler)
        }
    }
}
