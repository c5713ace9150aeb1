//! A read gives one committed version, or says that it is stale.

use actix_mesh_integration::{data::random, owner::Refill, rig::Rig};
use actix_rdma::{Batch, ErrorKind, Handle};

use super::kind_of;

async fn refill(rig: &Rig, handle: &Handle, seed: u64, commit: bool) -> Option<u64> {
    rig.owner
        .send(Refill {
            handle: handle.clone(),
            seed,
            commit,
        })
        .await
        .unwrap()
}

pub async fn reads_report_and_demand_versions(rig: &Rig) {
    for len in [8, 2 << 20] {
        let (remote, local) = (rig.expose(len, 0, false).await, rig.local(len, 9));
        let read = || rig.rdma.read(&remote, local.clone());
        assert_eq!(read().start().await.unwrap().1.version(), Some(0));

        assert_eq!(refill(rig, &remote, 1, true).await, Some(1));
        assert_eq!(kind_of(read().version(0).await), Some(ErrorKind::Stale));
        assert!(read().version(1).await.unwrap().to_vec().unwrap() == random(len, 1));

        refill(rig, &remote, 2, false).await;
        assert_eq!(kind_of(read().await), Some(ErrorKind::Stale));
        assert_eq!(refill(rig, &remote, 3, true).await, Some(2));
        assert_eq!(read().start().await.unwrap().1.version(), Some(2));
        assert!(local.to_vec().unwrap() == random(len, 3));
    }
}

pub async fn reads_never_mix_versions(rig: &Rig) {
    let len = rig.scaled(6 << 20);
    let (remote, local, mut batch) = (
        rig.expose(len, 0, false).await,
        rig.local(len, 999),
        Batch::new(),
    );
    for start in (0..len).step_by(len / 3) {
        batch
            .read(
                &remote.slice(start..start + len / 3).unwrap(),
                local.slice(start..).unwrap(),
            )
            .unwrap();
    }
    for version in 1..=12 {
        // Version n holds the bytes of seed n. The read races with the update, from either side.
        let early = (version % 2 == 0).then(|| rig.rdma.run(&batch).start());
        let updating = rig.owner.send(Refill {
            handle: remote.clone(),
            seed: version,
            commit: true,
        });
        match early.unwrap_or_else(|| rig.rdma.run(&batch).start()).await {
            Ok(report) => {
                let versions: Vec<_> = report
                    .outcomes()
                    .map(|outcome| outcome.unwrap().version().unwrap())
                    .collect();
                assert_eq!(versions, [versions[0]; 3]);
                assert!(local.to_vec().unwrap() == random(len, versions[0]));
            }
            Err(failed) => assert_eq!(failed.error.kind(), &ErrorKind::Stale),
        }
        updating.await.unwrap();
    }
    rig.rdma.run(&batch).await.unwrap();
    assert!(local.to_vec().unwrap() == random(len, 12));
}
