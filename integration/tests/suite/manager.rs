//! The manager as an actor, owned buffers, and atomics.

use std::time::Instant;

use actix_mesh::Proc;
use actix_mesh_integration::{
    data::{Kind, random},
    owner::Increment,
    process::PATIENCE,
    rig::{Rig, Setup, builder, local_owner, spawn_owner},
};
use actix_rdma::{
    Buffer, ErrorKind, Expose, Pitched, Rdma, RdmaManagerActor, Read, Region, Release, Rows,
    Transport, Write,
};
use futures_util::{FutureExt, future::join_all};

#[actix::test]
async fn the_manager_takes_messages() {
    let rig = Rig::start(Setup::new(Transport::Tcp, Kind::Foreign)).await;
    let manager = RdmaManagerActor::of(&rig.proc).unwrap();
    let remote = rig.expose(1000, 1, true).await;
    let (buffer, done) = manager
        .send(Read::new(remote.clone(), Buffer::from(random(1000, 2))))
        .await
        .unwrap()
        .unwrap();
    assert_eq!(
        (&buffer[..], done.transport()),
        (&random(1000, 1)[..], Transport::Tcp)
    );

    let region = Region::from(random(1000, 3));
    let mine = manager
        .send(Expose::writable(region.clone()))
        .await
        .unwrap()
        .unwrap();
    let (buffer, _) = manager
        .send(Write::new(mine.clone(), buffer))
        .await
        .unwrap()
        .unwrap();
    assert_eq!(region.to_vec().unwrap(), random(1000, 1));

    manager
        .send(Release::new(mine.clone()))
        .await
        .unwrap()
        .unwrap();
    let failed = manager
        .send(Write::new(mine, buffer))
        .await
        .unwrap()
        .unwrap_err();
    assert_eq!(
        (failed.error.kind(), &failed.memory[..]),
        (&ErrorKind::Revoked, &random(1000, 1)[..])
    );

    let refused = manager.send(Release::new(remote)).await.unwrap();
    assert_eq!(refused.unwrap_err().kind(), &ErrorKind::NotOwner);
}

#[actix::test]
async fn ops_end_while_their_caller_blocks() {
    let rig = Rig::start(Setup::new(Transport::Tcp, Kind::Foreign)).await;
    let remote = rig.expose(8, 1, true).await;
    let local = rig.local(8, 2);

    for _ in 0..500 {
        let mut reading = rig.rdma.read(&remote, local.clone()).start();
        while (&mut reading).now_or_never().map(Result::unwrap).is_none() {
            std::thread::yield_now();
        }
    }
    assert_eq!(local.to_vec().unwrap(), random(8, 1));
}

#[actix::test]
async fn a_proc_without_the_plugin_says_so() {
    let proc = Proc::builder().start().await.unwrap();
    let error = Rdma::of(&proc).unwrap_err();
    assert!(error.to_string().contains("Rdma::default()"));
}

#[actix::test]
async fn a_buffer_goes_through_exposure_and_comes_back() {
    let proc = builder(Rdma::default()).start().await.unwrap();
    let rdma = Rdma::of(&proc).unwrap();
    let mut weights = rdma.expose(Buffer::from(random(64, 1))).await.unwrap();
    let handle = weights.handle();
    drop(weights.update().await);
    let read = rdma.read(&handle, rdma.alloc(64).unwrap()).await;
    assert_eq!(read.unwrap_err().error.kind(), &ErrorKind::Stale);

    let mut next = weights.update().await;
    next.reverse();
    assert_eq!(next.commit(), 1);
    assert_eq!(
        rdma.read(&handle, rdma.alloc(64).unwrap()).await.unwrap()[..],
        weights[..]
    );

    let region = Region::from(weights.revoke().await.unwrap());
    let exposure = rdma.expose_writable(&region).await.unwrap();
    assert!(matches!(
        exposure.commit_update().unwrap_err().kind(),
        ErrorKind::Invalid(_)
    ));

    let region = Buffer::try_from(region).unwrap_err();
    drop(exposure);
    let buffer = Buffer::try_from(region).unwrap();
    assert!(buffer.iter().rev().eq(&random(64, 1)));
}

