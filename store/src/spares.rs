//! Large buffers that have been freed, kept for a while for the next value of the same size.
//!
//! Touching fresh pages takes several times as long as filling them, and a value that is put again
//! and again would pay that each time.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use actix_rdma::{Buffer, Region};
use parking_lot::Mutex;

use crate::{
    error::Result,
    worker::{Task, Worker},
};

/// A spare that nothing has taken for this long is freed, at the next sweep.
pub(crate) const LIFETIME: Duration = Duration::from_secs(60);
const SWEEP_PERIOD: Duration = Duration::from_secs(5);
/// The allocator's own pool serves smaller buffers well.
const SMALLEST: usize = 64 << 10;

struct Spare {
    memory: Region,
    since: Instant,
}

#[derive(Default)]
struct State {
    /// The oldest of each length comes first.
    by_len: HashMap<usize, VecDeque<Spare>>,
    bytes: usize,
    /// It runs only while there are spares.
    sweeper: Option<Task>,
}

/// Clones share the buffers.
#[derive(Clone, Default)]
pub(crate) struct Spares(Arc<Mutex<State>>);

impl Spares {
    /// Memory that peers can map. **It may have old contents.**
    pub fn take_or_alloc(&self, worker: &Worker, len: usize) -> Result<Region> {
        match self.take(len) {
            Some(spare) => Ok(spare),
            None => Ok(worker.rdma.alloc(len)?.into()),
        }
    }

    /// A spare of this length, which nothing else can reach. **It has old contents.**
    pub fn take(&self, len: usize) -> Option<Region> {
        let mut state = self.0.lock();

        // One that is still in use, as by a reader that has stalled, is left to its user.
        while let Some(spare) = state.by_len.get_mut(&len)?.pop_front() {
            state.bytes -= len;
            if let Ok(unshared) = Buffer::try_from(spare.memory) {
                return Some(unshared.into());
            }
        }
        None
    }

    /// Keeps all of an allocation. It may still be in use.
    pub fn keep(&self, worker: &Worker, memory: Region) {
        if memory.len() < SMALLEST {
            return;
        }

        let mut state = self.0.lock();
        state.bytes += memory.len();
        let since = Instant::now();
        let of_len = state.by_len.entry(memory.len()).or_default();
        of_len.push_back(Spare { memory, since });

        if state.sweeper.is_none() {
            state.sweeper = worker.spawn(sweep(Arc::downgrade(&self.0))).ok();
        }
    }

    /// Frees spares until they take at most `limit` bytes.
    pub fn shrink_to(&self, limit: usize) {
        let mut state = self.0.lock();
        let mut excess = state.bytes.saturating_sub(limit);
        if excess == 0 {
            return;
        }

        let freed = state.remove(|spare| {
            let is_excess = excess > 0;
            excess = excess.saturating_sub(spare.memory.len());
            is_excess
        });
        drop(state);
        drop(freed);
    }
}

impl State {
    /// Takes spares out, to be freed once the lock has been let go.
    fn remove(&mut self, mut is_unwanted: impl FnMut(&Spare) -> bool) -> Vec<Spare> {
        let mut removed = Vec::new();

        self.by_len.retain(|len, spares| {
            while let Some(spare) = spares.pop_front_if(|spare| is_unwanted(spare)) {
                self.bytes -= len;
                removed.push(spare);
            }
            !spares.is_empty()
        });
        removed
    }
}

async fn sweep(state: Weak<Mutex<State>>) {
    loop {
        tokio::time::sleep(SWEEP_PERIOD).await;
        let Some(state) = state.upgrade() else {
            return;
        };

        let mut state = state.lock();
        let freed = state.remove(|spare| spare.since.elapsed() > LIFETIME);
        if !freed.is_empty() {
            tokio::task::spawn_blocking(move || drop(freed));
        }

        if state.bytes == 0 {
            state.sweeper = None;
            return;
        }
    }
}
