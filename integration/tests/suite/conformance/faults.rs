//! Peers that die or stall. A one-sided op may not need the stalled process, so either legal
//! outcome passes.

use std::time::Duration;

use actix_mesh::Cause;
use actix_mesh_integration::{
    data::{checksum, random},
    owner::{Fetch, Hammer},
    process::{PATIENCE, eventually},
    rig::{Rig, spawn_owner},
};
use actix_rdma::{ErrorKind, Transport};

use super::{kind_of, read_all};

const BRIEFLY: Duration = Duration::from_millis(200);

pub async fn a_handle_can_be_passed_on(rig: &Rig) {
    let remote = rig.expose(100_000, 1, false).await;
    let third = spawn_owner(&rig.proc, &[]).await;
    let fetch = Fetch {
        handle: remote.clone(),
        kind: rig.setup.local,
    };
    let fetched = third.send(fetch).await.unwrap();
    assert_eq!(
        fetched,
        Ok((crc32fast::hash(&random(100_000, 1)), rig.setup.transport))
    );
    assert_eq!(
        rig.rdma.release(&remote).await.unwrap_err().kind(),
        &ErrorKind::NotOwner
    );
}

pub async fn a_dead_owner_is_named(rig: &Rig) {
    let remote = rig.expose(4096, 1, true).await;
    let local = rig.local(4096, 2);
    rig.rdma.read(&remote, local.clone()).await.unwrap();
    rig.inspect().await.0.kill();

    // Ops may succeed until the death is noticed. The deadline is never what ends one.
    let mut failure = None;
    eventually("a read failed", async || {
        failure = rig
            .rdma
            .read(&remote, local.clone())
            .timeout(PATIENCE)
            .await
            .err()
            .map(|failed| failed.error);
        failure.is_some()
    })
    .await;
    for error in [
        failure.unwrap(),
        rig.rdma.write(&remote, local).await.unwrap_err().error,
    ] {
        assert!(matches!(error.kind(), ErrorKind::OwnerGone(_)), "{error}");
        assert!(error.to_string().contains(&remote.owner().to_string()));
    }
}

pub async fn a_stalled_read_ends_and_stays_quiet(rig: &Rig) {
    let len = rig.scaled(64 << 20);
    let remote = rig.expose(len, 1, true).await;
    let (owner, _) = rig.inspect().await;
    rig.rdma
        .read(&remote.slice(..2 << 20).unwrap(), rig.local(2 << 20, 0))
        .await
        .unwrap();
    let midway = rig.local(len, 2);
    let after = rig.local(8, 3);
    let cancelled = rig.local(8, 4);

    let reading = rig
        .rdma
        .read(&remote, midway.clone())
        .timeout(BRIEFLY)
        .start();
    owner.suspend().await;
    let word = remote.slice(..8).unwrap();
    let failures = [
        kind_of(reading.await),
        kind_of(rig.rdma.read(&word, after.clone()).timeout(BRIEFLY).await),
    ];
    assert!(
        failures
            .iter()
            .flatten()
            .all(|kind| *kind == ErrorKind::Timeout(BRIEFLY)),
        "{failures:?}"
    );

    let cancelling = rig.rdma.read(&word, cancelled.clone()).start();
    cancelling.cancel();
    let cancellation = kind_of(cancelling.await);
    assert!(matches!(cancellation, None | Some(ErrorKind::Cancelled)));

    if rig.setup.transport == Transport::Tcp {
        assert!(failures[1].is_some() && cancellation.is_some());
    }

    let at_the_end = [&midway, &after, &cancelled].map(checksum);
    owner.resume();
    assert!(read_all(rig, &remote, 5).await == random(len, 1));
    assert_eq!([&midway, &after, &cancelled].map(checksum), at_the_end);
}

pub async fn a_failed_write_never_overtakes_a_later_one(rig: &Rig) {
    let remote = rig.expose(30_000, 0, true).await;
    let (owner, _) = rig.inspect().await;
    for round in 0..6 {
        rig.rdma
            .write(&remote, rig.local(30_000, round))
            .await
            .unwrap();
        owner.suspend().await;
        let early = rig
            .rdma
            .write(&remote, rig.local(30_000, 100 + round))
            .timeout(BRIEFLY / 4)
            .start();
        match round % 3 {
            0 => drop(early.await),
            1 => drop(early),
            _ => early.cancel(),
        }
        let later = rig
            .rdma
            .write(&remote, rig.local(30_000, 200 + round))
            .start();
        owner.resume();

        let expected = checksum(&later.await.unwrap().0);
        assert_eq!(rig.remote_checksum(&remote).await, expected);
        assert_eq!(
            checksum(&rig.rdma.read(&remote, rig.local(30_000, 0)).await.unwrap()),
            expected
        );
    }
}

pub async fn a_stopped_reader_never_blocks_an_update(rig: &Rig) {
    let len = rig.scaled(64 << 20);
    let mut weights = rig.rdma.expose(rig.local(len, 0)).await.unwrap();
    let (reader, _) = rig.inspect().await;
    let old = checksum(weights.region());
    let reading = rig.owner.send(Fetch {
        handle: weights.handle(),
        kind: rig.setup.remote,
    });
    // Its handler has started the read by the time that it answers the next message.
    rig.inspect().await;
    reader.suspend().await;

    let next = weights.update().await;
    next.region().write_at(0, &random(len, 1)).unwrap();
    next.commit().unwrap();
    reader.resume();
    match reading.await.unwrap() {
        Ok((read, _)) => assert!(read == old || read == checksum(weights.region())),
        Err(error) => assert_eq!(error.kind(), &ErrorKind::Stale),
    }
}

pub async fn a_stopped_writer_is_waited_out_or_quarantined(rig: &Rig) {
    let target = rig.local(rig.scaled(16 << 20), 0);
    let (writer, _) = rig.inspect().await;
    let exposure = rig.rdma.expose_writable(&target).await.unwrap();
    let before = checksum(&target);
    let hammering = rig.owner.send(Hammer {
        handle: exposure.handle(),
        kind: rig.setup.remote,
    });
    eventually("a write landed", async || checksum(&target) != before).await;
    writer.suspend().await;

    let revoked = exposure.revoke_within(BRIEFLY).await;
    let at_revocation = checksum(&target);
    writer.resume();
    assert_eq!(hammering.await.unwrap().kind(), &ErrorKind::Revoked);

    match revoked {
        Ok(_) => assert_eq!(checksum(&target), at_revocation),
        Err(error) => assert_eq!(error.kind(), &ErrorKind::Quarantined),
    }
    eventually("the memory was released", async || {
        rig.rdma.stats().exposures == 0
    })
    .await;
}

pub async fn a_stopped_proc_refuses_ops(rig: &Rig) {
    let remote = rig.expose(8, 1, true).await;
    let local = rig.local(8, 2);
    rig.rdma.read(&remote, local.clone()).await.unwrap();
    rig.proc.stop().await;

    eventually("the engine has stopped", async || {
        rig.rdma.stats().peers == 0 && rig.rdma.expose(local.clone()).await.is_err()
    })
    .await;
    assert_eq!(
        kind_of(rig.rdma.expose(local.clone()).await),
        Some(ErrorKind::NotRunning(Cause::LocalStop))
    );
    let failure = kind_of(rig.rdma.read(&remote, local).await);
    assert!(
        matches!(
            failure,
            Some(ErrorKind::NotRunning(_) | ErrorKind::OwnerGone(_))
        ),
        "{failure:?}"
    );
}