#[actix::test]
async fn overlapping_copies_are_safe() {
    let rig = Rig::start(Setup::new(Transport::Loopback, Kind::Allocated)).await;
    const LEN: usize = 20 << 20;
    for (from, to) in [(0, 1000), (1000, 0)] {
        let exposure = rig
            .rdma
            .expose_writable(rig.local(LEN + 1000, 1))
            .await
            .unwrap();
        let mut expected = random(LEN + 1000, 1);
        let source = exposure.handle().slice(from..from + LEN).unwrap();
        rig.rdma
            .read(&source, exposure.region().slice(to..).unwrap())
            .await
            .unwrap();
        expected.copy_within(from..from + LEN, to);
        assert!(exposure.region().to_vec().unwrap() == expected);
    }
}

#[actix::test]
async fn allocations_are_zeroed_or_refused() {
    let rig = Rig::start(Setup::new(Transport::Loopback, Kind::Allocated)).await;
    for len in [1, 5000, 300 << 20] {
        drop(rig.local(len, 1));
        assert!(rig.rdma.alloc(len).unwrap().iter().all(|byte| *byte == 0));
    }

    for len in [1 << 50, usize::MAX] {
        assert!(matches!(
            rig.rdma.alloc(len).unwrap_err().kind(),
            ErrorKind::Exhausted(_)
        ));
    }
}

#[actix::test]
async fn atomics_are_atomic_among_all_paths() {
    let proc = builder(Rdma::default()).start().await.unwrap();
    let rdma = Rdma::of(&proc).unwrap();
    let mut users = vec![local_owner(&proc, "here").await];

    for transports in ["shm", "shm", "tcp"] {
        users.push(spawn_owner(&proc, &[("ACTIX_RDMA_TRANSPORTS", transports)]).await);
    }

    for kind in [Kind::Allocated, Kind::Foreign] {
        let exposure = rdma.expose_writable(kind.make(&rdma, 64, 1)).await.unwrap();
        let word = exposure.handle().slice(8..).unwrap();
        let start = rdma.fetch_add(&word, 0).await.unwrap();
        let increments = users.iter().map(|user| {
            user.send(Increment {
                word: word.clone(),
                times: 2000,
            })
        });

        for outcome in join_all(increments).await {
            assert_eq!(outcome, Ok(Ok(())));
        }

        let end = start.wrapping_add(8000);
        assert_eq!(rdma.compare_and_swap(&word, start, 1).await, Ok(end));
        assert_eq!(rdma.compare_and_swap(&word, end, 2).await, Ok(end));
        assert_eq!(
            exposure.region().to_vec().unwrap()[8..16],
            2u64.to_ne_bytes()
        );

        for misplaced in [word.slice(1..).unwrap(), word.slice(..7).unwrap()] {
            for user in &users {
                let increment = Increment {
                    word: misplaced.clone(),
                    times: 1,
                };
                let refused = user.send(increment).await.unwrap().unwrap_err();
                match misplaced.len() {
                    7 => assert!(matches!(refused.kind(), ErrorKind::Range(_)), "{refused}"),
                    _ => assert!(matches!(refused.kind(), ErrorKind::Invalid(_)), "{refused}"),
                }
            }
        }
    }
    let read_only = rdma.expose(rdma.alloc(8).unwrap()).await.unwrap();
    let refused = rdma.fetch_add(&read_only.handle(), 1).await.unwrap_err();
    assert_eq!(refused.kind(), &ErrorKind::ReadOnly);
}

/// A dead owner's allocations stay mapped here, so only the verdict stands in an op's way.
#[actix::test]
async fn no_op_succeeds_once_its_owner_is_known_to_be_dead() {
    let rig = Rig::start(Setup::new(Transport::Shm, Kind::Allocated)).await;
    let word = rig.expose(8, 1, true).await;
    let local = rig.local(8, 2);
    rig.rdma.read(&word, local.clone()).await.unwrap();
    let mapped = rig.rdma.mapped(&word).unwrap();
    let start = Pitched {
        offset: 0,
        pitch: 8,
    };
    let row = Rows {
        count: 1,
        len: 8,
        from: start,
        to: start,
    };
    local.copy_rows_from(&mapped, row).unwrap();

    // Spinning sees the verdict before any thread that must be woken for it.
    rig.inspect().await.0.kill();
    let killed = Instant::now();
    while rig.proc.cause_of_death(word.owner()).is_none() {
        assert!(killed.elapsed() < PATIENCE, "no verdict came");
    }

    for error in [
        local.copy_rows_from(&mapped, row).unwrap_err(),
        rig.rdma.read(&word, local.clone()).await.unwrap_err().error,
        rig.rdma.write(&word, local).await.unwrap_err().error,
        rig.rdma.fetch_add(&word, 1).await.unwrap_err(),
    ] {
        assert!(matches!(error.kind(), ErrorKind::OwnerGone(_)), "{error}");
    }
}
