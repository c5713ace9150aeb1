//! The benchmark. Each figure is a median, beside the machine's limit measured in the same run.

mod allocations;
mod encryption;
mod limits;
mod messages;
mod procs;
mod report;
mod transfers;
mod verbs;
mod weights;

use actix_mesh::{BoxError, ProcBuilder};
use actix_rdma::Rdma;
use clap::{CommandFactory, Parser, error::ErrorKind};

use self::report::Report;

/// Cases that run by default, and those that run only when named.
const CASES: &[&str] = &[
    "call",
    "messages_per_s",
    "read",
    "write",
    "sync",
    "spawn_8",
    "idle_rss",
];
const EXTRA_CASES: &[&str] = &[
    "call_under_load",
    "other_build",
    "encrypted",
    "latency",
    "sync_many",
    "sweep",
    "in_flight",
    "readers",
    "spawn_64",
    "owner_gone",
    "pull",
    "delta",
    "store",
    "relay",
    "verbs",
    "verbs_allocations",
    "verbs_instructions",
];

/// Measures actix-mesh against this machine's limits.
#[derive(Parser)]
struct Arguments {
    /// Print a JSON row for each figure.
    #[arg(long)]
    json: bool,
    /// The cases to run. By default: call, messages_per_s, read, write, sync, spawn_8 and idle_rss.
    cases: Vec<String>,
}

/// What every proc of the benchmark can do.
fn program(rdma: Rdma) -> ProcBuilder {
    actix_mesh_integration::weights::builder(rdma).actor::<limits::Bare>()
}

#[actix::main]
async fn main() -> Result<(), BoxError> {
    let _ = program(Rdma::default()).enter();
    let Arguments { json, mut cases } = Arguments::parse();
    if let Some(unknown) = cases
        .iter()
        .find(|case| !CASES.iter().chain(EXTRA_CASES).any(|known| known == case))
    {
        let message = format!(
            "there is no case {unknown:?}; there are {}",
            [CASES, EXTRA_CASES].concat().join(", ")
        );
        Arguments::command()
            .error(ErrorKind::InvalidValue, message)
            .exit();
    }
    if cases.is_empty() {
        cases = CASES.iter().map(|case| case.to_string()).collect();
    }
    let report = Report { json };
    for case in &cases {
        match case.as_str() {
            "call" => messages::call(&report).await?,
            "call_under_load" => messages::call_under_load(&report).await?,
            "messages_per_s" => messages::one_way(&report).await?,
            "read" | "write" => transfers::sizes(&report, case, &transfers::SIZES).await?,
            "other_build" => messages::other_build(&report).await?,
            "encrypted" => encryption::beside_plain(&report).await?,
            "latency" => transfers::sizes(&report, "read", &[8]).await?,
            "sweep" => transfers::sizes(&report, "read", &transfers::SWEEP).await?,
            "sync" => transfers::sync(&report).await?,
            "sync_many" => transfers::sync_many(&report).await?,
            "in_flight" => transfers::in_flight(&report).await?,
            "readers" => transfers::readers(&report).await?,
            "spawn_8" => procs::spawn(&report, &[8]).await?,
            "spawn_64" => procs::spawn(&report, &[8, 16, 32, 64]).await?,
            "idle_rss" => procs::idle(&report).await?,
            "owner_gone" => procs::owner_gone(&report).await?,
            "pull" => weights::pull(&report).await?,
            "delta" => weights::delta(&report).await?,
            "store" => weights::store(&report).await?,
            "relay" => weights::relay(&report).await?,
            "verbs" => verbs::beside_perftest(&report).await?,
            "verbs_allocations" => verbs::count_allocations(&report).await?,
            "verbs_instructions" => verbs::count_instructions(&report)?,
            _ => unreachable!("the names were checked"),
        }
    }
    Ok(())
}
