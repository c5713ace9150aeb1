//! The benchmark. Each figure is a median, beside the machine's limit measured in the same run.

mod allocations;
mod encryption;
mod limits;
mod messages;
mod perftest;
mod procs;
mod report;
mod setup;
mod steps;
mod swap;
mod transfers;
mod verbs;
mod weights;

use actix_mesh::BoxError;
use actix_rdma::Rdma;
use clap::{CommandFactory, Parser, error::ErrorKind};

use self::{report::Report, setup::program};

/// The cases that run by default.
const CASES: &[&str] = &[
    "call",
    "messages_per_s",
    "read",
    "write",
    "sync",
    "spawn_8",
    "idle_rss",
];
/// Those that run only when named.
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
    "tree",
    "swap",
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

/// The cases to run. It exits if one of those `named` doesn't exist.
fn choose_cases(named: Vec<String>) -> Vec<String> {
    if named.is_empty() {
        return CASES.iter().map(|case| case.to_string()).collect();
    }

    let known = [CASES, EXTRA_CASES].concat();
    if let Some(unknown) = named.iter().find(|case| !known.contains(&case.as_str())) {
        let message = format!(
            "there is no case {unknown:?}; there are {}",
            known.join(", ")
        );
        Arguments::command()
            .error(ErrorKind::InvalidValue, message)
            .exit();
    }
    named
}

#[actix::main]
async fn main() -> Result<(), BoxError> {
    // In a process that the benchmark has spawned, this serves and never returns.
    let _ = program(Rdma::default()).enter();

    let Arguments { json, cases } = Arguments::parse();
    let report = Report { json };

    for case in &choose_cases(cases) {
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
            "tree" => weights::tree(&report).await?,
            "swap" => swap::run(&report).await?,
            "verbs" => perftest::beside_perftest(&report).await?,
            "verbs_allocations" => verbs::count_allocations(&report).await?,
            "verbs_instructions" => verbs::count_instructions(&report)?,
            _ => unreachable!("the names were checked"),
        }
    }
    Ok(())
}
