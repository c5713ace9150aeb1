//! The right bytes reach the right place.

use actix_mesh_integration::{
    data::{checksum, random},
    owner::{BlockUntil, Fetch, Refill},
    rig::{Rig, local_owner},
};
use actix_rdma::{Batch, ErrorKind};
use futures_util::future::join_all;

use super::{kind_of, read_all};

pub async fn any_length_is_read_and_written(rig: &Rig) {
    let sizes = [
        0,
        1,
        8,
        4095,
        4097,
        65_535,
        65_536,
        1 << 20,
        (1 << 20) + 1,
        rig.scaled(40 << 20) + 3,
    ];
    let remotes = rig.expose_all(&sizes, 1, true).await;
    for (seed, (len, remote)) in (1..).zip(sizes.into_iter().zip(remotes)) {
        let (local, done) = rig
            .rdma
            .read(&remote, rig.local(len, 100))
            .start()
            .await
            .unwrap();
        assert!(
            local.to_vec().unwrap() == random(len, seed),
            "read {len} bytes"
        );
        assert_eq!(
            (done.transport(), done.version()),
            (rig.setup.transport, None)
        );

        let (local, done) = rig
            .rdma
            .write(&remote, rig.local(len, 200))
            .start()
            .await
            .unwrap();
        assert_eq!(
            rig.remote_checksum(&remote).await,
            checksum(&local),
            "wrote {len} bytes"
        );
        assert_eq!(done.transport(), rig.setup.transport);
    }
    let counted = rig.rdma.stats().transport(rig.setup.transport);
    assert!(
        counted.ops >= 2 * sizes.len() as u64
            && counted.bytes >= 2 * sizes.iter().sum::<usize>() as u64
    );
}

pub async fn ranges_move_only_their_bytes(rig: &Rig) {
    const LEN: usize = 300_000;
    let remote = rig.expose(LEN, 1, true).await;
    let local = rig.local(LEN, 2);
    let (mut theirs, mut ours, mut generator) =
        (random(LEN, 1), random(LEN, 2), fastrand::Rng::with_seed(3));
    for round in 0..20 {
        let len = generator.usize(..LEN >> (round % 10));
        let [there, here] = [(); 2]
            .map(|()| generator.usize(..LEN - len))
            .map(|start| start..start + len);
        let slice = remote.slice(there.start..).unwrap().slice(..len).unwrap();
        if round % 2 == 0 {
            rig.rdma
                .read(&slice, local.clone())
                .local_range(here.clone())
                .await
                .unwrap();
            ours[here].copy_from_slice(&theirs[there]);
        } else {
            rig.rdma
                .write(&slice, local.slice(here.clone()).unwrap())
                .await
                .unwrap();
            theirs[there].copy_from_slice(&ours[here]);
        }
    }
    assert!(local.to_vec().unwrap() == ours);
    assert_eq!(rig.remote_checksum(&remote).await, crc32fast::hash(&theirs));
    assert!(matches!(
        remote.slice(1..=LEN).unwrap_err().kind(),
        ErrorKind::Range(_)
    ));
}

pub async fn unequal_lengths_have_one_outcome(rig: &Rig) {
    for (len, write) in [999, 1000, 1001]
        .into_iter()
        .flat_map(|len| [(len, false), (len, true)])
    {
        let whole = rig.expose(1200, 1, true).await;
        let guarded = rig.local(1200, 2);
        let remote = whole.slice(100..1100).unwrap();
        let local = guarded.slice(100..100 + len).unwrap();
        let failure = kind_of(if write {
            rig.rdma.write(&remote, local).await
        } else {
            rig.rdma.read(&remote, local).await
        });

        let mut theirs = random(1200, 1);
        let mut ours = random(1200, 2);
        match (write, len) {
            (false, 1000..) => ours[100..1100].copy_from_slice(&theirs[100..1100]),
            (true, ..=1000) => theirs[100..100 + len].copy_from_slice(&ours[100..100 + len]),
            _ => assert!(matches!(failure, Some(ErrorKind::Range(_))), "{failure:?}"),
        }
        assert!(guarded.to_vec().unwrap() == ours);
        assert_eq!(rig.remote_checksum(&whole).await, crc32fast::hash(&theirs));
    }
}

