//! Keeps the ranks' puts in step where the controller's own count can't.
//!
//! The controller pairs puts by counting them (`pairing.rs`). That count is lost when the store
//! restarts, and is cut off for a rank that is declared dead. So each rank counts too. When a put
//! lands, the controller tells all its ranks one number for it, and they count on from there.

use std::{collections::HashMap, sync::Arc};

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

#[derive(Default)]
struct Count {
    puts: u64,
    landed: Option<Landed>,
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
        let counts = match proc.extension::<Mutex<Counts>>() {
            Some(counts) => counts,
            None => proc.insert_extension(Arc::default()),
        };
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

    /// `None` until a put of the series has landed.
    pub fn number(&self, controller: ProcId) -> Option<PutNumber> {
        let landed = self.count.lock().landed?;

        Some(PutNumber {
            number: landed.number + self.index.checked_sub(landed.index)?,
            is_resumed: landed.controller != controller,
        })
    }

    pub fn note_landed(&self, number: u64, controller: ProcId) {
        self.count.lock().landed = Some(Landed {
            index: self.index,
            number,
            controller,
        });
    }
}
