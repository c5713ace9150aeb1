//! Procs that have declared each other dead, and go on as new incarnations.

use std::time::Duration;

use actix_mesh::{ActorId, Cause, Fault, Proc, ProcId, Rejection};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
};

use crate::probe::*;

const SHORT: Duration = Duration::from_millis(400);
const LONG: Duration = Duration::from_secs(600);

/// Starts a proc whose incoming connections pass nothing while `is_cut` says so.
async fn behind_switch(liveness: Duration, is_cut: &watch::Sender<bool>) -> Proc {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let bound = private_address();
    let described = builder().bind(bound).liveness(liveness);
    let described = described.announce(listener.local_addr().unwrap());

    let is_cut = is_cut.subscribe();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut is_cut = is_cut.clone();
            tokio::spawn(async move {
                let mut far = TcpStream::connect(bound).await?;
                tokio::select! {
                    biased;
                    _ = is_cut.wait_for(|is_cut| *is_cut) => {}
                    copied = tokio::io::copy_bidirectional(&mut near, &mut far) => {
                        return copied.map(drop);
                    }
                }

                // The sockets stay open and silent until the cut has ended.
                let _ = is_cut.wait_for(|is_cut| !*is_cut).await;
                Ok(())
            });
        }
    });
    described.start().await.unwrap()
}

async fn push(from: &Proc, to: ProcId, value: u64) -> Result<(), Fault> {
    let probe = from.addr::<Probe>(ActorId::new(to, "probe"));
    let sent = probe.send(Record(value)).await;
    sent.map(drop).map_err(|error| error.fault().clone())
}

/// A partition outlasts the liveness limit of the one, the other, or both.
#[actix::test]
async fn either_end_reconnects_after_a_verdict() {
    for limits in [[SHORT, SHORT], [SHORT, LONG], [LONG, SHORT]] {
        let is_cut = watch::Sender::new(false);
        let one = behind_switch(limits[0], &is_cut).await;
        let other = behind_switch(limits[1], &is_cut).await;
        let (own_probe, _gate) = probe_on(&other, "probe", &other).await;
        let _held = probe_on(&one, "probe", &one).await;

        for round in 0..3 {
            let old_one = one.id();
            let old_other = other.id();
            push(&one, old_other, round).await.unwrap();
            push(&other, old_one, round).await.unwrap();

            is_cut.send_replace(true);
            tokio::select! {
                _ = one.ended(old_other) => {}
                _ = other.ended(old_one) => {}
            }
            is_cut.send_replace(false);

            // The end that was declared dead hears so.
            one.ended(old_other).await;
            other.ended(old_one).await;

            let new_other = match round {
                0 => one.connect(old_other.address()).await.unwrap(),
                _ => one.reconnect(old_other).await.unwrap(),
            };
            assert!(new_other != old_other && new_other.is_same_proc(old_other));
            assert_eq!(new_other, other.id());
            assert_eq!(new_other.to_string().parse::<ProcId>().unwrap(), new_other);
            assert_ne!(one.id().incarnation(), old_one.incarnation());

            push(&one, new_other, 10 + round).await.unwrap();
            push(&other, one.id(), 10 + round).await.unwrap();
            assert!(matches!(
                push(&one, old_other, 99).await,
                Err(Fault::Ended(_))
            ));
            assert!(matches!(
                push(&other, old_one, 99).await,
                Err(Fault::Ended(_))
            ));
        }
        assert_eq!(own_probe.send(Take()).await.unwrap(), [0, 10, 1, 11, 2, 12]);
    }
}

#[actix::test]
async fn a_new_incarnation_keeps_its_links_with_other_procs() {
    let is_cut = watch::Sender::new(false);
    let judge = behind_switch(SHORT, &is_cut).await;
    let server = builder().liveness(LONG).start().await.unwrap();
    let bystander = builder().liveness(LONG).start().await.unwrap();
    let (probe, _gate) = probe_on(&server, "probe", &bystander).await;
    let _held = probe_on(&judge, "probe", &judge).await;

    let first = server.id();
    push(&server, judge.id(), 0).await.unwrap();
    let old_judge = judge.id();
    is_cut.send_replace(true);
    eventually(|| judge.cause_of_death(first).is_some()).await;
    is_cut.send_replace(false);

    let expelled = Cause::Rejected(Rejection::Expelled);
    assert_eq!(server.ended(old_judge).await, expelled);
    assert_ne!(server.id(), first);

    // To the bystander both ids are one peer, on one link, so messages to them keep their order.
    let renewed = bystander.addr::<Probe>(ActorId::new(server.id(), "probe"));
    for value in 0..1000 {
        [&probe, &renewed][value as usize % 2].do_send(Record(value));
    }
    assert_eq!(probe.send(Take()).await.unwrap(), Vec::from_iter(0..1000));
    assert_eq!(bystander.stats().links, 1);
    assert_eq!(bystander.cause_of_death(first), None);
}

#[actix::test]
async fn a_peer_that_has_ended_gives_nobody_a_new_id() {
    let client = builder().start().await.unwrap();
    let server = builder().bind(private_address()).start().await.unwrap();
    let _held = probe_on(&server, "probe", &client).await;

    server.stop().await;
    client.ended(server.id()).await;

    assert!(client.reconnect(server.id()).await.is_err());
    assert_eq!(client.id(), client.id().first());
}

#[actix::test]
async fn a_verdict_covers_an_address_that_was_never_sent_to() {
    let client = builder().start().await.unwrap();
    let server = builder().start().await.unwrap();
    let _held = probe_on(&server, "probe", &client).await;

    // The server has this id once some third proc has declared it dead.
    let later: ProcId = format!("{}.1", server.id()).parse().unwrap();
    let _unused = client.addr::<Probe>(ActorId::new(later, "probe"));

    server.stop().await;
    let cause = client.ended(server.id()).await;
    assert_eq!(client.cause_of_death(later), Some(cause));
}

#[actix::test]
async fn a_proc_that_stops_while_it_is_dialled_expels_nobody() {
    let watcher = builder().start().await.unwrap();
    let id = watcher.id();

    for _ in 0..300 {
        let leaver = builder().start().await.unwrap();
        let (cause, ..) = tokio::join!(watcher.ended(leaver.id()), leaver.ended(id), leaver.stop());

        assert!(
            matches!(cause, Cause::ShutDown | Cause::Unreachable(_)),
            "{cause}"
        );
        assert_eq!(watcher.id(), id);
    }
}
