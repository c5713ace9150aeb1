//! Connections that say nothing, or nonsense, cost little and disturb no member.

use std::{
    collections::{HashSet, VecDeque},
    net::SocketAddr,
    path::PathBuf,
};

use actix_mesh::{Cause, MAX_MESSAGE_SIZE, ProcId};
use hmac::{Hmac, KeyInit, Mac};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
};

use crate::probe::*;

const PREAMBLE: &[u8] = b"actxmesh\x03\0\0";

/// A peer that holds the secret, but after the handshake sends whatever it likes.
struct Insider {
    id: ProcId,
    link: TcpStream,
    /// Its announced address, where nothing answers.
    _address: TcpSocket,
}

impl Insider {
    async fn dial(server: SocketAddr) -> Self {
        let address = TcpSocket::new_v4().unwrap();
        address.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let id: ProcId = format!("{}#{:x}", address.local_addr().unwrap(), fastrand::u64(..))
            .parse()
            .unwrap();

        let mut link = TcpStream::connect(server).await.unwrap();
        let ours = [PREAMBLE, &random(32)].concat();
        let mut theirs = [0; 43];
        link.write_all(&ours).await.unwrap();
        link.read_exact(&mut theirs).await.unwrap();
        let to_any_run = None::<u64>;
        let for_a_link = 1u32;
        let hello = (
            id,
            to_any_run,
            for_a_link,
            std::time::Duration::from_secs(30),
        );
        let hello = bincode::serde::encode_to_vec(hello, bincode::config::legacy()).unwrap();
        let mut proof = Hmac::<sha2::Sha256>::new_from_slice(SECRET.as_bytes()).unwrap();
        for part in [&b"dial"[..], &[&ours[..], &theirs].concat(), &hello] {
            proof.update(&[&(part.len() as u64).to_le_bytes(), part].concat());
        }
        let signed = [&proof.finalize().into_bytes()[..], &hello].concat();
        link.write_all(&[&(signed.len() as u16).to_le_bytes()[..], &signed].concat())
            .await
            .unwrap();
        let mut answer = vec![0; link.read_u16_le().await.unwrap().into()];
        link.read_exact(&mut answer).await.unwrap();
        assert_eq!(answer[32..36], [0; 4], "it was let in");

        Self {
            id,
            link,
            _address: address,
        }
    }
}

fn frame(claimed: usize, kind: u8, (seq, ack): (u64, u64), body: &[u8]) -> Vec<u8> {
    [
        &(claimed as u32).to_le_bytes()[..],
        &[kind],
        &seq.to_le_bytes(),
        &ack.to_le_bytes(),
        body,
    ]
    .concat()
}

#[actix::test]
async fn a_peer_that_breaks_the_protocol_loses_only_its_own_link() {
    let [(client, server), _] = pairs().await;
    let (probe, _) = probe_on(&server, "probe", &client).await;
    let garbage = [&[0xff; 8], &random(92)[..]].concat();
    for (number, (bytes, verdict)) in (0..).zip([
        (
            frame(MAX_MESSAGE_SIZE + (1 << 20), 1, (1, 0), &garbage),
            "over the size limit",
        ),
        (
            [&garbage[..], &random(100_000)].concat(),
            "over the size limit",
        ),
        (frame(100, 0x7f, (1, 0), &garbage), "of no known kind"),
        (frame(100, 3, (1, 0), &garbage), "unreadable"),
        (frame(4, 1, (1, 0), &garbage[..4]), "ends early"),
        (frame(100, 2, (2, 0), &garbage), "out of sequence"),
        (frame(0, 0, (0, 1000), b""), "out of sequence"),
        // A cut frame is only a broken connection, so the proc asks after the peer.
        (frame(1000, 1, (1, 0), &garbage), "nothing listens"),
        (
            frame(MAX_MESSAGE_SIZE, 1, (1, 0), &garbage),
            "nothing listens",
        ),
    ]) {
        let mut insider = Insider::dial(server.id().address()).await;
        eventually(|| server.stats().links == 2).await;
        let _ = insider
            .link
            .write_all(&bytes)
            .await
            .and(insider.link.shutdown().await);
        eventually(|| server.stats().links == 1).await;
        let cause = server.ended(insider.id).await;
        assert!(
            matches!(&cause, Cause::Unreachable(reason) if reason.contains(verdict)),
            "{number}: {cause}"
        );

        probe.do_send(Record(number));
        assert_eq!(probe.send(Take()).await, Ok(vec![number]));
    }
}

