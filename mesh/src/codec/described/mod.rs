//! The form for procs of different builds: a stream of MessagePack [tokens](token) that spells out
//! serde's whole model.
//!
//! MessagePack's usual mapping to serde is made to be lenient. It reads `Some(None)` as `None`, an
//! integer as a float, and a tuple as a struct. This one keeps all those apart, and its reader
//! takes a value only as what it was:
//!
//! - Scalars must have the same type, and tuples the same length.
//! - Fields and variants go by name. A field that the reader lacks is dropped, and one that the
//!   writer lacks takes its default. Both at once, in one struct, look like a rename, and are
//!   refused.
//! - A newtype, tuple struct or unit struct has only its name to say what it means, so that must be
//!   the same.
//! - Other types may be renamed, and values wrapped in a newtype, except in a [place] where two
//!   could have been swapped.

mod access;
mod de;
mod difference;
mod place;
mod reader;
mod ser;
mod token;

use serde::{Serialize, de::DeserializeOwned};

use self::{
    difference::Difference,
    place::{Kind, Place},
    reader::Reader,
    token::{Token, Tokens},
};
use super::{faults::unreadable, payload::Writer};
use crate::Fault;

/// What says that the outermost type is the one meant.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Naming {
    /// Its name in `remote!`, which outlives a rename of the type.
    ByRoute,
    /// Its own name, as for the types inside it.
    ByType,
}

pub(super) fn write<T: Serialize>(value: &T, out: &mut Writer) -> Result<(), Fault> {
    value
        .serialize(ser::Describer(out))
        .map_err(|error| *error.0)
}

pub(super) fn read<T: DeserializeOwned>(bytes: &[u8], naming: Naming) -> Result<T, Fault> {
    let kind = match naming {
        Naming::ByRoute => Kind::Message,
        Naming::ByType => Kind::Named,
    };
    let mut reader = Reader::new(bytes, Place::of::<T>(kind));

    let value = T::deserialize(&mut reader).map_err(mismatch::<T>)?;
    reader.finish().map_err(mismatch::<T>)?;
    Ok(value)
}

fn mismatch<T>(difference: Difference) -> Fault {
    let difference = difference.within(std::any::type_name::<T>());
    Fault::Encoding(format!(
        "can't deserialize it ({difference}); both programs must define the type alike"
    ))
}

/// Takes a string off the front.
pub(super) fn split_text(bytes: &[u8]) -> Result<(&str, &[u8]), Fault> {
    let mut tokens = Tokens(bytes);
    match tokens.next().map_err(unreadable)? {
        Token::Text(text) => Ok((text, tokens.0)),
        other => Err(unreadable(format_args!("it starts with {other}"))),
    }
}
