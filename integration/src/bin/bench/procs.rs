//! What procs cost to start, to keep and to lose.

use std::time::{Duration, Instant};

use actix_mesh::{ActorMesh, BoxError, Proc, ProcMesh};
use actix_mesh_integration::{
    data::Kind,
    owner::{Echo, Inspect, Owner},
    process::Process,
    rig::Setup,
};
use actix_rdma::{ErrorKind, Rdma, Transport};

use crate::{
    report::{ROUNDS, Report, Row, Samples},
    setup::{program, rig},
};

/// Spawned procs, each with an owner that has answered once.
struct Spawned {
    procs: ProcMesh,
    owners: ActorMesh<Owner>,
    processes: Vec<Process>,
}

impl Spawned {
    async fn start(proc: &Proc, count: usize) -> Result<Self, BoxError> {
        let procs = proc.spawn([("procs", count)]).await?;
        let owners = procs.spawn::<Owner>("owner", &()).await?;

        let answers = owners.call(&Inspect {}).await.transpose()?;
        let processes = answers.map(|(process, _)| process).into_values();

        Ok(Self {
            procs,
            owners,
            processes,
        })
    }

    async fn cast(&self) {
        let echoes = self.owners.call(&Echo { payload: 1 }).await;
        assert!(echoes.values().iter().all(|echo| *echo == Ok(1)));
    }
}

fn resident_bytes(processes: &[Process]) -> impl Iterator<Item = usize> {
    processes.iter().map(|process| process.memory("VmRSS"))
}

/// From nothing to an answered cast, and back.
pub async fn spawn(report: &Report, counts: &[usize]) -> Result<(), BoxError> {
    let proc = program(Rdma::default()).start().await?;

    for &count in counts {
        spawn_and_stop(report, &proc, count).await?;
    }

    proc.stop().await;
    Ok(())
}

async fn spawn_and_stop(report: &Report, proc: &Proc, count: usize) -> Result<(), BoxError> {
    let mut starts = Samples::default();
    let mut casts = Samples::default();
    let mut stops = Samples::default();
    let mut resident = 0;
    let mut links = 0;
    let mut left_behind = 0;

    for _ in 0..ROUNDS {
        let clock = Instant::now();
        let spawned = Spawned::start(proc, count).await?;
        starts.push(clock.elapsed());

        casts.round(async || spawned.cast().await).await;
        resident = resident_bytes(&spawned.processes).sum();
        links = proc.stats().links;

        let clock = Instant::now();
        spawned.procs.stop().await;
        stops.push(clock.elapsed());

        let survivors = spawned.processes.iter().filter(|process| process.exists());
        left_behind += survivors.count() + proc.stats().links;
    }

    let row = Row::new(&format!("spawn_{count}"), "tcp", 0)
        .timed(&starts)
        .with("rss_bytes", resident)
        .with("links", links)
        .with("stop_us", (stops.median() * 1e6) as u64)
        .with("left_behind", left_behind);
    report.print(row);
    report.print(Row::new(&format!("cast_{count}"), "tcp", 8).timed(&casts));
    Ok(())
}

/// The memory, threads and processor time of a proc that has nothing to do.
pub async fn idle(report: &Report) -> Result<(), BoxError> {
    const WATCH: Duration = Duration::from_secs(10);

    let proc = program(Rdma::default()).start().await?;
    let processes = Spawned::start(&proc, 8).await?.processes;

    // Threads that only helped with the start end after ten seconds, and take their share of the
    // count with them.
    tokio::time::sleep(Duration::from_secs(11)).await;

    let mean_cpu_time = || {
        let total: Duration = processes.iter().map(|process| process.cpu_time()).sum();
        total / processes.len() as u32
    };
    let before = mean_cpu_time();
    tokio::time::sleep(WATCH).await;

    let resident = resident_bytes(&processes).max().unwrap_or(0);
    let threads = processes[0].threads();
    let busy = mean_cpu_time().saturating_sub(before);

    let row = Row::new("idle_rss", "tcp", resident)
        .with("threads", threads)
        .with("cpu_us_per_s", busy.as_micros() as u64 / WATCH.as_secs());
    report.print(row);

    proc.stop().await;
    Ok(())
}

/// From killing an owner to a read that fails as "owner gone".
pub async fn owner_gone(report: &Report) -> Result<(), BoxError> {
    for transport in [Transport::Shm, Transport::Tcp] {
        let mut samples = Samples::default();

        for _ in 0..ROUNDS {
            let rig = rig(Setup::new(transport, Kind::Allocated)).await;
            let remote = rig.expose(8, 1, true).await;
            let local = rig.local(8, 2);
            let (owner, _) = rig.inspect().await;
            rig.rdma.read(&remote, local.clone()).await?;

            let clock = Instant::now();
            owner.kill();
            let error = loop {
                if let Err(failed) = rig.rdma.read(&remote, local.clone()).await {
                    break failed.error;
                }
            };
            samples.push(clock.elapsed());

            assert!(matches!(error.kind(), ErrorKind::OwnerGone(_)), "{error}");
        }

        report.print(Row::new("owner_gone", transport, 0).timed(&samples));
    }
    Ok(())
}
