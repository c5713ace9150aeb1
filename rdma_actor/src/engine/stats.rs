//! Counters.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use serde::{Deserialize, Serialize};

use super::Engine;
use crate::Transport;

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
    transports: BTreeMap<Transport, TransportStats>,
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

#[derive(Default)]
pub(super) struct Tally {
    pub ops: AtomicU64,
    pub bytes: AtomicU64,
    pub errors: AtomicU64,
    pub fallbacks: AtomicU64,
}

pub(super) type Counters = [Tally; 4];

impl Engine {
    pub fn stats(&self) -> Stats {
        let (allocated, pooled) = self.context.table.heap.usage();
        let read = |Tally {
                        ops,
                        bytes,
                        errors,
                        fallbacks,
                    }: &Tally| {
            let [ops, bytes, errors, fallbacks] =
                [ops, bytes, errors, fallbacks].map(|counter| counter.load(Relaxed));
            TransportStats {
                ops,
                bytes,
                errors,
                fallbacks,
            }
        };
        Stats {
            transports: Transport::ALL
                .iter()
                .copied()
                .zip(self.counters.iter().map(read))
                .collect(),
            exposures: self.context.table.len(),
            registrations: self.started().map(|backend| backend.registrations()).sum(),
            peers: self.peers.read().len(),
            allocated,
            pooled,
        }
    }
}
