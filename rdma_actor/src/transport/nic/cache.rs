//! The registration cache, for the local end of ops.
//!
//! Registering is slow, so an allocation is registered whole on its first use with a rail, and the
//! registration is kept. It is stored *with the allocation*, as an attachment, and not under its
//! address. So it goes when the memory is freed, and can't be mistaken for that of a later
//! allocation in the same place. The engine also drops it when a GPU's driver has mapped other
//! pages there. Where a user has registrations outlast a region, `memory/registrations.rs` sees to
//! it that an attachment is only ever that of one set of pages.
//!
//! The cache itself has only a queue of weak references, oldest first. It evicts from the front
//! when it nears its capacity, or when anything runs out of locked memory.
//!
//! # Invariants
//!
//! - A registration that a run holds is never evicted. The run's `Arc` is what shows that.
//! - Nothing is registered or evicted under the queue's lock, so slow memory delays no other.
//! - One allocation is registered with one rail by one thread at a time.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, Weak},
    time::Instant,
};

use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::runtime;
use tokio_util::sync::CancellationToken;

use super::{
    contract::Nic,
    keyed_lock::KeyedLock,
    rail_keys::RailKeys,
    rails::Rails,
    registration::{Registration, RegistrationCount, Rights, explain, is_exhaustion},
    topology::contains,
};
use crate::Region;

/// The most registrations that are kept, unless a device allows fewer than twice as many.
const CAPACITY: usize = 1 << 17;

/// A registration of local memory. It is not evicted while there is a clone of this.
pub type LocalRegistration<N> = Arc<Registration<<N as Nic>::Regions>>;

/// The registrations of one allocation.
pub type LocalKeys<N> = RailKeys<LocalRegistration<N>>;

/// What is stored with an allocation. Each proc of this process that has used it has a cache of its
/// own, and so an entry here.
struct Attachment<N: Nic>(Mutex<SmallVec<[CacheKeys<N>; 1]>>);

struct CacheKeys<N: Nic> {
    cache_id: u64,
    keys: LocalKeys<N>,
}

impl<N: Nic> Default for Attachment<N> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<N: Nic> Attachment<N> {
    /// Takes out a cache's registration with `rail`, unless a run holds it.
    fn take_idle(&self, cache_id: u64, rail: u8) -> Option<LocalRegistration<N>> {
        let mut entries = self.0.lock();
        let entry = entries
            .iter_mut()
            .find(|entry| entry.cache_id == cache_id)?;

        if Arc::strong_count(entry.keys.get(rail)?) > 1 {
            return None;
        }
        entry.keys.remove(rail)
    }
}

/// A registration's place in the order of eviction.
struct Queued<N: Nic> {
    attachment: Weak<Attachment<N>>,
    rail: u8,
}

/// The registrations of one proc's local memory.
pub struct RegistrationCache<N: Nic> {
    id: u64,
    rails: Arc<Rails<N>>,
    count: RegistrationCount,
    capacity: usize,
    /// Oldest first. Nothing is registered or evicted under this lock.
    queue: Mutex<VecDeque<Queued<N>>>,
    /// Its keys are the address of an allocation's attachment, and a rail.
    registering: KeyedLock<(usize, u8)>,
    /// Whoever lacks room waits here for the room that another is making.
    evicting: Mutex<()>,
}

impl<N: Nic> RegistrationCache<N> {
    pub fn new(rails: Arc<Rails<N>>, count: RegistrationCount) -> Self {
        let device_limits = rails.all().iter().map(|rail| rail.nic.max_regions() / 2);
        let capacity = device_limits.fold(CAPACITY, usize::min);

        Self {
            id: fastrand::u64(..),
            rails,
            count,
            capacity,
            queue: Mutex::default(),
            registering: KeyedLock::new(),
            evicting: Mutex::default(),
        }
    }

