//! Registrations of the local end of ops. Each lives with its allocation, and the oldest idle ones make room.

use std::{
    collections::VecDeque,
    sync::{Arc, Weak, atomic::AtomicUsize},
    time::Instant,
};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{
    keyring::Keyring,
    rails::Rails,
    registration::{Registration, Rights, explain, is_exhaustion},
};
use crate::Region;

/// The most that are kept, unless a device has fewer than twice as many.
const CAPACITY: usize = 1 << 17;

pub type LocalKeys = Keyring<Arc<Registration>>;

/// An allocation's keys, for each proc of this process that has used it.
#[derive(Default)]
struct Attached(Mutex<SmallVec<[(u64, LocalKeys); 1]>>);

impl Attached {
    fn find<T>(&self, cache: u64, visit: impl FnOnce(&mut LocalKeys) -> Option<T>) -> Option<T> {
        self.0.lock().iter_mut().find(|(known, _)| *known == cache).and_then(|(_, keys)| visit(keys))
    }
}

pub struct Cache {
    id: u64,
    rails: Arc<Rails>,
    counter: Arc<AtomicUsize>,
    capacity: usize,
    /// Oldest first. Holding this lock also keeps two runs from registering the same memory.
    order: Mutex<VecDeque<(Weak<Attached>, u8)>>,
}

impl Cache {
    pub fn new(rails: Arc<Rails>, counter: Arc<AtomicUsize>) -> Self {
        let capacity = rails.all.iter().map(|rail| rail.attributes.max_mr as usize / 2).fold(CAPACITY, usize::min);
        Self { id: fastrand::u64(..), rails, counter, capacity, order: Mutex::default() }
    }

    /// Visits the keys of the allocation that `region` is a view of.
    #[inline]
    pub fn with_keys<T>(&self, region: &Region, visit: impl FnOnce(&mut LocalKeys) -> T) -> T {
        let attached = region.attachment::<Attached>();
        let mut all = attached.0.lock();
        let index = all.iter().position(|(known, _)| *known == self.id).unwrap_or_else(|| {
            all.push((self.id, Keyring::new(self.rails.nearest(region))));
            all.len() - 1
        });
        visit(&mut all[index].1)
    }

    /// Registers `region`'s allocation, or notes the rail's refusal. It blocks. What it returns is not evicted while held.
    pub fn register(&self, region: &Region, index: u8, counted: bool, began: Instant) -> Option<Arc<Registration>> {
        let (mut order, rail) = (self.order.lock(), &self.rails.all[index as usize]);
        let answered = |keys: &mut LocalKeys| (keys.get(index).cloned(), keys.reach(began).allowed >> index & 1 == 0);
        if let (known @ Some(_), _) | (known, true) = self.with_keys(region, answered) {
            return known;
        }
        if order.len() == order.capacity() || order.len() >= self.capacity {
            order.retain(|(attached, _)| attached.strong_count() > 0);
            if order.len() >= self.capacity * 7 / 8 {
                self.evict(&mut order, self.capacity * 3 / 4);
            }
            let room = order.len();
            order.reserve(room);
        }
        let register = || rail.register(&region.whole(), Rights::None);
        let made = register().or_else(|error| match is_exhaustion(&error) && self.evict(&mut order, 0) {
            true => register(),
            false => Err(error),
        });
        let made = made.map(|made| Arc::new(if counted { made.counted(&self.counter) } else { made }));
        let held = made.as_ref().ok().cloned();
        order.extend(held.is_some().then(|| (Arc::downgrade(&region.attachment()), index)));
        let answer = made.map_err(|error| explain(&rail.name, "register the local memory", &error));
        self.with_keys(region, |keys| keys.record(index, answer, began));
        held
    }

    /// Deregisters the oldest that no run holds, until `keep` are left. True if there were any.
    fn evict(&self, order: &mut VecDeque<(Weak<Attached>, u8)>, keep: usize) -> bool {
        let (before, mut left) = (order.len(), order.len());
        order.retain(|&(ref attached, rail)| {
            let take_idle = |keys: &mut LocalKeys| (Arc::strong_count(keys.get(rail)?) == 1).then(|| keys.remove(rail));
            let goes =
                left > keep && attached.upgrade().is_none_or(|attached| attached.find(self.id, take_idle).is_some());
            left -= usize::from(goes);
            !goes
        });
        left < before
    }
}

impl Drop for Cache {
    /// Memory may outlive its proc, and would keep the device open.
    fn drop(&mut self) {
        for attached in self.order.get_mut().iter().filter_map(|(attached, _)| attached.upgrade()) {
            attached.0.lock().retain(|(cache, _)| *cache != self.id);
        }
    }
}
