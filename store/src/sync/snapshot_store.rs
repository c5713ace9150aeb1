//! The versions that one rank has, and the pulls that read or wait for them. It has no I/O and no
//! clock.
//!
//! A pull *pins* its version, and a pinned snapshot is never taken away. Memory is bounded on the
//! pulls' side instead: at most `capacity - 1` versions are pinned, so a commit always finds a
//! snapshot to write. A pull that would pin one more queues, and the whole queue takes the latest
//! version together once there is room.
//!
//! With a capacity of one that can't work, so commits and pulls alternate: a commit keeps new pulls
//! out, and waits for those that have begun.
//!
//! A pull has at most one pin or one wait here. Methods that take versions out return their memory,
//! so that the caller can reuse it, or free it with no lock held.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, oneshot};

use super::manifest::VersionInfo;

/// Which versions will do for a pull.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) enum VersionReq {
    /// The latest, once that is this or later.
    AtLeast(u64),
    Exactly(u64),
}

impl VersionReq {
    pub fn lowest(self) -> u64 {
        match self {
            Self::AtLeast(version) | Self::Exactly(version) => version,
        }
    }
}

/// Why a version was not pinned.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Refusal {
    /// It has come and gone.
    Gone,
    /// There is no room for another pin, and the pull would not queue.
    Busy,
    /// Any that would do has made way for a commit, and the pull would not queue. This is the next.
    NoneBefore(u64),
}

pub(super) type PinResult = Result<VersionInfo, Refusal>;

/// A pull that waits for its version to be published, or for room to pin it.
struct Waiter {
    wanted: VersionReq,
    may_queue: bool,
    answer: oneshot::Sender<PinResult>,
}

/// How many versions a rank holds.
#[derive(Debug, Clone, Copy)]
pub(super) struct Retention {
    /// How many of the last versions stay though no pull has them, as far as the capacity allows.
    pub keep: usize,
    /// The most versions at once, with the one that is being written.
    pub capacity: usize,
}

impl Retention {
    /// For versions that have no memory of their own.
    const UNLIMITED: Self = Self {
        keep: 1,
        capacity: usize::MAX,
    };
}

/// How many versions there are now.
#[derive(Debug, Clone, Copy)]
pub(super) struct Usage {
    pub held: usize,
    /// How many of those are pinned.
    pub pinned: usize,
}

struct Entry<M> {
    info: VersionInfo,
    memory: M,
}

/// `M` is the memory that a version is in.
pub(super) struct SnapshotStore<M> {
    /// The oldest comes first.
    entries: VecDeque<Entry<M>>,
    next_version: u64,
    last_published: u64,
    retention: Retention,

    /// By the pull's id.
    waiters: HashMap<u64, Waiter>,
    /// By the pull's id: the version that it has pinned.
    pins: HashMap<u64, u64>,
    /// By version: how many pulls have pinned it, which is never 0.
    pin_counts: BTreeMap<u64, usize>,

    /// A commit has made room, which may have taken the latest version.
    is_committing: bool,
    /// A commit waits for a snapshot, so no pull may begin.
    is_draining: bool,
    /// Wakes that commit when a version loses its last pin.
    unpinned: Arc<Notify>,
}

impl<M> SnapshotStore<M> {
    pub fn new(first_version: u64) -> Self {
        Self {
            entries: VecDeque::new(),
            next_version: first_version,
            last_published: first_version,
            retention: Retention::UNLIMITED,
            waiters: HashMap::new(),
            pins: HashMap::new(),
            pin_counts: BTreeMap::new(),
            is_committing: false,
            is_draining: false,
            unpinned: Arc::default(),
        }
    }

    pub fn next_version(&self) -> u64 {
        self.next_version
    }

    pub fn last_published(&self) -> u64 {
        self.last_published
    }

    pub fn usage(&self) -> Usage {
        Usage {
            held: self.entries.len(),
            pinned: self.pin_counts.len(),
        }
    }

