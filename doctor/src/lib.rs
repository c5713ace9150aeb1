//! Tells which of [`actix_rdma`]'s transports work on this machine, and for the others, why not and the cure.
//!
//! ```
//! let report = rdma_doctor::examine();
//! println!("{report}");
//! ```

mod host;
mod text;
mod trial;

use std::{ffi::OsString, io::Write};

use actix_rdma::{DevicePort, cuda};
use clap::Parser;
use serde::Serialize;

use self::{
    host::{CrossProcess, LockedMemory},
    trial::{Status, Trial},
};

/// What was found. It prints as text, and serializes as `--json` shows.
#[derive(Debug, Serialize)]
pub struct Report {
    healthy: bool,
    ports: Vec<DevicePort>,
    locked_memory: LockedMemory,
    cross_process: CrossProcess,
    cuda: Cuda,
    transfers: Vec<Trial>,
}

#[derive(Debug, Serialize)]
struct Cuda {
    driver: Option<cuda::DriverInfo>,
    /// Why there is no driver.
    problem: Option<String>,
    /// Whether the kernel module that registers GPU memory without a dmabuf is loaded.
    peer_memory: bool,
}

impl Report {
    /// False if a transport that this machine has failed its transfer, or a setting is bad. Lacking one is no fault.
    pub fn is_healthy(&self) -> bool {
        self.healthy
    }
}

/// Looks at this machine, and makes a real transfer on each transport. It blocks, and starts CUDA if there is a driver.
pub fn examine() -> Report {
    let (ports, probed) = (actix_rdma::devices(), cuda::probe());
    let has_gpu = probed.as_ref().is_ok_and(|driver| !driver.gpus.is_empty());
    let transfers = trial::run_all(&ports, has_gpu);
    let problem = probed.as_ref().err().map(ToString::to_string);
    Report {
        healthy: transfers.iter().all(|trial| trial.status != Status::Failed),
        ports,
        locked_memory: LockedMemory::find(),
        cross_process: CrossProcess::find(),
        cuda: Cuda {
            driver: probed.ok(),
            problem,
            peer_memory: host::has_peer_memory(),
        },
        transfers,
    }
}

/// Shows this machine's RDMA devices, limits and GPUs, and tries a transfer on each transport.
///
/// The exit status is 1 if a transport that is present fails, or a setting is bad.
#[derive(Parser)]
#[command(name = "rdma-doctor", version)]
struct Arguments {
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

/// The whole command: takes the arguments after the program's name, prints the report, and returns the exit status.
#[doc(hidden)]
pub fn run(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    let arguments =
        std::iter::once("rdma-doctor".into()).chain(arguments.into_iter().map(Into::into));
    let json = match Arguments::try_parse_from::<_, OsString>(arguments) {
        Ok(Arguments { json }) => json,
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    let report = examine();
    let text = if json {
        format!("{}\n", serde_json::json!(report))
    } else {
        report.to_string()
    };
    // A reader such as `head` may have left already.
    let _ = std::io::stdout().write_all(text.as_bytes());
    (!report.is_healthy()).into()
}
