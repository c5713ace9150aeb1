//! Stages: the pinned host buffers through which device memory passes when it is staged.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{
    Buffer, ErrorKind, Region,
    memory::{Heap, pin_for_device},
};

/// The size of a stage.
pub(super) const STAGE_SIZE: usize = 4 << 20;
/// How many stages may be under way to one owner: one each for the two GPUs and the wire. Each of
/// these *staging slots* has a number, by which both ends know it.
pub(super) const STAGING_SLOTS: usize = 3;
/// Pinning is slow, so this many idle stages are kept.
const MAX_IDLE: usize = 8;

#[derive(Clone)]
pub(super) struct StagePool {
    /// Stages come from the shared heap, so that peers on this host can map them.
    heap: Arc<Heap>,
    /// The oldest is first.
    idle: Arc<Mutex<Vec<Region>>>,
}

impl StagePool {
    pub fn new(heap: Arc<Heap>) -> Self {
        Self {
            heap,
            idle: Arc::default(),
        }
    }

    pub fn take(&self) -> Result<Stage, ErrorKind> {
        let region = match self.take_idle() {
            Some(region) => region,
            None => match Buffer::alloc(&self.heap, STAGE_SIZE) {
                Ok(buffer) => buffer.into(),
                Err(error) => return Err(error.kind().clone()),
            },
        };

        Ok(Stage {
            pool: self.clone(),
            region,
            used: 0,
        })
    }

    /// The newest idle stage of which no op or exposure still has a view.
    fn take_idle(&self) -> Option<Region> {
        let mut idle = self.idle.lock();
        let index = idle.iter_mut().rposition(Region::is_sole_owner)?;
        Some(idle.remove(index))
    }

    fn put_back(&self, region: Region) {
        let mut idle = self.idle.lock();
        idle.push(region);

        if idle.len() > MAX_IDLE {
            let oldest = idle.remove(0);
            // Unpinning is slow too, so it is done without the lock.
            drop(idle);
            drop(oldest);
        }
    }
}

/// One buffer, which is filled from its start. It returns to its pool when dropped.
pub(super) struct Stage {
    pool: StagePool,
    region: Region,
    used: usize,
}

impl Stage {
    /// Takes the next bytes of the stage to stand for `on_device`. `None` if they don't fit.
    pub fn place_for(&mut self, on_device: &Region) -> Option<Region> {
        pin_for_device(&self.region, on_device.device()?);

        let end = self.used + on_device.len();
        let place = self.region.slice(self.used..end).ok()?;
        self.used = end;
        Some(place)
    }

    /// The part that has been taken.
    pub fn used(&self) -> Region {
        self.region
            .slice(..self.used)
            .expect("places are within the stage")
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        self.pool.put_back(self.region.clone());
    }
}
