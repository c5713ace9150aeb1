//! When to poll for a moment in place of sleeping.
//!
//! Waking a sleeping thread can take longer than a whole round trip, so a thread that expects an
//! answer soon polls for it. That is only a gain while the core has nothing better to do. So every
//! poller here offers its core between looks, and backs off once polling has stopped paying.
//!
//! | Who waits | With | For at most | Backs off when |
//! |---|---|---|---|
//! | a task, for its own small op | [`keep_polling`] | [`ROUND_TRIP`] | the core is crowded |
//! | a socket's reader, for the next small message | [`Conversation`] | 150 µs | the core is crowded |
//! | a thread that is about to block | [`briefly`] | 200 µs | its spins keep failing |

use std::{
    cell::Cell,
    pin::pin,
    task::{Context, Poll},
    thread,
    time::{Duration, Instant},
};

/// About one round trip on a fast network.
pub const ROUND_TRIP: Duration = Duration::from_micros(120);
/// The longest pause within a [`Conversation`].
const GAP: Duration = Duration::from_micros(150);
/// A little more than a call to an actor in another process takes.
const CALL: Duration = Duration::from_micros(200);

/// A yield that takes this long gave the core to real work.
const CROWDED: Duration = Duration::from_micros(500);
/// How long a thread that found its core crowded goes without polling.
const REST: Duration = Duration::from_millis(100);
/// The most waits that skip [`briefly`]'s spin after it has failed.
const MOST_SKIPPED: u32 = 256;
/// A message of this size is no part of a [`Conversation`].
const BULK: usize = 4096;

thread_local! {
    static RESTING_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
    /// How many more waits go straight to sleep.
    static SKIPS: Cell<u32> = const { Cell::new(0) };
    /// What `SKIPS` becomes when a spin next fails.
    static PENALTY: Cell<u32> = const { Cell::new(0) };
}

/// Offers the core to other threads. If that has lately shown the core to be crowded, this does
/// nothing and returns false.
pub fn offer_core() -> bool {
    let now = Instant::now();
    if RESTING_UNTIL.get().is_some_and(|rested| now < rested) {
        return false;
    }

    thread::yield_now();
    if now.elapsed() > CROWDED {
        RESTING_UNTIL.set(Some(now + REST));
    }
    true
}

/// Offers the core, and says whether polling on until `until` is still worthwhile.
///
/// On a crowded core it is not: a thread that sleeps is woken ahead of the others, while one that
/// yields goes to the back of the queue.
pub fn keep_polling(until: Instant) -> bool {
    Instant::now() < until && offer_core()
}

/// Spins until `is_over` holds, or for a moment at most. If this returns false, go on to sleep.
///
/// A thread whose spins fail, for slow work or busy cores, tries ever more rarely.
pub fn briefly(mut is_over: impl FnMut() -> bool) -> bool {
    if SKIPS.get() > 0 {
        SKIPS.set(SKIPS.get() - 1);
        return false;
    }

    let penalty = PENALTY.get();
    let start = Instant::now();
    while start.elapsed() < CALL {
        if is_over() {
            PENALTY.set(penalty / 2);
            return true;
        }
        // The thread that we wait for may need this core.
        thread::yield_now();
    }

    SKIPS.set(penalty);
    PENALTY.set((2 * penalty + 1).min(MOST_SKIPPED));
    false
}

/// Small messages that follow each other closely. While they do, their reader polls for the next
/// before it sleeps.
#[derive(Debug, Default)]
pub struct Conversation {
    expected_by: Option<Instant>,
    /// Whether the last message was small, and came soon after the one before.
    is_lively: bool,
}

impl Conversation {
    /// Notes that so many bytes have come.
    pub fn heard(&mut self, bytes: usize) {
        self.took_turn(bytes < BULK);
    }

    /// Notes the end of a message or an exchange, whose size the caller has judged.
    pub fn took_turn(&mut self, is_small: bool) {
        let now = Instant::now();
        let came_soon = self.expected_by.is_some_and(|due| now < due + GAP);

        self.is_lively = came_soon && is_small;
        self.expected_by = Some(now + GAP);
    }

    /// Passes on the result of polling a read, and has the task polled again if the next message
    /// is due.
    pub fn poll<T>(&self, read: Poll<T>, cx: &mut Context<'_>) -> Poll<T> {
        if read.is_pending() && self.is_lively && self.expected_by.is_some_and(keep_polling) {
            // This wakes the task once the runtime has looked at its sockets without blocking.
            let _ = pin!(tokio::task::yield_now()).poll(cx);
        }
        read
    }
}
