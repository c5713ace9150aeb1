//! The form for procs of one build: [`binary`], with two of serde's traps closed.
//!
//! Even one type can disagree with itself in a format that goes by position:
//!
//! - After a variant with `#[serde(skip)]`, serde writes other indices than it reads. So a variant is written as a
//!   *code* made from its name, and is read by that name.
//! - A field left out by `skip_serializing_if` shifts all that follows it. So that is an error.
//!
//! Both directions are thin wrappers around bincode's serializer and deserializer, which the compiler removes.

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

#[inline]
pub(super) fn write<T: Serialize>(value: &T, out: &mut Writer) -> Result<(), Fault> {
    binary::write(&ser::Coded(value), out)
}

#[inline]
pub(super) fn read<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Fault> {
    binary::decode(bytes).map(|de::Coded(value)| value)
}
