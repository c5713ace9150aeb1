//! Brings a proc up from settings that are all settled.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use actix::{Actor, System};
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::{
    BoxError, Error, Proc, ProcId, actor,
    codec::build,
    grid::{ActorTypes, Host},
    net::{self, Credentials, Listener, Secret, TlsPolicy},
    node::{Node, NodeSettings},
    plugin::ProcExt,
    spawn::Command,
};

pub(crate) type StartPlugin =
    Arc<dyn Fn(Proc) -> BoxFuture<'static, Result<(), BoxError>> + Send + Sync>;

/// What a proc's children share with it by running the same code.
#[derive(Clone, Default)]
pub(crate) struct Program {
    pub plugins: Vec<StartPlugin>,
    pub actor_types: ActorTypes,
}

/// What they share with it by being told.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Config {
    pub secret: Secret,
    pub bind: SocketAddr,
    /// Port 0 stands for the port that was bound.
    pub announce: SocketAddr,
    pub tls: TlsPolicy,
    pub liveness: Duration,
    pub start_timeout: Duration,
    pub stop_timeout: Duration,
    pub device: Option<u32>,
    pub launcher_pid: u32,
    pub stop_on_signals: bool,
    pub command: Command,
}

pub(crate) async fn boot(config: Config, program: Program) -> Result<Proc, Error> {
    let (report, booted) = oneshot::channel();
    let run = move || {
        let runtime = match tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
        {
            Ok(runtime) => std::cell::Cell::new(Some(runtime)),
            Err(error) => return drop(report.send(Err(Error::io("start the I/O runtime")(error)))),
        };
        System::with_tokio_rt(|| runtime.take().expect("actix asks once")).block_on(async {
            let (in_use, unused) = oneshot::channel();
            let _ = report.send(start(config, program, in_use).await);
            let _ = unused.await;
        });
    };
    std::thread::Builder::new()
        .name("mesh-io".into())
        .spawn(run)
        .map_err(Error::io("start the I/O thread"))?;
    booted
        .await
        .unwrap_or_else(|_| Err(Error::Plugin("a plugin panicked while it started".into())))
}

async fn start(
    config: Config,
    program: Program,
    in_use: oneshot::Sender<()>,
) -> Result<Proc, Error> {
    let listener = Listener::bind(&config.bind.into())
        .and_then(|listener| Ok((listener.address()?, listener)));
    let (bound, listener) = listener.map_err(Error::io(format!(
        "listen on {} (see ACTIX_MESH_BIND)",
        config.bind
    )))?;
    let port = if config.announce.port() == 0 {
        bound.port()
    } else {
        config.announce.port()
    };
    let random = net::random().map_err(Error::io("get random numbers"))?;
    let incarnation = build::with_check_bits(u64::from_le_bytes(random));
    let Config {
        tls,
        liveness,
        stop_timeout,
        device,
        launcher_pid,
        ..
    } = config;
    let id = ProcId::new(SocketAddr::new(config.announce.ip(), port), incarnation);
    let credentials = Credentials {
        id,
        secret: config.secret.clone(),
        liveness,
        tls,
    };
    let node = Node::new(
        NodeSettings {
            credentials,
            stop_timeout,
            device,
            launcher_pid,
        },
        in_use,
    );
    tokio::spawn(node.clone().stop_when_asked());

    let proc = Proc::owning(node.clone());
    proc.insert_extension(Arc::new(config));
    actor::export(
        &node,
        Host::NAME,
        &Host {
            proc: proc.borrowed(),
            actor_types: program.actor_types,
        }
        .start(),
    )?;
    for start_plugin in &program.plugins {
        start_plugin(proc.borrowed()).await.map_err(Error::Plugin)?;
    }
    node.listen(listener);
    Ok(proc)
}
