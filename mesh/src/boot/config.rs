//! All that a proc is started from.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::BoxFuture};
use serde::{Deserialize, Serialize};

use super::command::Command;
use crate::{
    BoxError, Plugin, Proc, ProcId,
    grid::ActorTypes,
    net::{Secret, TlsPolicy},
    node::Coordinates,
};

/// A plugin's `start`, with its type erased.
type StartPlugin = Arc<dyn Fn(Proc) -> BoxFuture<'static, Result<(), BoxError>> + Send + Sync>;

/// What a proc's children share with it by running the same code.
#[derive(Clone, Default)]
pub(crate) struct Program {
    pub plugins: Vec<StartPlugin>,
    pub actor_types: ActorTypes,
}

impl Program {
    pub fn add_plugin(&mut self, plugin: impl Plugin) {
        let plugin = Arc::new(plugin);
        self.plugins.push(Arc::new(move |proc| {
            let plugin = plugin.clone();
            async move { plugin.start(proc).await }.boxed()
        }));
    }
}

/// What they share with it by being told. [`ProcBuilder`](crate::ProcBuilder) explains each field.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Config {
    pub secret: Secret,
    pub bind: SocketAddr,
    /// Port 0 stands for the port that was bound.
    pub announce: SocketAddr,
    /// The address of the proc that this one is a client of.
    pub server: Option<String>,
    pub tls: TlsPolicy,
    pub liveness: Duration,
    pub start_timeout: Duration,
    pub stop_timeout: Duration,
    /// The GPU that is the proc's.
    pub device: Option<u32>,
    /// The proc that had this one's parent spawn it, if that is another.
    pub remote_owner: Option<ProcId>,
    pub launcher_pid: u32,
    /// Its place in its mesh, if it is spawned.
    pub spawned_at: Option<Coordinates>,
    pub stop_on_signals: bool,
    pub command: Command,
}
