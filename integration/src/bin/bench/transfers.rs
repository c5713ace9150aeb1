//! Reads and writes between two processes. Every case checks its bytes.

use actix_mesh::BoxError;
use actix_mesh_integration::{
    data::{Kind, checksum, fill},
    owner::{Checksums, Clear, Pull},
    process::Process,
    rig::{Rig, Setup, spawn_owner},
};
use actix_rdma::{Batch, Handle, Rdma, Region, Transport};
use futures_util::future::{join_all, try_join_all};

use crate::{
    limits::Limits,
    program,
    report::{ROUNDS, Report, Row, Samples},
};

pub const SIZES: [usize; 5] = [8, 4 << 10, 1 << 20, 64 << 20, 1 << 30];
pub const SWEEP: [usize; 14] = [
    8,
    512,
    4 << 10,
    32 << 10,
    128 << 10,
    512 << 10,
    1 << 20,
    2 << 20,
    4 << 20,
    16 << 20,
    64 << 20,
    256 << 20,
    1 << 30,
    4 << 30,
];
pub const PATHS: [Setup; 3] = [
    Setup::new(Transport::Shm, Kind::Allocated),
    Setup::new(Transport::Shm, Kind::Foreign),
    Setup::new(Transport::Tcp, Kind::Foreign),
];

/// The sizes of Qwen3-0.6B's 310 tensors in bf16.
pub fn qwen() -> Vec<usize> {
    let layer = [2048, 1024, 1024, 2048, 3072, 3072, 3072]
        .map(|rows| rows * 1024)
        .into_iter()
        .chain([1024, 1024, 128, 128]);
    let elements = [151_936 * 1024]
        .into_iter()
        .chain(layer.cycle().take(11 * 28))
        .chain([1024]);
    elements.map(|count| 2 * count).collect()
}

pub async fn rig(setup: Setup) -> Rig {
    Rig::start_with(
        setup,
        program(Rdma::default().transports([setup.transport])),
    )
    .await
}

pub fn row(case: &str, rig: &Rig, bytes: usize, samples: &Samples) -> Row {
    Row::new(case, rig.setup.transport, bytes)
        .with("memory", rig.setup.remote)
        .timed(samples)
}

type Limit = (&'static str, fn(&mut Limits, usize));

/// The limits that a path is held against. The best of them counts.
fn limits_of(setup: Setup, bytes: usize) -> &'static [Limit] {
    match (setup.transport, setup.remote) {
        (Transport::Tcp, _) => &[("tcp_read", Limits::tcp)],
        (_, Kind::Allocated) if bytes > 4096 => {
            &[("memcpy", Limits::memcpy), ("streaming", Limits::streaming)]
        }
        _ => &[("cma_read", Limits::cross_process)],
    }
}

/// Measures `op` in turn with the path's limits, and gives its row.
async fn beside_limits(
    report: &Report,
    case: &str,
    rig: &Rig,
    limits: &mut Limits,
    bytes: usize,
    mut op: impl AsyncFnMut(),
) -> Row {
    let repeats = if bytes <= 4096 && rig.setup.transport == Transport::Shm {
        32
    } else {
        1
    };
    let mut sides: Vec<_> = limits_of(rig.setup, bytes)
        .iter()
        .map(|limit| (limit, Samples::default()))
        .collect();
    let mut ours = Samples::default();
    for _ in 0..ROUNDS {
        for ((_, copy), samples) in &mut sides {
            samples
                .round_of(repeats, async || copy(limits, bytes))
                .await;
            limits.check(bytes);
        }
        ours.round_of(repeats, &mut op).await;
    }
    sides.sort_by(|(_, a), (_, b)| a.median().total_cmp(&b.median()));
    let ((name, _), best) = &sides[0];
    report.print(Row::limit(name, bytes, best));
    row(case, rig, bytes, &ours).against(name, best)
}

pub async fn check(rig: &Rig, remotes: &[Handle], locals: &[Region]) -> Result<(), BoxError> {
    let theirs = rig
        .owner
        .send(Checksums {
            handles: remotes.to_vec(),
        })
        .await?;
    assert_eq!(theirs, locals.iter().map(checksum).collect::<Vec<_>>());
    Ok(rig.owner.send(Clear {}).await?)
}

pub async fn sizes(report: &Report, case: &str, sizes: &[usize]) -> Result<(), BoxError> {
    for setup in PATHS {
        let rig = rig(setup).await;
        let mut limits = Limits::start(
            &rig.proc,
            sizes.iter().copied().max().unwrap_or(0).min(1 << 30),
        )
        .await?;
        let read_only = (case == "read").then_some((8, false));
        for (bytes, writable) in read_only
            .into_iter()
            .chain(sizes.iter().map(|bytes| (*bytes, true)))
        {
            let (remote, local, (owner, _)) = (
                rig.expose(bytes, 1, writable).await,
                rig.local(bytes, 2),
                rig.inspect().await,
            );
            let ends = [owner, Process::current()].map(|end| (end, end.memory("RssAnon")));
            let mut memory = Some(local.clone());
            let mut op = async || {
                let local = memory.take().expect("each op gives it back");
                let transfer = if case == "read" {
                    rig.rdma.read(&remote, local)
                } else {
                    rig.rdma.write(&remote, local)
                };
                memory = Some(transfer.await.expect("the owner lives"));
            };
            let row = if bytes <= 1 << 30 {
                beside_limits(report, case, &rig, &mut limits, bytes, op).await
            } else {
                let mut samples = Samples::default();
                for _ in 0..ROUNDS {
                    samples.round(&mut op).await;
                }
                row(case, &rig, bytes, &samples)
            };
            let added: usize = ends
                .iter()
                .map(|(end, before)| end.memory("RssAnon").saturating_sub(*before))
                .sum();
            report.print(
                row.with("writable", writable)
                    .with("added_bytes", (bytes >= 1 << 30).then_some(added)),
            );
            check(&rig, &[remote], &[local]).await?;
        }
        rig.proc.stop().await;
    }
    Ok(())
}

