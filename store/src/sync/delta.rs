//! The cells that differ between two versions of a piece of a tensor.
//!
//! Each change is the number of unchanged cells before it, seven bits a byte with the lowest first,
//! and then the cell's new bytes.

/// Set in each byte of a gap but its last.
const MORE: u8 = 0x80;
/// This many bytes of a gap count further than any piece goes.
const MAX_GAP_BYTES: usize = 4;

/// Appends the changes to `delta`. Gives up, with false, once they take more than `limit` bytes.
pub(super) fn encode(
    old: &[u8],
    new: &[u8],
    width: usize,
    limit: usize,
    delta: &mut Vec<u8>,
) -> bool {
    // Eight bytes are compared at a time. Every width divides eight, so no cell is in two words.
    let (old_words, old_tail) = old.as_chunks::<8>();
    let (new_words, new_tail) = new.as_chunks::<8>();
    let differences = old_words
        .iter()
        .zip(new_words)
        .map(|(old, new)| u64::from_le_bytes(*old) ^ u64::from_le_bytes(*new))
        .chain([short_word(old_tail) ^ short_word(new_tail)]);

    // A width is a power of two, so shifts can take the place of divisions.
    let width_log2 = width.ilog2();
    let cell_mask = u64::MAX >> (64 - 8 * width);

    let mut next_cell = 0;
    for (word, mut differing_bits) in differences.enumerate() {
        while differing_bits != 0 {
            // Take the word's first cell that differs.
            let byte = 8 * word + differing_bits.trailing_zeros() as usize / 8;
            let cell = byte >> width_log2;
            let start = cell << width_log2;
            differing_bits &= !(cell_mask << (8 * (start % 8)));

            push_gap(cell - next_cell, delta);
            delta.extend_from_slice(&new[start..start + width]);
            next_cell = cell + 1;

            if delta.len() > limit {
                return false;
            }
        }
    }
    true
}

/// Reads fewer than eight bytes as a little-endian word.
fn short_word(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}

#[inline]
fn push_gap(mut gap: usize, delta: &mut Vec<u8>) {
    while gap >= usize::from(MORE) {
        delta.push(gap as u8 | MORE);
        gap >>= 7;
    }
    delta.push(gap as u8);
}

/// Takes a gap off the front of `delta`. `None` if it is cut short or too long.
#[inline]
fn take_gap(delta: &mut &[u8]) -> Option<usize> {
    let mut gap = 0;
    for index in 0..MAX_GAP_BYTES {
        let byte = *delta.split_off_first()?;
        gap |= usize::from(byte & !MORE) << (7 * index);
        if byte & MORE == 0 {
            return Some(gap);
        }
    }
    None
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Changes {
    /// Rising, and each less than the number of cells.
    pub positions: Vec<usize>,
    /// A cell for each position.
    pub values: Vec<u8>,
}

/// `None` if `delta` is not the delta of any piece of `cells` cells.
pub(super) fn decode(mut delta: &[u8], width: usize, cells: usize) -> Option<Changes> {
    let mut changes = Changes::default();
    let mut next_cell = 0;

    while !delta.is_empty() {
        let position = next_cell + take_gap(&mut delta)?;
        let value = delta.split_off(..width)?;
        if position >= cells {
            return None;
        }

        changes.positions.push(position);
        changes.values.extend_from_slice(value);
        next_cell = position + 1;
    }
    Some(changes)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    fn seeded() -> ProptestConfig {
        ProptestConfig {
            rng_seed: RngSeed::Fixed(5),
            failure_persistence: None,
            ..ProptestConfig::with_cases(512)
        }
    }

    fn widths() -> impl Strategy<Value = usize> {
        select(&[1, 2, 4, 8][..])
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_delta_rebuilds_the_new_bytes(
            width in widths(),
            cells in 1..40_000usize,
            seed: u64,
            flips in vec((any::<usize>(), 0..8u8), 0..200),
        ) {
            let mut old = vec![0u8; cells * width];
            fastrand::Rng::with_seed(seed).fill(&mut old);
            let mut new = old.clone();
            for (at, bit) in flips {
                new[at % old.len()] ^= 1u8 << bit;
            }

            let mut delta = Vec::new();
            prop_assert!(encode(&old, &new, width, usize::MAX, &mut delta));
            let changes = decode(&delta, width, cells).unwrap();
            let pairs = old.chunks(width).zip(new.chunks(width));
            let differing = pairs.filter(|(old, new)| old != new).count();
            prop_assert_eq!(changes.positions.len(), differing);

            if !delta.is_empty() {
                prop_assert!(encode(&old, &new, width, delta.len(), &mut Vec::new()));
                prop_assert!(!encode(&old, &new, width, delta.len() - 1, &mut Vec::new()));
                prop_assert_eq!(decode(&delta[..delta.len() - 1], width, cells), None);
            }

            for (position, value) in changes.positions.iter().zip(changes.values.chunks(width)) {
                old[position * width..][..width].copy_from_slice(value);
            }
            prop_assert!(old == new);
        }

        #[test]
        fn any_bytes_are_refused_or_stay_inside_the_piece(
            width in widths(),
            cells in 0..2000usize,
            delta in vec(prop_oneof![0..4u8, any::<u8>()], 0..40),
        ) {
            if let Some(Changes { positions, values }) = decode(&delta, width, cells) {
                prop_assert!(positions.is_sorted_by(|a, b| a < b));
                prop_assert!(positions.iter().all(|at| *at < cells));
                prop_assert_eq!(values.len(), positions.len() * width);
            }
        }
    }

    #[test]
    fn the_format_is_pinned() {
        let old = [7; 600];
        let mut new = old;
        new[3] = 1;
        new[599] = 2;

        let mut delta = Vec::new();
        assert!(encode(&old, &new, 2, 100, &mut delta));
        assert_eq!(delta, [1, 7, 1, 0xa9, 2, 7, 2]);
        assert_eq!(decode(&[0xff; 20], 2, usize::MAX), None);
    }
}
