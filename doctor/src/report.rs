//! All that the doctor finds.
//!
//! The names of the fields, here and in the types that they hold, are the keys of `--json`. Scripts
//! depend on them.

use actix_rdma::DevicePort;
use serde::Serialize;

use crate::{
    host::{CrossProcess, Cuda, LockedMemory},
    trial::{self, Status, Trial},
};

/// What was found. It prints as text, and serializes as `--json` shows.
#[derive(Debug, Serialize)]
pub struct Report {
    healthy: bool,
    pub(crate) ports: Vec<DevicePort>,
    pub(crate) locked_memory: LockedMemory,
    pub(crate) cross_process: CrossProcess,
    pub(crate) cuda: Cuda,
    pub(crate) transfers: Vec<Trial>,
}

impl Report {
    /// False if a transport that this machine has failed its transfer, or a setting is bad. Lacking
    /// a transport is no fault.
    pub fn is_healthy(&self) -> bool {
        self.healthy
    }
}

/// Looks at this machine, and makes a real transfer on each transport. It blocks, and starts CUDA
/// if there is a driver.
pub fn examine() -> Report {
    let ports = actix_rdma::devices();
    let cuda = Cuda::find();
    let transfers = trial::run_all(&ports, cuda.has_gpu());

    Report {
        healthy: transfers.iter().all(|trial| trial.status != Status::Failed),
        ports,
        locked_memory: LockedMemory::find(),
        cross_process: CrossProcess::find(),
        cuda,
        transfers,
    }
}
