//! Deltas against any bytes. `integration/fuzz` picks them; the test here takes seeded ones.

use super::delta::{Changes, decode, encode};

fn patched(old: &[u8], changes: &Changes, width: usize) -> Vec<u8> {
    let mut new = old.to_vec();
    for (position, value) in changes.positions.iter().zip(changes.values.chunks(width)) {
        new[position * width..][..width].copy_from_slice(value);
    }
    new
}

/// The delta between two versions holds the cells that differ and no others, and keeps to its limit.
fn round_trip(old: &[u8], new: &[u8], width: usize) -> Vec<u8> {
    let mut delta = Vec::new();
    assert!(encode(old, new, width, usize::MAX, &mut delta));
    let changes = decode(&delta, width, old.len() / width).unwrap();
    assert!(patched(old, &changes, width) == new);
    assert!(
        changes
            .positions
            .iter()
            .all(|at| old[at * width..][..width] != new[at * width..][..width])
    );
    if let Some(shorter) = delta.len().checked_sub(1) {
        assert!(encode(old, new, width, delta.len(), &mut Vec::new()));
        assert!(!encode(old, new, width, shorter, &mut Vec::new()));
        assert_eq!(decode(&delta[..shorter], width, old.len() / width), None);
    }
    delta
}

/// Panics unless any bytes are refused or change only cells of the piece, and any two versions round-trip.
pub fn deltas(input: &[u8]) {
    let [width, low, high, bytes @ ..] = input else {
        return;
    };
    let (width, cells) = (
        1 << (width % 4),
        usize::from(u16::from_le_bytes([*low, *high])) % 20_000,
    );
    if let Some(changes) = decode(bytes, width, cells) {
        assert!(
            changes.positions.is_sorted_by(|a, b| a < b)
                && changes.positions.iter().all(|at| *at < cells)
        );
        assert!(
            changes.values.len() == changes.positions.len() * width
                && changes.values.len() < bytes.len().max(1)
        );
        let mut old = input.repeat((cells * width).div_ceil(input.len()));
        old.truncate(cells * width);
        assert!(round_trip(&old, &patched(&old, &changes, width), width).len() <= bytes.len());
    }
    let (old, new) = bytes.split_at(bytes.len() / 2 / width * width);
    round_trip(old, &new[..old.len()], width);
}

#[test]
fn seeded_deltas_break_no_promise() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let len = random.usize(..60);
        deltas(
            &(0..len)
                .map(|_| {
                    if random.bool() {
                        random.u8(..2)
                    } else {
                        random.u8(..)
                    }
                })
                .collect::<Vec<_>>(),
        );
    }
}
