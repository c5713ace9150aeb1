//! A pull's report.

use actix_rdma::Transport;
use serde::{Deserialize, Serialize};

use crate::transfer::Traffic;

/// How a pull went. Its counts are of the attempt that succeeded.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Pulled {
    pub(super) version: u64,
    bytes: usize,
    pub(super) relayed_bytes: usize,
    pub(super) is_delta: bool,
    pub(super) retries: usize,
    transports: Vec<Transport>,
    pub(super) attachments: Vec<Vec<u8>>,
}

impl Pulled {
    /// A report that has only the counts of a read so far.
    pub(super) fn of(traffic: Traffic) -> Self {
        Self {
            bytes: traffic.bytes,
            transports: traffic.transports,
            ..Self::default()
        }
    }

    /// The version that every tensor now holds.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// The bytes that were read from other tensors' memory.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// How many of them came from other subscribers.
    pub fn relayed_bytes(&self) -> usize {
        self.relayed_bytes
    }

    /// Whether deltas saved any bytes.
    pub fn is_delta(&self) -> bool {
        self.is_delta
    }

    /// How often it started again because it overlapped an update.
    pub fn retries(&self) -> usize {
        self.retries
    }

    /// The transports that carried the bytes.
    pub fn transports(&self) -> &[Transport] {
        &self.transports
    }

    /// By rank, what was [attached](crate::Update::attach) to the version.
    pub fn attachments(&self) -> &[Vec<u8>] {
        &self.attachments
    }
}
