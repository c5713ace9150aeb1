//! The versions that one rank has, and the pulls that read or wait for them. No I/O, and no clock.
//!
//! A pull *pins* its version, and a pinned snapshot is never taken away. Memory is bounded on the pulls' side instead: at
//! most `capacity - 1` versions are pinned, so a commit always finds a snapshot to write. A pull that would pin one more
//! queues, and the whole queue takes the latest version together once there is room. With a capacity of one, commits and
//! pulls have to take turns.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot};

use super::manifest::Grant;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) enum Want {
    /// The latest, once that is this or later.
    AtLeast(u64),
    Exactly(u64),
}

impl Want {
    pub fn lowest(self) -> u64 {
        let (Self::AtLeast(version) | Self::Exactly(version)) = self;
        version
    }
}

/// Why a version was not pinned.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Refusal {
    /// It has come and gone.
    Gone,
    /// There is no room for another pin, and the pull would not queue.
    Busy,
}

pub(super) type Answer = Result<Grant, Refusal>;

struct Waiter {
    want: Want,
    may_queue: bool,
    answer: oneshot::Sender<Answer>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Room {
    /// The last versions that stay though no pull has them, as far as the capacity allows.
    pub keep: usize,
    /// The most versions at once, with the one being written.
    pub capacity: usize,
}

impl Room {
    /// For versions that have no memory of their own.
    pub const UNLIMITED: Self = Self {
        keep: 1,
        capacity: usize::MAX,
    };
}

/// `M` is the memory that a version is in.
pub(super) struct Versions<M> {
    /// The oldest comes first.
    held: VecDeque<(Grant, M)>,
    next_version: u64,
    last_published: u64,
    room: Room,
    /// By ticket.
    waiters: HashMap<u64, Waiter>,
    /// By ticket: the version.
    pins: HashMap<u64, u64>,
    /// By version.
    pin_counts: BTreeMap<u64, usize>,
    /// A commit waits for a snapshot, so no pull may begin.
    is_draining: bool,
    /// A commit has made room, which may have taken the latest version.
    is_committing: bool,
    unpinned: Arc<Notify>,
}

impl<M> Versions<M> {
    pub fn new(first_version: u64) -> Self {
        Self {
            held: VecDeque::new(),
            next_version: first_version,
            last_published: first_version,
            room: Room::UNLIMITED,
            waiters: HashMap::new(),
            pins: HashMap::new(),
            pin_counts: BTreeMap::new(),
            is_draining: false,
            is_committing: false,
            unpinned: Arc::default(),
        }
    }

    pub fn next_version(&self) -> u64 {
        self.next_version
    }

    pub fn last_published(&self) -> u64 {
        self.last_published
    }

    pub fn count(&self) -> usize {
        self.held.len()
    }

    /// How many versions are pinned.
    pub fn pinned(&self) -> usize {
        self.pin_counts.len()
    }

    pub fn get(&self, version: u64) -> Option<&M> {
        self.find(version).map(|(_, memory)| memory)
    }

    fn find(&self, version: u64) -> Option<&(Grant, M)> {
        self.held.iter().find(|(grant, _)| grant.version == version)
    }

    /// Replaces what `ticket` has pinned or waits for.
    pub fn pin(&mut self, ticket: u64, want: Want, may_queue: bool) -> oneshot::Receiver<Answer> {
        let (answer, answered) = oneshot::channel();
        if let Want::Exactly(version) = want
            && self.pins.get(&ticket) == Some(&version)
            && let Some((grant, _)) = self.find(version)
        {
            let _ = answer.send(Ok(grant.clone()));
            return answered;
        }

        let has_made_room = self.unpin(ticket);
        let waiter = Waiter {
            want,
            may_queue,
            answer,
        };
        self.waiters.insert(ticket, waiter);
        self.settle(ticket);
        if has_made_room {
            self.settle_all();
        }
        answered
    }

    /// Ends the pin or the wait of `ticket`, and takes off the versions that nothing needs any more.
    pub fn release(&mut self, ticket: u64) -> Vec<M> {
        self.waiters.remove(&ticket);
        if self.unpin(ticket) {
            self.settle_all();
        }
        self.take_unpinned_before_last(self.room.keep)
    }

