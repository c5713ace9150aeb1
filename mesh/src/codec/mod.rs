//! Turns values into bytes and back, so that what is read is what was sent.
//!
//! A user's value travels in one of two [`Form`]s:
//!
//! - Procs of one build have the same types, so they use the *compact* form, which has no names in it.
//! - Any other two use the *described* form, which names every field, variant and scalar type. Its reader matches those
//!   against its own type, and refuses what differs.
//!
//! The sender picks the form from the receiver's id ([`build`]), with no round trip. That choice is only about speed:
//! a compact message starts with a stamp of its build and its types, so a wrong guess is refused and never misread. A
//! reply takes the form of its message.
//!
//! The mesh's own protocol, which the handshake's version covers, is plain [`binary`].

mod binary;
pub(crate) mod build;
mod compact;
mod described;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod payload;
mod stack;
#[cfg(test)]
mod tests;

use std::any::TypeId;

use serde::{Serialize, de::DeserializeOwned};

pub(crate) use self::{
    binary::{decode, encode},
    payload::{COPY_LIMIT, Payload},
};
use self::{described::Naming, payload::Writer};
use crate::{Fault, ProcId};

/// The most that an envelope adds to a value.
pub(crate) const STAMP_SIZE: usize = size_of::<u64>();
/// What a described message has in the place of a stamp.
const NO_STAMP: u64 = 0;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Form {
    Compact,
    Described,
}

impl Form {
    /// The form of messages from this process to `peer`.
    pub fn towards(peer: ProcId) -> Self {
        if build::is_ours(peer) {
            Self::Compact
        } else {
            Self::Described
        }
    }

    /// Serializes a reply.
    pub fn encode<T: Serialize>(self, value: &T) -> Result<Payload, Fault> {
        let mut out = Writer::default();
        match self {
            Self::Compact => compact::write(value, &mut out)?,
            Self::Described => described::write(value, &mut out)?,
        }
        Ok(out.finish())
    }

    /// Deserializes a reply.
    pub fn decode<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, Fault> {
        match self {
            Self::Compact => compact::read(bytes),
            Self::Described => described::read(bytes, Naming::ByType),
        }
    }
}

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

    /// For a value that has no name on the wire: the arguments of the actor `T`, or an item for the port `T`.
    #[inline]
    pub fn value<T: 'static>(actor: fn() -> &'static str) -> Self {
        Self {
            actor,
            stamp: build::stamp(TypeId::of::<T>()),
            naming: Naming::ByType,
        }
    }

    pub fn seal<T: Serialize>(self, form: Form, value: &T) -> Result<Payload, Fault> {
        let stamp = match form {
            Form::Compact => self.stamp,
            Form::Described => NO_STAMP,
        };
        let mut out = Writer::after(&stamp.to_le_bytes());
        match form {
            Form::Compact => compact::write(value, &mut out)?,
            Form::Described => {
                described::write(&(self.actor)(), &mut out)?;
                described::write(value, &mut out)?;
            }
        }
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

    pub fn wrong_actor(self, meant: Option<&str>) -> Fault {
        Fault::wrong_actor((self.actor)(), meant)
    }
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

fn unwritable(reason: impl std::fmt::Display) -> Fault {
    Fault::Encoding(format!("can't serialize it ({reason})"))
}

fn unreadable(reason: impl std::fmt::Display) -> Fault {
    Fault::Encoding(format!("can't deserialize it ({reason})"))
}

/// Why a field that is left out is an error, in both forms.
fn skipped_field(name: &str) -> String {
    format!("the field `{name}` was skipped; remove its skip_serializing_if")
}

/// Why a type that asks what was sent is an error, in both forms.
const NO_FIXED_SHAPE: &str =
    "its type has no fixed shape; remove serde's flatten, untagged or tag, or send it as text";