    /// Visits the keys of the allocation that `region` is a view of. They are locked meanwhile.
    #[inline]
    pub fn with_keys<T>(&self, region: &Region, visit: impl FnOnce(&mut LocalKeys<N>) -> T) -> T {
        self.with_keys_in(&region.attachment(), region, visit)
    }

    #[inline]
    fn with_keys_in<T>(
        &self,
        attachment: &Attachment<N>,
        region: &Region,
        visit: impl FnOnce(&mut LocalKeys<N>) -> T,
    ) -> T {
        let mut entries = attachment.0.lock();

        let index = match entries.iter().position(|entry| entry.cache_id == self.id) {
            Some(index) => index,
            None => {
                entries.push(CacheKeys {
                    cache_id: self.id,
                    keys: RailKeys::new(self.rails.nearest(region)),
                });
                entries.len() - 1
            }
        };
        visit(&mut entries[index].keys)
    }

    /// Registers `region`'s allocation with a rail, for a run that began at `began`. If the rail
    /// refuses, that is noted in the allocation's keys. `is_counted` is for users' memory.
    ///
    /// This blocks, and must be called in a runtime's context. If another run is registering the
    /// same allocation, it waits for that one, or until `stop`.
    pub fn register(
        &self,
        region: &Region,
        rail: u8,
        is_counted: bool,
        began: Instant,
        stop: &CancellationToken,
    ) -> Option<LocalRegistration<N>> {
        // If the memory gets other pages meanwhile, the result must not go to their attachment.
        let attachment = region.watched_attachment::<Attachment<N>>();
        let locking = self
            .registering
            .lock((Arc::as_ptr(&attachment).addr(), rail));
        let _guard = runtime::Handle::current().block_on(stop.run_until_cancelled(locking))?;

        // Whoever had the lock before may have got the rail's answer.
        let (known, refusing) = self.with_keys_in(&attachment, region, |keys| {
            (keys.get(rail).cloned(), keys.refusing_rails(began))
        });
        if known.is_some() || contains(refusing, rail) {
            return known;
        }

        self.tidy();
        let answer = self.register_whole(region, rail, is_counted);
        let registration = answer.as_ref().ok().cloned();
        self.with_keys_in(&attachment, region, |keys| keys.record(rail, answer, began));

        if registration.is_some() {
            let attachment = Arc::downgrade(&attachment);
            self.queue.lock().push_back(Queued { attachment, rail });
        }
        registration
    }

    fn register_whole(
        &self,
        region: &Region,
        rail: u8,
        is_counted: bool,
    ) -> Result<LocalRegistration<N>, String> {
        let rail = self.rails.rail(rail);
        let mut registration = self
            .with_room(|| rail.nic.register(&region.whole(), Rights::None))
            .map_err(|error| explain(&rail.name, "register the local memory", &error))?;

        if is_counted {
            registration = registration.counted_in(&self.count);
        }
        Ok(Arc::new(registration))
    }

    /// Does something that takes locked memory. While there is too little, idle registrations are
    /// evicted: first the older half, and then all.
    pub fn with_room<T>(&self, mut action: impl FnMut() -> io::Result<T>) -> io::Result<T> {
        for halves_kept in [1, 0] {
            match action() {
                Err(error) if is_exhaustion(&error) => {
                    let _evicting = self.evicting.lock();
                    let keep = self.queue.lock().len() * halves_kept / 2;
                    self.evict(keep);
                }
                result => return result,
            }
        }
        action()
    }

    /// Forgets freed memory, and keeps within the capacity. That takes a pass over the queue, so it
    /// is done only when the queue would have to grow, or the cache is full.
    fn tidy(&self) {
        let mut queue = self.queue.lock();
        if queue.len() < queue.capacity() && queue.len() < self.capacity {
            return;
        }

        queue.retain(|queued| queued.attachment.strong_count() > 0);
        let len = queue.len();
        // Room for as many again puts the next pass off.
        queue.reserve(len);
        drop(queue);

        if len >= self.capacity * 7 / 8 {
            self.evict(self.capacity * 3 / 4);
        }
    }

