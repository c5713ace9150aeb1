//! The owner's own threads, which pin an exposure, against its updates and its release.

use std::sync::Arc;

use loom::{cell::UnsafeCell, model::Builder, sync::atomic::AtomicU64, thread};

use crate::{
    pins::Pins,
    slot::{Place, SLOT_WORDS, Slot},
    sync::{IS_PIN_FENCE_WEAKENED, block_on},
};

const KEY: u64 = 7;

/// An exposure, with its slot and its pins put together as `table/entry.rs` does it.
#[derive(Default)]
struct Exposure {
    words: [AtomicU64; SLOT_WORDS],
    pins: Pins,
    /// loom fails the model if a write to this is not ordered with every other access.
    memory: UnsafeCell<()>,
}

impl Exposure {
    fn slot(&self) -> Slot<'_, AtomicU64> {
        Slot(&self.words)
    }

    fn read(&self) {
        if let Ok(_pinned) = self.pins.pin_if(|| self.slot().version(KEY)) {
            self.memory.with(|_| ());
        }
    }

    /// Makes readers stale, and waits for those that are copying.
    fn begin_update(&self) {
        self.slot().set_version_word(1);
        block_on(self.pins.unpinned());
    }

    fn update(&self) {
        self.begin_update();
        self.memory.with_mut(|_| ());
        self.slot().set_version_word(2);
    }

    /// Freeing the memory counts as a write.
    fn release(&self) {
        self.slot().revoke(KEY);
        block_on(self.pins.unpinned());
        self.memory.with_mut(|_| ());
    }
}

/// Runs `owner`, and each of `others` on a thread of its own.
fn race(owner: fn(&Exposure), others: &'static [fn(&Exposure)]) {
    let mut model = Builder::new();
    // With no bound, three threads have too many schedules to finish.
    model.preemption_bound = (others.len() > 1).then_some(3);

    model.check(move || {
        #[allow(clippy::arc_with_non_send_sync, reason = "loom's threads share one")]
        let exposure = Arc::new(Exposure::default());
        exposure.slot().open(KEY, 16, false, Place::Address(0));

        let mut threads = Vec::new();
        for other in others {
            let exposure = exposure.clone();
            threads.push(thread::spawn(move || other(&exposure)));
        }

        owner(&exposure);
        for thread in threads {
            thread.join().unwrap();
        }
    });
}

#[test]
fn no_pin_is_held_while_an_update_writes() {
    race(Exposure::update, &[Exposure::read]);
}

#[test]
fn no_pin_is_held_after_release() {
    race(Exposure::release, &[Exposure::read]);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn with_a_weaker_fence_one_is() {
    IS_PIN_FENCE_WEAKENED.set(true);
    race(Exposure::update, &[Exposure::read]);
}

/// A pin that is refused raises the count for a moment too, and may be the last to lower it.
#[test]
fn no_wake_up_is_lost_among_two_pins() {
    race(Exposure::update, &[Exposure::read, Exposure::read]);
}

/// The two share one flag, which the last pin lowers.
#[test]
fn no_wake_up_is_lost_among_two_waiters() {
    race(Exposure::release, &[Exposure::begin_update, Exposure::read]);
}
