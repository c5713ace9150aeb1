//! Procs read, write, update, revoke, sync and call while they are killed, suspended, restarted and cut off.
//! A checker holds what they saw against the promises. The seed fixes the faults, though not the timing.

mod checker;
mod cluster;
mod content;
mod faults;
mod history;
mod network;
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

use self::{cluster::Cluster, faults::Dealer};

/// Runs workers under faults, and checks their history. It stops at the first violations.
#[derive(Parser)]
struct Options {
    /// Fixes the faults and the workers' settings.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many faults to cause.
    #[arg(long, default_value_t = 14)]
    faults: usize,
    /// Also partition workers and reset their connections, in a network namespace. It needs root and nftables.
    #[arg(long)]
    network: bool,
    /// Use verbs too, and break the links. It works only under integration/softroce/with-softroce.
    #[arg(long, conflicts_with = "network")]
    guest: bool,
    /// Encrypt every connection, as between hosts.
    #[arg(long)]
    tls: bool,
    /// The transport lists that workers take in turn, with spaces between. Any two must share a transport.
    #[arg(long, value_name = "LISTS")]
    transports: Option<String>,
    /// The liveness limit. One fault in a hundred lasts this long.
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    liveness: u64,
    /// In place of a number of faults, go on for this long, and fail unless resources stay flat.
    #[arg(long, value_name = "MINUTES", conflicts_with = "faults")]
    soak: Option<u32>,
}

impl Options {
    fn transport_lists(&self) -> Vec<&str> {
        let default = match self.guest {
            true => "loopback,shm,verbs,tcp verbs,tcp shm,tcp,verbs verbs",
            false => "loopback,shm,tcp shm,tcp tcp",
        };
        self.transports
            .as_deref()
            .unwrap_or(default)
            .split(' ')
            .collect()
    }
}

async fn see_all_work_succeed(cluster: &mut Cluster) -> Result<(), BoxError> {
    let (start, before) = (Instant::now(), cluster.checker.counts.clone());
    let workers = Vec::from_iter(cluster.members.iter().map(|member| member.id));
    while let Some(work) = cluster.checker.missing_work(&workers, &before) {
        if start.elapsed() > PATIENCE * cluster.slowness().min(4) {
            return Err(format!("with no fault, there were still no {work}").into());
        }
        tokio::time::sleep(Duration::from_millis(20) * cluster.slowness()).await;
        cluster.debrief().await?;
    }
    println!(
        "every kind of work has succeeded, after {} s",
        start.elapsed().as_secs()
    );
    Ok(())
}

async fn run(cluster: &mut Cluster) -> Result<(), BoxError> {
    see_all_work_succeed(cluster).await?;
    let mut dealer = Dealer::new(&cluster.options).await?;
    match cluster.options.soak {
        Some(minutes) => {
            soak::soak(cluster, &mut dealer, Duration::from_secs(60) * minutes).await?
        }
        None => {
            let (start, faults) = (Instant::now(), cluster.options.faults);
            for fault in 1..=faults {
                dealer.deal(cluster, 0).await?;
                if fault % faults.div_ceil(10) == 0 {
                    println!("{fault} faults in {} s", start.elapsed().as_secs());
                }
            }
        }
    }
    cluster.settle(&cluster.members).await?;
    cluster.debrief().await?;
    // A pull may time out during any fault, so only this shows that none is stuck for good.
    see_all_work_succeed(cluster).await?;
    cluster.retire().await
}

async fn run_and_tell(options: Options) -> Result<(), BoxError> {
    if options.network {
        network::isolate()?;
    }
    if options.guest {
        network::check_in_guest()?;
    }
    let (start, mut cluster) = (Instant::now(), Cluster::start(options).await?);
    let outcome = run(&mut cluster).await;
    cluster.proc.stop().await;
    cluster
        .checker
        .counts
        .iter()
        .for_each(|(what, count)| println!("{count:>9} {what}"));
    outcome.inspect(|()| println!("no violation in {} s", start.elapsed().as_secs()))
}

#[actix::main]
async fn main() -> ExitCode {
    let outcome = run_and_tell(Options::parse()).await;
    outcome
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

#[actix::test]
async fn the_promises_hold_under_faults() {
    run_and_tell(Options::parse_from(["chaos"])).await.unwrap();
}

#[actix::test]
async fn the_promises_hold_under_faults_with_tls() {
    let options = Options::parse_from(["chaos", "--tls", "--seed=2", "--transports=tcp"]);
    run_and_tell(options).await.unwrap();
}