    /// Whether that was its version's last pin.
    fn unpin(&mut self, ticket: u64) -> bool {
        let Some(version) = self.pins.remove(&ticket) else {
            return false;
        };
        let count = self.pin_counts.entry(version).or_insert(1);
        *count -= 1;
        if *count > 0 {
            return false;
        }
        self.pin_counts.remove(&version);
        self.unpinned.notify_one();
        true
    }

    fn has_room_for(&self, version: u64) -> bool {
        let most = self.room.capacity.saturating_sub(1).max(1);
        let is_pinned = self.pin_counts.contains_key(&version);
        !self.is_draining && (is_pinned || self.pin_counts.len() < most)
    }

    /// Answers the waiter, if it can be answered now.
    fn settle(&mut self, ticket: u64) {
        let waiter = &self.waiters[&ticket];
        let version = match waiter.want {
            Want::AtLeast(lowest) if self.is_committing => lowest.max(self.last_published),
            Want::AtLeast(lowest) => self
                .held
                .back()
                .map_or(lowest, |(grant, _)| lowest.max(grant.version)),
            Want::Exactly(version) => version,
        };
        let answer = match (self.find(version), waiter.want) {
            (Some((grant, _)), _) if self.has_room_for(version) => Ok(grant.clone()),
            (Some(_), _) if !waiter.may_queue => Err(Refusal::Busy),
            (None, Want::Exactly(_)) if version < self.next_version => Err(Refusal::Gone),
            _ => return,
        };

        if answer.is_ok() {
            self.pins.insert(ticket, version);
            *self.pin_counts.entry(version).or_default() += 1;
        }
        if let Some(waiter) = self.waiters.remove(&ticket) {
            let _ = waiter.answer.send(answer);
        }
    }

    fn settle_all(&mut self) {
        // Those who need one version come first, since the others can take any.
        let mut tickets: Vec<_> = self.waiters.keys().copied().collect();
        tickets.sort_by_key(|ticket| matches!(self.waiters[ticket].want, Want::AtLeast(_)));
        for ticket in tickets {
            self.settle(ticket);
        }
    }

    fn take_unpinned_before_last(&mut self, count: usize) -> Vec<M> {
        let mut freed = Vec::new();
        for index in (0..self.held.len().saturating_sub(count)).rev() {
            if !self.pin_counts.contains_key(&self.held[index].0.version) {
                freed.extend(self.held.remove(index).map(|(_, memory)| memory));
            }
        }
        freed
    }

    /// Takes off the versions that must go for one more to fit. If all are pinned, the error tells when to ask again.
    pub fn make_room(&mut self, room: Room) -> Result<Vec<M>, Arc<Notify>> {
        self.room = room;
        self.is_committing = true;
        let mut freed = self.take_unpinned_before_last(room.keep - 1);
        while self.held.len() >= room.capacity {
            let is_unpinned =
                |(grant, _): &(Grant, M)| !self.pin_counts.contains_key(&grant.version);
            let Some(oldest) = self.held.iter().position(is_unpinned) else {
                self.is_draining = true;
                return Err(self.unpinned.clone());
            };
            freed.extend(self.held.remove(oldest).map(|(_, memory)| memory));
        }
        Ok(freed)
    }

    /// Takes off every version.
    pub fn withdraw(&mut self) -> Vec<M> {
        self.held.drain(..).map(|(_, memory)| memory).collect()
    }

    /// `grant` is for the next version. Those who wait for it have it pinned before another can displace it.
    pub fn publish(&mut self, grant: Grant, memory: M) {
        self.last_published = grant.version;
        self.held.push_back((grant, memory));
        self.end_update(true);
    }

