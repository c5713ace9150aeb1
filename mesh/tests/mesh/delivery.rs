//! Order, replies, and the errors that end a call.

use std::time::Duration;

use actix::prelude::*;
use actix_mesh::{
    ActorId, ActorMesh, Cause, Fault, MAX_MESSAGE_SIZE, RemoteAddr, Shape, ValueMesh, remote,
};
use futures_util::{FutureExt, StreamExt, TryStreamExt, future::join_all};
use serde::{Deserialize, Serialize};

use crate::probe::*;

#[actix::test]
async fn every_way_of_sending_keeps_one_order() {
    for (client, server) in pairs().await {
        let (probe, mut gate) = probe_on(&server, "probe", &client).await;
        let mesh = ActorMesh::from(
            ValueMesh::new(
                Shape::new([("x", 1)]).unwrap(),
                vec![client.addr::<Probe>(probe.id().clone())],
            )
            .unwrap(),
        );
        gate.hold(&probe).await;
        // More than one window's worth, and awaited in reverse.
        let mut pending = Vec::new();
        for number in 0..50_000 {
            match fastrand::u8(..5) {
                0 => probe.do_send(Record(number)),
                1 => mesh.broadcast(&Record(number)),
                2 => pending.push(probe.send(Record(number)).boxed()),
                3 => pending.push(probe.post(Record(number)).boxed()),
                _ => pending.push(
                    mesh.call(&Record(number))
                        .into_future()
                        .map(|all| all.transpose().map(drop))
                        .boxed(),
                ),
            }
        }
        drop(gate);
        assert!(
            join_all(pending.into_iter().rev())
                .await
                .iter()
                .all(Result::is_ok)
        );
        assert!(probe.send(Take()).await.unwrap().into_iter().eq(0..50_000));
    }
}

struct Mute;

impl Actor for Mute {
    type Context = Context<Self>;
}

remote!(Mute:);

#[actix::test]
async fn three_mistakes_give_three_errors() {
    for (client, server) in pairs().await {
        let (good, _) = probe_on(&server, "good", &client).await;
        let (stopped, _) = probe_on(&server, "stopped", &client).await;
        server.export("mute", Mute.start()).unwrap();
        stopped.do_send(Quit());
        assert_eq!(stopped.ended().await, Cause::Stopped);

        let mut reports = client.undelivered();
        for (name, fault) in [
            ("nobody", Fault::NoSuchActor),
            ("stopped", Fault::Ended(Cause::Stopped)),
            ("mute", Fault::NoHandler),
        ] {
            let addr: RemoteAddr<Probe> = client.addr(ActorId::new(server.id(), name));
            let error = addr.send(Record(1)).await.unwrap_err();
            assert_eq!(
                (error.fault(), error.actor(), error.is_undelivered()),
                (&fault, addr.id(), true)
            );
            assert!(error.to_string().starts_with(&format!(
                "Record to \"{name}\" on {}: not delivered: ",
                server.id()
            )));

            addr.do_send(Record(1));
            assert_eq!(reports.next().await.unwrap().error, error);
        }
        assert_eq!(
            client
                .lookup::<Probe>(server.id(), "nobody")
                .await
                .unwrap_err()
                .fault(),
            &Fault::NoSuchActor
        );
        assert!(
            server
                .export("good", Mute.start())
                .unwrap_err()
                .to_string()
                .contains("has that name")
        );
        assert_eq!(good.send(Take()).await, Ok(vec![]));
    }
}

#[actix::test]
async fn a_timeout_says_whether_the_handler_may_run() {
    let [(client, server), (same, _)] = pairs().await;
    let limit = Duration::from_millis(20);
    let (probe, mut gate) = probe_on(&server, "probe", &client).await;
    let parked = probe.send(Park()).timeout(limit).await.unwrap_err();
    assert_eq!(
        (parked.fault(), parked.is_undelivered()),
        (&Fault::Timeout(limit), false)
    );
    assert!(parked.to_string().contains("outcome unknown"));

    gate.hold(&probe).await;
    let filler = probe.send(Checksum(random(5 << 20)));
    assert!(
        probe
            .send(Record(1))
            .timeout(limit)
            .await
            .unwrap_err()
            .is_undelivered()
    );

    drop(gate);
    filler.await.unwrap();
    assert_eq!(probe.send(Take()).await, Ok(vec![]));

    let (local, mut gate) = probe_on(&same, "local", &same).await;
    gate.hold(&local).await;
    assert!(
        local
            .send(Record(1))
            .timeout(limit)
            .await
            .unwrap_err()
            .is_undelivered()
    );

    drop(local.send(Record(2)));
    drop(gate);
    assert_eq!(local.send(Take()).await, Ok(vec![]));
}

