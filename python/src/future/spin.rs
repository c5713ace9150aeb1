//! A brief spin before a sleep, since waking a thread costs as much as a whole call.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

/// A little more than a call takes.
const LIMIT: Duration = Duration::from_micros(200);
const MOST_SKIPPED: u32 = 256;

thread_local! {
    /// Waits that still go straight to sleep, and how many the next failure makes that.
    static BACKOFF: Cell<(u32, u32)> = const { Cell::new((0, 0)) };
}

/// True if `is_over` came to hold. A thread whose spins fail, for slow work or busy cores, tries ever more rarely.
pub(crate) fn spin(mut is_over: impl FnMut() -> bool) -> bool {
    let (skips, penalty) = BACKOFF.get();
    if skips > 0 {
        BACKOFF.set((skips - 1, penalty));
        return false;
    }
    let start = Instant::now();
    while start.elapsed() < LIMIT {
        if is_over() {
            BACKOFF.set((0, penalty / 2));
            return true;
        }
        // The thread that we wait for may need this core.
        std::thread::yield_now();
    }
    BACKOFF.set((penalty, (2 * penalty + 1).min(MOST_SKIPPED)));
    false
}
