//! One owner, as all of a requester's runs to it see it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Instant,
};

use actix_mesh::{ActorId, Fault, ProcId, RemoteAddr};
use parking_lot::Mutex;

use super::{
    devices::Port,
    owner::Service,
    protocol::{Describe, SERVICE},
    requester::Requester,
};
use crate::{
    Transport,
    transport::{
        Fences, TransportError,
        nic::{PeerState, PlanInputs, RailPath},
    },
};

pub struct Peer {
    pub requester: Arc<Requester>,
    /// The owner's actor.
    pub service: RemoteAddr<Service>,
    pub fences: Arc<Fences>,
    /// The routes and the grants.
    pub state: Mutex<PeerState<Port>>,
    /// How many connections have been lost to their paths.
    lost_connections: AtomicU64,
}

impl Peer {
    /// Asks an owner for its rails. Queue pairs come later, when a run needs them.
    pub async fn connect(
        requester: &Arc<Requester>,
        owner: ProcId,
        fences: Arc<Fences>,
    ) -> Result<Self, TransportError> {
        let proc = &requester.context.proc;
        let service: RemoteAddr<Service> = proc.addr(ActorId::new(owner, SERVICE));

        let remote_rails = match service.send(Describe).await {
            Ok(rails) => rails,
            Err(error) if matches!(error.fault(), Fault::NoSuchActor) => {
                return Err(TransportError::unsupported(
                    "the owner has no active RDMA port, or doesn't allow verbs",
                ));
            }
            Err(error) => return Err(TransportError::broken(error)),
        };
        let state =
            PeerState::new(&requester.rails, remote_rails).map_err(TransportError::unsupported)?;

        Ok(Self {
            requester: requester.clone(),
            service,
            fences,
            state: Mutex::new(state),
            lost_connections: AtomicU64::new(0),
        })
    }

    /// Connections that were opened in an earlier epoch are presumed dead, because a link that
    /// flaps takes even idle queue pairs with it.
    pub fn epoch(&self) -> u64 {
        self.requester.rails.epoch() + self.lost_connections.load(Relaxed)
    }

    /// Starts a new epoch, since a connection was lost. Its path may be sound.
    pub fn connection_lost(&self) {
        self.lost_connections.fetch_add(1, Relaxed);
    }

    /// Starts a new epoch, and makes a path back off.
    pub fn path_failed(&self, path: RailPath, reason: String) {
        self.connection_lost();
        tracing::warn!(peer = %self.service.id(), ?path, reason, "a verbs path has failed");
        self.state.lock().path_failed(path, reason);
    }

    /// What a run that began at `began` plans from.
    #[inline]
    pub fn plan_inputs(&self, began: Instant) -> PlanInputs<'_, Port> {
        PlanInputs {
            peer: &self.state,
            cache: &self.requester.cache,
            chunk_size: self.requester.context.settings.chunk_size,
            began,
        }
    }

    /// Brings the routes up to date as a run begins.
    pub fn begin_run(self: &Arc<Self>, now: Instant) {
        let Requester { context, rails, .. } = &*self.requester;
        let is_last_resort = context.settings.transports.last() == Some(&Transport::Verbs);

        let should_ask = self.state.lock().begin_run(rails, now, is_last_resort);
        if should_ask {
            // The run doesn't wait for the answer. Later ones gain by it.
            context.runtime.spawn(self.clone().ask_for_rails());
        }
    }

    async fn ask_for_rails(self: Arc<Self>) {
        let remote_rails = self.service.send(Describe).await.ok();

        let mut state = self.state.lock();
        state.owner_answered(&self.requester.rails, remote_rails);
    }
}
