//! A pool of pinned host buffers.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{
    Buffer, ErrorKind, Region,
    memory::{Heap, cuda},
};

pub(super) const STAGE: usize = 4 << 20;
/// Pinning is slow, so this many are kept.
const IDLE: usize = 8;

#[derive(Default, Clone)]
pub(in crate::engine) struct Stages(Arc<Mutex<Vec<Region>>>);

/// It returns to the pool when dropped, but is not used again while an op or an exposure still has a view of it.
pub(super) struct Stage {
    pool: Stages,
    region: Region,
    used: usize,
}

impl Stages {
    /// Stages come from the heap, so that `shm` maps them.
    pub(super) fn take(&self, heap: &Arc<Heap>) -> Result<Stage, ErrorKind> {
        let mut idle = self.0.lock();
        let free = idle
            .iter_mut()
            .rposition(Region::is_sole_owner)
            .map(|index| idle.remove(index));
        drop(idle);
        let region = match free {
            Some(region) => region,
            None => Buffer::alloc(heap, STAGE)
                .map_err(|error| error.kind().clone())?
                .into(),
        };
        Ok(Stage {
            pool: self.clone(),
            region,
            used: 0,
        })
    }
}

impl Stage {
    /// The next bytes of the stage, as many as `device` has, to stand for it. `None` if they don't fit.
    pub fn place_for(&mut self, device: &Region) -> Option<Region> {
        cuda::pin(&self.region, device.device()?);
        let place = self
            .region
            .slice(self.used..self.used + device.len())
            .ok()?;
        self.used += device.len();
        Some(place)
    }

    pub fn used(&self) -> Region {
        self.region
            .slice(..self.used)
            .expect("places are within the stage")
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        let mut idle = self.pool.0.lock();
        idle.push(self.region.clone());
        let oldest = (idle.len() > IDLE).then(|| idle.remove(0));
        drop((idle, oldest));
    }
}
