//! What goes in front of a value, so that only the receiver that was meant reads it.
//!
//! A compact value starts with a stamp of its build and its types. A described one starts with
//! [`NO_STAMP`] and the name of the actor's type.

use std::any::TypeId;

use serde::{Serialize, de::DeserializeOwned};

use super::{
    build, compact,
    described::{self, Naming},
    faults::unreadable,
    form::Form,
    payload::{Payload, Writer},
};
use crate::Fault;

/// The most that an envelope adds to a value.
pub(crate) const STAMP_SIZE: usize = size_of::<u64>();
/// What a described message has in the place of a stamp.
const NO_STAMP: u64 = 0;

/// Whom a value is meant for, and as what. The reader must hold the same view as the writer.
#[derive(Clone, Copy)]
pub(crate) struct Envelope {
    /// The name of the actor's type, which is how other builds know it.
    actor: fn() -> &'static str,
    stamp: u64,
    naming: Naming,
}

impl Envelope {
    /// For the message `M` to an actor of the type `A`.
    #[inline]
    pub fn message<A: 'static, M: 'static>(actor: fn() -> &'static str) -> Self {
        Self {
            actor,
            stamp: build::stamp(TypeId::of::<(A, M)>()),
            naming: Naming::ByRoute,
        }
    }

    /// For a value that has no name on the wire: the arguments of the actor `T`, or an item for the
    /// port `T`.
    #[inline]
    pub fn value<T: 'static>(actor: fn() -> &'static str) -> Self {
        Self {
            actor,
            stamp: build::stamp(TypeId::of::<T>()),
            naming: Naming::ByType,
        }
    }

    /// Serializes the value, with its envelope in front.
    pub fn seal<T: Serialize>(self, form: Form, value: &T) -> Result<Payload, Fault> {
        if form == Form::Described {
            return seal_described((self.actor)(), value);
        }

        let mut out = Writer::after(&self.stamp.to_le_bytes());
        compact::write(value, &mut out)?;
        Ok(out.finish())
    }

    /// Gives the value, and the form that its reply must take.
    pub fn open<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<(T, Form), Fault> {
        let Some((stamp, rest)) = bytes.split_first_chunk() else {
            return Err(unreadable("it ends early"));
        };

        match u64::from_le_bytes(*stamp) {
            stamp if stamp == self.stamp => Ok((compact::read(rest)?, Form::Compact)),
            NO_STAMP => {
                let (meant, rest) = described::split_text(rest)?;
                if meant != (self.actor)() {
                    return Err(self.wrong_actor(Some(meant)));
                }
                Ok((described::read(rest, self.naming)?, Form::Described))
            }
            _ => Err(self.wrong_actor(None)),
        }
    }

    /// The fault for a value that was meant for another type of actor.
    pub fn wrong_actor(self, meant: Option<&str>) -> Fault {
        Fault::wrong_actor((self.actor)(), meant)
    }
}

/// Serializes a value for an actor of which only the type's name is known. Any build reads it.
pub(crate) fn seal_described<T: Serialize>(actor: &str, value: &T) -> Result<Payload, Fault> {
    let mut out = Writer::after(&NO_STAMP.to_le_bytes());
    described::write(&actor, &mut out)?;
    described::write(value, &mut out)?;
    Ok(out.finish())
}

/// One value for several procs. It is serialized once for each form that they need.
pub(crate) struct Copies<'a, T> {
    envelope: Envelope,
    value: &'a T,
    compact: Option<Result<Payload, Fault>>,
    described: Option<Result<Payload, Fault>>,
}

impl<'a, T: Serialize> Copies<'a, T> {
    pub fn new(envelope: Envelope, value: &'a T) -> Self {
        Self {
            envelope,
            value,
            compact: None,
            described: None,
        }
    }

    pub fn get(&mut self, form: Form) -> Result<Payload, Fault> {
        let copy = match form {
            Form::Compact => &mut self.compact,
            Form::Described => &mut self.described,
        };
        copy.get_or_insert_with(|| self.envelope.seal(form, self.value))
            .clone()
    }
}
