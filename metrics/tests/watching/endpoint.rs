use std::{
    io::{ErrorKind, Read, Write},
    net::{SocketAddr, TcpStream},
};

use actix_mesh_metrics::{Metric, Metrics, serve};
use actix_rdma::Transport;

use crate::{start, value};

fn request(address: SocketAddr, line: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    write!(stream, "{line} HTTP/1.1\r\nHost: test\r\n\r\n").unwrap();

    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

#[actix::test]
async fn it_serves_until_it_is_dropped() {
    let proc = start(Transport::Loopback).await;
    let server = serve(" 127.0.0.1:0 ").unwrap();
    let address = server.address();
    let _silent = TcpStream::connect(address).unwrap();

    let up = format!(
        "\nactix_mesh_proc_up{{proc=\"{}\"}} 1\n",
        proc.id().address()
    );
    assert!(request(address, "GET /metrics/process").contains(&up));
    assert!(request(address, "GET /other").starts_with("HTTP/1.1 404"));
    assert!(request(address, "POST /metrics").starts_with("HTTP/1.1 405"));

    proc.stop().await;
    assert!(!request(address, "GET /metrics/process").contains(&up));

    assert_eq!(serve(address).unwrap_err().kind(), ErrorKind::AddrInUse);
    assert_eq!(serve("9400").unwrap_err().kind(), ErrorKind::InvalidInput);
    drop(server);
    drop(serve(address).unwrap());
}

#[actix::test]
async fn users_names_make_a_bounded_number_of_series() {
    let proc = start(Transport::Loopback).await;
    let metrics = Metrics::of(&proc);
    assert_eq!(metrics.bounded(&"é".repeat(1000)), "é".repeat(128));

    let metric = Metric {
        name: "uses",
        help: "How often.",
    };
    for number in (0..100).chain([0]) {
        let name = metrics.bounded(&number.to_string());
        metrics.counter(metric, &[("name", &name)]).add(1);
    }
    assert_eq!(value(&proc, "uses_total", &[("name", "0")]).await, Some(2));
    assert_eq!(
        value(&proc, "uses_total", &[("name", "(other)")]).await,
        Some(37)
    );
}
