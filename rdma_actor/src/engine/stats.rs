//! The counters of what a proc has transferred.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use serde::{Deserialize, Serialize};

use super::group::Completion;
use crate::{Error, Transport, transport::Op};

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

/// The live form of [`TransportStats`].
#[derive(Default)]
struct Tally {
    ops: AtomicU64,
    bytes: AtomicU64,
    errors: AtomicU64,
    fallbacks: AtomicU64,
}

#[derive(Default)]
pub(super) struct Counters([Tally; Transport::ALL.len()]);

impl Counters {
    #[inline]
    fn of(&self, transport: Transport) -> &Tally {
        &self.0[transport as usize]
    }

    #[inline]
    pub fn count(&self, op: &Op, result: &Result<Completion, Error>) {
        match result {
            Ok(completion) => self.count_success(completion.transport(), op.local.len()),
            Err(error) => {
                if let Some(transport) = error.transport() {
                    self.of(transport).errors.fetch_add(1, Relaxed);
                }
            }
        }
    }

    #[inline]
    pub fn count_success(&self, transport: Transport, bytes: usize) {
        let tally = self.of(transport);
        tally.ops.fetch_add(1, Relaxed);
        tally.bytes.fetch_add(bytes as u64, Relaxed);
    }

    pub fn count_fallbacks(&self, from: Transport, ops: u64) {
        self.of(from).fallbacks.fetch_add(ops, Relaxed);
    }

    pub fn read(&self) -> BTreeMap<Transport, TransportStats> {
        let mut all = BTreeMap::new();
        for &transport in Transport::ALL {
            let tally = self.of(transport);
            let stats = TransportStats {
                ops: tally.ops.load(Relaxed),
                bytes: tally.bytes.load(Relaxed),
                errors: tally.errors.load(Relaxed),
                fallbacks: tally.fallbacks.load(Relaxed),
            };
            all.insert(transport, stats);
        }
        all
    }
}
