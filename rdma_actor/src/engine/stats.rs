//! The counters of what a proc has transferred.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use actix_mesh_metrics::{Histogram, Metric, Samples, Source};
use serde::{Deserialize, Serialize};

use super::{group::Completion, state::Engine};
use crate::{
    Error, Transport,
    transport::{Op, direction},
};

const OPS: Metric = Metric {
    name: "transfer_ops",
    help: "Reads and writes that this proc made, and that succeeded.",
};
const BYTES: Metric = Metric {
    name: "transfer_bytes",
    help: "The bytes of the reads and writes that this proc made.",
};
const FAILURES: Metric = Metric {
    name: "transfer_failures",
    help: "Reads and writes that this proc made, and that failed.",
};
const FALLBACKS: Metric = Metric {
    name: "transfer_fallbacks",
    help: "Reads and writes that a transport had to pass on to another.",
};
const SECONDS: Metric = Metric {
    name: "transfer_seconds",
    help: "The times of single reads and writes, and of a batch's ops on one owner.",
};

/// What this proc has asked of one transport.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TransportStats {
    /// Reads and writes that succeeded.
    pub ops: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Reads and writes that failed on it.
    pub errors: u64,
    /// Reads and writes that it had to pass on to another, though it reaches their owner.
    pub fallbacks: u64,
}

/// A manager's counters at one moment.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    pub(super) transports: BTreeMap<Transport, TransportStats>,
    /// Live exposures, quarantined ones among them.
    pub exposures: usize,
    /// Live registrations with verbs devices.
    pub registrations: usize,
    /// Owners that this proc is connected to.
    pub peers: usize,
    /// Bytes in live buffers from `alloc`.
    pub allocated: usize,
    /// Freed bytes that are kept for reuse: at most 256 MiB.
    pub pooled: usize,
}

impl Stats {
    /// One transport's counters.
    pub fn transport(&self, transport: Transport) -> TransportStats {
        self.transports.get(&transport).copied().unwrap_or_default()
    }
}

/// The reads, or the writes, on one transport.
#[derive(Default)]
struct Tally {
    ops: AtomicU64,
    bytes: AtomicU64,
    errors: AtomicU64,
    seconds: Histogram,
}

/// The live form of [`TransportStats`].
#[derive(Default)]
pub(super) struct Counters {
    /// By transport, and then by whether the ops write.
    tallies: [[Tally; 2]; Transport::ALL.len()],
    fallbacks: [AtomicU64; Transport::ALL.len()],
    /// The reads and the writes that failed on no transport in particular.
    other_errors: [AtomicU64; 2],
}

impl Counters {
    #[inline]
    fn of(&self, transport: Transport, write: bool) -> &Tally {
        &self.tallies[transport as usize][usize::from(write)]
    }

    #[inline]
    pub fn count(&self, op: &Op, result: &Result<Completion, Error>) {
        match result {
            Ok(done) => self.count_success(done.transport(), op.write, op.local.len()),
            Err(error) => self.count_failure(error.transport(), op.write),
        }
    }

    #[inline]
    pub fn count_success(&self, transport: Transport, write: bool, bytes: usize) {
        let tally = self.of(transport, write);
        tally.ops.fetch_add(1, Relaxed);
        tally.bytes.fetch_add(bytes as u64, Relaxed);
    }

    #[cold]
    pub fn count_failure(&self, transport: Option<Transport>, write: bool) {
        let errors = match transport {
            Some(transport) => &self.of(transport, write).errors,
            None => &self.other_errors[usize::from(write)],
        };
        errors.fetch_add(1, Relaxed);
    }

    pub fn count_fallbacks(&self, from: Transport, ops: u64) {
        self.fallbacks[from as usize].fetch_add(ops, Relaxed);
    }

    pub fn seconds(&self, transport: Transport, write: bool) -> &Histogram {
        &self.of(transport, write).seconds
    }

    pub fn read(&self) -> BTreeMap<Transport, TransportStats> {
        let mut all = BTreeMap::new();
        for &transport in Transport::ALL {
            let mut stats = TransportStats {
                fallbacks: self.fallbacks[transport as usize].load(Relaxed),
                ..TransportStats::default()
            };
            for tally in &self.tallies[transport as usize] {
                stats.ops += tally.ops.load(Relaxed);
                stats.bytes += tally.bytes.load(Relaxed);
                stats.errors += tally.errors.load(Relaxed);
            }
            all.insert(transport, stats);
        }
        all
    }
}

impl Source for Engine {
    fn collect(&self, samples: &mut Samples) {
        let counters = &self.counters;

        for transport in self.transports() {
            let name = ("transport", transport.name());
            let fallbacks = &counters.fallbacks[transport as usize];
            samples.counter(FALLBACKS, &[name], fallbacks.load(Relaxed));

            for write in [false, true] {
                let labels = &[("op", direction(write)), name];
                let tally = counters.of(transport, write);
                samples.counter(OPS, labels, tally.ops.load(Relaxed));
                samples.counter(BYTES, labels, tally.bytes.load(Relaxed));
                samples.counter(FAILURES, labels, tally.errors.load(Relaxed));
                samples.histogram(SECONDS, labels, &tally.seconds);
            }
        }

        for write in [false, true] {
            let labels = &[("op", direction(write)), ("transport", "none")];
            let errors = &counters.other_errors[usize::from(write)];
            samples.counter(FAILURES, labels, errors.load(Relaxed));
        }
    }
}
