//! What is over a limit, or can't be read, is refused, and the proc serves on.

use std::io::{Read, Write};

use actix_mesh::plugin::{ProcExt, Reach};
use actix_mesh_integration::{
    data::{Kind, checksum, random},
    process::{PATIENCE, eventually},
    rig::{Rig, Setup},
};
use actix_rdma::{Batch, ErrorKind, Handle, Transport};

async fn local_rig() -> Rig {
    Rig::start(Setup::new(Transport::Loopback, Kind::Foreign)).await
}

#[actix::test]
#[ignore = "makes a million exposures"]
async fn slow_one_exposure_too_many_is_refused_until_one_is_revoked() {
    let rig = local_rig().await;
    let (memory, mut exposures) = (rig.local(8, 1), Vec::new());
    for _ in 0..1 << 20 {
        exposures.push(rig.rdma.expose(memory.clone()).await.unwrap());
    }
    let refused = rig.rdma.expose(memory.clone()).await.unwrap_err();
    assert!(
        matches!(refused.error.kind(), ErrorKind::Exhausted(why) if why.contains("1048576")),
        "{refused}"
    );

    let last = exposures.pop().unwrap();
    assert_eq!(
        rig.rdma
            .read(&last.handle(), rig.local(8, 2))
            .await
            .unwrap()
            .to_vec()
            .unwrap(),
        random(8, 1)
    );
    last.revoke().await.unwrap();
    assert!(rig.rdma.expose(refused.memory).await.is_ok());
}

#[actix::test]
#[ignore = "takes 3 GiB of memory"]
async fn slow_one_op_too_many_is_refused_by_its_batch() {
    let rig = local_rig().await;
    let (remote, local, mut batch) = (rig.expose(8, 1, true).await, rig.local(8, 2), Batch::new());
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
    for format in [0, 2, 255] {
        fields[0] = format.into();
        let error = serde_json::from_value::<Handle>(fields.clone())
            .unwrap_err()
            .to_string();
        assert!(
            error.contains(&format!("format {format}, not 1")),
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
    let (expected, (owner, _)) = (read().await, rig.inspect().await);
    let (descriptors, memory) = (owner.descriptors(), owner.memory("VmHWM"));

    let fields = serde_json::to_value(&remote).unwrap();
    let (slot, key) = (fields[2].as_u64().unwrap(), fields[3].as_u64().unwrap());
    let turn = |flags: u64, offset: u64, len: u64, bytes: usize| {
        let ask = [slot | flags, key, offset, len, u64::MAX].map(u64::to_le_bytes);
        [&[1, 0], ask.as_flattened(), &random(bytes, 3)].concat()
    };
    let out_of_range = 4u64.to_le_bytes();
    // The owner hangs up on the first four by itself.
    for (number, (request, answer)) in (0..).zip([
        ([&[0xff; 2], &random(1000, 4)[..]].concat(), &[][..]),
        (turn(1 << 40, 0, 8, 0), &[]),
        (turn(0, 0, u64::MAX, 0), &[]),
        (turn(WRITE, u64::MAX, 8, 8), &[]),
        (turn(0, 0, 8, 0)[..20].to_vec(), &[]),
        (turn(WRITE, 0, 1 << 30, 1 << 20), &[]),
        (turn(0, 0, 1 << 30, 0), &out_of_range),
        (turn(WRITE, 99_999, 2, 2), &out_of_range),
    ]) {
        let socket = rig
            .proc
            .open_stream(remote.owner(), "rdma-tcp-1", Reach::Network)
            .await
            .unwrap()
            .socket;
        socket
            .set_nonblocking(false)
            .and(socket.set_read_timeout(Some(PATIENCE)))
            .unwrap();
        (&*socket)
            .read_exact(&mut [0; 8])
            .and((&*socket).write_all(&request))
            .unwrap();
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
