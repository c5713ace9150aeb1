//! The choice of devices and GIDs.

use actix_mesh::Error;
use actix_mesh_integration::{data::Kind, owner::Fetch, rig::spawn_owner};
use actix_rdma::{GidKind, Transport};

use super::guest::{FIRST, rig};

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn the_defaults_pass_over_a_link_local_gid_and_connect() {
    let rig = rig(&[FIRST], &[Transport::Verbs]).await;
    let port = actix_rdma::devices()
        .into_iter()
        .find(|port| port.device == "rxe0")
        .unwrap();
    let (first, chosen) = (port.gids[0], port.default_gid().unwrap());
    assert!(
        first.index == 0 && first.address.to_string().starts_with("fe80:"),
        "{port:?}"
    );
    assert_eq!(
        (chosen.index, chosen.kind, &*chosen.address.to_string()),
        (1, GidKind::RoceV2, "192.0.2.1")
    );

    let exposure = rig.rdma.expose(rig.local(5000, 1)).await.unwrap();
    for (devices, index) in [("", ""), (" RXE1:1 ", " 1 ")] {
        let reader = spawn_owner(
            &rig.proc,
            &[
                ("ACTIX_RDMA_DEVICES", devices),
                ("ACTIX_RDMA_GID_INDEX", index),
            ],
        )
        .await;
        let fetched = reader
            .send(Fetch {
                handle: exposure.handle(),
                kind: Kind::Foreign,
            })
            .await
            .unwrap();
        assert_eq!(fetched.unwrap().1, Transport::Verbs);
    }
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn a_bad_device_or_gid_index_fails_at_start_and_lists_the_good_ones() {
    let rig = rig(&[FIRST], &[Transport::Verbs]).await;
    for (name, value, good) in [
        ("ACTIX_RDMA_GID_INDEX", "7", "1 (RoCE v2, 192.0.2.1)"),
        (
            "ACTIX_RDMA_DEVICES",
            "rxe0,mlx5_0",
            "rxe0:1, rxe1:1, rxe2:1, rxe3:1",
        ),
    ] {
        let error = rig
            .proc
            .spawn([("procs", 1)])
            .env(name, value)
            .await
            .unwrap_err();
        assert!(
            matches!(&error, Error::Spawn { reason, .. } if reason.contains(name) && reason.contains(good)),
            "{error}"
        );
    }
}

#[actix::test]
#[ignore = "needs the Soft-RoCE guest"]
async fn an_owner_without_verbs_is_reached_by_tcp() {
    let rig = rig(&[FIRST], &[Transport::Verbs, Transport::Tcp]).await;
    assert_eq!(
        rig.rdma.transport_to(&rig.expose(8, 1, false).await).await,
        Ok(Transport::Verbs)
    );
    let rig = actix_mesh_integration::rig::Rig {
        owner: spawn_owner(&rig.proc, &[("ACTIX_RDMA_TRANSPORTS", "tcp")]).await,
        ..rig
    };
    assert_eq!(
        rig.rdma.transport_to(&rig.expose(8, 1, false).await).await,
        Ok(Transport::Tcp)
    );
}