#[actix::test]
async fn the_largest_messages_pass_and_larger_ones_are_refused() {
    let [(client, server), _] = pairs().await;
    let (probe, _) = probe_on(&server, "probe", &client).await;
    let bytes = random(MAX_MESSAGE_SIZE);
    let largest = bytes.slice(8..);
    assert!(largest.len() >= 256 << 20);
    assert_eq!(
        probe.send(Checksum(largest.clone())).await,
        Ok(crc32fast::hash(&largest))
    );

    let error = probe.send(Checksum(bytes.slice(7..))).await.unwrap_err();
    assert!(
        error.fault() == &Fault::TooLarge
            && error.is_undelivered()
            && error.to_string().contains("buffer")
    );

    let error = probe.send(Produce(MAX_MESSAGE_SIZE)).await.unwrap_err();
    assert!(error.fault() == &Fault::TooLarge && !error.is_undelivered());
    assert_eq!(probe.send(Produce(100_000)).await.unwrap().len(), 100_000);
}

#[actix::test]
async fn the_longest_name_works_and_longer_ones_are_refused() {
    let [(client, server), _] = pairs().await;
    let (probe, _) = probe_on(&server, &"é".repeat(512), &client).await;
    for name in [
        String::new(),
        "é".repeat(512) + "x",
        "é".repeat(512) + &"x".repeat(100_000),
    ] {
        let exported = server.export(&name, Home.start()).unwrap_err();
        let started = server
            .start_actor(&name, || async { Ok(Home) })
            .await
            .unwrap_err();
        for error in [exported, started] {
            assert!(
                matches!(error, actix_mesh::Error::Name { reason, .. } if reason.contains("1024"))
            );
        }
        assert_eq!(
            client
                .lookup::<Probe>(server.id(), &name)
                .await
                .unwrap_err()
                .fault(),
            &Fault::NoSuchActor
        );
    }
    assert_eq!(probe.send(Take()).await, Ok(vec![]));
}

#[derive(Message, Deserialize)]
#[rtype(result = "()")]
struct Homebound;

impl Serialize for Homebound {
    fn serialize<S: serde::Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
        Err(serde::ser::Error::custom("it stays at home"))
    }
}

struct Home;

impl Actor for Home {
    type Context = Context<Self>;
}

impl Handler<Homebound> for Home {
    type Result = ();

    fn handle(&mut self, _: Homebound, _: &mut Context<Self>) {}
}

remote!(Home: Homebound as "Record");

#[actix::test]
async fn sends_within_a_proc_skip_the_serializer_and_the_socket() {
    let [(client, server), _] = pairs().await;
    let home = server.export("home", Home.start()).unwrap();
    assert_eq!(
        (home.send(Homebound).await, server.stats().links),
        (Ok(()), 0)
    );

    let error = client
        .addr::<Home>(home.id().clone())
        .send(Homebound)
        .await
        .unwrap_err();
    assert!(error.to_string().contains("it stays at home"), "{error}");
}

#[actix::test]
async fn an_actor_of_another_type_never_stands_in() {
    for (client, server) in pairs().await {
        let home = server.export("home", Home.start()).unwrap();
        let error = client
            .lookup::<Probe>(server.id(), "home")
            .await
            .unwrap_err();
        assert!(
            error
                .to_string()
                .contains("is a delivery::Home, and not a probe::Probe"),
            "{error}"
        );

        // It has a message of this name.
        let mistaken = client.addr::<Probe>(home.id().clone());
        let error = mistaken.send(Record(1)).await.unwrap_err();
        assert!(matches!(error.fault(), Fault::WrongActor { .. }) && error.is_undelivered());

        let error = mistaken.send(Take()).await.unwrap_err().to_string();
        assert!(
            error.starts_with("Take to") && error.ends_with("takes [\"Record\"])"),
            "{error}"
        );
    }
}

#[actix::test]
async fn a_port_streams_until_either_end_lets_go() {
    for (client, server) in pairs().await {
        let (probe, _) = probe_on(&server, "probe", &client).await;
        let all: Vec<u64> = probe
            .stream(|port| Count(100_000, port))
            .try_collect()
            .await
            .unwrap();
        assert!(all.into_iter().eq(0..100_000));

        let mailboxes = client.stats().actors;
        let endless = probe.stream(|port| Count(u64::MAX, port));
        assert_eq!(
            endless.take(3).try_collect::<Vec<_>>().await,
            Ok(vec![0, 1, 2])
        );
        assert_eq!(client.stats().actors, mailboxes);

        assert_eq!(
            probe
                .stream(Abandon)
                .next()
                .await
                .unwrap()
                .unwrap_err()
                .fault(),
            &Fault::NoReply
        );

        // A stop lets running handlers finish.
        let mut finishing = probe.stream(Finish);
        probe.stop().await;
        assert_eq!(finishing.next().await, None);

        let mut refused = probe.stream(|port| Count(1, port));
        assert_eq!(
            refused.next().await.unwrap().unwrap_err().fault(),
            &Fault::Ended(Cause::Stopped)
        );
        assert_eq!(refused.next().await, None);
    }
}
