//! Registrations of the local end of ops. Each lives with its allocation, and the oldest idle ones make room.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Weak, atomic::AtomicUsize},
    time::Instant,
};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::runtime;
use tokio_util::sync::CancellationToken;

use super::{
    keyring::Keyring,
    rails::Rails,
    registration::{Registration, Rights, explain, is_exhaustion},
    turns::Turns,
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
        self.0
            .lock()
            .iter_mut()
            .find(|(known, _)| *known == cache)
            .and_then(|(_, keys)| visit(keys))
    }
}

pub struct Cache {
    id: u64,
    rails: Arc<Rails>,
    counter: Arc<AtomicUsize>,
    capacity: usize,
    /// Oldest first. Nothing is registered or deregistered under this lock.
    order: Mutex<VecDeque<(Weak<Attached>, u8)>>,
    /// By the address of an allocation's keys, and the rail.
    registering: Turns<(usize, u8)>,
    /// Whoever lacks room waits here for the room that another is making.
    evicting: Mutex<()>,
}

impl Cache {
    pub fn new(rails: Arc<Rails>, counter: Arc<AtomicUsize>) -> Self {
        let capacity = rails
            .all
            .iter()
            .map(|rail| rail.attributes.max_mr as usize / 2)
            .fold(CAPACITY, usize::min);
        let (order, registering, evicting) = (Mutex::default(), Turns::new(), Mutex::default());
        Self {
            id: fastrand::u64(..),
            rails,
            counter,
            capacity,
            order,
            registering,
            evicting,
        }
    }

    /// Visits the keys of the allocation that `region` is a view of.
    #[inline]
    pub fn with_keys<T>(&self, region: &Region, visit: impl FnOnce(&mut LocalKeys) -> T) -> T {
        let attached = region.attachment::<Attached>();
        let mut all = attached.0.lock();
        let index = all
            .iter()
            .position(|(known, _)| *known == self.id)
            .unwrap_or_else(|| {
                all.push((self.id, Keyring::new(self.rails.nearest(region))));
                all.len() - 1
            });
        visit(&mut all[index].1)
    }

    /// Registers `region`'s allocation, or notes the rail's refusal. What it returns is not evicted while held.
    ///
    /// It blocks. If another run is registering the same allocation, it waits for that, until `stop`.
    pub fn register(
        &self,
        region: &Region,
        index: u8,
        counted: bool,
        began: Instant,
        stop: &CancellationToken,
    ) -> Option<Arc<Registration>> {
        let (attached, rail) = (
            Arc::downgrade(&region.attachment::<Attached>()),
            &self.rails.all[index as usize],
        );
        let turn = self.registering.take((attached.as_ptr().addr(), index));
        let _turn = runtime::Handle::current().block_on(stop.run_until_cancelled(turn))?;
        let answered = |keys: &mut LocalKeys| {
            (
                keys.get(index).cloned(),
                keys.reach(began).allowed >> index & 1 == 0,
            )
        };
        if let (known @ Some(_), _) | (known, true) = self.with_keys(region, answered) {
            return known;
        }
        self.tidy();
        let made = self.with_room(|| rail.register(&region.whole(), Rights::None));
        let made = made.map(|made| {
            Arc::new(if counted {
                made.counted(&self.counter)
            } else {
                made
            })
        });
        let held = made.as_ref().ok().cloned();
        let answer = made.map_err(|error| explain(&rail.name, "register the local memory", &error));
        self.with_keys(region, |keys| keys.record(index, answer, began));
        self.order
            .lock()
            .extend(held.is_some().then_some((attached, index)));
        held
    }

    /// Does something that takes locked memory. While there is too little, idle registrations go: half, and then all.
    pub fn with_room<T>(&self, mut act: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        for halves_kept in [1, 0] {
            match act() {
                Err(error) if is_exhaustion(&error) => {
                    let _evicting = self.evicting.lock();
                    let keep = self.order.lock().len() * halves_kept / 2;
                    self.evict(keep);
                }
                done => return done,
            }
        }
        act()
    }

    /// Now and then forgets freed memory, and keeps within the capacity.
    fn tidy(&self) {
        let mut order = self.order.lock();
        if order.len() == order.capacity() || order.len() >= self.capacity {
            order.retain(|(attached, _)| attached.strong_count() > 0);
            let len = order.len();
            order.reserve(len);
            drop(order);
            if len >= self.capacity * 7 / 8 {
                self.evict(self.capacity * 3 / 4);
            }
        }
    }

    /// Deregisters the oldest that no run holds, until `keep` are left.
    fn evict(&self, keep: usize) {
        let (mut evicted, mut order) = (Vec::new(), self.order.lock());
        let mut left = order.len();
        order.retain(|&(ref attached, rail)| {
            let take_idle = |keys: &mut LocalKeys| {
                (Arc::strong_count(keys.get(rail)?) == 1).then(|| evicted.extend(keys.remove(rail)))
            };
            let goes = left > keep
                && attached
                    .upgrade()
                    .is_none_or(|attached| attached.find(self.id, take_idle).is_some());
            left -= usize::from(goes);
            !goes
        });
        drop(order);
        drop(evicted);
    }
}

impl Drop for Cache {
    /// Memory may outlive its proc, and would keep the device open.
    fn drop(&mut self) {
        for attached in self
            .order
            .get_mut()
            .iter()
            .filter_map(|(attached, _)| attached.upgrade())
        {
            attached.0.lock().retain(|(cache, _)| *cache != self.id);
        }
    }
}
