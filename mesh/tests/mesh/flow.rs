//! A slow actor makes its own senders wait, and nobody else.

use std::time::Duration;

use actix_mesh::Fault;
use futures_util::FutureExt;

use crate::probe::*;

#[actix::test]
async fn a_flood_is_bounded_and_spares_other_actors() {
    for (client, server) in pairs().await {
        let ((slow, mut gate), (quick, _)) = (
            probe_on(&server, "slow", &client).await,
            probe_on(&server, "quick", &client).await,
        );
        gate.hold(&slow).await;
        let payload = random(4096);
        let accepted = (0..100_000)
            .take_while(|_| slow.try_send(Checksum(payload.clone())).is_ok())
            .count();
        assert!((1000..=65_536).contains(&accepted), "{accepted}");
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
    (0..16_383).for_each(|_| probe.do_send(Park()));
    assert_eq!(probe.send(Take()).await, Ok(vec![]));
    probe.do_send(Park());
    let limit = Duration::from_millis(100);
    assert_eq!(
        probe.send(Take()).timeout(limit).await.unwrap_err().fault(),
        &Fault::Timeout(limit)
    );
}