fn sockets(process: u32) -> HashSet<PathBuf> {
    let files = std::fs::read_dir(format!("/proc/{process}/fd"))
        .unwrap()
        .flatten();
    files
        .flat_map(|file| file.path().read_link())
        .filter(|file| file.to_string_lossy().starts_with("socket"))
        .collect()
}

/// The most bytes that a process has had resident.
fn peak_memory(process: u32) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .unwrap();
    line.split_whitespace()
        .next()
        .unwrap()
        .parse::<usize>()
        .unwrap()
        << 10
}

#[actix::test]
async fn garbage_and_silent_connections_cost_little_and_disturb_no_member() {
    let proc = builder().start().await.unwrap();
    let probe = probe_on_child(&proc).await;
    let (.., server) = probe.send(Locate()).await.unwrap();
    let address = probe.id().proc().address();
    let before = sockets(server);
    let memory = peak_memory(server);

    let mut stalled = Vec::new();
    for _ in 0..8 {
        let mut insider = Insider::dial(address).await;
        insider
            .link
            .write_all(&frame(MAX_MESSAGE_SIZE, 1, (1, 0), &random(100_000)))
            .await
            .unwrap();
        stalled.push(insider);
    }
    let mut silent = VecDeque::new();
    for number in 0..1100 {
        let mut socket = TcpStream::connect(address).await.unwrap();
        socket.read_exact(&mut [0; 43]).await.unwrap();
        if number % 11 == 0 {
            let start = if number % 2 == 0 { PREAMBLE } else { b"" };
            let _ = socket
                .write_all(&[start, &random(fastrand::usize(..200))].concat())
                .await;
        } else {
            silent.push_back(socket);
        }
        if let Some(mut oldest) = (silent.len() > 280).then(|| silent.pop_front()).flatten() {
            // Counted before the wait, which its age alone would end.
            assert!(sockets(server).len() <= before.len() + stalled.len() + 270);
            assert!(!matches!(oldest.read(&mut [0]).await, Ok(1..)));
        }
        probe.do_send(Record(number));
    }

    assert!(probe.send(Take()).await.unwrap().into_iter().eq(0..1100));

    let after = sockets(server);
    let growth = peak_memory(server).saturating_sub(memory);
    assert!(
        after.is_superset(&before),
        "the member's link has the connection that it had"
    );
    assert!(
        after.len() <= before.len() + stalled.len() + 260,
        "{} sockets",
        after.len()
    );
    assert!(growth < 32 << 20, "it grew by {growth} bytes");

    let newcomer = builder().start().await.unwrap();
    assert_eq!(
        newcomer
            .addr::<Probe>(probe.id().clone())
            .send(Take())
            .await,
        Ok(vec![])
    );
}

#[actix::test]
async fn the_last_descriptor_goes_to_a_member_rather_than_a_silent_stranger() {
    let proc = builder().start().await.unwrap();
    let probe = probe_on_child(&proc).await;
    let (.., server) = probe.send(Locate()).await.unwrap();
    let id = probe.id().proc();
    let second_free = (0..)
        .filter(|number| std::fs::read_link(format!("/proc/{server}/fd/{number}")).is_err())
        .nth(1);
    let limit = Rlimit {
        current: second_free,
        maximum: second_free,
    };
    prlimit(Pid::from_raw(server as i32), Resource::Nofile, limit).unwrap();

    let _silent = TcpStream::connect(id.address()).await.unwrap();
    assert_eq!(proc.connect(id.address()).await.unwrap(), id);
}
