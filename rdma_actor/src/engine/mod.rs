//! What the manager runs on. Here alone transports are chosen, retried and failed over, and deadlines are kept.

mod atomics;
mod landing;
mod peer;
mod run;
mod service;
mod staging;
mod stats;
mod task;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use actix_mesh::{BoxError, Cause, Proc, ProcId};
use actix_mesh_runtime::ThreadPool;
use parking_lot::RwLock;
use rustc_hash::FxHashMap;

use self::{
    peer::Peer,
    staging::{Loans, Stages},
    stats::Counters,
};
pub use self::{
    run::{Completion, Path},
    stats::{Stats, TransportStats},
};
pub(crate) use self::{
    run::{Group, Outcomes},
    service::{SERVICE, Service},
    task::Running,
};
use crate::{
    Error, ErrorKind, Region, Transport,
    memory::cuda::Pending,
    settings::Settings,
    table::{Entry, Table},
    transport::{self, Context, Started},
};

/// Freed memory that goes unused for this long is given back to the system.
const TRIM_PERIOD: Duration = Duration::from_secs(4);

pub(crate) struct Engine {
    pub context: Context,
    /// In order of preference.
    backends: Vec<(Transport, Started)>,
    peers: RwLock<FxHashMap<ProcId, Arc<Peer>>>,
    counters: Counters,
    stages: Stages,
    loans: Loans,
    threads: ThreadPool,
}

impl Engine {
    pub async fn start(proc: Proc, settings: Settings) -> Result<Arc<Self>, BoxError> {
        let failed =
            |error| format!("can't start the transfer engine: {error}; see ulimit -n and -v");
        let threads = ThreadPool::start("rdma-engine", settings.threads).map_err(failed)?;
        let handle = threads.handle()?.clone();
        let context = Context {
            proc,
            table: Table::new().map_err(failed)?,
            settings,
            runtime: handle,
        };
        let mut backends = Vec::new();
        for &transport in &context.settings.transports {
            backends.push((transport, transport::start(transport, &context).await?));
        }
        let engine = Arc::new(Self {
            context,
            backends,
            peers: RwLock::default(),
            counters: Counters::default(),
            stages: Stages::default(),
            loans: Loans::default(),
            threads,
        });
        engine.context.runtime.spawn(engine.clone().outlive_proc());
        Ok(engine)
    }

    async fn outlive_proc(self: Arc<Self>) {
        let mut stopped = std::pin::pin!(self.context.proc.stopped());
        let mut last_trim = Instant::now();
        // With a timer always due sooner, setting an op's deadline needn't wake a thread.
        while tokio::time::timeout(Duration::from_secs(2), &mut stopped)
            .await
            .is_err()
        {
            if last_trim.elapsed() >= TRIM_PERIOD {
                last_trim = Instant::now();
                self.context.table.trim();
            }
        }
        self.context
            .table
            .close()
            .iter()
            .for_each(|entry| self.retire(entry));
    }

    /// Why no allowed transport exists on this machine, if none does.
    pub fn absence(&self) -> Option<String> {
        let reasons = self
            .backends
            .iter()
            .map(|(transport, started)| Some(format!("{transport}: {}", started.as_ref().err()?)));
        reasons
            .collect::<Option<Vec<_>>>()
            .map(|reasons| reasons.join("; "))
    }

    pub fn transports(&self) -> Vec<Transport> {
        self.backends
            .iter()
            .filter(|(_, started)| started.is_ok())
            .map(|(transport, _)| *transport)
            .collect()
    }

    fn started(&self) -> impl Iterator<Item = &Arc<dyn transport::Backend>> {
        self.backends
            .iter()
            .filter_map(|(_, started)| started.as_ref().ok())
    }

    /// A fork has the engine's memory, but none of its threads or sockets.
    #[inline]
    pub fn check_not_forked(&self) -> Result<(), Error> {
        if self.threads.handle().is_err() {
            Err(ErrorKind::NotRunning(Cause::Forked).into())
        } else {
            Ok(())
        }
    }

    fn peer(self: &Arc<Self>, id: ProcId) -> Arc<Peer> {
        if let Some(peer) = self.peers.read().get(&id) {
            return peer.clone();
        }
        let mut peers = self.peers.write();
        let peer = peers.entry(id).or_insert_with(|| {
            let peer = Arc::new(Peer::new(&self.context.proc, id, self.backends.len()));
            let (engine, watched) = (self.clone(), peer.clone());
            self.context.runtime.spawn(async move {
                let cause = engine.context.proc.ended(id).await;
                let forgotten = engine.peers.write().remove(&id);
                watched.declare_gone(cause);
                drop(forgotten);
            });
            peer
        });
        peer.clone()
    }

    /// Waits for the work that is on a region's CUDA stream now, on any executor.
    pub async fn wait_for_stream(&self, region: &Region) -> Result<(), Error> {
        if region.cuda().is_none() {
            return Ok(());
        }
        self.check_not_forked()?;
        let (pending, limit) = (
            Pending::on([region])?,
            self.context.settings.default_timeout(0),
        );
        if pending.is_empty() {
            return Ok(());
        }
        let waiting = self
            .context
            .runtime
            .spawn(async move { tokio::time::timeout(limit, pending.finished()).await });
        Ok(waiting
            .await
            .map_err(|_| ErrorKind::Cancelled)?
            .map_err(|_| ErrorKind::Timeout(limit))??)
    }

    /// Revokes an exposure now. Its memory is released once nothing can reach it, which is usually at once.
    pub fn retire(self: &Arc<Self>, entry: &Arc<Entry>) {
        // The control file is shared with the parent, whose exposure it is.
        if self.threads.handle().is_err() || !entry.revoke() {
            return;
        }
        if !entry.is_pinned() && !self.started().any(|backend| backend.holds(entry)) {
            self.context.table.remove(entry);
            return entry.release();
        }
        let (engine, entry) = (self.clone(), entry.clone());
        self.context.runtime.spawn(async move {
            futures_util::future::join_all(engine.started().map(|backend| backend.release(&entry)))
                .await;
            entry.unpinned().await;
            engine.context.table.remove(&entry);
            entry.release();
        });
    }

    /// Revokes an exposure now, and gives a future of the proof that nothing more can land.
    pub fn revoke(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        limit: Option<Duration>,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        self.retire(entry);
        let (engine, entry) = (self.clone(), entry.clone());
        async move {
            engine.check_not_forked()?;
            if entry.released.is_cancelled() {
                return Ok(());
            }
            let released = {
                let _timers = engine.context.runtime.enter();
                tokio::time::timeout(
                    limit.unwrap_or(engine.context.settings.default_timeout(0)),
                    entry.released.cancelled(),
                )
            };
            released.await.map_err(|_| ErrorKind::Quarantined.into())
        }
    }
}
