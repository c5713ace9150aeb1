//! A handle reaches only its exposure, with only its rights, and only until it is revoked.

use actix_mesh_integration::{
    data::{checksum, random},
    owner::{Hammer, Revoke},
    process::{PATIENCE, eventually},
    rig::Rig,
};
use actix_rdma::{Batch, ErrorKind, Handle};
use serde_json::{Value, json};

use super::kind_of;

// Where these fields are in a serialized handle.
const SLOT: usize = 2;
const KEY: usize = 3;
const LEN: usize = 5;
const WRITABLE: usize = 6;

/// A handle with one field of its serialized form changed.
fn altered(handle: &Handle, field: usize, value: Value) -> Handle {
    let mut fields = serde_json::to_value(handle).unwrap();
    fields[field] = value;
    serde_json::from_value(fields).unwrap()
}

async fn revoke(rig: &Rig, handle: &Handle) {
    let message = Revoke {
        handle: handle.clone(),
        limit: PATIENCE,
    };
    rig.owner.send(message).await.unwrap().unwrap();
}

pub async fn read_only_memory_refuses_writes(rig: &Rig) {
    let remote = rig.expose(5000, 1, false).await;
    for handle in [remote.clone(), altered(&remote, WRITABLE, json!(true))] {
        assert_eq!(
            kind_of(rig.rdma.write(&handle, rig.local(5000, 2)).await),
            Some(ErrorKind::ReadOnly)
        );
    }
    assert_eq!(
        rig.remote_checksum(&remote).await,
        crc32fast::hash(&random(5000, 1))
    );
}

pub async fn a_revoked_handle_touches_nothing(rig: &Rig) {
    for (len, was_used) in [(0, true), (8, false), (8, true), (2 << 20, true)] {
        let remote = rig.expose(len, 1, true).await;
        let local = rig.local(len, 2);
        if was_used {
            rig.rdma.read(&remote, rig.local(len, 0)).await.unwrap();
        }

        revoke(rig, &remote).await;
        let successor = rig.expose(len, 3, true).await;

        let error = rig
            .rdma
            .read(&remote, local.clone())
            .await
            .unwrap_err()
            .error;
        assert_eq!(
            (error.kind(), error.peer()),
            (&ErrorKind::Revoked, Some(remote.owner())),
            "{len} bytes"
        );
        assert_eq!(error.transport(), Some(rig.setup.transport));
        assert_eq!(
            kind_of(rig.rdma.write(&remote, local.clone()).await),
            Some(ErrorKind::Revoked)
        );
        assert!(local.to_vec().unwrap() == random(len, 2));
        assert_eq!(
            rig.remote_checksum(&remote).await,
            crc32fast::hash(&random(len, 1))
        );
        assert_eq!(
            rig.remote_checksum(&successor).await,
            crc32fast::hash(&random(len, 3))
        );
    }
}

pub async fn a_forged_handle_reaches_nothing(rig: &Rig) {
    let remote = rig.expose(4096, 1, true).await;
    let local = rig.local(8192, 2);
    for forged in [
        altered(&remote, KEY, json!(12345)),
        altered(&remote, SLOT, json!(u32::MAX)),
        altered(&remote, SLOT, json!(999)),
    ] {
        assert_eq!(
            kind_of(rig.rdma.read(&forged, local.clone()).await),
            Some(ErrorKind::Revoked)
        );
    }

    let longer = altered(&remote, LEN, json!(8192));
    assert!(matches!(
        kind_of(rig.rdma.read(&longer, local.clone()).await),
        Some(ErrorKind::Range(_))
    ));
    assert!(matches!(
        kind_of(rig.rdma.write(&longer, local.clone()).await),
        Some(ErrorKind::Range(_))
    ));
    assert!(local.to_vec().unwrap() == random(8192, 2));
    assert_eq!(
        rig.remote_checksum(&remote).await,
        crc32fast::hash(&random(4096, 1))
    );
}

pub async fn one_revoked_read_fails_no_other(rig: &Rig) {
    let remotes = rig.expose_all(&[3000; 101], 0, true).await;
    let local = rig.local(3000 * 101, 999);
    let mut batch = Batch::new();

    for (index, remote) in remotes.iter().enumerate() {
        batch
            .read(remote, local.slice(index * 3000..).unwrap())
            .unwrap();
    }

    rig.rdma.run(&batch).await.unwrap();
    local.write_at(0, &random(local.len(), 999)).unwrap();
    revoke(rig, &remotes[40]).await;

    let failed = rig.rdma.run(&batch).await.unwrap_err();
    assert_eq!(failed.error.kind(), &ErrorKind::Revoked);
    let landed = local.to_vec().unwrap();
    let outcomes = (0..).zip(failed.report.outcomes());

    for ((index, outcome), bytes) in outcomes.zip(landed.chunks(3000)) {
        assert_eq!(
            (outcome.is_ok(), bytes == random(3000, index)),
            (index != 40, index != 40),
            "read {index}"
        );
    }
}

pub async fn nothing_lands_after_revoke(rig: &Rig) {
    let target = rig.local(rig.scaled(16 << 20), 0);
    let exposure = rig.rdma.expose_writable(&target).await.unwrap();
    let before = checksum(&target);
    let hammering = rig.owner.send(Hammer {
        handle: exposure.handle(),
        kind: rig.setup.remote,
    });
    eventually("a write landed", async || checksum(&target) != before).await;

    exposure.revoke().await.unwrap();
    let at_revocation = checksum(&target);
    assert_eq!(hammering.await.unwrap().kind(), &ErrorKind::Revoked);
    assert_eq!(checksum(&target), at_revocation);
}
