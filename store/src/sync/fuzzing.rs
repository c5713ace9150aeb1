//! Deltas against any bytes. `integration/fuzz` picks them; the test here takes seeded ones.

use super::delta::{Changes, decode, encode};

fn patched(old: &[u8], changes: &Changes, width: usize) -> Vec<u8> {
    let mut new = old.to_vec();
    for (position, value) in changes.positions.iter().zip(changes.values.chunks(width)) {
        new[position * width..][..width].copy_from_slice(value);
    }
    new
}

/// The delta between two versions holds the cells that differ and no others, and keeps to its
/// limit.
fn round_trip(old: &[u8], new: &[u8], width: usize) -> Vec<u8> {
    let cells = old.len() / width;
    let mut delta = Vec::new();
    assert!(encode(old, new, width, usize::MAX, &mut delta));

    let changes = decode(&delta, width, cells).unwrap();
    assert!(patched(old, &changes, width) == new);
    for at in &changes.positions {
        assert_ne!(old[at * width..][..width], new[at * width..][..width]);
    }

    if let Some(shorter) = delta.len().checked_sub(1) {
        assert!(encode(old, new, width, delta.len(), &mut Vec::new()));
        assert!(!encode(old, new, width, shorter, &mut Vec::new()));
        assert_eq!(decode(&delta[..shorter], width, cells), None);
    }
    delta
}

/// Panics unless any bytes are refused or change only cells of the piece, and any two versions
/// round-trip.
pub fn deltas(input: &[u8]) {
    let [width, low, high, bytes @ ..] = input else {
        return;
    };
    let width = 1 << (width % 4);
    let cells = usize::from(u16::from_le_bytes([*low, *high])) % 20_000;

    // The bytes as a delta.
    if let Some(changes) = decode(bytes, width, cells) {
        assert!(changes.positions.is_sorted_by(|a, b| a < b));
        assert!(changes.positions.iter().all(|at| *at < cells));
        assert_eq!(changes.values.len(), changes.positions.len() * width);
        assert!(changes.values.len() < bytes.len().max(1));

        let mut old = input.repeat((cells * width).div_ceil(input.len()));
        old.truncate(cells * width);
        let new = patched(&old, &changes, width);
        assert!(round_trip(&old, &new, width).len() <= bytes.len());
    }

    // The bytes as two versions.
    let (old, new) = bytes.split_at(bytes.len() / 2 / width * width);
    round_trip(old, &new[..old.len()], width);
}

#[test]
fn seeded_deltas_break_no_promise() {
    let mut random = fastrand::Rng::with_seed(1);

    for _ in 0..2000 {
        let mut input = vec![0; random.usize(..60)];
        for byte in &mut input {
            // Small bytes make short gaps, and so valid deltas.
            let largest = if random.bool() { 1 } else { u8::MAX };
            *byte = random.u8(..=largest);
        }
        deltas(&input);
    }
}