    pub fn get(&self, version: u64) -> Option<&M> {
        self.find(version).map(|entry| &entry.memory)
    }

    fn find(&self, version: u64) -> Option<&Entry<M>> {
        let mut entries = self.entries.iter();
        entries.find(|entry| entry.info.version == version)
    }

    fn is_pinned(&self, version: u64) -> bool {
        self.pin_counts.contains_key(&version)
    }
}

// What pulls do.
impl<M> SnapshotStore<M> {
    /// Replaces what the pull has pinned or waits for. The answer comes now or later.
    pub fn pin(
        &mut self,
        pull_id: u64,
        wanted: VersionReq,
        may_queue: bool,
    ) -> oneshot::Receiver<PinResult> {
        let (answer, answered) = oneshot::channel();

        // A pull that asks for the version that it has keeps that pin, with or without room.
        if let VersionReq::Exactly(version) = wanted
            && self.pins.get(&pull_id) == Some(&version)
            && let Some(entry) = self.find(version)
        {
            let _ = answer.send(Ok(entry.info.clone()));
            return answered;
        }

        let has_made_room = self.unpin(pull_id);
        let waiter = Waiter {
            wanted,
            may_queue,
            answer,
        };
        self.waiters.insert(pull_id, waiter);

        // If its old pin has made room, this pull is the first to get that.
        self.try_answer(pull_id);
        if has_made_room {
            self.try_answer_all();
        }
        answered
    }

    /// Ends the pull's pin or its wait, and takes out the versions that nothing needs any more.
    pub fn release(&mut self, pull_id: u64) -> Vec<M> {
        self.waiters.remove(&pull_id);
        if self.unpin(pull_id) {
            self.try_answer_all();
        }

        self.evict_unpinned_but_last(self.retention.keep)
    }

    /// Ends the pull's pin, and tells whether that was its version's last.
    fn unpin(&mut self, pull_id: u64) -> bool {
        let Some(version) = self.pins.remove(&pull_id) else {
            return false;
        };

        if let Some(count) = self.pin_counts.get_mut(&version)
            && *count > 1
        {
            *count -= 1;
            return false;
        }

        self.pin_counts.remove(&version);
        self.unpinned.notify_one();
        true
    }

    fn has_room_to_pin(&self, version: u64) -> bool {
        if self.is_draining {
            return false;
        }

        let most_pinned = self.retention.capacity.saturating_sub(1).max(1);
        self.is_pinned(version) || self.pin_counts.len() < most_pinned
    }

    /// The version that `wanted` stands for now, which may not be here.
    fn resolve(&self, wanted: VersionReq) -> u64 {
        match wanted {
            VersionReq::Exactly(version) => version,
            // If the commit has taken the latest version, wait for the next. Don't go back.
            VersionReq::AtLeast(lowest) if self.is_committing => lowest.max(self.last_published),
            VersionReq::AtLeast(lowest) => match self.entries.back() {
                Some(latest) => lowest.max(latest.info.version),
                None => lowest,
            },
        }
    }

    /// Answers a waiter, unless it has to go on waiting.
    fn try_answer(&mut self, pull_id: u64) {
        let waiter = &self.waiters[&pull_id];
        let version = self.resolve(waiter.wanted);
        let is_exact = matches!(waiter.wanted, VersionReq::Exactly(_));

        let answer = match self.find(version) {
            Some(entry) if self.has_room_to_pin(version) => Ok(entry.info.clone()),
            Some(_) if !waiter.may_queue => Err(Refusal::Busy),
            None if is_exact && version < self.next_version => Err(Refusal::Gone),
            None if !waiter.may_queue && version < self.next_version => {
                Err(Refusal::NoneBefore(self.next_version))
            }
            // It queues for room, or its version is still to come.
            Some(_) | None => return,
        };

        if answer.is_ok() {
            self.pins.insert(pull_id, version);
            *self.pin_counts.entry(version).or_default() += 1;
        }
        if let Some(waiter) = self.waiters.remove(&pull_id) {
            let _ = waiter.answer.send(answer);
        }
    }

