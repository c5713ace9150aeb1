//! How many chunks a relayed pull reads at once.
//!
//! Each read costs a round trip, so on a long path it must be large. But later subscribers get none
//! of a read until all of it has landed, so it should be no larger than that. A read is therefore
//! sized to take a few round trips at the rate that was last seen. On a short or slow path, that is
//! one chunk.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

/// A read is as large as what arrives in this many round trips.
const ROUND_TRIPS: u32 = 4;

/// The rate of a subscriber's relayed reads. It lasts from one pull to the next.
#[derive(Default)]
pub(super) struct Pace {
    bytes_per_second: AtomicUsize,
}

impl Pace {
    /// Notes a read that shared the path with others, `sharing` in all.
    pub fn note(&self, bytes: usize, took: Duration, sharing: usize) {
        let rate = (bytes * sharing) as f64 / took.as_secs_f64();
        self.bytes_per_second.store(rate as usize, Relaxed);
    }

    /// How many bytes a read should have. It is sized to take no more than `limit`.
    pub fn read_len(&self, round_trip: Duration, limit: Duration) -> usize {
        let time = round_trip.saturating_mul(ROUND_TRIPS).min(limit);
        (self.bytes_per_second.load(Relaxed) as f64 * time.as_secs_f64()) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHUNK: usize = 128 << 10;

    /// The length that reads settle on, three at a time, on a path of this speed and round trip.
    fn settled(bytes_per_second: f64, round_trip: Duration) -> usize {
        let pace = Pace::default();
        let next = || pace.read_len(round_trip, Duration::MAX).max(CHUNK);

        for _ in 0..4 {
            let len = next();
            let sending = Duration::from_secs_f64(3.0 * len as f64 / bytes_per_second);
            pace.note(len, round_trip + sending, 3);
        }
        next()
    }

    #[test]
    fn reads_fill_a_long_path_and_stay_one_chunk_on_a_short_one() {
        assert_eq!(settled(60e6, Duration::from_micros(100)), CHUNK);

        let in_one_round_trip = 20_000_000;
        let len = settled(1e9, Duration::from_millis(20));
        assert!((in_one_round_trip..=4 * in_one_round_trip).contains(&len));
    }
}
