//! Times a call between two processes with ractor_cluster, and prints the benchmark's row.
//!
//! Usage: ractor-peer one-thread|threads

use std::{
    env,
    error::Error,
    io::Read,
    net::{Ipv4Addr, TcpListener},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use ractor::{Actor, ActorProcessingErr, ActorRef, RpcReplyPort, call, pg};
use ractor_cluster::{NodeServer, NodeServerMessage, RactorClusterMessage, client_connect};
use tokio::{runtime::Builder, time::sleep};

type Result<T, E = Box<dyn Error>> = std::result::Result<T, E>;

const GROUP: &str = "echo";
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(RactorClusterMessage)]
enum Ask {
    #[rpc]
    Echo(u64, RpcReplyPort<u64>),
}

struct Echo;

impl Actor for Echo {
    type Msg = Ask;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, this: ActorRef<Ask>, (): ()) -> Result<(), ActorProcessingErr> {
        pg::join(GROUP.to_owned(), vec![this.get_cell()]);
        Ok(())
    }

    async fn handle(
        &self,
        _: ActorRef<Ask>,
        ask: Ask,
        (): &mut (),
    ) -> Result<(), ActorProcessingErr> {
        let Ask::Echo(payload, reply) = ask;
        Ok(reply.send(payload)?)
    }
}

async fn start_node(name: &str, port: u16) -> Result<ActorRef<NodeServerMessage>> {
    let node = NodeServer::new(
        port,
        "bench".into(),
        name.into(),
        "localhost".into(),
        None,
        None,
    );
    Ok(
        Actor::spawn(None, node.with_listen_addr(Ipv4Addr::LOCALHOST.into()), ())
            .await?
            .0,
    )
}

/// Serves until the caller's process closes this one's input.
async fn serve(callers_port: u16) -> Result<()> {
    let node = start_node("owner", 0).await?;
    Actor::spawn(None, Echo, ()).await?;
    client_connect(&node, (Ipv4Addr::LOCALHOST, callers_port)).await?;
    tokio::task::spawn_blocking(|| std::io::stdin().read_to_end(&mut Vec::new())).await??;
    Ok(())
}

async fn measure(runtime: &str) -> Result<()> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?
        .local_addr()?
        .port();
    let _node = start_node("caller", port).await?;
    let mut owner = Command::new(env::current_exe()?)
        .args([runtime, &port.to_string()])
        .stdin(Stdio::piped())
        .spawn()?;
    let start = Instant::now();
    let echo: ActorRef<Ask> = loop {
        match pg::get_members(&GROUP.to_owned()).pop() {
            Some(member) => break member.into(),
            None if start.elapsed() > PATIENCE => return Err("the other node never joined".into()),
            None => sleep(Duration::from_millis(10)).await,
        }
    };
    // In a task, as the caller would be in an actor: that spares it a hop to the main thread.
    let calls = tokio::spawn(async move {
        let (start, mut times) = (Instant::now(), Vec::new());
        while start.elapsed() < Duration::from_millis(500) {
            let (payload, sent) = (times.len() as u64, Instant::now());
            assert_eq!(call!(echo, Ask::Echo, payload).ok(), Some(payload));
            times.push(sent.elapsed());
        }
        times.sort();
        times[times.len() / 2].as_secs_f64() * 1e6
    });
    let median = calls.await?;
    println!(
        r#"{{"peer": "ractor", "transport": "tcp", "case": "call", "bytes": 8, "median_us": {median:.2}, "gb_per_s": null}}"#
    );
    Ok(owner.wait().map(drop)?)
}

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let mut builder = match arguments.first().map(String::as_str) {
        Some("one-thread") => Builder::new_current_thread(),
        Some("threads") => Builder::new_multi_thread(),
        _ => return Err("usage: ractor-peer one-thread|threads".into()),
    };
    let runtime = builder.enable_all().build()?;
    match arguments.get(1) {
        Some(port) => runtime.block_on(serve(port.parse()?)),
        None => runtime.block_on(measure(&arguments[0])),
    }
}
