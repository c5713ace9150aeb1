//! The form for procs of one build: [`binary`], with serde's traps closed.
//!
//! Even one type can disagree with itself in a format that goes by position:
//!
//! - After a variant with `#[serde(skip)]`, serde writes other indices than it reads. So a variant
//!   is written as a *code* made from its name, and is read by that name.
//! - A field left out by `skip_serializing_if` shifts all that follows it. So that is an error.
//! - So does a field that is skipped in one direction only, and two such can cancel out. So a
//!   struct ends with a *digest* of the names that were written, which must be that of the names
//!   that are read.
//!
//! Both directions are thin wrappers around bincode's serializer and deserializer. Names are
//! constants, so the compiler folds their codes and digests.

mod de;
mod names;
mod ser;

use serde::{Serialize, de::DeserializeOwned};

use super::{binary, payload::Writer};
use crate::Fault;

#[inline]
pub(super) fn write<T: Serialize>(value: &T, out: &mut Writer) -> Result<(), Fault> {
    binary::write(&ser::Coded(value), out)
}

#[inline]
pub(super) fn read<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Fault> {
    binary::decode(bytes).map(|de::Coded(value)| value)
}
