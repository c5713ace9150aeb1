//! The command line.

use std::{ffi::OsString, io::Write, time::Duration};

use actix_mesh::{
    BoxError, Proc, SettingError,
    plugin::{parse_address, parse_duration, parse_size, setting},
    status::LocalProc,
};
use actix_mesh_runtime::block_on;
use actix_rdma::Rdma;
use actix_tensor_store::Store;
use clap::{Args, Parser};
use tokio::signal::unix::{SignalKind, signal};

use crate::{Query, Target, mesh_json, mesh_text};

/// Runs a store for trainers and generators that are separate programs, or shows the status of
/// any mesh.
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
    /// List a mesh's procs and actors, show where those hang, and list a store's members and feeds.
    Status(StatusOptions),
}

#[derive(Args)]
struct StatusOptions {
    /// Any proc's address, or the id of its process on this host [default: ACTIX_MESH_STORE, or
    /// else --list].
    #[arg(value_name = "HOST:PORT|PID")]
    target: Option<Target>,
    /// List your jobs on this host.
    #[arg(long, conflicts_with_all = ["target", "stacks"])]
    list: bool,
    /// Show the stack of every Python thread and task, and not only of actors in a long call.
    #[arg(long)]
    stacks: bool,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    /// How long each proc may take to answer.
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = time)]
    timeout: Duration,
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
            Self::Status(options) => status(options).await,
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

async fn status(options: StatusOptions) -> Result<(), BoxError> {
    let target = match options.target {
        None if !options.list => store_in_environment()?,
        given => given,
    };

    let Some(target) = target else {
        if options.stacks {
            return Err("--stacks needs a HOST:PORT or a PID; `status --list` shows them".into());
        }
        list_jobs(options.json);
        return Ok(());
    };

    let query = Query {
        timeout: options.timeout,
        all_stacks: options.stacks,
    };
    let report = query.run(&target).await?;

    if options.json {
        print(&format!("{}\n", report.json()));
    } else {
        print(&report.text());
    }
    Ok(())
}

fn store_in_environment() -> Result<Option<Target>, SettingError> {
    let expected = "a host and a port, such as node1:4000";
    let address = setting("ACTIX_MESH_STORE", expected, |text| address(text).ok())?;
    Ok(address.map(Target::Address))
}

/// This connects to nothing.
fn list_jobs(as_json: bool) {
    let mut jobs = LocalProc::all();
    jobs.retain(|proc| !proc.is_spawned());

    if as_json {
        print(&format!("{}\n", mesh_json::jobs(&jobs)));
    } else {
        print(&mesh_text::jobs(&jobs));
    }
}
