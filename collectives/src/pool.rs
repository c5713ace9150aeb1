//! Memory of the group's own that is kept from one op to the next.
//!
//! Pinning memory, registering it with a NIC and mapping it into a peer each take longer than
//! filling it. Ops of a training loop repeat, so what one has used serves the next.
//!
//! A pool frees nothing itself, since that can block. It gives what it doesn't keep to its caller.

use actix_rdma::{Error, Location, RdmaClient, Region, cuda::DeviceBuffer};
use parking_lot::Mutex;

/// The idle bytes beyond which a pool gives up its oldest, unless its group needs more.
pub(crate) const KEPT: usize = 256 << 20;
const SMALLEST: usize = 64 << 10;

/// Where memory is to be.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    Host,
    /// Host memory that this GPU copies to and from with no help from the processor.
    PinnedFor(u32),
    Gpu(u32),
}

impl Place {
    /// The host memory that is best for a copy of `region`.
    pub fn host_for(region: &Region) -> Self {
        match region.location() {
            Location::Cuda(gpu) => Self::PinnedFor(gpu),
            _ => Self::Host,
        }
    }
}

/// Buffers of one class can stand in for each other.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Class {
    pub place: Place,
    pub capacity: usize,
}

impl Class {
    /// The class for `len` bytes. There are two for each doubling.
    pub fn of(place: Place, len: usize) -> Self {
        let len = len.max(SMALLEST);
        let capacity = len.next_multiple_of(len.next_power_of_two() / 4);
        Self { place, capacity }
    }

    /// A new buffer, whose copies wait for none of the user's streams.
    pub fn alloc(self, rdma: &RdmaClient) -> Result<Region, Error> {
        let region: Region = match self.place {
            Place::Host => rdma.alloc(self.capacity)?.into(),
            Place::PinnedFor(gpu) => rdma.alloc_pinned(gpu, self.capacity)?,
            Place::Gpu(gpu) => DeviceBuffer::zeroed(gpu, self.capacity)?.into(),
        };
        Ok(region.settled())
    }
}

pub(crate) struct Pool<T> {
    /// Oldest first. `None` once the pool is closed.
    idle: Mutex<Option<Vec<(Class, T)>>>,
    /// In bytes.
    limit: usize,
}

impl<T> Pool<T> {
    pub fn new(limit: usize) -> Self {
        Self {
            idle: Mutex::new(Some(Vec::new())),
            limit,
        }
    }

    /// The buffer of this class that was used last, so that repeated ops use the same ones.
    pub fn take(&self, class: Class) -> Option<T> {
        let mut idle = self.idle.lock();
        let idle = idle.as_mut()?;
        let index = idle.iter().rposition(|(found, _)| *found == class)?;
        Some(idle.remove(index).1)
    }

    /// Keeps all of `buffers`, and as many of the older ones as fit beside them within the limit.
    #[must_use = "these are not kept"]
    pub fn put(&self, buffers: impl IntoIterator<Item = (Class, T)>) -> Vec<(Class, T)> {
        let mut idle = self.idle.lock();
        let Some(idle) = idle.as_mut() else {
            return buffers.into_iter().collect();
        };
        let older = idle.len();
        idle.extend(buffers);

        let mut total: usize = idle.iter().map(|(class, _)| class.capacity).sum();
        let mut evicted = 0;
        while total > self.limit && evicted < older {
            total -= idle[evicted].0.capacity;
            evicted += 1;
        }
        idle.drain(..evicted).collect()
    }

    #[must_use = "these are not kept"]
    pub fn take_all(&self) -> Vec<(Class, T)> {
        let mut idle = self.idle.lock();
        idle.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// From now on it keeps nothing.
    #[must_use = "these are not kept"]
    pub fn close(&self) -> Vec<(Class, T)> {
        self.idle.lock().take().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_wastes_at_most_a_third() {
        for len in (SMALLEST..1 << 30).step_by(999_983) {
            let capacity = Class::of(Place::Host, len).capacity;
            assert!(len <= capacity && capacity <= len + len / 2, "{len}");
        }
    }

    #[test]
    fn the_oldest_buffers_make_room_but_never_those_just_used() {
        let pool = Pool::new(KEPT);
        let half = Class::of(Place::Host, KEPT / 2);
        for number in 0..3 {
            assert_eq!(pool.put([(half, number)]).len(), number / 2);
        }
        assert_eq!([(); 3].map(|()| pool.take(half)), [Some(2), Some(1), None]);

        let large = Class::of(Place::Gpu(0), KEPT);
        assert!(pool.put([(half, 3)]).is_empty());
        assert!(pool.put([(large, 4), (large, 5)]) == [(half, 3)]);
        assert_eq!(pool.take(half), None);
        assert_eq!([(); 2].map(|()| pool.take(large)), [Some(5), Some(4)]);
    }

    #[test]
    fn a_closed_pool_keeps_nothing() {
        let pool = Pool::new(KEPT);
        let class = Class::of(Place::Host, 1);
        assert!(pool.put([(class, 1)]).is_empty());

        assert!(pool.close() == [(class, 1)]);
        assert!(pool.put([(class, 2)]) == [(class, 2)]);
        assert_eq!(pool.take(class), None);
    }
}
