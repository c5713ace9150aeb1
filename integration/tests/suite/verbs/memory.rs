//! Registrations and queue pairs: their sizes, their bounds, and the limit on locked memory.

use std::time::Duration;

use actix_mesh::RemoteAddr;
use actix_mesh_integration::{
    data::{Kind, checksum, random},
    owner::{Clear, Expose, Fetch, Increment, Inspect, Owner, Pull},
    process::eventually,
    rig::{Rig, local_owner, spawn_owner},
};
use actix_rdma::{Batch, ErrorKind, Transport};
use futures_util::future::{join_all, try_join_all};
use rustix::{
    process::{Resource, Rlimit, Uid, setrlimit},
    thread::set_thread_uid,
};

use super::guest::{FIRST, output, rig};

const VERBS: &[Transport] = &[Transport::Verbs];
const LOCKED_MEMORY: &str = "ACTIX_TEST_LOCKED_MEMORY";

/// In a proc from [`spawn_limited`], becomes `nobody`, since root has no limit. The proc's threads inherit that.
fn accept_limit() {
    if std::env::var_os(LOCKED_MEMORY).is_some() {
        setrlimit(
            Resource::Memlock,
            Rlimit {
                current: Some(64 << 10),
                maximum: Some(64 << 10),
            },
        )
        .unwrap();
        set_thread_uid(Uid::from_raw(65534)).unwrap();
        tracing_subscriber::fmt()
            .with_max_level(tracing::Level::WARN)
            .with_writer(log_file())
            .init();
    }
}

fn log_file() -> std::fs::File {
    std::fs::File::create(format!("/dev/shm/{}.log", std::process::id())).unwrap()
}

async fn spawn_limited(rig: &Rig, transports: &str) -> RemoteAddr<Owner> {
    spawn_owner(
        &rig.proc,
        &[(LOCKED_MEMORY, "1"), ("ACTIX_RDMA_TRANSPORTS", transports)],
    )
    .await
}

fn names_the_limit(text: &str) -> bool {
    text.contains("locked-memory limit of 64 KiB") && text.contains("ulimit -l")
}

fn queue_pairs(device: &str) -> usize {
    output(&format!("rdma resource show qp link {device}/1"))
        .matches("type RC")
        .count()
}

async fn a_warm_batch_registers_nothing(tensors: usize) {
    const LEN: usize = 600;
    let rig = rig(&[FIRST], VERBS).await;
    let (remotes, mut batch) = (
        rig.expose_all(&vec![LEN; tensors], 0, false).await,
        Batch::new(),
    );
    let locals: Vec<_> = remotes.iter().map(|_| rig.local(LEN, u64::MAX)).collect();
    remotes
        .iter()
        .zip(&locals)
        .for_each(|(remote, local)| _ = batch.read(remote, local).unwrap());
    let registrations = async || {
        (
            rig.rdma.stats().registrations,
            rig.inspect().await.1.registrations,
        )
    };
    for _ in 0..2 {
        locals
            .iter()
            .for_each(|local| local.write_at(0, b"outdated").unwrap());
        rig.rdma
            .run(&batch)
            .timeout(Duration::from_secs(1200))
            .await
            .unwrap();
        assert!(
            (0..)
                .zip(&locals)
                .all(|(seed, local)| local.to_vec().unwrap() == random(LEN, seed))
        );
        assert_eq!(registrations().await, (tensors, tensors));
    }
    drop((batch, locals));
    rig.owner.send(Clear {}).await.unwrap();
    eventually("all were deregistered", async || {
        registrations().await == (0, 0)
    })
    .await;
}

