//! Descriptors and memory stay bounded. They are counted in spawned processes, which no other test
//! shares.

use actix_mesh::{BoxError, Plugin, Proc, plugin::ProcExt};
use actix_mesh_integration::{
    data::{Kind, checksum, random},
    owner::{Clear, Expose, Fetch, Inspect},
    process::{Process, eventually},
    rig::{Rig, Setup, builder, spawn_owner},
};
use actix_rdma::{Batch, Rdma, Transport};
use futures_util::{StreamExt, stream};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[actix::test]
async fn small_tcp_transfers_share_a_few_sockets() {
    let rig = Rig::start(Setup::new(Transport::Tcp, Kind::Foreign)).await;
    let remote = rig.expose(64, 1, true).await;
    let (owner, _) = rig.inspect().await;
    let expected = random(64, 1);
    let idle = owner.descriptors();

    for _ in 0..10 {
        let reads = stream::iter(0..10_000)
            .map(|_| rig.rdma.read(&remote, rig.local(64, 2)).start())
            .buffer_unordered(10);
        assert!(
            reads
                .all(async |read| read.unwrap().0.to_vec().unwrap() == expected)
                .await
        );
        assert!(
            owner.descriptors() <= idle + 8,
            "{} descriptors, from {idle}",
            owner.descriptors()
        );
    }
}

/// Gives spawned procs the usual `ulimit -n`.
struct FewDescriptors;

impl Plugin for FewDescriptors {
    async fn start(&self, proc: Proc) -> Result<(), BoxError> {
        if proc.launcher_pid() != std::process::id() {
            setrlimit(
                Resource::Nofile,
                Rlimit {
                    current: Some(1024),
                    ..getrlimit(Resource::Nofile)
                },
            )?;
        }

        Ok(())
    }
}

#[actix::test]
async fn many_tensors_need_no_more_descriptors() {
    const TENSORS: usize = 37_000;
    let described = builder(Rdma::default()).plugin(FewDescriptors);
    let rig = Rig::start_with(Setup::new(Transport::Shm, Kind::Allocated), described).await;
    let remotes = rig.expose_all(&[1000; TENSORS], 0, false).await;
    let local = rig.local(TENSORS * 1000, 0);
    let mut batch = Batch::new();

    for (index, remote) in remotes.iter().enumerate() {
        batch
            .read(remote, local.slice(index * 1000..).unwrap())
            .unwrap();
    }

    rig.rdma.run(&batch).await.unwrap();
    for (seed, bytes) in (0..).zip(local.to_vec().unwrap().chunks(1000)) {
        assert!(bytes == random(1000, seed), "tensor {seed}");
    }

    let (owner, stats) = rig.inspect().await;
    assert!(owner.descriptors() < 64 && stats.exposures == TENSORS);
}

#[actix::test]
async fn freed_memory_leaves_its_readers_too() {
    let rig = Rig::start(Setup::new(Transport::Shm, Kind::Allocated)).await;
    let (reader, _) = rig.inspect().await;
    let exposure = rig.rdma.expose(rig.local(300 << 20, 1)).await.unwrap();
    let fetch = Fetch {
        handle: exposure.handle(),
        kind: Kind::Foreign,
    };
    let fetched = rig.owner.send(fetch).await.unwrap();
    assert_eq!(fetched.unwrap().0, checksum(exposure.region()));
    assert!(reader.memory("RssShmem") >= 290 << 20);

    drop(exposure);
    assert!(reader.memory("RssShmem") < 10 << 20);
    let stats = rig.rdma.stats();
    assert_eq!((stats.exposures, stats.allocated, stats.pooled), (0, 0, 0));
}

#[actix::test]
async fn a_dead_peer_leaves_nothing_behind() {
    let proc = builder(Rdma::default()).start().await.unwrap();
    let survivor = spawn_owner(&proc, &[]).await;
    let inspect = async || survivor.send(Inspect {}).await.unwrap();
    let (process, _) = inspect().await;
    let idle = process.descriptors();

    for transports in ["shm", "tcp"] {
        let victim = spawn_owner(&proc, &[("ACTIX_RDMA_TRANSPORTS", transports)]).await;
        for (owner, reader) in [(&victim, &survivor), (&survivor, &victim)] {
            let expose = Expose {
                kind: Kind::Allocated,
                sizes: vec![3 << 20],
                seed: 1,
                writable: true,
            };
            let handle = owner.send(expose).await.unwrap().remove(0);
            let fetch = Fetch {
                handle,
                kind: Kind::Foreign,
            };
            reader.send(fetch).await.unwrap().unwrap();
        }

        victim.send(Inspect {}).await.unwrap().0.kill();
    }

    survivor.send(Clear {}).await.unwrap();
    // The one that stays is its heap's file.
    eventually("the descriptors were closed", async || {
        process.descriptors() <= idle + 1 && inspect().await.1.peers == 0
    })
    .await;
}

#[actix::test]
async fn memory_goes_back_after_a_burst_of_exposures_and_buffers() {
    if crate::alone::passed_alone() {
        return;
    }

    let proc = builder(Rdma::default()).start().await.unwrap();
    let rdma = Rdma::of(&proc).unwrap();
    let before = Process::current().memory("VmRSS");

    let mut exposures = Vec::new();
    for _ in 0..200_000 {
        let mut buffer = rdma.alloc(512).unwrap();
        buffer.fill(1);
        exposures.push(rdma.expose(buffer).await.unwrap());
    }
    assert!(Process::current().memory("VmRSS") > before + (150 << 20));

    // The newest outlives the burst, above all the freed memory.
    let last = exposures.pop().unwrap();
    drop(exposures);

    eventually("the memory went back", async || {
        rdma.stats().pooled == 0 && Process::current().memory("VmRSS") < before + (12 << 20)
    })
    .await;
    let copy = rdma.read(&last.handle(), rdma.alloc(512).unwrap()).await;
    assert_eq!(copy.unwrap()[..], [1; 512]);
}
