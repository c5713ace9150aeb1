//! Procs read, write, update, revoke, sync and call while they are killed, suspended, restarted and
//! cut off. A checker holds what they saw against the promises. The seed fixes the faults, though
//! not the timing.
//!
//! This process is the only one that is never faulted. It starts the `cluster` of `worker`
//! processes, which load each other and record all they see as a `history`. It then causes `faults`
//! one at a time, and between them collects the histories for the `checker`.
//!
//! After that it runs a `job`, whose `party` processes are separate programs that come and go.

mod checker;
mod cluster;
mod content;
mod faults;
mod history;
mod job;
mod network;
mod options;
mod party;
mod puts;
mod soak;
mod worker;

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use actix_mesh::BoxError;
use actix_mesh_integration::process::PATIENCE;
use clap::Parser;

use self::{cluster::Cluster, faults::Injector, options::Options};

/// Waits until every kind of work has succeeded at least once more.
async fn see_all_work_succeed(cluster: &mut Cluster) -> Result<(), BoxError> {
    let start = Instant::now();
    let counts_before = cluster.checker.counts.clone();
    let workers = Vec::from_iter(cluster.members.iter().map(|member| member.id));

    while let Some(work) = cluster.checker.missing_work(&workers, &counts_before) {
        if start.elapsed() > PATIENCE * cluster.slowness().min(4) {
            return Err(format!("with no fault, there were still no {work}").into());
        }

        tokio::time::sleep(Duration::from_millis(20) * cluster.slowness()).await;
        cluster.check_histories().await?;
    }

    let seconds = start.elapsed().as_secs();
    println!("every kind of work has succeeded, after {seconds} s");
    Ok(())
}

/// Causes as many faults as the options ask for, and prints the progress in tenths.
async fn inject_faults(cluster: &mut Cluster, injector: &mut Injector) -> Result<(), BoxError> {
    let start = Instant::now();
    let faults = cluster.options.faults;

    for fault in 1..=faults {
        injector.inject(cluster, 0).await?;

        if fault % faults.div_ceil(10) == 0 {
            println!("{fault} faults in {} s", start.elapsed().as_secs());
        }
    }
    Ok(())
}

async fn run(cluster: &mut Cluster) -> Result<(), BoxError> {
    see_all_work_succeed(cluster).await?;

    let mut injector = Injector::new(&cluster.options).await?;
    match cluster.options.soak {
        Some(minutes) => {
            let length = Duration::from_secs(60) * minutes;
            soak::soak(cluster, &mut injector, length).await?;
        }
        None => inject_faults(cluster, &mut injector).await?,
    }

    cluster.settle(&cluster.members).await?;
    cluster.check_histories().await?;

    // A pull may time out during any fault, so only this shows that none is stuck for good.
    see_all_work_succeed(cluster).await?;
    cluster.retire().await
}

async fn run_workers_and_report(options: Options) -> Result<(), BoxError> {
    let mut cluster = Cluster::start(options).await?;
    let outcome = run(&mut cluster).await;
    cluster.proc.stop().await;

    for (what, count) in &cluster.checker.counts {
        println!("{count:>9} {what}");
    }
    outcome
}

async fn run_and_report(options: Options) -> Result<(), BoxError> {
    party::play_if_asked().await?;

    if options.network {
        network::isolate()?;
    }
    if options.guest {
        network::check_in_guest()?;
    }

    let start = Instant::now();
    run_workers_and_report(options.clone()).await?;
    job::run_and_report(&options).await?;

    println!("no violation in {} s", start.elapsed().as_secs());
    Ok(())
}

#[actix::main]
async fn main() -> ExitCode {
    match run_and_report(Options::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

#[actix::test]
async fn the_promises_hold_under_faults() {
    run_and_report(Options::parse_from(["chaos"]))
        .await
        .unwrap();
}

#[actix::test]
async fn the_promises_hold_under_faults_with_tls() {
    let options = Options::parse_from(["chaos", "--tls", "--seed=2", "--transports=tcp"]);
    run_and_report(options).await.unwrap();
}
