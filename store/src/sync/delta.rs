//! The cells that differ between two versions of a piece of a tensor.
//!
//! Each change is the number of unchanged cells before it, seven bits a byte with the lowest first, and then the
//! cell's new bytes.

/// Appends the changes to `delta`. Gives up, with false, once they would take more than `limit` bytes.
pub(super) fn encode(
    old: &[u8],
    new: &[u8],
    width: usize,
    limit: usize,
    delta: &mut Vec<u8>,
) -> bool {
    // Every width divides a word, so a cell never straddles two.
    let ((old_words, old_tail), (new_words, new_tail)) =
        (old.as_chunks::<8>(), new.as_chunks::<8>());
    let word = |bytes: &[u8]| {
        bytes
            .iter()
            .rev()
            .fold(0, |word, byte| word << 8 | u64::from(*byte))
    };
    let words = old_words
        .iter()
        .zip(new_words)
        .map(|(old, new)| u64::from_le_bytes(*old) ^ u64::from_le_bytes(*new));
    let (shift, mask) = (width.ilog2(), u64::MAX >> (64 - 8 * width));
    let mut next = 0;
    for (index, mut differing) in words.chain([word(old_tail) ^ word(new_tail)]).enumerate() {
        while differing != 0 {
            let byte = (differing.trailing_zeros() as usize / 8) >> shift << shift;
            differing &= !(mask << (8 * byte));
            let start = 8 * index + byte;
            let mut gap = (start >> shift) - next;
            while gap >= 0x80 {
                delta.push(gap as u8 | 0x80);
                gap >>= 7;
            }
            delta.push(gap as u8);
            delta.extend_from_slice(&new[start..start + width]);
            next = (start >> shift) + 1;
            if delta.len() > limit {
                return false;
            }
        }
    }
    true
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
    let (mut changes, mut next) = (Changes::default(), 0usize);
    while !delta.is_empty() {
        // Four bytes count further than any piece goes.
        let last = delta.iter().take(4).position(|byte| *byte < 0x80)?;
        let (gap, rest) = delta.split_at(last + 1);
        let position = next
            + gap
                .iter()
                .rev()
                .fold(0, |gap, byte| gap << 7 | usize::from(byte & 0x7f));
        let (value, rest) = rest.split_at_checked(width).filter(|_| position < cells)?;
        changes.positions.push(position);
        changes.values.extend_from_slice(value);
        (delta, next) = (rest, position + 1);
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
            width in widths(), cells in 1..40_000usize, seed: u64, flips in vec((any::<usize>(), 0..8u8), 0..200),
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
            let differing = old.chunks(width).zip(new.chunks(width)).filter(|(old, new)| old != new).count();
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
            width in widths(), cells in 0..2000usize, delta in vec(prop_oneof![0..4u8, any::<u8>()], 0..40),
        ) {
            if let Some(Changes { positions, values }) = decode(&delta, width, cells) {
                prop_assert!(positions.is_sorted_by(|a, b| a < b) && positions.iter().all(|at| *at < cells));
                prop_assert_eq!(values.len(), positions.len() * width);
            }
        }
    }

    #[test]
    fn the_format_is_pinned() {
        let (old, mut new, mut delta) = ([7; 600], [7; 600], Vec::new());
        (new[3], new[599]) = (1, 2);
        assert!(encode(&old, &new, 2, 100, &mut delta));
        assert_eq!(delta, [1, 7, 1, 0xa9, 2, 7, 2]);
        assert_eq!(decode(&[0xff; 20], 2, usize::MAX), None);
    }
}