    fn try_answer_all(&mut self) {
        // Those who need one version come first, since the others can take any.
        let mut pull_ids: Vec<_> = self.waiters.keys().copied().collect();
        pull_ids.sort_by_key(|id| matches!(self.waiters[id].wanted, VersionReq::AtLeast(_)));

        for pull_id in pull_ids {
            self.try_answer(pull_id);
        }
    }
}

// What the publisher does.
impl<M> SnapshotStore<M> {
    /// Takes out the versions that must go for one more to fit. If all are pinned, the error is
    /// what to wait on before trying again.
    pub fn make_room(&mut self, retention: Retention) -> Result<Vec<M>, Arc<Notify>> {
        self.retention = retention;
        self.is_committing = true;

        // The new version will be one of those that are kept.
        let mut evicted = self.evict_unpinned_but_last(retention.keep - 1);

        // The capacity outranks the wish to keep versions.
        while self.entries.len() >= retention.capacity {
            let is_unpinned = |entry: &Entry<M>| !self.is_pinned(entry.info.version);
            let Some(oldest) = self.entries.iter().position(is_unpinned) else {
                self.is_draining = true;
                return Err(self.unpinned.clone());
            };
            evicted.extend(self.evict(oldest));
        }
        Ok(evicted)
    }

    /// Takes out every version, pinned or not. Only direct mode does this.
    pub fn withdraw(&mut self) -> Vec<M> {
        self.entries.drain(..).map(|entry| entry.memory).collect()
    }

    /// Adds the next version. Those who wait for it have it pinned before another can displace it.
    pub fn publish(&mut self, info: VersionInfo, memory: M) {
        self.last_published = info.version;
        self.entries.push_back(Entry { info, memory });
        self.end_update(true);
    }

    /// Ends an update, whether or not it has published anything.
    pub fn end_update(&mut self, uses_number: bool) {
        if uses_number {
            self.next_version += 1;
        }
        self.is_committing = false;
        self.is_draining = false;

        self.try_answer_all();
    }

    /// Takes out the versions that are neither pinned nor among the last `count`.
    fn evict_unpinned_but_last(&mut self, count: usize) -> Vec<M> {
        let older = self.entries.len().saturating_sub(count);

        let mut evicted = Vec::new();
        for index in (0..older).rev() {
            if !self.is_pinned(self.entries[index].info.version) {
                evicted.extend(self.evict(index));
            }
        }
        evicted
    }

    fn evict(&mut self, index: usize) -> Option<M> {
        self.entries.remove(index).map(|entry| entry.memory)
    }
}

#[cfg(test)]
mod tests {
    use super::{VersionReq::*, *};

    const THREE: Retention = Retention {
        keep: 2,
        capacity: 3,
    };

    /// Tells which versions made way.
    fn publish(versions: &mut SnapshotStore<u64>, retention: Retention) -> Vec<u64> {
        let freed = versions.make_room(retention).expect("a commit never waits");
        let version = versions.next_version();
        let info = VersionInfo {
            version,
            ..VersionInfo::default()
        };
        versions.publish(info, version);
        freed
    }

    fn answer(mut answered: oneshot::Receiver<PinResult>) -> Result<u64, Refusal> {
        answered.try_recv().unwrap().map(|info| info.version)
    }

    #[test]
    fn past_the_capacity_pulls_queue_and_then_share_the_latest() {
        let mut versions = SnapshotStore::new(0);
        for pull_id in 0..2 {
            publish(&mut versions, THREE);
            assert_eq!(answer(versions.pin(pull_id, AtLeast(0), true)), Ok(pull_id));
        }
        assert_eq!(publish(&mut versions, THREE), [0; 0]);
        assert_eq!(
            answer(versions.pin(2, AtLeast(0), false)),
            Err(Refusal::Busy)
        );
        assert_eq!(answer(versions.pin(2, Exactly(1), false)), Ok(1));

        let mut queue = [3, 4].map(|pull_id| versions.pin(pull_id, AtLeast(0), true));
        assert_eq!(publish(&mut versions, THREE), [2]);
        assert!(queue[0].try_recv().is_err());
        assert_eq!(versions.release(0), [0]);
        assert_eq!(queue.map(answer), [Ok(3), Ok(3)]);
        assert_eq!(
            answer(versions.pin(5, Exactly(2), true)),
            Err(Refusal::Gone)
        );
    }

