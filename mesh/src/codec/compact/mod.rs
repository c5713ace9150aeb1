//! The form for procs of one build: [`binary`], with serde's traps closed.
//!
//! Even one type can disagree with itself in a format that goes by position:
//!
//! - After a variant with `#[serde(skip)]`, serde writes other indices than it reads. So a variant is written as a
//!   *code* made from its name, and is read by that name.
//! - A field left out by `skip_serializing_if` shifts all that follows it. So that is an error.
//! - So does a field that is skipped in one direction only, and two such can cancel out. So a struct ends with a
//!   *digest* of the names that were written, which must be that of the names that are read.
//!
//! Both directions are thin wrappers around bincode's serializer and deserializer. Names are constants, so the compiler
//! folds their codes and digests.

mod de;
mod ser;

use serde::{Serialize, de::DeserializeOwned};

use super::{binary, payload::Writer};
use crate::Fault;

/// A code's low byte is the variant's index, which spares most readers a search. The rest is a hash of its name.
const INDEX_MASK: u32 = 0xff;

#[inline]
fn hash_of(variant: &str) -> u32 {
    // FNV-1a.
    let hash = variant.bytes().fold(0x811c_9dc5, |hash: u32, byte| {
        (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
    });
    hash.rotate_left(8) & !INDEX_MASK
}

#[inline]
fn code_of(index: u32, variant: &str) -> u32 {
    hash_of(variant) | index & INDEX_MASK
}

#[inline]
fn variant_of(code: u32, variants: &[&'static str]) -> Option<&'static str> {
    let fits = |variant: &&&'static str| hash_of(variant) == code & !INDEX_MASK;
    if let Some(variant) = variants.get((code & INDEX_MASK) as usize).filter(fits) {
        return Some(variant);
    }

    let mut candidates = variants.iter().filter(fits);
    match (candidates.next(), candidates.next()) {
        (Some(only), None) => Some(only),
        _ => None,
    }
}

/// Adds a field to a digest. A name counts by its first and last letters, which `rename_all` keeps but for their case.
#[inline]
fn add_field(digest: u16, name: &str) -> u16 {
    let name = name.as_bytes();
    let letter = |byte: Option<&u8>| byte.map_or(0, u8::to_ascii_lowercase);
    let ends = u16::from_le_bytes([letter(name.first()), letter(name.last())]);
    digest.wrapping_mul(0x9e37).wrapping_add(ends)
}

#[inline]
pub(super) fn write<T: Serialize>(value: &T, out: &mut Writer) -> Result<(), Fault> {
    binary::write(&ser::Coded(value), out)
}

#[inline]
pub(super) fn read<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Fault> {
    binary::decode(bytes).map(|de::Coded(value)| value)
}
