//! Recipients within one build. integration/tests/suite/builds.rs has them between programs.

use std::time::Duration;

use actix_mesh::{Cause, Error, Fault, Rejection};
use futures_util::future::join_all;

use crate::probe::*;

#[actix::test]
async fn a_recipient_follows_an_actor_that_is_started_again() {
    for (client, server) in pairs().await {
        let (probe, _gate) = probe_on(&server, "again", &client).await;
        let checksum = probe.remote_recipient::<Checksum>();
        let bytes = random(100_003);
        let expected = crc32fast::hash(&bytes);
        assert_eq!(checksum.send(Checksum(bytes.clone())).await, Ok(expected));

        probe.stop().await;
        let hasty = checksum.send(Checksum(bytes.clone()));
        assert!(hasty.timeout(Duration::from_millis(50)).await.is_err());

        let (summed, _held) = tokio::join!(
            checksum.send(Checksum(bytes)),
            probe_on(&server, "again", &client)
        );
        assert_eq!(summed, Ok(expected));
    }
}

#[actix::test]
async fn what_a_dead_link_held_back_is_sent_again_in_order() {
    if let Some(address) = role() {
        let server = builder().bind(address).start().await.unwrap();
        let _held = probe_on(&server, "probe", &server).await;
        return server.stopped().await;
    }

    let address = private_address();
    let mut command = rerun(&address.to_string());
    let mut first = command.spawn().unwrap();
    let client = builder().start().await.unwrap();
    let checksum = client.recipient(address, "probe").await.unwrap();
    let record = client.recipient(address, "probe").await.unwrap();
    let take = client.recipient(address, "probe").await.unwrap();

    // The first message takes all the credit, so the link holds the others back.
    suspend(first.id().unwrap()).await;
    let large = checksum.send(Checksum(random(5 << 20)));
    let records = Vec::from_iter((0..100).map(|number| record.send(Record(number))));
    first.kill().await.unwrap();
    assert!(!large.await.unwrap_err().is_undelivered());

    let _second = command.spawn().unwrap();
    assert_eq!(take.send(Take()).await.unwrap(), Vec::from_iter(0..100));
    assert!(join_all(records).await.iter().all(Result::is_ok));
}

#[actix::test]
async fn waiting_ends_when_it_is_of_no_use() {
    let address = private_address();
    let client = builder().start().await.unwrap();
    let server = builder().bind(address).start().await.unwrap();
    let _held = probe_on(&server, "probe", &client).await;
    let take = client.recipient(address, "probe").await.unwrap();
    server.stop().await;
    client.ended(server.id()).await;

    let stranger = builder().secret("another").bind(address);
    let stranger = stranger.start().await.unwrap();
    let refused = Fault::Ended(Cause::Rejected(Rejection::WrongSecret));
    assert_eq!(take.send(Take()).await.unwrap_err().fault(), &refused);
    let found = client.recipient::<Take>(address, "probe").await;
    assert!(matches!(found, Err(Error::Rejected { .. })));
    stranger.stop().await;

    let held = take.send(Take());
    client.stop().await;
    let error = held.await.unwrap_err();
    assert_eq!(error.fault(), &Fault::Ended(Cause::LocalStop));
    assert!(error.is_undelivered());
}