pub async fn a_batch_runs_again(rig: &Rig) {
    let sizes: Vec<usize> = (0..60)
        .map(|index| rig.scaled(index * index * 97))
        .collect();
    let sources = rig.expose_all(&sizes, 1, false).await;
    let sink = rig.expose(200_000, 0, true).await;
    let locals: Vec<_> = sizes.iter().map(|len| rig.local(*len, 0)).collect();
    let upload = rig.local(200_000, 7);
    let mut batch = Batch::new();

    for (source, local) in sources.iter().zip(&locals) {
        batch.read(source, local).unwrap();
    }

    batch.write(&sink, &upload).unwrap();

    for version in 0..3 {
        let report = rig.rdma.run(&batch).await.unwrap();
        assert_eq!(report.transports(), [rig.setup.transport]);
        assert_eq!(
            report.outcomes().nth(59).unwrap().unwrap().version(),
            Some(version)
        );

        for (index, local) in (0..).zip(&locals) {
            // Only the last source is updated between runs.
            let updates = if index == 59 { version } else { 0 };
            assert!(local.to_vec().unwrap() == random(local.len(), 1 + index + updates));
        }
        assert_eq!(rig.remote_checksum(&sink).await, checksum(&upload));
        let refill = Refill {
            handle: sources[59].clone(),
            seed: 61 + version,
            commit: true,
        };
        rig.owner.send(refill).await.unwrap();
    }
    assert_eq!(
        rig.rdma.run(&Batch::new()).await.unwrap().outcomes().len(),
        0
    );
}

pub async fn a_busy_owner_delays_nothing(rig: &Rig) {
    let data = rig.expose(3 << 20, 1, false).await;
    let gate = rig.expose(1, 2, true).await;
    let opener = rig.local(1, 0);
    let value = !random(1, 2)[0];
    opener.write_at(0, &[value]).unwrap();

    // The owner's thread is held until the write below lands.
    let blocked = rig.owner.send(BlockUntil {
        handle: gate.clone(),
        value,
    });
    assert!(read_all(rig, &data, 0).await == random(3 << 20, 1));
    rig.rdma.write(&gate, opener).await.unwrap();
    blocked.await.unwrap();
}

pub async fn handles_work_in_their_own_proc(rig: &Rig) {
    let mine = rig.rdma.expose(rig.local(100_000, 1)).await.unwrap();
    let expected = (checksum(mine.region()), rig.setup.transport);
    let (local, done) = rig
        .rdma
        .read(&mine.handle(), rig.local(100_000, 2))
        .start()
        .await
        .unwrap();
    assert_eq!((checksum(&local), done.transport()), expected);
    assert_eq!(
        rig.rdma.transport_to(&mine.handle()).await,
        Ok(rig.setup.transport)
    );

    for reader in [local_owner(&rig.proc, "sibling").await, rig.owner.clone()] {
        let fetch = Fetch {
            handle: mine.handle(),
            kind: rig.setup.remote,
        };
        assert_eq!(reader.send(fetch).await.unwrap(), Ok(expected));
    }
}

pub async fn many_reads_survive_dropped_ones(rig: &Rig) {
    const READS: usize = 5000;
    let remote = rig.expose(READS * 64, 1, true).await;
    let local = rig.local(READS * 64, 2);
    let part = |index: usize| index * 64..(index + 1) * 64;
    let start = |index| {
        rig.rdma
            .read(
                &remote.slice(part(index)).unwrap(),
                local.slice(part(index)).unwrap(),
            )
            .start()
    };
    let mut reads: Vec<_> = (0..READS).map(|index| (index, start(index))).collect();
    reads.retain(|(index, _)| index % 10 != 0);

    let expected = random(READS * 64, 1);
    let ending = reads
        .into_iter()
        .map(async |(index, read)| (index, read.await));
    for (index, read) in join_all(ending).await {
        assert_eq!(read.unwrap().0.to_vec().unwrap(), expected[part(index)]);
    }
    assert!(read_all(rig, &remote, 3).await == expected);
}

pub async fn an_exposed_region_is_a_destination(rig: &Rig) {
    let source = rig.expose(200_000, 1, false).await;
    let relay = rig.local(200_000, 2);
    let first_half = rig
        .rdma
        .expose(relay.slice(..100_000).unwrap())
        .await
        .unwrap();
    first_half.begin_update().await;
    rig.rdma.read(&source, relay.clone()).await.unwrap();
    first_half.commit_update().unwrap();

    let message = Fetch {
        handle: first_half.handle(),
        kind: rig.setup.remote,
    };
    let fetched = rig.owner.send(message).await.unwrap();
    assert_eq!(
        fetched.unwrap().0,
        crc32fast::hash(&random(200_000, 1)[..100_000])
    );
}