async fn four_procs_increment(times: u64) {
    let rig = rig(&[FIRST], Transport::ALL).await;
    let word = rig
        .rdma
        .expose_writable(rig.rdma.alloc(8).unwrap())
        .await
        .unwrap();
    let mut procs = vec![local_owner(&rig.proc, "local").await];
    for transport in ["shm", "verbs", "tcp"] {
        procs.push(spawn_owner(&rig.proc, &[("ACTIX_RDMA_TRANSPORTS", transport)]).await);
    }
    let counted = try_join_all(procs.iter().map(|proc| {
        proc.send(Increment {
            word: word.handle(),
            times,
        })
    }))
    .await;
    assert_eq!(counted.unwrap(), vec![Ok(()); 4]);
    let total = crc32fast::hash(&(4 * times).to_ne_bytes());
    for (proc, &transport) in procs.iter().zip(Transport::ALL) {
        assert_eq!(
            proc.send(Fetch {
                handle: word.handle(),
                kind: Kind::Foreign
            })
            .await
            .unwrap(),
            Ok((total, transport))
        );
    }
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn a_low_locked_memory_limit_is_named_or_worked_around() {
    accept_limit();
    let rig = rig(&[FIRST], &[Transport::Verbs, Transport::Tcp]).await;
    let large = rig.rdma.expose(rig.local(1 << 20, 1)).await.unwrap();
    let fetch = || Fetch {
        handle: large.handle(),
        kind: Kind::Foreign,
    };

    let forced = spawn_limited(&rig, "verbs").await;
    let error = forced.send(fetch()).await.unwrap().unwrap_err();
    assert!(
        matches!(error.kind(), ErrorKind::NoTransport(reason) if names_the_limit(reason)),
        "{error}"
    );
    let expose = Expose {
        kind: Kind::Foreign,
        sizes: vec![1 << 20, 100],
        seed: 1,
        writable: false,
    };
    let theirs = forced.send(expose).await.unwrap();
    let error = rig
        .rdma
        .read(&theirs[0], rig.local(1 << 20, 0))
        .await
        .unwrap_err()
        .error
        .to_string();
    assert!(
        error.contains("the owner's rxe1:1") && names_the_limit(&error),
        "{error}"
    );
    assert_eq!(
        rig.rdma.transport_to(&theirs[1]).await,
        Ok(Transport::Verbs)
    );

    let automatic = spawn_limited(&rig, "verbs,tcp").await;
    for _ in 0..2 {
        assert_eq!(
            automatic.send(fetch()).await.unwrap(),
            Ok((checksum(large.region()), Transport::Tcp))
        );
    }
    let (process, stats) = automatic.send(Inspect {}).await.unwrap();
    let log = std::fs::read_to_string(format!("/dev/shm/{}.log", process.0)).unwrap();
    assert_eq!(
        (
            log.lines().filter(|line| names_the_limit(line)).count(),
            stats.transport(Transport::Verbs).fallbacks
        ),
        (1, 2),
        "{log}"
    );
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn cached_registrations_make_room_for_new_ones() {
    accept_limit();
    let rig = rig(&[FIRST], VERBS).await;
    let (reader, source) = (spawn_limited(&rig, "verbs").await, rig.local(300_000, 1));
    let exposure = rig.rdma.expose_writable(&source).await.unwrap();
    for start in (0..30).chain(0..30).map(|index| index * 10_000) {
        let handle = exposure.handle().slice(start..start + 10_000).unwrap();
        let pulled = reader
            .send(Pull {
                handle,
                kind: Kind::Foreign,
                check: true,
            })
            .await
            .unwrap();
        assert_eq!(
            pulled,
            Some(checksum(&source.slice(start..start + 10_000).unwrap()))
        );
    }
    assert!(reader.send(Inspect {}).await.unwrap().1.registrations < 7);
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn cached_registrations_make_room_for_queue_pairs_and_exposures() {
    accept_limit();
    let rig = rig(&[FIRST], VERBS).await;
    let (limited, source) = (spawn_limited(&rig, "verbs").await, rig.local(100, 1));
    let (process, exposure) = (
        limited.send(Inspect {}).await.unwrap().0,
        rig.rdma.expose_writable(&source).await.unwrap(),
    );
    // Each byte is read into memory of its own, which pins one page.
    let mut bytes = (0..100).map(|start| exposure.handle().slice(start..=start).unwrap());
    let mut fill_until = async |pinned: usize| {
        while process.memory("VmPin") < pinned {
            limited
                .send(Pull {
                    handle: bytes.next().unwrap(),
                    kind: Kind::Foreign,
                    check: false,
                })
                .await
                .unwrap();
        }
    };

    // The last page goes to the op's memory, which leaves none for the queue pair to a second owner.
    fill_until(60 << 10).await;
    let handle = rig.expose(1, 2, true).await;
    let fetched = limited
        .send(Fetch {
            handle,
            kind: Kind::Foreign,
        })
        .await
        .unwrap();
    assert_eq!(
        fetched,
        Ok((crc32fast::hash(&random(1, 2)), Transport::Verbs))
    );

    fill_until(64 << 10).await;
    let expose = Expose {
        kind: Kind::Foreign,
        sizes: vec![40_000],
        seed: 3,
        writable: false,
    };
    let read = rig
        .rdma
        .read(
            &limited.send(expose).await.unwrap()[0],
            rig.local(40_000, 0),
        )
        .await
        .unwrap();
    assert_eq!(read.to_vec().unwrap(), random(40_000, 3));
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn queue_pairs_are_few_and_go_with_their_peer() {
    let rig = rig(&[FIRST], VERBS).await;
    let (exposure, before) = (
        rig.rdma.expose(rig.local(200_000, 1)).await.unwrap(),
        queue_pairs("rxe0"),
    );
    let handles = (0..100).map(|index| {
        exposure
            .handle()
            .slice(..[100, 200_000][index % 2])
            .unwrap()
    });
    let fetched = join_all(handles.map(|handle| {
        rig.owner.send(Fetch {
            handle,
            kind: Kind::Foreign,
        })
    }))
    .await;
    assert!(
        fetched
            .iter()
            .all(|fetched| matches!(fetched, Ok(Ok((_, Transport::Verbs))))),
        "{fetched:?}"
    );
    eventually("at most 8 were left", async || {
        queue_pairs("rxe0") <= before + 8
    })
    .await;
    rig.inspect().await.0.kill();
    eventually("they were destroyed", async || {
        queue_pairs("rxe0") <= before
    })
    .await;
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn a_warm_batch_of_many_tensors_registers_nothing() {
    a_warm_batch_registers_nothing(1500).await;
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn slow_a_warm_batch_of_37_000_tensors_registers_nothing() {
    a_warm_batch_registers_nothing(37_000).await;
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn atomics_from_every_transport_add_up() {
    four_procs_increment(200).await;
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn slow_atomics_from_every_transport_add_up_to_40_000() {
    four_procs_increment(10_000).await;
}

/// The heap's memory starts inside a page, and the two ends' regions meet at different bytes of the transfer.
#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn slow_a_buffer_over_1_gib_crosses_its_region_boundary() {
    const LEN: usize = (1 << 30) + (3 << 20) + 5;
    let rig = rig(&[FIRST], VERBS).await;
    let (remote, local) = (
        rig.expose(LEN, 1, true).await,
        rig.local(LEN + 12_345, 2).slice(12_345..).unwrap(),
    );
    let (expected, limit) = (
        rig.remote_checksum(&remote).await,
        Duration::from_secs(1200),
    );
    assert_eq!(
        checksum(
            &rig.rdma
                .read(&remote, local.clone())
                .timeout(limit)
                .await
                .unwrap()
        ),
        expected
    );

    let seam = (1 << 30) - 100_000;
    local.write_at(seam, &random(200_000, 3)).unwrap();
    rig.rdma
        .write(&remote.slice(seam..).unwrap(), local.slice(seam..).unwrap())
        .await
        .unwrap();
    assert_eq!(rig.remote_checksum(&remote).await, checksum(&local));
}
