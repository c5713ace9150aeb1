//! The numbers that stand for names: a code for a variant, and a digest for the fields of a struct.

/// A code's low byte is the variant's index, which spares most readers a search. The rest is a hash
/// of its name.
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
pub(super) fn code_of(index: u32, variant: &str) -> u32 {
    hash_of(variant) | index & INDEX_MASK
}

/// The reader's variant that a code stands for, if there is exactly one.
#[inline]
pub(super) fn variant_of(code: u32, variants: &[&'static str]) -> Option<&'static str> {
    let fits = |variant: &&&'static str| hash_of(variant) == code & !INDEX_MASK;
    if let Some(variant) = variants.get((code & INDEX_MASK) as usize).filter(fits) {
        return Some(variant);
    }

    // A skipped variant has shifted the indices, so only the hash is left to go by.
    let mut candidates = variants.iter().filter(fits);
    match (candidates.next(), candidates.next()) {
        (Some(only), None) => Some(only),
        _ => None,
    }
}

/// Adds a field to a digest. A name counts by its first and last letters, which `rename_all` keeps
/// but for their case.
#[inline]
pub(super) fn add_field(digest: u16, name: &str) -> u16 {
    let name = name.as_bytes();
    let letter = |byte: Option<&u8>| byte.map_or(0, u8::to_ascii_lowercase);
    let ends = u16::from_le_bytes([letter(name.first()), letter(name.last())]);
    digest.wrapping_mul(0x9e37).wrapping_add(ends)
}
