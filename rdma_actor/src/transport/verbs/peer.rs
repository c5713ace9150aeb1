//! What a requester keeps for one owner: routes, keys, and a bounded pool of lanes.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use actix_mesh::{ActorId, Fault, ProcId, RemoteAddr};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio_util::sync::CancellationToken;

use super::{
    cache::Cache,
    keyring::Keyring,
    owner::Service,
    protocol::{Close, Connection, Describe, Grant, SERVICE, Target},
    rails::Rails,
    registration::Keys,
    routes::{Path, Reach, Routes},
    run::Crew,
};
use crate::{
    Location, Transport,
    transport::{Channel, Context, Fences, Op, Ops, Outcome, TransportError, pool::Pool},
};

/// Runs up to this size have crews of their own, so that they never wait behind bulk.
const SMALL: usize = 64 << 10;
/// Small runs, and as many large ones, that may be under way to one owner.
const CREWS: usize = 4;
/// Lanes in a proc, beyond which those of the owners longest unused are closed. Each takes a descriptor.
const LANES: usize = 256;
/// How often the owner is asked about its rails, while one is down and there are ops.
const LOOK_AGAIN: Duration = Duration::from_secs(1);

/// What the requesters of one proc have in common.
pub struct Shared {
    pub context: Context,
    pub rails: Arc<Rails>,
    pub cache: Arc<Cache>,
    lanes: AtomicUsize,
    peers: Mutex<Vec<Weak<Peer>>>,
}

impl Shared {
    pub fn new(context: Context, rails: Arc<Rails>, cache: Arc<Cache>) -> Self {
        Self {
            context,
            rails,
            cache,
            lanes: AtomicUsize::new(0),
            peers: Mutex::default(),
        }
    }

    fn close_idle_lanes(&self) {
        let mut peers: Vec<_> = self.peers.lock().iter().filter_map(Weak::upgrade).collect();
        peers.sort_by_cached_key(|peer| peer.known.lock().last_used);
        for peer in peers
            .iter()
            .take_while(|_| self.lanes.load(Relaxed) > LANES * 3 / 4)
        {
            peer.small.clear();
            peer.bulk.clear();
        }
    }
}

/// A lane's claim on a queue pair at the owner, which is told when the claim is dropped.
pub struct Ticket {
    pub connection: Connection,
    service: RemoteAddr<Service>,
    shared: Arc<Shared>,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.shared.lanes.fetch_sub(1, Relaxed);
        self.shared
            .context
            .runtime
            .spawn(self.service.send(Close(self.connection)));
    }
}

/// What the owner has said of a target.
pub struct Remote {
    target: Target,
    pub len: usize,
    pub writable: bool,
    pub location: Location,
    pub keys: Keyring<Keys>,
}

/// Grants by slot, so that those of revoked exposures give way as the owner reuses its slots.
#[derive(Default)]
pub struct Grants {
    by_place: FxHashMap<u64, Remote>,
    /// Grows whenever a key comes into doubt.
    revision: u64,
}

impl Grants {
    #[inline]
    fn place(target: Target) -> u64 {
        match target {
            Target::Exposure { slot, .. } => slot.into(),
            Target::ControlPage(page) => !u64::from(page),
        }
    }

    #[inline]
    pub fn get(&self, target: Target) -> Option<&Remote> {
        self.by_place
            .get(&Self::place(target))
            .filter(|remote| remote.target == target)
    }

    pub fn forget(&mut self, target: Target) {
        self.revision += 1;
        if self.get(target).is_some() {
            self.by_place.remove(&Self::place(target));
        }
    }

    pub fn record(&mut self, target: Target, rail: Option<u8>, grant: Grant, began: Instant) {
        let fresh = || Remote {
            target,
            len: grant.len,
            writable: grant.writable,
            location: grant.location,
            keys: Keyring::new(grant.near),
        };
        let remote = self
            .by_place
            .entry(Self::place(target))
            .or_insert_with(fresh);
        if remote.target != target {
            *remote = fresh();
        }
        if let Some((rail, answer)) = rail.zip(grant.keys) {
            remote.keys.record(rail, answer, began);
        }
    }
}

pub struct Known {
    pub routes: Routes,
    pub grants: Grants,
    /// Why a path last failed.
    pub failure: Arc<str>,
    rails_epoch: u64,
    last_used: Instant,
    /// `None` while a question is on its way.
    next_look: Option<Instant>,
}

pub struct Peer {
    pub shared: Arc<Shared>,
    pub service: RemoteAddr<Service>,
    pub fences: Arc<Fences>,
    pub known: Mutex<Known>,
    path_failures: AtomicU64,
    small: Pool<Box<Crew>>,
    bulk: Pool<Box<Crew>>,
}

