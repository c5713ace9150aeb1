//! Peers in other processes, which check a slot or take a lease, against the owner.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use loom::{sync::atomic::AtomicU64, thread};

use crate::{
    lease::Lease,
    slot::{Place, SLOT_WORDS, Slot},
};

const KEY: u64 = 7;
const NEXT_KEY: u64 = 8;

/// Two words of memory stand for a buffer. They are accessed with no ordering of their own, as a
/// copy does.
#[derive(Default)]
struct World {
    words: [AtomicU64; SLOT_WORDS],
    leases: [AtomicU64; 1],
    memory: [AtomicU64; 2],
}

impl World {
    fn exposed(writable: bool) -> Arc<Self> {
        let world = Arc::new(Self::default());
        world.slot().open(KEY, 16, writable, Place::Address(0));
        world
    }

    fn slot(&self) -> Slot<'_, AtomicU64> {
        Slot(&self.words)
    }

    fn fill(&self, value: u64) {
        for word in &self.memory {
            word.store(value, Relaxed);
        }
    }

    fn contents(&self) -> [u64; 2] {
        self.memory.each_ref().map(|word| word.load(Relaxed))
    }

    /// Version `v` holds `v` in both words.
    fn read_and_check(&self, confirm: bool) {
        let Ok(seen) = self.slot().look(KEY) else {
            return;
        };

        let copy = self.contents();
        if !confirm || self.slot().confirm(KEY, &seen).is_ok() {
            assert_eq!((copy, seen.len), ([seen.version; 2], 16));
        }
    }
}

fn race(writable: bool, peer: fn(&World), owner: fn(&World)) {
    let mut model = loom::model::Builder::new();
    // With no bound, the reuse of a slot has too many schedules to finish.
    model.preemption_bound = Some(2);

    model.check(move || {
        let world = World::exposed(writable);
        let theirs = world.clone();
        let peer = thread::spawn(move || peer(&theirs));

        owner(&world);
        peer.join().unwrap();
    });
}

fn update(world: &World) {
    world.slot().set_version_word(1);
    world.fill(1);
    world.slot().set_version_word(2);
}

#[test]
fn a_read_never_mixes_versions() {
    race(false, |world| world.read_and_check(true), update);
}

#[test]
#[should_panic(expected = "assertion")]
fn without_its_second_check_a_read_does() {
    race(false, |world| world.read_and_check(false), update);
}

#[test]
fn a_read_never_takes_a_later_exposure_for_its_own() {
    race(
        false,
        |world| world.read_and_check(true),
        |world| {
            world.slot().revoke(KEY);
            world.fill(99);
            world.slot().open(NEXT_KEY, 8, false, Place::Address(0));
        },
    );
}

/// Once the owner sees no lease, it reuses the memory. Its value must be the last.
fn write_against_revocation(with_lease: bool) {
    loom::model(move || {
        let world = World::exposed(true);
        let theirs = world.clone();
        let writer = thread::spawn(move || {
            let _lease = with_lease.then(|| Lease::take(&theirs.leases, 0));
            if theirs.slot().look(KEY).is_ok() {
                theirs.fill(1);
            }
        });

        world.slot().revoke(KEY);
        let is_released = !Lease::is_held(&world.leases, 0);
        if is_released {
            world.fill(2);
        }

        writer.join().unwrap();
        assert!(
            !is_released || world.contents() == [2; 2],
            "a write landed after the revocation"
        );
    });
}

#[test]
fn nothing_lands_once_no_lease_is_seen() {
    write_against_revocation(true);
}

#[test]
#[should_panic(expected = "a write landed")]
fn without_a_lease_something_does() {
    write_against_revocation(false);
}
