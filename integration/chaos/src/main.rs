//! Procs read, write, update, revoke, sync and call while they are killed, suspended, restarted and cut off.
//! A checker holds what they saw against the promises. The seed fixes the faults, though not the timing.

mod history;
mod network;
mod worker;

use std::time::{Duration, Instant};

use actix_mesh::{BoxError, Proc, ProcMesh, RemoteAddr};
use actix_mesh_integration::process::{PATIENCE, Process};
use actix_rdma::{Rdma, Stats};
use clap::Parser;
use futures_util::future::try_join_all;
use tokio::time::sleep;

use self::{
    history::Checker,
    worker::{Debrief, Finish, Worker},
};

const WORKERS: usize = 3;

/// Runs workers under faults, and checks their history.
#[derive(Parser)]
struct Options {
    /// Fixes the faults and the data.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many faults to cause.
    #[arg(long, default_value_t = 40)]
    faults: usize,
    /// Also partition workers and reset their connections. It needs root and nftables.
    #[arg(long)]
    network: bool,
    /// The transport lists that workers draw from, with spaces between.
    #[arg(long, default_value = "loopback,shm,tcp shm,tcp tcp", value_delimiter = ' ')]
    transports: Vec<String>,
    /// Afterwards, work on with no faults for this many minutes, and fail unless resources stay flat.
    #[arg(long, default_value_t = 0)]
    soak: u64,
}

struct Run {
    options: Options,
    proc: Proc,
    random: fastrand::Rng,
    members: Vec<(ProcMesh, RemoteAddr<Worker>)>,
    started: usize,
    checker: Checker,
}

impl Run {
    async fn spawn(&mut self) -> Result<(), BoxError> {
        let transports = &self.options.transports[self.started % self.options.transports.len()];
        let procs = self.proc.spawn([("workers", 1)]).env("ACTIX_RDMA_TRANSPORTS", transports).await?;
        let worker = procs.spawn("worker", &self.random.u64(..1 << 60)).at_rank(0).await?;
        self.members.push((procs, worker));
        self.started += 1;
        Ok(())
    }

    /// Tells each worker of the others, and checks what it has seen.
    async fn debrief(&mut self) -> Result<Vec<(Process, Stats)>, BoxError> {
        let workers: Vec<_> = self.members.iter().map(|(_, worker)| worker.clone()).collect();
        let reports =
            try_join_all(workers.iter().map(|worker| worker.send(Debrief(workers.clone())).timeout(PATIENCE))).await?;
        let check = |((events, process, stats), worker): ((Vec<_>, _, _), &RemoteAddr<Worker>)| {
            events.into_iter().for_each(|event| self.checker.check(worker.id().proc(), event));
            (process, stats)
        };
        Ok(reports.into_iter().zip(&workers).map(check).collect())
    }

    async fn fault(&mut self) -> Result<(), BoxError> {
        let (victim, length) = (self.random.usize(..WORKERS), Duration::from_millis(self.random.u64(10..150)));
        let (process, id) = (self.debrief().await?[victim].0, self.members[victim].1.id().proc());
        let name = match self.random.u8(..if self.options.network { 8 } else { 5 }) {
            kind @ (0 | 1) => {
                self.checker.ended.insert(id);
                let (procs, _) = self.members.remove(victim);
                if kind == 0 {
                    process.kill();
                }
                procs.stop().await;
                self.spawn().await?;
                self.debrief().await?;
                ["kills", "restarts"][usize::from(kind)]
            }
            2..=4 => {
                process.suspend().await;
                sleep(length).await;
                process.resume();
                "suspensions"
            }
            kind => {
                if kind == 5 {
                    network::partition(id.address().port())?
                } else {
                    network::reset(id.address().port())?
                }
                sleep(length / 4).await;
                network::heal()?;
                if kind == 5 { "partitions" } else { "resets" }
            }
        };
        *self.checker.counts.entry(format!("faults: {name}")).or_default() += 1;
        sleep(length / 2).await;
        Ok(())
    }

    async fn soak(&mut self) -> Result<(), BoxError> {
        let mut peaks = Vec::new();
        for minute in 1..=self.options.soak {
            let (start, mut peak) = (Instant::now(), [0; 4]);
            while start.elapsed() < Duration::from_secs(60) {
                sleep(Duration::from_millis(200)).await;
                let uses = self.debrief().await?.into_iter().map(|(process, stats)| {
                    [
                        process.memory("VmRSS") >> 20,
                        process.descriptors(),
                        process.threads(),
                        stats.exposures + stats.registrations,
                    ]
                });
                uses.for_each(|used| peak = std::array::from_fn(|index| peak[index].max(used[index])));
            }
            println!(
                "minute {minute}: a worker's peak [MiB, descriptors, threads, exposures and registrations] is {peak:?}"
            );
            peaks.push(peak);
        }
        if let [_, warm, .., last] = peaks[..]
            && warm.iter().zip(last).any(|(warm, last)| last > warm + warm / 4 + 4)
        {
            self.checker.violations.push(format!("resources grew from {warm:?} to {last:?}"));
        }
        Ok(())
    }
}

async fn run(options: Options) -> Result<Checker, BoxError> {
    let proc = Proc::builder().plugin(Rdma::default().chunk_size(64 << 10)).actor::<Worker>().start().await?;
    let checker = Checker { connections_break: options.network, ..Checker::default() };
    let mut run =
        Run { random: fastrand::Rng::with_seed(options.seed), options, proc, members: Vec::new(), started: 0, checker };
    for _ in 0..WORKERS {
        run.spawn().await?;
    }
    for _ in 0..run.options.faults {
        run.fault().await?;
    }
    run.soak().await?;
    // M2 and R5: whatever is still under way must end.
    for finished in try_join_all(run.members.iter().map(|(_, worker)| worker.send(Finish).timeout(PATIENCE))).await? {
        finished?;
    }
    run.debrief().await?;
    run.proc.stop().await;
    Ok(run.checker)
}

#[actix::main]
async fn main() -> Result<(), BoxError> {
    let options = Options::parse();
    if options.network {
        network::isolate()?;
    }
    let checker = run(options).await?;
    checker.counts.iter().for_each(|(what, count)| println!("{count:>9} {what}"));
    checker.violations.iter().take(5).for_each(|violation| println!("{violation}"));
    if checker.violations.is_empty() { Ok(()) } else { Err(format!("{} violations", checker.violations.len()).into()) }
}

#[actix::test]
async fn the_promises_hold_under_faults() {
    let checker = run(Options::parse_from(["chaos"])).await.unwrap();
    assert_eq!(checker.violations, [""; 0]);
    assert!(
        checker.counts.contains_key("messages") && checker.counts.contains_key("failed ops"),
        "{:?}",
        checker.counts
    );
}
