//! A slow actor makes its own senders wait, and nobody else.

use std::time::Duration;

use actix_mesh::{Fault, Proc};
use futures_util::FutureExt;

use crate::probe::*;

const PAYLOAD: usize = 4096;

/// How many messages of [`PAYLOAD`] bytes a stalled actor takes, by the limits in docs/mesh.md.
struct Limits {
    before_senders_wait: usize,
    before_full: usize,
}

impl Limits {
    fn between(client: &Proc, server: &Proc) -> Self {
        if client.id() == server.id() {
            return Self {
                before_senders_wait: 1024,
                before_full: 65_536,
            };
        }

        // A message counts for its serialized size and 128 bytes more. Here that size is a stamp, a
        // length and the payload.
        let cost = 8 + 8 + PAYLOAD + 128;

        // The message that crosses a limit is still taken. The mailbox has 944 bytes left for
        // it, so the two small messages that come before the flood make no difference.
        let in_mailbox = (4usize << 20).div_ceil(cost);
        let held_back = (64usize << 20).div_ceil(cost);
        Self {
            before_senders_wait: in_mailbox,
            before_full: in_mailbox + held_back,
        }
    }
}

#[actix::test]
async fn senders_wait_once_the_mailbox_is_full() {
    for (client, server) in pairs().await {
        let (slow, mut gate) = probe_on(&server, "slow", &client).await;
        gate.hold(&slow).await;

        let payload = random(PAYLOAD);
        let has_room = || slow.post(Checksum(payload.clone())).now_or_never() == Some(Ok(()));
        let accepted = (0..100_000).take_while(|_| has_room()).count();

        assert_eq!(
            accepted,
            Limits::between(&client, &server).before_senders_wait
        );
    }
}

#[actix::test]
async fn a_flood_is_bounded_and_spares_other_actors() {
    for (client, server) in pairs().await {
        let (slow, mut gate) = probe_on(&server, "slow", &client).await;
        let (quick, _) = probe_on(&server, "quick", &client).await;
        gate.hold(&slow).await;

        let payload = random(PAYLOAD);
        let accepted = (0..100_000)
            .take_while(|_| slow.try_send(Checksum(payload.clone())).is_ok())
            .count();
        assert_eq!(accepted, Limits::between(&client, &server).before_full);
        assert_eq!(slow.try_send(Record(0)).unwrap_err().fault(), &Fault::Full);

        let mut waiting = slow.post(Record(1));
        assert_eq!(
            quick.send(Checksum(payload.clone())).await,
            Ok(crc32fast::hash(&payload))
        );
        assert!((&mut waiting).now_or_never().is_none());

        drop(gate);
        waiting.await.unwrap();
        assert_eq!(slow.send(Take()).await, Ok(vec![1]));
    }
}

#[actix::test]
async fn async_handlers_are_capped() {
    let [(client, server), _] = pairs().await;
    let (probe, _) = probe_on(&server, "probe", &client).await;
    for _ in 0..16_383 {
        probe.do_send(Park());
    }
    assert_eq!(probe.send(Take()).await, Ok(vec![]));

    probe.do_send(Park());
    let limit = Duration::from_millis(100);
    assert_eq!(
        probe.send(Take()).timeout(limit).await.unwrap_err().fault(),
        &Fault::Timeout(limit)
    );
}
