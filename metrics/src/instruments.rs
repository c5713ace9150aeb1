//! What ops record into. None has a lock, so any thread may use them, and so may a fork.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

static IS_SCRAPED: AtomicBool = AtomicBool::new(false);

/// Whether this process serves its metrics, or has ever been asked for them.
///
/// An op that is so short that a look at the clock would show in its time is timed only then.
#[inline]
pub fn is_scraped() -> bool {
    IS_SCRAPED.load(Relaxed)
}

pub(crate) fn note_scraped() {
    // Every transfer reads this, so its cache line is written only once.
    if !is_scraped() {
        IS_SCRAPED.store(true, Relaxed);
    }
}

/// A number that only grows.
#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Adds to it.
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    /// Its value.
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// A number that is set. It is not shown while it has no value, or once it has been dropped.
#[derive(Debug, Default)]
pub struct Gauge(
    /// One more than the value, or zero.
    AtomicU64,
);

impl Gauge {
    /// Gives it a value below 2^63, or none.
    pub fn set(&self, value: Option<u64>) {
        let stored = value.map_or(0, |value| value.min(i64::MAX as u64) + 1);
        self.0.store(stored, Relaxed);
    }

    pub(crate) fn get(&self) -> Option<u64> {
        self.0.load(Relaxed).checked_sub(1)
    }
}

/// The upper bounds of a histogram's buckets, in seconds. One more bucket takes all the rest.
pub(crate) const BOUNDS: [f64; 18] = [
    1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0,
    100.0, 300.0,
];

/// Times, counted in buckets from 1 µs to 5 minutes. It is not shown while it is empty.
#[derive(Debug, Default)]
pub struct Histogram {
    buckets: [Counter; BOUNDS.len() + 1],
    nanoseconds: Counter,
}

impl Histogram {
    /// Counts one op that took this long.
    pub fn observe(&self, time: Duration) {
        let seconds = time.as_secs_f64();
        self.buckets[BOUNDS.partition_point(|bound| *bound < seconds)].add(1);
        self.nanoseconds.add(time.as_nanos() as u64);
    }

    /// The count in each bucket, and the sum of all times.
    pub(crate) fn read(&self) -> (Vec<u64>, Duration) {
        let counts = self.buckets.iter().map(Counter::get).collect();
        (counts, Duration::from_nanos(self.nanoseconds.get()))
    }
}

/// The bytes, times and failures of one kind of op, from [`Metrics::meter`](crate::Metrics::meter).
#[derive(Debug, Clone, Default)]
pub struct Meter {
    /// Of the ops that succeeded.
    pub bytes: Arc<Counter>,
    /// Of the ops that succeeded.
    pub seconds: Arc<Histogram>,
    /// The ops that did not.
    pub failures: Arc<Counter>,
}

impl Meter {
    /// Counts an op that succeeded.
    pub fn succeeded(&self, bytes: usize, time: Duration) {
        self.bytes.add(bytes as u64);
        self.seconds.observe(time);
    }

    /// Counts an op that failed, or was given up.
    pub fn failed(&self) {
        self.failures.add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_includes_its_upper_bound() {
        let histogram = Histogram::default();
        for millis in [0, 1000, 1001, 400_000] {
            histogram.observe(Duration::from_millis(millis));
        }

        let (counts, sum) = histogram.read();
        let used = Vec::from_iter((0..counts.len()).filter(|index| counts[*index] == 1));
        assert_eq!(used, [0, 12, 13, BOUNDS.len()]);
        assert_eq!(sum, Duration::from_millis(402_001));
    }
}