    #[test]
    fn with_room_for_one_a_commit_waits_for_the_pulls_that_have_begun() {
        let one = Retention {
            keep: 1,
            capacity: 1,
        };
        let mut versions = SnapshotStore::new(0);
        publish(&mut versions, one);
        assert_eq!(answer(versions.pin(1, AtLeast(0), true)), Ok(0));
        assert!(versions.make_room(one).is_err());

        let late = versions.pin(2, AtLeast(0), true);
        versions.release(1);
        assert_eq!(publish(&mut versions, one), [0]);
        assert_eq!(answer(late), Ok(1));
    }

    #[test]
    fn after_a_failed_commit_has_taken_the_latest_version_pulls_get_the_one_before() {
        let two = Retention {
            keep: 2,
            capacity: 2,
        };
        let mut versions = SnapshotStore::new(0);
        publish(&mut versions, two);
        assert_eq!(answer(versions.pin(1, AtLeast(0), true)), Ok(0));
        publish(&mut versions, two);
        assert_eq!(versions.make_room(two).unwrap(), [1]);

        let mut waiting = versions.pin(2, AtLeast(0), true);
        assert!(waiting.try_recv().is_err());
        versions.end_update(false);
        assert_eq!(answer(waiting), Ok(0));
    }

    #[test]
    fn a_pull_from_several_ranks_is_told_that_a_commit_has_taken_the_latest_version() {
        let one = Retention {
            keep: 1,
            capacity: 1,
        };
        let mut versions = SnapshotStore::new(0);
        publish(&mut versions, one);
        assert_eq!(versions.make_room(one).unwrap(), [0]);

        let refused = answer(versions.pin(1, AtLeast(0), false));
        assert_eq!(refused, Err(Refusal::NoneBefore(1)));

        let waiting = versions.pin(1, AtLeast(1), false);
        publish(&mut versions, one);
        assert_eq!(answer(waiting), Ok(1));
    }

    #[test]
    fn a_waiter_gets_its_version_pinned_at_once() {
        let mut versions = SnapshotStore::new(5);
        let mut waiting = versions.pin(1, Exactly(6), true);
        publish(&mut versions, THREE);
        assert!(waiting.try_recv().is_err());
        for _ in 0..10 {
            publish(&mut versions, THREE);
        }
        assert_eq!(answer(waiting), Ok(6));
        assert!(versions.get(6).is_some() && versions.get(7).is_none());
    }

    #[test]
    fn on_any_schedule_pins_hold_and_the_capacity_does_too() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let retention = Retention {
                keep: random.usize(1..4),
                capacity: random.usize(2..6),
            };
            let mut versions = SnapshotStore::new(0);
            for _ in 0..300 {
                let pull_id = random.u64(..8);
                let near = (versions.next_version() + 1).saturating_sub(random.u64(..4));
                match random.u8(..5) {
                    0 => drop(versions.pin(pull_id, AtLeast(0), random.bool())),
                    1 => drop(versions.pin(pull_id, Exactly(near), random.bool())),
                    2 => drop(versions.release(pull_id)),
                    _ => drop(publish(&mut versions, retention)),
                }
                assert!(versions.usage().held <= retention.capacity, "seed {seed}");
                let is_held = |version: &u64| versions.get(*version).is_some();
                assert!(versions.pins.values().all(is_held), "seed {seed}");
            }

            for pull_id in 0..8 {
                versions.release(pull_id);
            }
            assert!(versions.usage().held <= retention.keep, "seed {seed}");
        }
    }
}
