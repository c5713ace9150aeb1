//! All that the doctor finds.
//!
//! The names of the fields, here and in the types that they hold, are the keys of `--json`. Scripts
//! depend on them.

use actix_rdma::{DevicePort, PortInUse};
use serde::Serialize;

use crate::{
    host::{CrossProcess, Cuda, KeptRegistrations, LockedMemory},
    peer::Peer,
    trial::{self, Status, Trial},
};

/// What was found. It prints as text, and serializes as `--json` shows.
#[derive(Debug, Serialize)]
pub struct Report {
    healthy: bool,
    pub(crate) bad_setting: Option<String>,
    pub(crate) ports: Vec<DevicePort>,
    pub(crate) ports_in_use: Vec<PortInUse>,
    pub(crate) locked_memory: LockedMemory,
    pub(crate) kept_registrations: KeptRegistrations,
    pub(crate) cross_process: CrossProcess,
    pub(crate) cuda: Cuda,
    pub(crate) transfers: Vec<Trial>,
    /// The test against another doctor, if there was one.
    pub(crate) peer: Option<Peer>,
}

impl Report {
    /// False if a transport that this machine has failed its transfer, or a setting is bad. Lacking
    /// a transport is no fault.
    pub fn is_healthy(&self) -> bool {
        self.healthy
    }

    pub(crate) fn with_peer(self, peer: Peer) -> Self {
        Self {
            healthy: self.healthy && peer.is_healthy(),
            peer: Some(peer),
            ..self
        }
    }
}

/// Looks at this machine, and makes a real transfer on each transport. It blocks, and starts CUDA
/// if there is a driver.
pub fn examine() -> Report {
    let ports = actix_rdma::devices();
    let cuda = Cuda::find();
    let transfers = trial::run_all(&ports, cuda.has_gpu());
    let have_worked = transfers.iter().all(|trial| trial.status != Status::Failed);
    let bad_setting = trial::bad_setting();

    Report {
        healthy: have_worked && bad_setting.is_none(),
        bad_setting,
        ports,
        ports_in_use: trial::ports_in_use(),
        locked_memory: LockedMemory::find(),
        kept_registrations: KeptRegistrations::find(),
        cross_process: CrossProcess::find(),
        cuda,
        transfers,
        peer: None,
    }
}
