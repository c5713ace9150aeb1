//! Which way the bytes go, what each way holds, and what a failing driver does to it.

use actix_mesh_integration::{
    data::{
        Kind::{Allocated, Cuda, Cudarc, Foreign},
        checksum, random,
    },
    owner::{Clear, Expose, FetchByPath},
    process::eventually,
    rig::{Rig, Setup, builder},
};
use actix_rdma::{Batch, Path, Rdma, Transport, cuda::CudaError};
use cuda_stand_in::StandIn;

use super::{cuda_error, rig, stand_in};

/// Has the rig's owner map a device buffer of this process, which then lets go of it while the
/// owner is suspended.
async fn drop_while_mapped(rig: &Rig, driver: StandIn) {
    let exposure = rig.rdma.expose(rig.local(5000, 1)).await.unwrap();
    let message = FetchByPath {
        handle: exposure.handle(),
        kind: Cuda(0),
    };
    let fetched = rig.owner.send(message).await.unwrap();
    assert_eq!(fetched, Ok((checksum(exposure.region()), Path::Ipc)));

    rig.inspect().await.0.suspend().await;
    drop(exposure.revoke().await.unwrap());
    assert_eq!(driver.count("allocations"), 1);
}

/// Fails each call in turn, for the first, second and third time that an op makes it.
async fn survives_each_failing_call(rig: Rig, driver: StandIn) {
    const CALLS: &str = "cuCtxPushCurrent_v2 cuThreadExchangeStreamCaptureMode \
        cuStreamIsCapturing cuStreamQuery cuStreamCreate cuMemcpyAsync cuStreamSynchronize \
        cuMemHostRegister_v2 cuIpcOpenMemHandle_v2";
    const LEN: usize = 1_200_000;
    let mut failures = 0;

    for (call, skip) in CALLS
        .split(' ')
        .flat_map(|call| [0, 1, 2].map(|skip| (call, skip)))
    {
        let remote = rig.expose(LEN, 1, true).await;
        let local = rig.local(LEN, 2);
        driver.fail(call, skip, 1);
        let outcome = rig.rdma.read(&remote, local.clone()).await;
        driver.fail(call, 0, 0);
        if let Err(failed) = outcome {
            assert!(
                matches!(cuda_error(&failed.error), CudaError::Call { function, .. } if function == call),
                "{failed}"
            );
            failures += 1;
            rig.rdma.read(&remote, local.clone()).await.unwrap();
        }
        assert!(local.to_vec().unwrap() == random(LEN, 1), "{call}");
    }
    assert!(failures >= 6, "only {failures} faults were met");
}

#[actix::test]
async fn each_op_of_a_mixed_batch_tells_its_path() {
    let Some(_) = stand_in("") else { return };

    let rig = Rig::start_with(
        Setup::new(Transport::Shm, Allocated),
        builder(Rdma::default()),
    )
    .await;
    let own = rig
        .rdma
        .expose(Cuda(1).make(&rig.rdma, 3000, 0))
        .await
        .unwrap();
    let mut batch = Batch::new();
    let mut expected = Vec::new();
    let cases = [
        (Foreign, None, Path::DeviceCopy),
        (Allocated, Some(Allocated), Path::Host),
        (Cuda(0), Some(Cuda(1)), Path::Ipc),
        (Cudarc(1), Some(Cuda(1)), Path::Ipc),
        (Cuda(0), Some(Cudarc(0)), Path::Staged),
        (Cuda(1), Some(Foreign), Path::Staged),
        (Foreign, Some(Cuda(0)), Path::Staged),
    ];

    for (seed, (local, remote, path)) in (0..).zip(cases) {
        let expose = |kind| Expose {
            kind,
            sizes: vec![3000],
            seed,
            writable: false,
        };
        let handle = match remote {
            Some(kind) => rig.owner.send(expose(kind)).await.unwrap().remove(0),
            None => own.handle(),
        };
        let local = local.make(&rig.rdma, 3000, 99);
        batch.read(&handle, &local).unwrap();
        expected.push((local, seed, path));
    }

    for (outcome, (local, seed, path)) in
        rig.rdma.run(&batch).await.unwrap().outcomes().zip(expected)
    {
        assert_eq!(
            (
                outcome.unwrap().path(),
                local.to_vec().unwrap() == random(3000, seed)
            ),
            (path, true),
            "op {seed}"
        );
    }
}

