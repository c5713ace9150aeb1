//! Starts a proc's I/O thread, and the proc on it.

use std::{io, net::SocketAddr, sync::Arc};

use actix::Actor;
use actix_mesh_runtime::spawn_system;
use tokio::sync::oneshot;

use super::config::{Config, Program};
use crate::{
    Error, Proc, ProcId, actor,
    codec::build,
    grid::Host,
    net::{self, Credentials, Listener},
    node::{Node, NodeSettings, stop_when_asked},
    status,
};

/// Any executor can await this.
pub(crate) async fn boot(config: Config, program: Program) -> Result<Proc, Error> {
    let (report, booted) = oneshot::channel();

    let io_thread = move || async move {
        let (keep_alive, node_dropped) = oneshot::channel();
        let _ = report.send(start(config, program, keep_alive).await);
        let _ = node_dropped.await;
    };
    spawn_system("mesh-io", io_thread).map_err(Error::io("start the I/O thread"))?;

    match booted.await {
        Ok(started) => started,
        Err(_) => Err(Error::Plugin("a plugin panicked while it started".into())),
    }
}

/// Runs on the I/O thread, which lasts until `keep_alive` is dropped.
async fn start(
    config: Config,
    program: Program,
    keep_alive: oneshot::Sender<()>,
) -> Result<Proc, Error> {
    let (listener, announced) = bind(&config).map_err(|error| {
        let cure = match error.kind() {
            io::ErrorKind::AddrInUse => "end the program that has that port, or choose another",
            _ => "see ACTIX_MESH_BIND",
        };
        Error::io(format!("listen on {} ({cure})", config.bind))(error)
    })?;

    let node = Node::new(settings(&config, announced)?, keep_alive);
    tokio::spawn(stop_when_asked(node.clone()));

    // From here on, an error drops this, which stops the node.
    let proc = Proc::owning(node.clone());
    // The proc's children are started from it.
    node.plugins.insert_extension(Arc::new(config));

    let host = Host::new(proc.borrowed(), program.actor_types);
    actor::export(&node, Host::NAME, host.start(), actor::Ownership::Exported)?;

    for start_plugin in &program.plugins {
        start_plugin(proc.borrowed()).await.map_err(Error::Plugin)?;
    }

    // Only now are peers let in, so that none finds a plugin missing.
    status::serve(&node);
    node.listen(listener);
    status::publish(&node);
    Ok(proc)
}

/// Gives the listener, and the address to announce for it.
fn bind(config: &Config) -> io::Result<(Listener, SocketAddr)> {
    let listener = Listener::bind(&config.bind.into())?;

    let mut announced = config.announce;
    if announced.port() == 0 {
        announced.set_port(listener.address()?.port());
    }
    Ok((listener, announced))
}

fn settings(config: &Config, announced: SocketAddr) -> Result<NodeSettings, Error> {
    let random = net::random().map_err(Error::io("get random numbers"))?;
    let run = build::with_check_bits(u64::from_le_bytes(random));

    // An id must equal its own deserialized copy, so it has no IPv6 scope or flow label.
    let address = SocketAddr::new(announced.ip(), announced.port());
    let id = ProcId::new(address, run);
    let credentials = Credentials::new(id, config.secret.clone(), config.liveness, config.tls);

    Ok(NodeSettings {
        credentials,
        server: config.server.clone(),
        stop_timeout: config.stop_timeout,
        device: config.device,
        launcher_pid: config.launcher_pid,
        spawned_at: config.spawned_at.clone(),
    })
}