    /// Ends an update, whether or not it has published anything.
    pub fn end_update(&mut self, uses_number: bool) {
        self.next_version += u64::from(uses_number);
        self.is_draining = false;
        self.is_committing = false;
        self.settle_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const THREE: Room = Room {
        keep: 2,
        capacity: 3,
    };

    /// Tells which versions made way.
    fn publish(versions: &mut Versions<u64>, room: Room) -> Vec<u64> {
        let freed = versions.make_room(room).expect("a commit never waits");
        let version = versions.next_version();
        let grant = Grant {
            version,
            ..Grant::default()
        };
        versions.publish(grant, version);
        freed
    }

    fn answer(mut answered: oneshot::Receiver<Answer>) -> Result<u64, Refusal> {
        answered.try_recv().unwrap().map(|grant| grant.version)
    }

    #[test]
    fn past_the_capacity_pulls_queue_and_then_share_the_latest() {
        let mut versions = Versions::new(0);
        for ticket in 0..2 {
            publish(&mut versions, THREE);
            assert_eq!(
                answer(versions.pin(ticket, Want::AtLeast(0), true)),
                Ok(ticket)
            );
        }
        assert_eq!(publish(&mut versions, THREE), [0; 0]);
        assert_eq!(
            answer(versions.pin(2, Want::AtLeast(0), false)),
            Err(Refusal::Busy)
        );
        assert_eq!(answer(versions.pin(2, Want::Exactly(1), false)), Ok(1));

        let mut queue = [3, 4].map(|ticket| versions.pin(ticket, Want::AtLeast(0), true));
        assert_eq!(publish(&mut versions, THREE), [2]);
        assert!(queue[0].try_recv().is_err());
        assert_eq!(versions.release(0), [0]);
        assert_eq!(queue.map(answer), [Ok(3), Ok(3)]);
        assert_eq!(
            answer(versions.pin(5, Want::Exactly(2), true)),
            Err(Refusal::Gone)
        );
    }

    #[test]
    fn with_room_for_one_a_commit_waits_for_the_pulls_that_have_begun() {
        let one = Room {
            keep: 1,
            capacity: 1,
        };
        let mut versions = Versions::new(0);
        publish(&mut versions, one);
        assert_eq!(answer(versions.pin(1, Want::AtLeast(0), true)), Ok(0));
        assert!(versions.make_room(one).is_err());

        let late = versions.pin(2, Want::AtLeast(0), true);
        versions.release(1);
        assert_eq!(publish(&mut versions, one), [0]);
        assert_eq!(answer(late), Ok(1));
    }

    #[test]
    fn after_a_failed_commit_has_taken_the_latest_version_pulls_get_the_one_before() {
        let two = Room {
            keep: 2,
            capacity: 2,
        };
        let mut versions = Versions::new(0);
        publish(&mut versions, two);
        assert_eq!(answer(versions.pin(1, Want::AtLeast(0), true)), Ok(0));
        publish(&mut versions, two);
        assert_eq!(versions.make_room(two).unwrap(), [1]);

        let mut waiting = versions.pin(2, Want::AtLeast(0), true);
        assert!(waiting.try_recv().is_err());
        versions.end_update(false);
        assert_eq!(answer(waiting), Ok(0));
    }

    #[test]
    fn a_waiter_gets_its_version_pinned_at_once() {
        let mut versions = Versions::new(5);
        let mut waiting = versions.pin(1, Want::Exactly(6), true);
        publish(&mut versions, THREE);
        assert!(waiting.try_recv().is_err());
        (0..10).for_each(|_| drop(publish(&mut versions, THREE)));
        assert_eq!(answer(waiting), Ok(6));
        assert!(versions.get(6).is_some() && versions.get(7).is_none());
    }

    #[test]
    fn on_any_schedule_pins_hold_and_the_capacity_does_too() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let room = Room {
                keep: random.usize(1..4),
                capacity: random.usize(2..6),
            };
            let mut versions = Versions::new(0);
            for _ in 0..300 {
                let ticket = random.u64(..8);
                let near = (versions.next_version() + 1).saturating_sub(random.u64(..4));
                match random.u8(..5) {
                    0 => drop(versions.pin(ticket, Want::AtLeast(0), random.bool())),
                    1 => drop(versions.pin(ticket, Want::Exactly(near), random.bool())),
                    2 => drop(versions.release(ticket)),
                    _ => drop(publish(&mut versions, room)),
                }
                assert!(versions.count() <= room.capacity, "seed {seed}");
                let is_held = |version: &u64| versions.get(*version).is_some();
                assert!(versions.pins.values().all(is_held), "seed {seed}");
            }
            (0..8).for_each(|ticket| drop(versions.release(ticket)));
            assert!(versions.count() <= room.keep, "seed {seed}");
        }
    }
}
