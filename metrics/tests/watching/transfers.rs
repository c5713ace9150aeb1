use actix_rdma::{Rdma, Region, Transport};
use tracing::Instrument;

use crate::{noise, reaches, start, traces::ended, value};

const LARGE: usize = 3 << 20;

#[actix::test]
async fn both_ends_count_what_they_see_of_transfers() {
    for transport in [Transport::Loopback, Transport::Shm, Transport::Tcp] {
        let requester = start(transport).await;
        let owner = match transport {
            Transport::Loopback => requester.clone(),
            _ => start(transport).await,
        };
        // Transfers are timed from the first scrape on.
        assert_eq!(
            value(&requester, "transfer_bytes_total", &[]).await,
            Some(0)
        );

        let owners = Rdma::of(&owner).unwrap();
        let memory = Region::from(owners.alloc(LARGE).unwrap());
        let exposure = owners.expose_writable(memory).await.unwrap();
        let handle = exposure.handle();
        let word = handle.slice(..8).unwrap();

        let rdma = Rdma::of(&requester).unwrap();
        let ops = async {
            rdma.write(&handle, Region::from(noise(LARGE)))
                .await
                .unwrap();
            rdma.read(&handle, Region::from(noise(LARGE)))
                .await
                .unwrap();
            rdma.read(&word, Region::from(noise(8))).await.unwrap();
            exposure.revoke().await.unwrap();
            rdma.read(&word, Region::from(noise(8))).await.unwrap_err();
        };
        ops.instrument(tracing::info_span!("ops")).await;

        let name = transport.name();
        let reads = &[("op", "read"), ("transport", name)];
        let writes = &[("op", "write"), ("transport", name)];
        reaches(&requester, "transfer_bytes_total", reads, LARGE + 8).await;
        reaches(&requester, "transfer_bytes_total", writes, LARGE).await;
        reaches(&requester, "transfer_seconds_count", reads, 2).await;
        reaches(&requester, "transfer_failures_total", reads, 1).await;

        if transport == Transport::Tcp {
            reaches(&owner, "served_bytes_total", reads, LARGE + 8).await;
            reaches(&owner, "served_bytes_total", writes, LARGE).await;
            reaches(&owner, "served_failures_total", &[], 1).await;
            assert!(value(&owner, "served_seconds_count", &[]).await >= Some(3));
        } else {
            assert_eq!(value(&owner, "served_bytes_total", &[]).await, None);
        }

        let mut events = ended("ops/transfer");
        events.retain(|event| event.of(["transport"]) == [name]);
        let seen = Vec::from_iter(events.iter().map(|one| one.of(["op", "bytes", "path"])));
        let large = &*LARGE.to_string();
        let expected = [
            ["write", large, "host"],
            ["read", large, "host"],
            ["read", "8", "host"],
            ["read", "8", ""],
        ];
        assert_eq!(seen, expected);
        assert!(events[3].of(["error"])[0].contains("revoked"), "{events:?}");
    }
}