#[actix::test]
async fn staging_is_bounded_and_leaves_no_exposure() {
    let Some(driver) = stand_in("") else { return };

    const LEN: usize = 40 << 20;
    let rig = rig(Transport::Tcp, Cuda(0), Cuda(0)).await;
    let remote = rig.expose(LEN, 1, false).await;
    let locals = [2, 3].map(|seed| rig.local(LEN, seed));

    for reading in locals.map(|local| rig.rdma.read(&remote, local).start()) {
        let (local, done) = reading.await.unwrap();
        assert!(done.path() == Path::Staged && local.to_vec().unwrap() == random(LEN, 1));
    }
    assert!((1..=3).contains(&driver.count("cuMemHostRegister_v2")));
    assert!(driver.count("pinned bytes") <= 12 << 20);

    eventually("the stages were retired", async || {
        rig.inspect().await.1.exposures == 1
    })
    .await;
}

#[actix::test]
async fn mapped_memory_is_freed_once_the_peer_has_closed_it() {
    let Some(driver) = stand_in("") else { return };

    let rig = rig(Transport::Shm, Cuda(0), Cuda(0)).await;
    let (peer, _) = rig.inspect().await;
    drop_while_mapped(&rig, driver).await;
    peer.resume();
    eventually("it was freed", async || driver.count("allocations") == 0).await;

    drop_while_mapped(&rig, driver).await;
    peer.kill();
    eventually("it was freed", async || driver.count("allocations") == 0).await;
}

#[actix::test]
async fn mapped_memory_outlives_its_proc() {
    let Some(driver) = stand_in("") else { return };

    let program = || builder(Rdma::default()).secret("shared by two procs");
    let rig = Rig::start_with(Setup::new(Transport::Shm, Cuda(0)), program()).await;
    // Not the one that spawned the peer, whose stopping would end the peer too.
    let proc = program().start().await.unwrap();
    let other = Rig {
        setup: rig.setup,
        rdma: Rdma::of(&proc).unwrap(),
        proc,
        owner: rig.owner.clone(),
    };
    let (peer, _) = rig.inspect().await;
    drop_while_mapped(&other, driver).await;
    other.proc.stop().await;
    drop(other);
    assert_eq!(driver.count("allocations"), 1);

    peer.resume();
    eventually("it was freed", async || driver.count("allocations") == 0).await;
}

#[actix::test]
async fn a_peer_maps_once_and_unmaps_what_is_revoked() {
    let Some(driver) = stand_in("") else { return };

    let rig = rig(Transport::Shm, Cuda(0), Cuda(1)).await;
    let remote = rig.expose(5000, 1, true).await;
    for seed in 0..3 {
        let (local, done) = rig
            .rdma
            .write(&remote, rig.local(5000, seed))
            .start()
            .await
            .unwrap();
        assert_eq!(
            (done.path(), rig.remote_checksum(&remote).await),
            (Path::Ipc, checksum(&local))
        );
    }
    assert_eq!(
        (
            driver.count("cuIpcOpenMemHandle_v2"),
            driver.count("imports")
        ),
        (1, 1)
    );

    rig.owner.send(Clear {}).await.unwrap();
    eventually("it was unmapped", async || driver.count("imports") == 0).await;
}

#[actix::test]
async fn a_failure_in_the_owners_driver_reaches_the_reader() {
    let Some(driver) = stand_in("") else { return };

    let rig = rig(Transport::Tcp, Cuda(0), Foreign).await;
    let exposure = rig.rdma.expose(rig.local(5000, 1)).await.unwrap();
    let fetch = || {
        rig.owner.send(FetchByPath {
            handle: exposure.handle(),
            kind: Foreign,
        })
    };
    driver.fail("cuMemcpyAsync", 0, 1);
    let error = fetch().await.unwrap().unwrap_err();
    assert!(
        cuda_error(&error).to_string().contains("cuMemcpyAsync")
            && error.peer() == Some(rig.proc.id())
    );
    assert_eq!(
        fetch().await.unwrap(),
        Ok((checksum(exposure.region()), Path::Staged))
    );
}

#[actix::test]
async fn a_device_copy_survives_each_failing_call() {
    let Some(driver) = stand_in("") else { return };

    survives_each_failing_call(rig(Transport::Loopback, Cuda(0), Cuda(1)).await, driver).await;
}

#[actix::test]
async fn ipc_survives_each_failing_call() {
    let Some(driver) = stand_in("") else { return };

    survives_each_failing_call(rig(Transport::Shm, Cuda(0), Cuda(1)).await, driver).await;
}

#[actix::test]
async fn staging_survives_each_failing_call() {
    let Some(driver) = stand_in("") else { return };

    survives_each_failing_call(rig(Transport::Tcp, Cuda(0), Cuda(1)).await, driver).await;
}
