//! Large `tcp` reads are served by reference, so the kernel reads the owner's memory later than the
//! owner looked.

use actix_mesh_integration::{
    data::{Kind, checksum, random},
    owner::{Fetch, Inspect, Refill},
    process::eventually,
    rig::{Rig, Setup, spawn_owner},
};
use actix_rdma::{Batch, ErrorKind, Transport};

const TCP: Setup = Setup::new(Transport::Tcp, Kind::Foreign);

#[actix::test]
async fn bytes_in_transit_never_show_a_later_change() {
    const LEN: usize = 512 << 10;
    let rig = Rig::start(TCP).await;
    let reader = spawn_owner(&rig.proc, &[]).await;
    let (owner, _) = rig.inspect().await;

    for seed in 0..4 {
        let handle = rig.expose(LEN, seed, false).await;
        let old = Ok(crc32fast::hash(&random(LEN, seed)));
        let fetch = || {
            reader.send(Fetch {
                handle: handle.clone(),
                kind: Kind::Foreign,
            })
        };

        // These grow the socket's buffers, so that a whole read fits in them.
        for _ in 0..20 {
            assert_eq!(fetch().await.unwrap().map(|(sum, _)| sum), old);
        }

        // The request waits in the owner's socket, and then the answer in the reader's.
        owner.suspend().await;
        let reading = fetch();
        let (stalled, _) = reader.send(Inspect {}).await.unwrap();
        stalled.suspend().await;
        owner.resume();
        rig.rdma.read(&handle, rig.local(LEN, 9)).await.unwrap();
        let refill = Refill {
            handle: handle.clone(),
            seed: 99,
            commit: false,
        };
        rig.owner.send(refill).await.unwrap();
        stalled.resume();

        let read = reading.await.unwrap().map(|(sum, _)| sum);
        let is_stale = matches!(&read, Err(error) if *error.kind() == ErrorKind::Stale);
        assert!(read == old || is_stale, "{read:?}");
    }
    rig.proc.stop().await;
}

#[actix::test]
async fn revocation_takes_pages_back_from_a_stalled_reader() {
    let rig = Rig::start(TCP).await;
    let (reader, _) = rig.inspect().await;
    eventually("a reader was stalled midway", async || {
        let weights = rig
            .rdma
            .expose(Kind::Allocated.make(&rig.rdma, 64 << 20, 1))
            .await
            .unwrap();
        let fetch = Fetch {
            handle: weights.handle(),
            kind: Kind::Foreign,
        };
        let old = checksum(weights.region());
        let reading = rig.owner.send(fetch);
        rig.inspect().await;
        reader.suspend().await;

        let revoking = weights.revoke();
        let was_lent = rig.rdma.stats().exposures > 0;
        drop(revoking.await.unwrap());
        assert_eq!(rig.rdma.stats().allocated, 0);

        reader.resume();
        let read = reading
            .await
            .unwrap()
            .map(|(read, _)| read)
            .map_err(|error| error.kind().clone());
        assert!(
            read == Ok(old) || read == Err(ErrorKind::Revoked),
            "{read:?}"
        );

        was_lent
    })
    .await;
    rig.proc.stop().await;
}

#[actix::test]
async fn copied_and_lent_pieces_keep_their_order() {
    let rig = Rig::start(TCP).await;
    let mut choice = fastrand::Rng::with_seed(1);
    let edges = [0, 9, 16 << 10, 64 << 10, 256 << 10];
    let sizes = Vec::from_iter(
        (0..300).map(|_| (edges[choice.usize(..5)] + choice.usize(..3)).saturating_sub(1)),
    );
    let remotes = rig.expose_all(&sizes, 0, false).await;
    let mut batch = Batch::new();
    let locals = Vec::from_iter(sizes.iter().map(|len| rig.local(*len, 999)));

    for (remote, local) in remotes.iter().zip(&locals) {
        batch.read(remote, local).unwrap();
    }

    rig.rdma.run(&batch).await.unwrap();
    for (seed, local) in (0..).zip(&locals) {
        assert!(
            local.to_vec().unwrap() == random(local.len(), seed),
            "piece {seed}"
        );
    }
    rig.proc.stop().await;
}