/// Exposes tensors of these sizes, and plans their reads.
async fn model(rig: &Rig, sizes: &[usize]) -> Result<(Vec<Handle>, Vec<Region>, Batch), BoxError> {
    let (remotes, mut batch) = (rig.expose_all(sizes, 1, false).await, Batch::new());
    let locals: Vec<_> = sizes.iter().map(|len| rig.local(*len, 0)).collect();
    for (remote, local) in remotes.iter().zip(&locals) {
        batch.read(remote, local)?;
    }
    Ok((remotes, locals, batch))
}

pub async fn sync(report: &Report) -> Result<(), BoxError> {
    for setup in PATHS {
        let rig = rig(setup).await;
        let (remotes, locals, batch) = model(&rig, &qwen()).await?;
        let mut limits = Limits::start(&rig.proc, batch.bytes()).await?;
        let op = async || drop(rig.rdma.run(&batch).await.expect("the owner lives"));
        report.print(beside_limits(report, "sync", &rig, &mut limits, batch.bytes(), op).await);
        check(&rig, &remotes, &locals).await?;
        rig.proc.stop().await;
    }
    Ok(())
}

/// The same gigabyte as few tensors and as many.
pub async fn sync_many(report: &Report) -> Result<(), BoxError> {
    for setup in PATHS {
        let (rig, mut models) = (rig(setup).await, Vec::new());
        for count in [8, 3100, 37_000] {
            models.push((
                model(&rig, &vec![(1 << 30) / count; count]).await?,
                Samples::default(),
            ));
        }
        for _ in 0..ROUNDS {
            for ((.., batch), samples) in &mut models {
                samples
                    .round(async || drop(rig.rdma.run(batch).await.expect("the owner lives")))
                    .await;
            }
        }
        for ((.., batch), samples) in &models {
            report.print(
                row("sync_many", &rig, batch.bytes(), samples)
                    .with("tensors", batch.len())
                    .against("8 tensors", &models[0].1),
            );
        }
        let (remotes, locals): (Vec<_>, Vec<_>) = models
            .into_iter()
            .map(|((remotes, locals, _), _)| (remotes, locals))
            .unzip();
        check(&rig, &remotes.concat(), &locals.concat()).await?;
        rig.proc.stop().await;
    }
    Ok(())
}

/// The time of each of several separate reads that are under way at once.
pub async fn in_flight(report: &Report) -> Result<(), BoxError> {
    for setup in PATHS {
        let rig = rig(setup).await;
        for (bytes, count) in [4 << 10, 4 << 20]
            .into_iter()
            .flat_map(|bytes| [1, 4, 16, 64].map(|count| (bytes, count)))
        {
            let ((remotes, locals, _), mut samples) =
                (model(&rig, &vec![bytes; count]).await?, Samples::default());
            for _ in 0..ROUNDS {
                let reads = || {
                    remotes
                        .iter()
                        .zip(&locals)
                        .map(|(remote, local)| rig.rdma.read(remote, local.clone()).start())
                };
                samples
                    .round(async || assert!(join_all(reads()).await.iter().all(Result::is_ok)))
                    .await;
            }
            report.print(row("in_flight", &rig, bytes, &samples.per(count)).with("ops", count));
            check(&rig, &remotes, &locals).await?;
        }
        rig.proc.stop().await;
    }
    Ok(())
}

/// Several processes read one owner at once. The rate is that of all together.
pub async fn readers(report: &Report) -> Result<(), BoxError> {
    const BYTES: usize = 256 << 20;
    for setup in PATHS {
        let (rig, mut readers) = (rig(setup).await, Vec::new());
        let source = rig.rdma.expose_writable(rig.local(BYTES, 1)).await?;
        for count in [1, 2, 4, 8] {
            while readers.len() < count {
                readers.push(
                    spawn_owner(
                        &rig.proc,
                        &[("ACTIX_RDMA_TRANSPORTS", setup.transport.name())],
                    )
                    .await,
                );
            }
            fill(source.region(), count as u64);
            let pull = |check| {
                try_join_all(readers.iter().map(|reader| {
                    reader.send(Pull {
                        handle: source.handle(),
                        kind: setup.local,
                        check,
                    })
                }))
            };
            let mut samples = Samples::default();
            for _ in 0..ROUNDS {
                samples
                    .round(async || drop(pull(false).await.expect("the readers live")))
                    .await;
            }
            assert_eq!(
                pull(true).await?,
                vec![Some(checksum(source.region())); count]
            );
            report.print(row("readers", &rig, BYTES * count, &samples).with("readers", count));
        }
        rig.proc.stop().await;
    }
    Ok(())
}
