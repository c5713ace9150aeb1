//! Polling for a moment in place of sleeping. Waking an idle core can take longer than a round trip.

use std::{
    cell::Cell,
    task::{Context, Poll},
    time::{Duration, Instant},
};

/// A yield that takes this long gave the core to real work.
const CROWDED: Duration = Duration::from_micros(500);
const REST: Duration = Duration::from_millis(100);

thread_local!(static RESTING_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) });

/// Offers the core to other threads, unless that has lately shown it to be crowded. Then it returns false.
pub fn offer_core() -> bool {
    let now = Instant::now();
    if RESTING_UNTIL.get().is_some_and(|rested| now < rested) {
        return false;
    }
    std::thread::yield_now();
    if now.elapsed() > CROWDED {
        RESTING_UNTIL.set(Some(now + REST));
    }
    true
}

/// Offers the core, and says whether polling on until `until` is still worthwhile.
///
/// On a crowded core it is not: a thread that sleeps is woken ahead of the others, while one that yields waits its turn.
pub fn keep_polling(until: Instant) -> bool {
    Instant::now() < until && offer_core()
}

/// Small messages that follow each other closely. While they do, their reader polls for the next before it sleeps.
#[derive(Debug, Default)]
pub struct Conversation {
    expected_by: Option<Instant>,
    is_close: bool,
}

impl Conversation {
    const GAP: Duration = Duration::from_micros(150);

    /// Notes that so many bytes have come.
    pub fn heard(&mut self, bytes: usize) {
        let now = Instant::now();
        self.is_close = bytes < 4096
            && self
                .expected_by
                .is_some_and(|expected_by| now < expected_by + Self::GAP);
        self.expected_by = Some(now + Self::GAP);
    }

    /// Passes on the result of a read's poll, and has the task polled again if the next message is due.
    pub fn poll<T>(&self, read: Poll<T>, cx: &mut Context<'_>) -> Poll<T> {
        if read.is_pending() && self.is_close && self.expected_by.is_some_and(keep_polling) {
            // It wakes this task once the runtime has looked at its sockets without blocking.
            let _ = std::pin::pin!(tokio::task::yield_now()).poll(cx);
        }
        read
    }
}
