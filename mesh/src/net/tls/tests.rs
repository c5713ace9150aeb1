use std::{
    io::{Read, Write},
    net::Shutdown,
};

use rustls::{ServerConnection, StreamOwned};

use super::{
    config,
    fuzzing::{receive_all, send_all, session, sockets},
};
use crate::net::{Stream, side::Side};

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::fill(&mut bytes);
    bytes
}

#[test]
fn only_the_ends_of_one_session_share_a_binding() {
    let [(_, dialling), (_, accepting)] = session();
    let [(_, another), _] = session();
    assert!(dialling == accepting && dialling != another);
}

#[test]
fn keys_change_in_mid_stream() {
    let [(mut sender, _), (mut receiver, _)] = session();
    sender.records.records_per_key = 10;
    let (near, far) = sockets();
    let sent = [noise(3 << 20), vec![0; 20_000]].concat();

    let received = std::thread::scope(|scope| {
        let receiving = scope.spawn(|| receive_all(&mut receiver, &far));
        for part in sent.chunks(100_003) {
            send_all(&mut sender, &near, part);
        }
        near.shutdown(Shutdown::Write).unwrap();
        receiving.join().unwrap()
    });
    assert!(received == (sent, true));
}

#[tokio::test]
async fn rustls_itself_reads_and_writes_the_same_records() {
    let (near, far) = sockets();
    let sent = noise(1 << 20);
    let mut heard = vec![0; sent.len()];
    let echo = std::thread::spawn(move || {
        let mut stream = StreamOwned::new(
            ServerConnection::new(config::server().unwrap()).unwrap(),
            far,
        );
        stream.read_exact(&mut heard).unwrap();
        stream.write_all(&heard).unwrap();
    });

    let mut stream = Stream::new(near).unwrap();
    stream.start_tls(Side::Dialling).await.unwrap();
    let (socket, tls) = stream.into_parts();
    let mut tls = tls.unwrap();
    socket.set_nonblocking(false).unwrap();
    tls.records.records_per_key = 10;
    send_all(&mut tls, &socket, &sent);

    assert!(receive_all(&mut tls, &socket) == (sent, true));
    echo.join().unwrap();
}
