//! Who gets in, and what a broken connection costs.

use std::{net::SocketAddr, time::Duration};

use actix_mesh::{Cause, Error, Fault, Proc, Rejection, RemoteAddr};
use futures_util::{StreamExt, future::join_all};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::mpsc,
};

use crate::probe::*;

/// Forwards connections, each for a random number of bytes, and then resets it. It reports what it
/// saw.
fn unreliable(
    listener: TcpListener,
    target: SocketAddr,
    budget: std::ops::Range<u64>,
) -> mpsc::UnboundedReceiver<Vec<u8>> {
    let (report, seen) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let report = report.clone();
            let budget = fastrand::u64(budget.clone());
            tokio::spawn(async move {
                let mut far = TcpStream::connect(target).await?;
                let mut seen = Vec::new();
                let mut bytes = [0; 4096];
                for socket in [&near, &far] {
                    socket.set_zero_linger()?;
                    socket.set_nodelay(true)?;
                }
                let (mut from_near, mut to_near) = near.split();
                let (mut from_far, mut to_far) = far.split();
                let forward = async {
                    while let Ok(count @ 1..) = from_near.read(&mut bytes).await
                        && (seen.len() as u64) < budget
                        && to_far.write_all(&bytes[..count]).await.is_ok()
                    {
                        seen.extend(&bytes[..count]);
                    }
                };
                tokio::select! {
                    () = forward => {}
                    _ = tokio::io::copy(&mut from_far, &mut to_near) => {}
                }
                let _ = report.send(seen);
                std::io::Result::Ok(())
            });
        }
    });
    seen
}

async fn behind_proxy(
    described: actix_mesh::ProcBuilder,
    budget: std::ops::Range<u64>,
) -> (Proc, mpsc::UnboundedReceiver<Vec<u8>>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let bound = private_address();
    let proc = described
        .bind(bound)
        .announce(listener.local_addr().unwrap())
        .start()
        .await
        .unwrap();
    (proc, unreliable(listener, bound, budget))
}

#[actix::test]
async fn resets_lose_and_repeat_nothing_while_both_ends_dial() {
    flood_through_resets(builder()).await;
}

#[actix::test]
#[cfg_attr(not(feature = "tls"), ignore = "needs the tls feature")]
async fn resets_lose_and_repeat_nothing_under_tls() {
    flood_through_resets(builder().tls(true)).await;
}

async fn flood_through_resets(described: actix_mesh::ProcBuilder) {
    let (first, resets) = behind_proxy(described.clone(), 20_000..200_000).await;
    let (second, _) = behind_proxy(described.clone(), 20_000..200_000).await;
    let flood = async |server, client| {
        let (probe, _) = probe_on(server, "probe", client).await;
        for round in 0..40 {
            let numbers = round * 1000..(round + 1) * 1000;
            let calls: Vec<_> = numbers
                .clone()
                .map(|number| {
                    if number % 3 == 0 {
                        probe.send(Record(number))
                    } else {
                        probe.post(Record(number))
                    }
                })
                .collect();
            assert!(join_all(calls).await.iter().all(Result::is_ok));
            assert!(probe.send(Take()).await.unwrap().into_iter().eq(numbers));
        }
    };
    tokio::join!(flood(&first, &second), flood(&second, &first));
    assert!(resets.len() >= 5 && first.stats().undelivered + second.stats().undelivered == 0);
}

