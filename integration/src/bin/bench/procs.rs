//! What procs cost to start, to keep and to lose.

use std::time::{Duration, Instant};

use actix_mesh::{ActorMesh, BoxError, Proc, ProcMesh};
use actix_mesh_integration::{
    data::Kind,
    owner::{Echo, Inspect, Owner},
    process::Process,
    rig::{Rig, Setup},
};
use actix_rdma::{ErrorKind, Rdma, Transport};

use crate::{
    program,
    report::{ROUNDS, Report, Row, Samples},
};

async fn start(
    proc: &Proc,
    count: usize,
) -> Result<(ProcMesh, ActorMesh<Owner>, Vec<Process>), BoxError> {
    let procs = proc.spawn([("procs", count)]).await?;
    let owners = procs.spawn::<Owner>("owner", &()).await?;
    let processes = owners
        .call(&Inspect {})
        .await
        .transpose()?
        .map(|(process, _)| process)
        .into_values();
    Ok((procs, owners, processes))
}

/// From nothing to an answered cast, and back.
pub async fn spawn(report: &Report, counts: &[usize]) -> Result<(), BoxError> {
    let proc = program(Rdma::default()).start().await?;
    for &count in counts {
        let [mut starts, mut casts, mut stops] = [(); 3].map(|()| Samples::default());
        let (mut resident, mut links, mut left_behind) = (0, 0, 0);
        for _ in 0..ROUNDS {
            let clock = Instant::now();
            let (procs, owners, processes) = start(&proc, count).await?;
            starts.push(clock.elapsed());
            casts
                .round(async || {
                    assert!(
                        owners
                            .call(&Echo { payload: 1 })
                            .await
                            .values()
                            .iter()
                            .all(|echo| *echo == Ok(1))
                    )
                })
                .await;
            (resident, links) = (
                processes
                    .iter()
                    .map(|process| process.memory("VmRSS"))
                    .sum(),
                proc.stats().links,
            );
            let clock = Instant::now();
            procs.stop().await;
            stops.push(clock.elapsed());
            left_behind +=
                processes.iter().filter(|process| process.exists()).count() + proc.stats().links;
        }
        let row = Row::new(&format!("spawn_{count}"), "tcp", 0)
            .timed(&starts)
            .with("rss_bytes", resident)
            .with("links", links);
        report.print(
            row.with("stop_us", (stops.median() * 1e6) as u64)
                .with("left_behind", left_behind),
        );
        report.print(Row::new(&format!("cast_{count}"), "tcp", 8).timed(&casts));
    }
    proc.stop().await;
    Ok(())
}

pub async fn idle(report: &Report) -> Result<(), BoxError> {
    const WATCH: Duration = Duration::from_secs(10);
    let proc = program(Rdma::default()).start().await?;
    let (.., processes) = start(&proc, 8).await?;
    // Threads that only helped with the start end after ten seconds, and take their share of the count with them.
    tokio::time::sleep(Duration::from_secs(11)).await;
    let busy = || {
        processes
            .iter()
            .map(|process| process.cpu_time())
            .sum::<Duration>()
            / processes.len() as u32
    };
    let before = busy();
    tokio::time::sleep(WATCH).await;
    let row = Row::new(
        "idle_rss",
        "tcp",
        processes
            .iter()
            .map(|process| process.memory("VmRSS"))
            .max()
            .unwrap_or(0),
    );
    report.print(row.with("threads", processes[0].threads()).with(
        "cpu_us_per_s",
        busy().saturating_sub(before).as_micros() as u64 / WATCH.as_secs(),
    ));
    proc.stop().await;
    Ok(())
}

/// From killing an owner to a read that fails as "owner gone".
pub async fn owner_gone(report: &Report) -> Result<(), BoxError> {
    for transport in [Transport::Shm, Transport::Tcp] {
        let mut samples = Samples::default();
        for _ in 0..ROUNDS {
            let rig = Rig::start_with(
                Setup::new(transport, Kind::Allocated),
                program(Rdma::default().transports([transport])),
            )
            .await;
            let (remote, local, (owner, _)) = (
                rig.expose(8, 1, true).await,
                rig.local(8, 2),
                rig.inspect().await,
            );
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
