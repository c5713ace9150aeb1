//! The command line.

use std::{ffi::OsString, io::Write, time::Duration};

use actix_mesh::{
    BoxError, Proc,
    plugin::{parse_address, parse_duration, parse_size},
};
use actix_mesh_runtime::{Deadline, block_on};
use actix_rdma::Rdma;
use actix_tensor_store::{Status, Store};
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};

use crate::report;

/// Runs a store for trainers and generators that are separate programs, or shows its status.
///
/// On one host they need no set-up. Across hosts, give all the same ACTIX_MESH_SECRET.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Run a store and its feeds, until Ctrl-C or SIGTERM.
    Serve {
        /// Where to listen, such as 127.0.0.1:7000 or 0.0.0.0:7000.
        #[arg(value_name = "HOST:PORT", value_parser = address)]
        address: String,
        /// The most that keys may take, such as 64GiB [default: half of the memory].
        #[arg(long, value_name = "SIZE", value_parser = size)]
        memory_limit: Option<usize>,
        /// Serve Prometheus here, with the metrics of the store and of all that attach to it.
        #[arg(long, value_name = "HOST:PORT", value_parser = address)]
        metrics: Option<String>,
    },
    /// List a store's members and feeds, with each subscriber's version, lag and last pull.
    Status {
        /// Where the store is.
        #[arg(value_name = "HOST:PORT", env = "ACTIX_MESH_STORE", value_parser = address)]
        address: String,
        /// Print one JSON object.
        #[arg(long)]
        json: bool,
        /// How long the store may take to answer.
        #[arg(long, value_name = "TIME", default_value = "5s", value_parser = time)]
        timeout: Duration,
    },
}

fn address(text: &str) -> Result<String, BoxError> {
    Ok(parse_address("the address", text)?)
}

fn size(text: &str) -> Result<usize, &'static str> {
    parse_size(text).ok_or("give a size, such as 512MiB or 64GB")
}

fn time(text: &str) -> Result<Duration, &'static str> {
    parse_duration(text).ok_or("give a time, such as 500ms or 30s")
}

/// Runs the command in this process, and returns its exit status.
///
/// `program` is what the usage calls it, and `arguments` are those that follow that. `serve` blocks
/// until the process gets SIGINT or SIGTERM. This never exits the process.
///
/// | Status | Meaning |
/// |---|---|
/// | 0 | It has done what was asked. |
/// | 1 | It has failed. The cause goes to standard error. |
/// | 2 | The arguments are wrong. The usage goes to standard error. |
///
/// ```
/// assert_eq!(actix_mesh_store::run("store", ["--version"]), 0);
/// assert_eq!(actix_mesh_store::run("store", ["serve", "7000"]), 2);
/// ```
pub fn run(program: &str, arguments: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    let mut command_line = vec![OsString::from(program)];
    command_line.extend(arguments.into_iter().map(Into::into));

    let command = match Command::try_parse_from(command_line) {
        Ok(command) => command,
        // `--help` and `--version` end here too.
        Err(usage) => {
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };

    match block_on(command.run()).unwrap_or_else(|error| Err(error.into())) {
        Ok(()) => 0,
        Err(error) => {
            eprintln!("{program}: {error}");
            1
        }
    }
}

impl Command {
    async fn run(self) -> Result<(), BoxError> {
        match self {
            Self::Serve {
                address,
                memory_limit,
                metrics,
            } => serve(&address, memory_limit, metrics).await,
            Self::Status {
                address,
                json,
                timeout,
            } => {
                let Some(status) = Deadline::after(timeout).run(status(&address)).await else {
                    let reason = "it is suspended or out of reach; check the address";
                    return Err(format!("{address} didn't answer in {timeout:?}: {reason}").into());
                };

                let status = status?;
                if json {
                    print(&format!("{}\n", report::json(&status)));
                } else {
                    print(&report::tables(&status));
                }
                Ok(())
            }
        }
    }
}

/// A reader such as `head` may have left already.
fn print(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes());
}

async fn serve(
    address: &str,
    memory_limit: Option<usize>,
    metrics: Option<String>,
) -> Result<(), BoxError> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;

    let builder = Proc::builder().plugin(Rdma::default());
    let proc = builder.serve_at(address).start().await?;
    let store = Store::serve(&proc, memory_limit).await?;
    let metrics = metrics.map(actix_mesh_metrics::serve).transpose()?;
    print(&format!("serving at {}\n", store.address()));
    if let Some(metrics) = &metrics {
        print(&format!(
            "metrics at http://{}/metrics\n",
            metrics.address()
        ));
    }

    tokio::select! {
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }

    proc.stop().await;
    Ok(())
}

/// Asks once, and doesn't count as a member.
async fn status(address: &str) -> Result<Status, BoxError> {
    let builder =
        Proc::builder().plugin(Rdma::default().transports([actix_rdma::Transport::Loopback]));
    let proc = builder.client_of(address).start().await?;

    let home = match proc.connect(address).await {
        Err(error @ actix_mesh::Error::Io { .. }) => {
            return Err(format!("{error}; is a store being served there?").into());
        }
        connected => connected?,
    };
    let status = Store::at(&proc, home, Store::SERVED)?.status().await;

    proc.stop().await;
    status
        .map_err(|error| format!("the proc at {address} has no store that answers: {error}").into())
}