/// What a client sends to a server, as a bystander sees it.
async fn overheard(tls: bool, payload: &[u8]) -> Vec<u8> {
    let (server, mut seen) = behind_proxy(builder().tls(tls), u64::MAX - 1..u64::MAX).await;
    let client = builder().tls(tls).start().await.unwrap();
    let (probe, _) = probe_on(&server, "probe", &client).await;
    assert_eq!(
        probe.send(Checksum(payload.to_vec().into())).await,
        Ok(crc32fast::hash(payload))
    );

    client.stop().await;
    seen.recv().await.unwrap()
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

#[actix::test]
async fn the_secret_never_crosses_the_wire() {
    let payload = random(64);
    let seen = overheard(false, &payload).await;
    assert!(contains(&seen, &payload) && !contains(&seen, b"tests' secret"));
    assert!(!format!("{:?}", builder()).contains("tests' secret"));
}

#[actix::test]
#[cfg_attr(not(feature = "tls"), ignore = "needs the tls feature")]
async fn tls_hides_messages_and_checks_the_secret() {
    let payload = random(3 << 20);
    let seen = overheard(true, &payload).await;
    assert!(seen.len() > payload.len() && !contains(&seen, &payload[..16]));

    let server = builder().tls(true).start().await.unwrap();
    let by_default = builder().start().await.unwrap();
    assert_eq!(
        by_default.connect(server.id().address()).await.unwrap(),
        server.id()
    );

    for (client, expected) in [
        (builder().tls(false), Rejection::Tls),
        (builder().tls(true).secret("other"), Rejection::WrongSecret),
    ] {
        assert_eq!(
            rejection(&client.start().await.unwrap(), server.id().address()).await,
            expected
        );
    }
}

async fn rejection(client: &Proc, address: SocketAddr) -> Rejection {
    match client.connect(address).await {
        Err(Error::Rejected { reason, .. }) => reason,
        other => panic!("{other:?}"),
    }
}

#[actix::test]
async fn strangers_are_told_why() {
    let server = builder().start().await.unwrap();
    let stranger = Proc::builder().start().await.unwrap();
    assert_eq!(
        rejection(&stranger, server.id().address()).await,
        Rejection::WrongSecret
    );

    let error = stranger
        .lookup::<Probe>(server.id(), "probe")
        .await
        .unwrap_err();
    assert!(error.is_undelivered() && error.to_string().contains("ACTIX_MESH_SECRET"));

    let later_release = [&b"actxmesh\x04\0\0"[..], &random(32)].concat();
    for (greeting, expected) in [
        (later_release, "Version { ours: 3, theirs: 4 }"),
        (b"SSH-2.0-x\r\n".into(), "NotAProc"),
    ] {
        let other = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let greet = async {
            let (mut socket, _) = other.accept().await.unwrap();
            socket.write_all(&greeting).await.map(|()| socket)
        };
        let (reason, _) = tokio::join!(rejection(&server, other.local_addr().unwrap()), greet);
        assert_eq!(format!("{reason:?}"), expected);
    }
}

#[actix::test]
async fn a_wildcard_is_never_announced_and_needs_a_secret() {
    assert!(matches!(
        Proc::builder().bind("0.0.0.0").start().await,
        Err(Error::NoSecret(_))
    ));
    assert!(
        builder()
            .announce("0.0.0.0")
            .start()
            .await
            .unwrap_err()
            .to_string()
            .contains("wildcard")
    );
    assert!(
        builder()
            .bind("4000")
            .start()
            .await
            .unwrap_err()
            .to_string()
            .contains("node1:4000")
    );

    let nowhere = private_address();
    let client = builder().start().await.unwrap();
    let misannounced = builder().announce(nowhere).start().await.unwrap();
    let error = client
        .lookup::<Probe>(misannounced.id(), "probe")
        .await
        .unwrap_err();
    assert!(
        error
            .to_string()
            .contains(&format!("nothing listens at {nowhere}")),
        "{error}"
    );
    assert!(
        client
            .connect(nowhere)
            .await
            .unwrap_err()
            .to_string()
            .contains(&nowhere.to_string())
    );
}

#[actix::test]
async fn ipv6_carries_messages() {
    let proc = builder().bind("::1").start().await.unwrap();
    let probe = probe_on_child(&proc).await;
    assert!(probe.id().proc().address().is_ipv6());
    assert_eq!(probe.send(Take()).await, Ok(vec![]));
}

#[actix::test]
async fn a_restarted_peer_is_a_new_peer() {
    if let Some(address) = role() {
        let proc = builder().bind(address).start().await.unwrap();
        let _probe = probe_on(&proc, "probe", &proc).await;
        println!("ready");
        return proc.stopped().await;
    }

    let client = builder().start().await.unwrap();
    let address = private_address();
    let mut old = Vec::<RemoteAddr<Probe>>::new();
    for _ in 0..20 {
        let mut peer = rerun(&address.to_string()).spawn().unwrap();
        line_after(&mut lines(&mut peer), "ready").await;
        let probe = client
            .lookup::<Probe>(client.connect(address).await.unwrap(), "probe")
            .await
            .unwrap();
        for number in 0..1000 {
            probe.do_send(Record(number));
        }
        assert!(probe.send(Take()).await.unwrap().into_iter().eq(0..1000));

        for stale in &old {
            let error = stale.send(Take()).await.unwrap_err();
            assert!(
                matches!(
                    error.fault(),
                    Fault::Ended(Cause::Unreachable(_) | Cause::Rejected(Rejection::Replaced))
                ),
                "{error}"
            );
        }
        peer.kill().await.unwrap();
        old.push(probe);
    }
}

#[actix::test]
async fn a_silent_peer_is_dead_for_good() {
    let described = builder().enter();
    let owner = described.clone().start().await.unwrap();
    let silent = probe_on_child(&owner).await;
    let (.., process) = silent.send(Locate()).await.unwrap();
    suspend(process).await;

    let impatient = described
        .liveness(Duration::from_millis(300))
        .start()
        .await
        .unwrap();
    let addr = impatient.addr::<Probe>(silent.id().clone());
    let mut reports = impatient.undelivered();
    for number in 0..7 {
        addr.do_send(Record(number));
    }
    let error = addr.send(Take()).await.unwrap_err();
    assert!(
        error.is_undelivered() && error.to_string().contains("silent for the liveness limit"),
        "{error}"
    );
    assert_eq!(reports.next().await.unwrap().error.fault(), error.fault());

    eventually(|| impatient.stats().undelivered == 7).await;

    signal(process, rustix::process::Signal::CONT);
    assert_eq!(silent.send(Take()).await, Ok(vec![]));
    assert_eq!(addr.send(Take()).await.unwrap_err().fault(), error.fault());
}
