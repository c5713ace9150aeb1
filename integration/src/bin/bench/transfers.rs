//! Reads and writes between two processes. Every case checks its bytes.

use actix_mesh::BoxError;
use actix_mesh_integration::{
    data::{Kind, checksum, fill},
    owner::Pull,
    process::Process,
    rig::{Rig, Setup, spawn_owner},
};
use actix_rdma::Transport;
use futures_util::future::{join_all, try_join_all};

use crate::{
    limits::Limits,
    report::{ROUNDS, Report, Row, Samples},
    setup::{PATHS, Tensors, check, qwen, rig, row},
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

/// The most bytes that the machine's limits are measured with.
const LARGEST_LIMIT: usize = 1 << 30;

/// One of the machine's own ways to move bytes, and its times.
struct Limit {
    name: &'static str,
    copy: fn(&mut Limits, usize),
    samples: Samples,
}

/// The limits that a path is held against. The best of them counts.
fn limits_of(setup: Setup, bytes: usize) -> Vec<Limit> {
    let limit = |name, copy| Limit {
        name,
        copy,
        samples: Samples::default(),
    };

    match (setup.transport, setup.remote) {
        (Transport::Tcp, _) => vec![limit("tcp_read", Limits::tcp)],
        (_, Kind::Allocated) if bytes > 4096 => {
            vec![
                limit("memcpy", Limits::memcpy),
                limit("streaming", Limits::streaming),
            ]
        }
        _ => vec![limit("cma_read", Limits::cross_process)],
    }
}

/// Measures `op` in turn with the path's limits. It prints the best limit's row, and gives `op`'s.
async fn beside_limits(
    report: &Report,
    case: &str,
    rig: &Rig,
    limits: &mut Limits,
    bytes: usize,
    mut op: impl AsyncFnMut(),
) -> Row {
    let is_quick = bytes <= 4096 && rig.setup.transport == Transport::Shm;
    let repeats = if is_quick { 32 } else { 1 };

    let mut sides = limits_of(rig.setup, bytes);
    let mut ours = Samples::default();
    for _ in 0..ROUNDS {
        for Limit { copy, samples, .. } in &mut sides {
            samples
                .round_of(repeats, async || copy(limits, bytes))
                .await;
            limits.check(bytes);
        }
        ours.round_of(repeats, &mut op).await;
    }

    sides.sort_by(|a, b| a.samples.median().total_cmp(&b.samples.median()));
    let best = &sides[0];
    report.print(Row::limit(best.name, bytes, &best.samples));
    row(case, rig, bytes, &ours).against(best.name, &best.samples)
}

/// One op of each size on each path. The `case` is "read" or "write".
pub async fn sizes(report: &Report, case: &str, sizes: &[usize]) -> Result<(), BoxError> {
    let largest = sizes.iter().copied().max().unwrap_or(0);

    for setup in PATHS {
        let rig = rig(setup).await;
        let mut limits = Limits::start(&rig.proc, largest.min(LARGEST_LIMIT)).await?;

        // Only a read of read-only memory has a version to check, which shows in a small one.
        if case == "read" {
            one_size(report, case, &rig, &mut limits, 8, false).await?;
        }
        for &bytes in sizes {
            one_size(report, case, &rig, &mut limits, bytes, true).await?;
        }

        rig.proc.stop().await;
    }
    Ok(())
}

async fn one_size(
    report: &Report,
    case: &str,
    rig: &Rig,
    limits: &mut Limits,
    bytes: usize,
    writable: bool,
) -> Result<(), BoxError> {
    let remote = rig.expose(bytes, 1, writable).await;
    let local = rig.local(bytes, 2);

    let (owner, _) = rig.inspect().await;
    let heaps_before = [owner, Process::current()].map(|end| (end, end.memory("RssAnon")));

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

    let row = if bytes <= LARGEST_LIMIT {
        beside_limits(report, case, rig, limits, bytes, op).await
    } else {
        let mut samples = Samples::default();
        for _ in 0..ROUNDS {
            samples.round(&mut op).await;
        }
        row(case, rig, bytes, &samples)
    };

    // A hidden copy of a large transfer would show as growth at one end or the other.
    let added: usize = heaps_before
        .iter()
        .map(|(end, before)| end.memory("RssAnon").saturating_sub(*before))
        .sum();
    let added = (bytes >= 1 << 30).then_some(added);

    report.print(row.with("writable", writable).with("added_bytes", added));
    check(rig, &[remote], &[local]).await
}

/// Read-only tensors of these sizes, and the batch that reads them.
async fn model(rig: &Rig, sizes: &[usize]) -> Result<Tensors, BoxError> {
    Tensors::plan(rig, sizes, "read", false).await
}

/// One batch that reads all the tensors of a real model.
pub async fn sync(report: &Report) -> Result<(), BoxError> {
    for setup in PATHS {
        let rig = rig(setup).await;
        let tensors = model(&rig, &qwen()).await?;
        let bytes = tensors.batch.bytes();
        let mut limits = Limits::start(&rig.proc, bytes).await?;

        let op = async || tensors.transfer(&rig).await;
        report.print(beside_limits(report, "sync", &rig, &mut limits, bytes, op).await);

        tensors.check(&rig).await?;
        rig.proc.stop().await;
    }
    Ok(())
}

/// The same gigabyte as few tensors and as many.
pub async fn sync_many(report: &Report) -> Result<(), BoxError> {
    const COUNTS: [usize; 3] = [8, 3100, 37_000];

    for setup in PATHS {
        let rig = rig(setup).await;
        let mut models = Vec::new();
        for count in COUNTS {
            models.push(model(&rig, &vec![(1 << 30) / count; count]).await?);
        }

        let mut times = COUNTS.map(|_| Samples::default());
        for _ in 0..ROUNDS {
            for (tensors, samples) in models.iter().zip(&mut times) {
                samples.round(async || tensors.transfer(&rig).await).await;
            }
        }

        for (tensors, samples) in models.iter().zip(&times) {
            let row = row("sync_many", &rig, tensors.batch.bytes(), samples)
                .with("tensors", tensors.batch.len())
                .against("8 tensors", &times[0]);
            report.print(row);
        }

        // A check clears the owner, so there can be only one.
        let mut remotes = Vec::new();
        let mut locals = Vec::new();
        for tensors in models {
            remotes.extend(tensors.remotes);
            locals.extend(tensors.locals);
        }
        check(&rig, &remotes, &locals).await?;
        rig.proc.stop().await;
    }
    Ok(())
}

/// The time of each of several separate reads that are under way at once.
pub async fn in_flight(report: &Report) -> Result<(), BoxError> {
    for setup in PATHS {
        let rig = rig(setup).await;

        for bytes in [4 << 10, 4 << 20] {
            for count in [1, 4, 16, 64] {
                reads_at_once(report, &rig, bytes, count).await?;
            }
        }

        rig.proc.stop().await;
    }
    Ok(())
}

async fn reads_at_once(
    report: &Report,
    rig: &Rig,
    bytes: usize,
    count: usize,
) -> Result<(), BoxError> {
    let Tensors {
        remotes,
        locals,
        batch,
    } = model(rig, &vec![bytes; count]).await?;
    drop(batch);

    let read_all = async || {
        let pairs = remotes.iter().zip(&locals);
        let reads = pairs.map(|(remote, local)| rig.rdma.read(remote, local.clone()).start());
        assert!(join_all(reads).await.iter().all(Result::is_ok));
    };

    let mut samples = Samples::default();
    for _ in 0..ROUNDS {
        samples.round(read_all).await;
    }

    report.print(row("in_flight", rig, bytes, &samples.per(count)).with("ops", count));
    check(rig, &remotes, &locals).await
}

/// Several processes read one owner at once. The rate is that of all together.
pub async fn readers(report: &Report) -> Result<(), BoxError> {
    const BYTES: usize = 256 << 20;

    for setup in PATHS {
        let rig = rig(setup).await;
        let environment = [("ACTIX_RDMA_TRANSPORTS", setup.transport.name())];
        let mut readers = Vec::new();
        let source = rig.rdma.expose_writable(rig.local(BYTES, 1)).await?;

        for count in [1, 2, 4, 8] {
            while readers.len() < count {
                readers.push(spawn_owner(&rig.proc, &environment).await);
            }
            fill(source.region(), count as u64);

            let pull_all = async |check| {
                let pull = || Pull {
                    handle: source.handle(),
                    kind: setup.local,
                    check,
                };
                let pulls = readers.iter().map(|reader| reader.send(pull()));
                try_join_all(pulls).await.expect("the readers live")
            };

            let mut samples = Samples::default();
            for _ in 0..ROUNDS {
                samples.round(async || drop(pull_all(false).await)).await;
            }

            let expected = Some(checksum(source.region()));
            assert_eq!(pull_all(true).await, vec![expected; count]);
            report.print(row("readers", &rig, BYTES * count, &samples).with("readers", count));
        }

        rig.proc.stop().await;
    }
    Ok(())
}
