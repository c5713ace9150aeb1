//! A session whose bytes are changed on their way. `integration/fuzz` picks the changes; the test
//! here takes seeded ones.

use std::{io::Read, net::Shutdown};

use socket2::{Domain, Socket, Type};

use super::Tls;
use crate::net::side::Side;

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap()
}

/// The dialling end and the accepting end of one session, each with its binding.
pub(super) fn session() -> [(Tls, [u8; 32]); 2] {
    let (mut near, mut far) = tokio::io::duplex(1 << 16);
    let (dialling, accepting) = runtime().block_on(async {
        tokio::join!(
            Tls::start(&mut near, Side::Dialling),
            Tls::start(&mut far, Side::Accepting)
        )
    });
    [dialling.unwrap(), accepting.unwrap()]
}

pub(super) fn sockets() -> (Socket, Socket) {
    Socket::pair(Domain::UNIX, Type::STREAM, None).unwrap()
}

pub(super) fn send_all(tls: &mut Tls, socket: &Socket, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        let fill =
            |offset: usize, into: &mut [u8]| into.copy_from_slice(&bytes[offset..][..into.len()]);
        bytes = &bytes[tls.send(socket, bytes.len(), fill).unwrap()..];
    }
}

/// What arrives before the end of the stream, and whether it got that far.
pub(super) fn receive_all(tls: &mut Tls, socket: &Socket) -> (Vec<u8>, bool) {
    let mut received = Vec::new();
    loop {
        match tls.decrypt(1000, |_, bytes| received.extend(bytes)) {
            Ok(0) if tls.receive(socket).unwrap() == 0 => return (received, true),
            Ok(_) => {}
            Err(_) => return (received, false),
        }
    }
}

/// Panics if a stranger's bytes finish a handshake, or if changed records give any byte that was
/// not sent.
pub fn tls(input: &[u8]) {
    for side in [Side::Dialling, Side::Accepting] {
        let mut stranger = tokio::io::join(input, tokio::io::sink());
        assert!(runtime().block_on(Tls::start(&mut stranger, side)).is_err());
    }

    let [(mut sender, _), (mut receiver, _)] = session();
    sender.records.records_per_key = 3;
    let sent = Vec::from_iter(0..=u8::MAX);
    let (near, mut far) = sockets();
    for part in sent.chunks(32) {
        send_all(&mut sender, &near, part);
    }
    near.shutdown(Shutdown::Write).unwrap();

    let mut wire = Vec::new();
    far.read_to_end(&mut wire).unwrap();

    // Each three bytes flip, cut out or repeat a part of the stream.
    let untouched = wire.clone();
    for &[how, at, what] in input.as_chunks().0.iter().take(16) {
        let at = (usize::from(at) * 2 + usize::from(how >> 7)).min(wire.len());
        let part = at..(at + usize::from(what)).min(wire.len());
        match how % 3 {
            0 => wire[at..].iter_mut().take(1).for_each(|byte| *byte ^= what),
            1 => drop(wire.drain(part)),
            _ => drop(wire.splice(at..at, wire[part].to_vec())),
        }
    }

    let (near, far) = sockets();
    near.send(&wire).unwrap();
    near.shutdown(Shutdown::Write).unwrap();
    let (received, _) = receive_all(&mut receiver, &far);
    assert!(sent.starts_with(&received));
    assert_eq!(received == sent, wire.starts_with(&untouched));
}

#[test]
fn changed_records_give_nothing_that_was_not_sent() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..300 {
        let mut input = vec![0; 3 * random.usize(..3)];
        random.fill(&mut input);
        tls(&input);
    }
}
