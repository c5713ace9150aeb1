//! What the owner's side of the engine and the requester's side both stand on.

use std::sync::Arc;

use actix_mesh::{BoxError, Proc};
use actix_mesh_runtime::ThreadPool;

use crate::{
    Error, Transport,
    settings::Settings,
    table::Table,
    transport::{self, Backend, Capabilities, Context, StartError},
};

/// A transport that the settings allow.
pub(super) struct Allowed {
    pub name: Transport,
    /// The started transport, or why this machine lacks it.
    pub backend: Result<Arc<dyn Backend>, Arc<str>>,
}

impl Allowed {
    /// A transport that this machine lacks can do nothing.
    pub fn capabilities(&self) -> Capabilities {
        match &self.backend {
            Ok(backend) => backend.capabilities(),
            Err(_) => Capabilities::default(),
        }
    }
}

/// The engine's threads and transports. Whatever holds this keeps the threads running.
pub(super) struct Base {
    pub context: Context,
    /// In order of preference.
    pub transports: Vec<Allowed>,
    threads: ThreadPool,
}

impl Base {
    pub async fn start(proc: Proc, settings: Settings) -> Result<Self, BoxError> {
        let failed =
            |error| format!("can't start the transfer engine: {error}; see ulimit -n and -v");

        let threads = ThreadPool::start("rdma-engine", settings.threads).map_err(failed)?;
        let context = Context {
            proc,
            table: Table::new().map_err(failed)?,
            settings,
            runtime: threads.handle()?.clone(),
        };

        let mut transports = Vec::new();
        for &name in &context.settings.transports {
            let backend = match transport::start(name, &context).await {
                Ok(backend) => Ok(backend),
                Err(StartError::Absent(reason)) => Err(reason.into()),
                Err(StartError::Setting(error)) => return Err(error.into()),
            };
            transports.push(Allowed { name, backend });
        }

        Ok(Self {
            context,
            transports,
            threads,
        })
    }

    /// The transports that have started.
    pub fn backends(&self) -> impl Iterator<Item = &Arc<dyn Backend>> {
        self.transports
            .iter()
            .filter_map(|allowed| allowed.backend.as_ref().ok())
    }

    /// The transport of this name, if it is allowed and has started.
    pub fn backend(&self, name: Transport) -> Option<&Arc<dyn Backend>> {
        let allowed = self.transports.iter().find(|one| one.name == name)?;
        allowed.backend.as_ref().ok()
    }

    /// A fork has the engine's memory, but none of its threads or sockets.
    #[inline]
    pub fn check_not_forked(&self) -> Result<(), Error> {
        self.threads.handle()?;
        Ok(())
    }
}
