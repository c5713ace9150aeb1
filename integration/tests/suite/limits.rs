//! What is over a limit, or can't be read, is refused, and the proc serves on.

use std::io::{Read, Write};

use actix_mesh::plugin::{ProcExt, Reach};
use actix_mesh_integration::{
    data::{Kind, checksum, random},
    process::{PATIENCE, eventually},
    rig::{Rig, Setup},
};
use actix_rdma::{Batch, ErrorKind, Handle, Transport};

use crate::conformance::read_all;

async fn local_rig() -> Rig {
    Rig::start(Setup::new(Transport::Loopback, Kind::Foreign)).await
}

#[actix::test]
#[ignore = "makes a million exposures"]
async fn slow_one_exposure_too_many_is_refused_until_one_is_revoked() {
    let rig = local_rig().await;
    let memory = rig.local(8, 1);
    let mut exposures = Vec::new();

    for _ in 0..1 << 20 {
        exposures.push(rig.rdma.expose(memory.clone()).await.unwrap());
    }

    let refused = rig.rdma.expose(memory.clone()).await.unwrap_err();
    assert!(
        matches!(refused.error.kind(), ErrorKind::Exhausted(why) if why.contains("1048576")),
        "{refused}"
    );

    let last = exposures.pop().unwrap();
    assert_eq!(read_all(&rig, &last.handle(), 2).await, random(8, 1));
    last.revoke().await.unwrap();
    assert!(rig.rdma.expose(refused.memory).await.is_ok());
}

#[actix::test]
#[ignore = "takes 3 GiB of memory"]
async fn slow_one_op_too_many_is_refused_by_its_batch() {
    let rig = local_rig().await;
    let remote = rig.expose(8, 1, true).await;
    let local = rig.local(8, 2);
    let mut batch = Batch::new();

    for _ in 0..1 << 24 {
        batch.read(&remote, &local).unwrap();
    }

    for error in [
        batch.read(&remote, &local).unwrap_err(),
        batch.write(&remote, &local).unwrap_err(),
    ] {
        assert!(
            matches!(error.kind(), ErrorKind::Exhausted(why) if why.contains("16777216")),
            "{error}"
        );
    }
    assert_eq!((batch.len(), batch.bytes()), (1 << 24, 8 << 24));
}

#[actix::test]
async fn a_handle_of_another_format_is_refused() {
    let mut fields = serde_json::to_value(local_rig().await.expose(8, 1, false).await).unwrap();
    for format in [0, 1, 255] {
        fields[0] = format.into();
        let error = serde_json::from_value::<Handle>(fields.clone())
            .unwrap_err()
            .to_string();
        assert!(
            error.contains(&format!("format {format}, not 2")),
            "{error}"
        );
    }
}

#[actix::test]
async fn a_bad_transfer_request_costs_only_its_own_connection() {
    const WRITE: u64 = 1 << 32;
    let rig = Rig::start(Setup::new(Transport::Tcp, Kind::Foreign)).await;
    let remote = rig.expose(100_000, 1, true).await;
    let read = async || checksum(&rig.rdma.read(&remote, rig.local(100_000, 2)).await.unwrap());
    let expected = read().await;
    let (owner, _) = rig.inspect().await;
    let descriptors = owner.descriptors();
    let memory = owner.memory("VmHWM");

    let fields = serde_json::to_value(&remote).unwrap();
    let slot = fields[2].as_u64().unwrap();
    let key = fields[3].as_u64().unwrap();
    let request_for = |flags: u64, offset: u64, len: u64, bytes: usize| {
        let header = [slot | flags, key, offset, len, u64::MAX].map(u64::to_le_bytes);
        [&[1, 0], header.as_flattened(), &random(bytes, 3)].concat()
    };
    let out_of_range = 4u64.to_le_bytes();
    // The owner hangs up on the first four by itself.
    let cases = [
        ([&[0xff; 2], &random(1000, 4)[..]].concat(), &[][..]),
        (request_for(1 << 40, 0, 8, 0), &[]),
        (request_for(0, 0, u64::MAX, 0), &[]),
        (request_for(WRITE, u64::MAX, 8, 8), &[]),
        (request_for(0, 0, 8, 0)[..20].to_vec(), &[]),
        (request_for(WRITE, 0, 1 << 30, 1 << 20), &[]),
        (request_for(0, 0, 1 << 30, 0), &out_of_range),
        (request_for(WRITE, 99_999, 2, 2), &out_of_range),
    ];

    for (number, (request, answer)) in (0..).zip(cases) {
        let opening = rig
            .proc
            .open_stream(remote.owner(), "rdma-tcp-1", Reach::Network);
        let (socket, _) = opening.await.unwrap().into_parts();
        socket.set_nonblocking(false).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        // The owner begins with the number of the connection.
        (&*socket).read_exact(&mut [0; 8]).unwrap();
        (&*socket).write_all(&request).unwrap();
        if number >= 4 {
            socket.shutdown(std::net::Shutdown::Write).unwrap();
        }

        let mut heard = Vec::new();
        if let Err(error) = (&*socket).read_to_end(&mut heard) {
            assert_eq!(
                error.kind(),
                std::io::ErrorKind::ConnectionReset,
                "{number}"
            );
        }
        assert_eq!((&heard[..], read().await), (answer, expected), "{number}");
    }

    eventually("their connections were closed", async || {
        owner.descriptors() <= descriptors
    })
    .await;
    assert!(owner.memory("VmHWM") < memory + (32 << 20));
}
