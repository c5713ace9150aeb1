//! Polling for a moment in place of sleeping. Waking an idle core can take longer than a round trip.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

/// A yield that takes this long gave the core to real work.
const CROWDED: Duration = Duration::from_micros(500);
const REST: Duration = Duration::from_millis(100);

thread_local!(static RESTING_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) });

/// Offers the core to other threads, and says whether polling on until `until` is still worthwhile.
///
/// On a crowded core it is not: a thread that sleeps is woken ahead of the others, while one that yields waits its turn.
pub fn keep_polling(until: Instant) -> bool {
    let now = Instant::now();
    if now >= until || RESTING_UNTIL.get().is_some_and(|rested| now < rested) {
        return false;
    }
    std::thread::yield_now();
    if now.elapsed() > CROWDED {
        RESTING_UNTIL.set(Some(now + REST));
    }
    true
}
