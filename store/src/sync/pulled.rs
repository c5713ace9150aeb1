//! A pull's report.

use std::{sync::Arc, time::Duration};

use actix_rdma::{Path, Transport};
use serde::{Deserialize, Serialize};

use crate::{status::PullStatus, transfer::Traffic};

/// How a pull went. Its counts are of the attempt that succeeded.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Pulled {
    pub(super) version: u64,
    pub(super) trainer: u64,
    bytes: usize,
    pub(super) relayed_bytes: usize,
    pub(super) is_delta: bool,
    pub(super) retries: usize,
    pub(super) duration: Duration,
    transports: Vec<Transport>,
    paths: Vec<(Path, usize)>,
    pub(super) attachments: Vec<Vec<u8>>,
    pub(super) untaken: Arc<[String]>,
}

impl Pulled {
    /// A report that has only the counts of a read so far.
    pub(super) fn of(traffic: Traffic) -> Self {
        Self {
            bytes: traffic.bytes,
            transports: traffic.transports,
            paths: traffic.paths,
            ..Self::default()
        }
    }

    pub(super) fn traffic(&self) -> Traffic {
        Traffic {
            bytes: self.bytes,
            transports: self.transports.clone(),
            paths: self.paths.clone(),
            owners: Vec::new(),
        }
    }

    /// For a fetch whose copy in host memory is on its way to a GPU.
    pub(super) fn count_as_staged(&mut self) {
        if self.bytes > 0 {
            self.paths = vec![(Path::Staged, self.bytes)];
        }
    }

    /// The report of a pull of the same version that had nothing to read.
    pub(super) fn repeated(&self) -> Self {
        Self {
            version: self.version,
            trainer: self.trainer,
            attachments: self.attachments.clone(),
            untaken: self.untaken.clone(),
            ..Self::default()
        }
    }

    pub(super) fn status(&self) -> PullStatus {
        let staged = self.paths.iter().find(|(path, _)| *path == Path::Staged);

        PullStatus {
            version: self.version,
            seconds: self.duration.as_secs_f64(),
            bytes: self.bytes,
            bytes_per_second: self.bytes as f64 / self.duration.as_secs_f64().max(1e-9),
            relayed_bytes: self.relayed_bytes,
            staged_bytes: staged.map_or(0, |(_, bytes)| *bytes),
            is_delta: self.is_delta,
            transports: self.transports.clone(),
        }
    }

    /// The version that every tensor now holds.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// A number that tells this version's publishers from any others. A trainer that restarts may
    /// use the same version numbers again, so the ranks of a generator should compare this too.
    pub fn trainer(&self) -> u64 {
        self.trainer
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

    /// How long it took, without the wait for its version.
    pub fn duration(&self) -> Duration {
        self.duration
    }

    /// How often it started again, because it overlapped an update or lost its source.
    pub fn retries(&self) -> usize {
        self.retries
    }

    /// The transports that carried the bytes.
    pub fn transports(&self) -> &[Transport] {
        &self.transports
    }

    /// The ways by which its bytes left or reached a GPU, each with how many took it. Those that
    /// are [`Path::Staged`] went through host memory, which is the slow way.
    pub fn paths(&self) -> &[(Path, usize)] {
        &self.paths
    }

    /// The published names that the subscriber has no tensor for, in order.
    pub fn untaken(&self) -> &[String] {
        &self.untaken
    }

    /// By rank, what was [attached](crate::Update::attach) to the version.
    pub fn attachments(&self) -> &[Vec<u8>] {
        &self.attachments
    }
}
