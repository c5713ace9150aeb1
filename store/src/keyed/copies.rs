//! Copies of a caller's tensors, which leave the caller free to change them during a put.

use std::{sync::Arc, time::Instant};

use actix_mesh::{Proc, plugin::ProcExt};
use actix_rdma::Region;
use parking_lot::Mutex;

use crate::{
    error::Result,
    spares::{LIFETIME, Spares},
    tensor::{StateDict, copy_into},
    worker::Worker,
};

/// A proc's memory for such copies.
#[derive(Default)]
struct CopyMemory {
    /// At most the last copy's.
    spares: Spares,
    /// The length and the time of the last large copy.
    last: Mutex<Option<(usize, Instant)>>,
}

/// A smaller copy is not worth the place of a larger one.
const LARGE: usize = 32 << 20;

impl CopyMemory {
    /// Memory is kept only from the second copy of a size on, so that a lone put leaves none
    /// behind.
    fn take(&self, worker: &Worker, len: usize) -> Result<Region> {
        if len < LARGE {
            return Ok(worker.rdma.alloc_private(len)?.into());
        }

        let last = self.last.lock().replace((len, Instant::now()));
        let is_repeat = last.is_some_and(|(last, at)| last == len && at.elapsed() < LIFETIME);

        let spare = self.spares.take(len);
        self.spares.shrink_to(0);
        let memory = match spare {
            Some(spare) => spare,
            None if is_repeat => worker.rdma.alloc(len)?.into(),
            None => return Ok(worker.rdma.alloc_private(len)?.into()),
        };

        self.spares.keep(worker, memory.clone());
        Ok(memory)
    }
}

/// Like [`copy_of`](crate::copy_of), for copies that are only put, and then dropped. If a proc puts
/// the same amount again and again, they reuse their memory, and a volume on its host maps that.
///
/// That memory is kept for a minute after the last such call, and a forked child shares it.
pub fn copy_for_put(proc: &Proc, state_dict: &StateDict) -> Result<StateDict> {
    let worker = Worker::of(proc)?;
    worker.check_not_forked()?;

    let memory: Arc<CopyMemory> = match proc.extension() {
        Some(memory) => memory,
        None => proc.insert_extension(Arc::default()),
    };
    copy_into(state_dict, |len| memory.take(&worker, len))
}
