//! Keeps the ranks' puts in step where the controller's own count can't.
//!
//! The controller pairs puts by counting them (`pairing.rs`). That count is lost when the store
//! restarts, and is cut off for a rank that is declared dead. So each rank counts too. When a put
//! lands, the controller tells all its ranks one number for it, and they count on from there.
//! Until then, each counts from its own first put.

use std::{cmp::Ordering, collections::HashMap, sync::Arc, time::Instant};

use actix_mesh::{Proc, ProcId, plugin::ProcExt};
use parking_lot::Mutex;

use super::protocol::{PutNumber, PutSignature};
use crate::home::Home;

/// Beyond this many, the keys that were put longest ago are forgotten.
const MAX_COUNTS: usize = 4096;

/// One rank's puts of the same keys to one store.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Series {
    pub home: Home,
    pub store: String,
    pub signature: PutSignature,
    pub rank: usize,
}

/// The last put of a series that has landed.
#[derive(Clone, Copy)]
struct Landed {
    index: u64,
    number: u64,
    controller: ProcId,
}

struct Count {
    puts: u64,
    first_put: Instant,
    /// The controller that was told of the first put, if any was.
    first_controller: Option<ProcId>,
    landed: Option<Landed>,
}

impl Default for Count {
    fn default() -> Self {
        Self {
            puts: 0,
            first_put: Instant::now(),
            first_controller: None,
            landed: None,
        }
    }
}

/// A proc's counts, whichever of its clients has put.
#[derive(Default)]
struct Counts {
    recent: HashMap<Series, Arc<Mutex<Count>>>,
    older: HashMap<Series, Arc<Mutex<Count>>>,
}

/// One put's place in its series.
pub(super) struct Counted {
    count: Arc<Mutex<Count>>,
    index: u64,
}

impl Counted {
    pub fn next(proc: &Proc, series: Series) -> Self {
        let counts = proc.insert_extension(Arc::<Mutex<Counts>>::default());
        let mut counts = counts.lock();

        if counts.recent.len() >= MAX_COUNTS / 2 {
            counts.older = std::mem::take(&mut counts.recent);
        }
        let older = counts.older.remove(&series).unwrap_or_default();
        let count = counts.recent.entry(series).or_insert(older).clone();

        let mut locked = count.lock();
        locked.puts += 1;
        let index = locked.puts;
        drop(locked);

        Self { count, index }
    }

    /// What to tell `controller` of this put.
    pub fn number(&self, controller: ProcId) -> PutNumber {
        let mut count = self.count.lock();
        if self.index == 1 {
            count.first_controller = Some(controller);
        }

        let landed = count.landed.filter(|landed| landed.index <= self.index);
        let counted_at = landed.map_or(count.first_controller, |landed| Some(landed.controller));
        PutNumber {
            number: landed.map(|landed| landed.number + self.index - landed.index),
            index: self.index,
            since_first: count.first_put.elapsed(),
            is_resumed: counted_at != Some(controller),
        }
    }

    pub fn note_landed(&self, number: u64, controller: ProcId) {
        self.count.lock().landed = Some(Landed {
            index: self.index,
            number,
            controller,
        });
    }
}

/// A rank's own word on which put its part is of, in the controller's time.
#[derive(Clone, Copy)]
pub(super) struct Claim {
    pub put: PutNumber,
    proc_started: Instant,
    first_put: Instant,
}

impl Claim {
    pub fn new(put: PutNumber, proc_started: Instant, now: Instant) -> Self {
        Self {
            put,
            proc_started,
            first_put: now.checked_sub(put.since_first).unwrap_or(proc_started),
        }
    }

    /// Which of the two is of the later put, where the controller's own count can't tell.
    /// Otherwise they count as equal.
    pub fn compare(&self, other: &Self) -> Ordering {
        let counts = match (self.put.number, other.put.number) {
            (Some(ours), Some(theirs)) => ours.cmp(&theirs),
            // A process that started after the other's first put is a successor.
            _ if self.proc_started > other.first_put || other.proc_started > self.first_put => {
                return Ordering::Equal;
            }
            // A count that was forgotten begins anew, though its rank has lost nothing.
            (None, Some(_)) if !self.put.is_resumed => return Ordering::Equal,
            (Some(_), None) if !other.put.is_resumed => return Ordering::Equal,
            _ => self.put.index.cmp(&other.put.index),
        };

        if self.put.is_resumed || other.put.is_resumed {
            counts
        } else {
            Ordering::Equal
        }
    }

    /// Whether the two say the same, so that a round need keep only one.
    pub fn repeats(&self, other: &Self) -> bool {
        let says = |put: PutNumber| (put.number, put.index, put.is_resumed);
        says(self.put) == says(other.put)
    }
}