impl Peer {
    pub async fn connect(
        shared: &Arc<Shared>,
        owner: ProcId,
        fences: Arc<Fences>,
    ) -> Result<Arc<Self>, TransportError> {
        let service: RemoteAddr<Service> = shared.context.proc.addr(ActorId::new(owner, SERVICE));
        let remote = service
            .send(Describe)
            .await
            .map_err(|error| match error.fault() {
                Fault::NoSuchActor => TransportError::unsupported(
                    "the owner has no active RDMA port, or doesn't allow verbs",
                ),
                _ => TransportError::broken(error),
            })?;
        let (rails_epoch, now, mut routes) =
            (shared.rails.epoch(), Instant::now(), Routes::default());
        routes.set_rails(shared.rails.addresses(), remote);
        let failure = "no port that is up here can reach one that is up at the owner; compare them with rdma-doctor";
        if !routes.is_degraded() && routes.between(Reach::ANY, Reach::ANY).is_empty() {
            return Err(TransportError::unsupported(failure));
        }
        let (grants, failure) = (Grants::default(), failure.into());
        let known = Mutex::new(Known {
            routes,
            grants,
            failure,
            rails_epoch,
            last_used: now,
            next_look: Some(now),
        });
        let (small, bulk, path_failures) = (Pool::new(CREWS), Pool::new(CREWS), AtomicU64::new(0));
        let peer = Arc::new(Self {
            shared: shared.clone(),
            service,
            fences,
            known,
            path_failures,
            small,
            bulk,
        });
        let mut peers = shared.peers.lock();
        peers.retain(|peer| peer.strong_count() > 0);
        peers.push(Arc::downgrade(&peer));
        Ok(peer)
    }

    /// Lanes opened in an earlier epoch are presumed dead: a link that flaps takes even idle pairs with it.
    pub fn epoch(&self) -> u64 {
        self.shared.rails.epoch() + self.path_failures.load(Relaxed)
    }

    /// Work requests that were laid out at another revision may take the wrong paths or keys.
    pub fn revision(&self) -> u64 {
        let known = self.known.lock();
        known.routes.revision + known.grants.revision
    }

    pub fn ticket(&self) -> Ticket {
        if self.shared.lanes.fetch_add(1, Relaxed) >= LANES {
            self.shared.close_idle_lanes();
        }
        let connection = Connection {
            requester: self.shared.context.proc.id(),
            number: fastrand::u64(..),
        };
        Ticket {
            connection,
            service: self.service.clone(),
            shared: self.shared.clone(),
        }
    }

    /// Notes that a lane was lost to its path. `is_certain` unless the lane may just have been dead since an earlier flap.
    pub fn path_failed(&self, path: Path, reason: String, is_certain: bool) {
        self.path_failures.fetch_add(1, Relaxed);
        if is_certain {
            tracing::warn!(peer = %self.service.id(), ?path, reason, "a verbs path has failed");
            let mut known = self.known.lock();
            known.routes.failed(path, Instant::now());
            known.failure = reason.into();
        }
    }

    /// Brings the routes up to date as a run begins.
    fn review(self: &Arc<Self>, now: Instant) {
        let (mut known, rails) = (self.known.lock(), &self.shared.rails);
        known.last_used = now;
        if std::mem::replace(&mut known.rails_epoch, rails.epoch()) != known.rails_epoch {
            let remote = known.routes.remote().to_vec();
            let local = rails.addresses();
            if let Some((rail, _)) = rails
                .all
                .iter()
                .zip(&local)
                .find(|(_, address)| address.is_none())
            {
                known.failure = format!("{} is down", rail.name).into();
            }
            known.routes.set_rails(local, remote);
        }
        if !known.routes.is_degraded() {
            return;
        }
        // With no transport to fall back on, a path that may work is better than none.
        let is_last_resort =
            self.shared.context.settings.transports.last() == Some(&Transport::Verbs);
        let is_desperate =
            is_last_resort && known.routes.between(Reach::ANY, Reach::ANY).is_empty();
        known.routes.wake(Some(now).filter(|_| !is_desperate));
        if known
            .next_look
            .take_if(|due| is_desperate || *due <= now)
            .is_some()
        {
            let peer = self.clone();
            self.shared.context.runtime.spawn(async move {
                let remote = peer.service.send(Describe).await;
                let mut known = peer.known.lock();
                remote.into_iter().for_each(|remote| {
                    known
                        .routes
                        .set_rails(peer.shared.rails.addresses(), remote)
                });
                known.next_look = Some(Instant::now() + LOOK_AGAIN);
            });
        }
    }
}

impl Channel for Peer {
    /// Only registering it tells, and refusals are remembered.
    fn device_path(&self, _: &Op) -> Option<crate::Path> {
        Some(crate::Path::GpuDirect)
    }

    fn run(self: Arc<Self>, ops: Ops, stop: CancellationToken) -> BoxFuture<'static, Vec<Outcome>> {
        Box::pin(async move {
            let weight: usize = ops.iter().map(|op| op.local.len().max(64)).sum();
            let pool = if weight <= SMALL {
                &self.small
            } else {
                &self.bulk
            };
            let Some((turn, idle)) = stop.run_until_cancelled(pool.take()).await else {
                return vec![Err(TransportError::Stopped); ops.len()];
            };
            let (mut crew, now) = (idle.unwrap_or_default(), Instant::now());
            self.review(now);
            let outcomes = crew.run(&self, &ops, &stop, now).await;
            // One with no lane would be taken next, ahead of those that have one.
            if crew.has_a_lane() {
                turn.give_back(crew);
            }
            outcomes
        })
    }
}