    /// Deregisters the oldest that no run holds, until `keep` are left.
    fn evict(&self, keep: usize) {
        let mut evicted = Vec::new();
        let mut queue = self.queue.lock();
        let mut left = queue.len();

        queue.retain(|queued| {
            if left <= keep {
                return true;
            }
            // If the memory has been freed, its registration is gone already.
            if let Some(attachment) = queued.attachment.upgrade() {
                let Some(idle) = attachment.take_idle(self.id, queued.rail) else {
                    return true;
                };
                evicted.push(idle);
            }
            left -= 1;
            false
        });

        // Deregistering is slow, so the lock goes first.
        drop(queue);
        drop(evicted);
    }
}

impl<N: Nic> Drop for RegistrationCache<N> {
    /// Memory may outlive its proc, and its registrations would keep the device open.
    fn drop(&mut self) {
        for queued in self.queue.get_mut().iter() {
            if let Some(attachment) = queued.attachment.upgrade() {
                let mut entries = attachment.0.lock();
                entries.retain(|entry| entry.cache_id != self.id);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::testing::{TestNic, rails},
        *,
    };

    struct Rig {
        cache: RegistrationCache<TestNic>,
        rails: Arc<Rails<TestNic>>,
        count: RegistrationCount,
        runtime: runtime::Runtime,
    }

    impl Rig {
        fn new(nics: impl IntoIterator<Item = TestNic>) -> Self {
            let rails = rails(nics);
            let count = RegistrationCount::default();
            Self {
                cache: RegistrationCache::new(rails.clone(), count.clone()),
                rails,
                count,
                runtime: runtime::Builder::new_current_thread().build().unwrap(),
            }
        }

        fn nic(&self, rail: u8) -> &TestNic {
            &self.rails.rail(rail).nic
        }

        fn register(&self, region: &Region, rail: u8) -> Option<LocalRegistration<TestNic>> {
            let _context = self.runtime.enter();
            let stop = CancellationToken::new();
            self.cache
                .register(region, rail, true, Instant::now(), &stop)
        }

        /// Which of `regions` are registered with the first rail.
        fn cached(&self, regions: &[Region]) -> Vec<usize> {
            let is_cached = |region| self.cache.with_keys(region, |keys| keys.get(0).is_some());
            (0..regions.len())
                .filter(|&index| is_cached(&regions[index]))
                .collect()
        }
    }

    fn allocations(count: usize) -> Vec<Region> {
        (0..count).map(|_| Region::from(vec![0; 100])).collect()
    }

    #[test]
    fn all_views_of_an_allocation_share_one_registration_on_each_rail() {
        let rig = Rig::new([TestNic::on(1), TestNic::on(2)]);
        let region = Region::from(vec![0; 100]);

        let first = rig.register(&region.slice(..10).unwrap(), 0).unwrap();
        let second = rig.register(&region.slice(50..).unwrap(), 0).unwrap();
        assert!(Arc::ptr_eq(&first, &second));
        assert_eq!([rig.nic(0).attempts(), rig.nic(1).attempts()], [1, 0]);

        rig.register(&region, 1).unwrap();
        assert_eq!([rig.nic(0).attempts(), rig.nic(1).attempts()], [1, 1]);
        assert_eq!(rig.count.get(), 2);
    }

    #[test]
    #[allow(unsafe_code)]
    fn a_registration_ends_when_other_pages_are_mapped_at_its_addresses() {
        let rig = Rig::new([TestNic::on(1)]);
        let range = cuda_stand_in::VirtualRange::new(cuda_stand_in::StandIn::load(), 2, false);
        // SAFETY: the addresses are never given back.
        let region = unsafe { Region::from_cuda(range.address as *mut u8, range.len, true, ()) };
        let region = region.unwrap();

        let registrations_after_an_op = || {
            region.detach_if_remapped().unwrap();
            rig.register(&region, 0).unwrap();
            (rig.nic(0).attempts(), rig.nic(0).registered())
        };
        assert_eq!(registrations_after_an_op(), (1, 1));
        assert_eq!(registrations_after_an_op(), (1, 1));

        range.unmap();
        range.map();
        assert_eq!(registrations_after_an_op(), (2, 1));
    }

    #[test]
    #[allow(unsafe_code)]
    fn a_kept_registration_serves_no_later_allocation_at_its_address() {
        cuda_stand_in::StandIn::load();
        let rig = Rig::new([TestNic::on(1)]);
        let kept = crate::Registrations::default();
        let mut last_address = std::ptr::null_mut();

        // Another test's thread may take the address in between.
        for allocations in 1..1000 {
            let owner = Region::from(crate::cuda::DeviceBuffer::zeroed(0, 1 << 20).unwrap());
            for _ in 0..2 {
                // SAFETY: the region keeps the owner.
                let region = unsafe { Region::from_cuda(owner.as_ptr(), 100, true, owner.clone()) };
                rig.register(&region.unwrap().with_registrations(&kept), 0)
                    .unwrap();
            }
            assert_eq!(rig.nic(0).attempts(), allocations);
            assert_eq!(rig.nic(0).registered(), 1);

            if std::mem::replace(&mut last_address, owner.as_ptr()) == owner.as_ptr() {
                return;
            }
        }
        panic!("no address came twice");
    }

    #[test]
    fn a_registration_goes_with_its_memory_or_with_the_cache() {
        let rig = Rig::new([TestNic::on(1)]);
        let mut regions = allocations(2);
        for region in &regions {
            rig.register(region, 0).unwrap();
        }
        assert_eq!([rig.nic(0).registered(), rig.count.get()], [2, 2]);

        regions.pop();
        assert_eq!([rig.nic(0).registered(), rig.count.get()], [1, 1]);

        drop(rig.cache);
        assert_eq!(rig.rails.rail(0).nic.registered(), 0);
        assert_eq!(rig.count.get(), 0);
    }

    #[test]
    fn the_oldest_idle_registrations_make_room_when_locked_memory_runs_out() {
        let rig = Rig::new([TestNic::on(1).with_room(4)]);
        let regions = allocations(5);

        let _in_use = rig.register(&regions[0], 0).unwrap();
        for region in &regions[1..] {
            rig.register(region, 0).unwrap();
        }
        assert_eq!(rig.cached(&regions), [0, 3, 4]);
        assert_eq!(rig.nic(0).registered(), 3);
    }

    #[test]
    fn the_cache_keeps_within_half_of_the_devices_regions() {
        let mut nic = TestNic::on(1);
        nic.max_regions = 32;
        let rig = Rig::new([nic]);
        let regions = allocations(100);

        for region in &regions {
            rig.register(region, 0).unwrap();
            assert!(rig.nic(0).registered() <= 16);
        }
        assert!(
            rig.cached(&regions)
                .into_iter()
                .rev()
                .take(12)
                .eq((88..100).rev())
        );
    }

    #[test]
    fn with_nothing_to_evict_a_rail_refuses_and_is_not_asked_again() {
        let rig = Rig::new([TestNic::on(1).with_room(1), TestNic::on(2)]);
        let regions = allocations(2);
        let _in_use = rig.register(&regions[0], 0).unwrap();

        assert!(rig.register(&regions[1], 0).is_none());
        let attempts = rig.nic(0).attempts();
        assert!(rig.register(&regions[1], 0).is_none());
        assert_eq!(rig.nic(0).attempts(), attempts);

        let refusal = |keys: &mut LocalKeys<TestNic>| keys.refusal(Instant::now()).cloned();
        let reason = rig.cache.with_keys(&regions[1], refusal).unwrap();
        assert!(reason.starts_with("test0 can't register"), "{reason}");
        assert!(rig.register(&regions[1], 1).is_some());
    }
}
