//! The engine itself: what it holds, its start, and its end with the proc.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use actix_mesh::{BoxError, Proc, ProcId, plugin::ProcExt};
use actix_mesh_metrics::Metrics;
use actix_mesh_runtime::Deadline;
use dashmap::DashMap;
use rustc_hash::FxBuildHasher;

use super::{
    base::Base,
    lender::Lender,
    peer::Peer,
    service::Service,
    stage::StagePool,
    stats::{Counters, Stats},
};
use crate::{
    Error, ErrorKind, Reason, ReasonKind, Region, Transport, memory::PendingWork,
    settings::Settings, table::Entry, transport::Context,
};

/// Freed memory that goes unused for this long is given back to the system.
const TRIM_PERIOD: Duration = Duration::from_secs(4);
/// With a timer always due this soon, setting an op's later deadline needn't wake a thread.
const TICK: Duration = Duration::from_secs(2);

/// One proc's transfer engine. Clients, exposures and running ops all hold it.
pub(crate) struct Engine {
    /// By the first id of each owner, since all its live incarnations share their fences.
    pub(super) peers: DashMap<ProcId, Arc<Peer>, FxBuildHasher>,
    pub(super) counters: Counters,
    pub(super) stages: StagePool,
    pub(super) base: Arc<Base>,
}

impl Engine {
    pub async fn start(proc: Proc, settings: Settings) -> Result<Arc<Self>, BoxError> {
        let base = Base::start(proc, settings).await?;
        let engine = Arc::new(Self {
            peers: DashMap::default(),
            counters: Counters::default(),
            stages: StagePool::new(base.context.table.heap.clone()),
            base: Arc::new(base),
        });

        Metrics::of(&engine.context().proc).add_source(Arc::downgrade(&engine));
        engine.context().runtime.spawn(engine.clone().housekeep());
        Ok(engine)
    }

    /// The actor that answers other procs' engines. The caller starts it.
    pub fn service(&self) -> Service {
        Service {
            lender: Arc::new(Lender::new(self.base.clone(), self.stages.clone())),
            base: self.base.clone(),
        }
    }

    /// Trims the heap until the proc stops, and then revokes whatever is still exposed.
    async fn housekeep(self: Arc<Self>) {
        let Context { proc, table, .. } = self.context();

        let mut stopped = pin!(proc.stopped());
        let mut last_trim = Instant::now();
        while Deadline::after(TICK).run(&mut stopped).await.is_none() {
            if last_trim.elapsed() >= TRIM_PERIOD {
                last_trim = Instant::now();
                table.trim();
            }
        }

        for entry in table.close() {
            self.retire(&entry);
        }
    }

    #[inline]
    pub fn context(&self) -> &Context {
        &self.base.context
    }

    #[inline]
    pub fn check_not_forked(&self) -> Result<(), Error> {
        self.base.check_not_forked()
    }

    /// The transports that are allowed and present, in order of preference.
    pub fn transports(&self) -> Vec<Transport> {
        let allowed = self.base.transports.iter();
        let present = allowed.filter(|allowed| allowed.backend.is_ok());
        present.map(|allowed| allowed.name).collect()
    }

    /// Why this machine lacks each allowed transport that it lacks.
    pub fn absences(&self) -> Vec<Reason> {
        let mut reasons = Vec::new();
        for allowed in &self.base.transports {
            if let Err(absence) = &allowed.backend {
                reasons.push(Reason::new(allowed.name, ReasonKind::Absent, absence));
            }
        }
        reasons
    }

    pub fn stats(&self) -> Stats {
        let table = &self.context().table;
        let (allocated, pooled) = table.heap.usage();

        Stats {
            transports: self.counters.read(),
            exposures: table.len(),
            registrations: self.base.backends().map(|one| one.registrations()).sum(),
            peers: self.peers.len(),
            allocated,
            pooled,
        }
    }

    /// What is known of an owner, if an op has gone there before and it is not known to be dead.
    #[inline]
    pub(super) fn known_peer(&self, id: ProcId) -> Option<Arc<Peer>> {
        let peer = self.peers.get(&id.first())?.clone();
        if id == peer.id {
            return peer.check_no_verdict().is_ok().then_some(peer);
        }

        // Of two incarnations, the earlier may be dead. If not, they must die together.
        let proc = &self.context().proc;
        proc.note_incarnation(id);
        let is_dead = proc.cause_of_death(id.min(peer.id)).is_some();
        (!is_dead).then_some(peer)
    }

    /// What is known of an owner. It is kept until that owner ends.
    pub(super) fn peer(self: &Arc<Self>, id: ProcId) -> Arc<Peer> {
        if let Some(peer) = self.known_peer(id) {
            return peer;
        }

        if let Some(cause) = self.context().proc.cause_of_death(id) {
            let dead = Peer::new(&self.base, id);
            dead.declare_gone(cause);
            return Arc::new(dead);
        }

        // The entry of a dead incarnation stays until its watcher has run.
        let is_dead =
            |_: &_, peer: &Arc<Peer>| self.context().proc.cause_of_death(peer.id).is_some();
        self.peers.remove_if(&id.first(), is_dead);

        let entry = self.peers.entry(id.first()).or_insert_with(|| {
            let peer = Arc::new(Peer::new(&self.base, id));
            let watch = self.clone().watch(peer.clone());
            self.context().runtime.spawn(watch);
            peer
        });
        entry.clone()
    }

    async fn watch(self: Arc<Self>, peer: Arc<Peer>) {
        let cause = self.context().proc.ended(peer.id).await;
        self.peers
            .remove_if(&peer.id.first(), |_, listed| Arc::ptr_eq(listed, &peer));
        peer.declare_gone(cause);
    }

    /// Waits for the work that is on a region's stream now. Any executor can poll this.
    pub async fn wait_for_stream(&self, region: &Region) -> Result<(), Error> {
        if !region.has_stream() {
            return Ok(());
        }
        self.check_not_forked()?;

        let pending = PendingWork::on([region])?;
        if pending.is_empty() {
            return Ok(());
        }

        let limit = self.context().settings.default_timeout(0);
        let waiting = Deadline::after(limit).run(pending.finished());
        match self.context().runtime.spawn(waiting).await {
            Ok(Some(finished)) => finished,
            Ok(None) => Err(ErrorKind::Timeout(limit).into()),
            Err(_) => Err(ErrorKind::Cancelled.into()),
        }
    }

    /// Revokes an exposure now. Its memory is released once nothing can reach it.
    pub fn retire(&self, entry: &Arc<Entry>) {
        self.base.retire(entry);
    }

    /// Revokes an exposure now, and gives a future of the proof that nothing more can land.
    pub fn revoke(
        &self,
        entry: &Arc<Entry>,
        limit: Option<Duration>,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        self.retire(entry);

        let base = self.base.clone();
        let entry = entry.clone();
        async move { base.released(&entry, limit).await }
    }
}
