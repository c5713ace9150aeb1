//! The owner's side: queue pairs that answer peers, and the registrations of exposures.
#![allow(unsafe_code)]

use std::{
    io,
    sync::{Arc, atomic::AtomicUsize},
};

use actix::{Actor, Handler, MessageResult, ResponseFuture};
use actix_mesh::ProcId;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{
    cache::Cache,
    pair::{Endpoint, Unconnected},
    protocol::{
        Close, Connection, Describe, Fetch, Grant, Open, PAGE_SLOTS, SLOT_BYTES, Target, Unopened,
    },
    rails::{Rail, Rails},
    registration::{Keys, Registration, Rights, explain},
    sys::{CompletionQueue, QueuePair},
    turns::Turns,
};
use crate::{
    Region,
    table::{Entry, Refusal},
    transport::Context,
};

/// Threads that deregister at once. Drivers do little of it in parallel.
const RELEASERS: usize = 2;
/// The most queue pairs that a rail keeps for requesters, unless its device has fewer than twice as many.
const RESPONDERS: usize = if cfg!(test) { 2 } else { 1 << 15 };

/// A pair, and its place among its rail's.
type Responder = (QueuePair, OwnedSemaphorePermit);

#[derive(Default)]
struct Granted {
    by_rail: Vec<(u8, Registration)>,
    /// A device failed to deregister it, so the memory can never be proven quiet.
    is_stuck: bool,
}

pub struct Owner {
    context: Context,
    rails: Arc<Rails>,
    /// It gives up locked memory when that runs out.
    cache: Arc<Cache>,
    counter: Arc<AtomicUsize>,
    /// Pairs are destroyed under this lock, so whoever finds one missing knows that it is quiet.
    responders: Mutex<FxHashMap<ProcId, FxHashMap<u64, Responder>>>,
    per_rail: Vec<PerRail>,
    granted: Mutex<FxHashMap<Target, Granted>>,
    /// Keeps peers that ask together from each registering the same memory.
    registering: Turns<(Target, u8)>,
    releasers: Semaphore,
}

struct PerRail {
    /// Responders complete nothing, but each must name a queue.
    queue: Mutex<Option<Arc<CompletionQueue>>>,
    /// An owner can't see which pairs are idle, so it refuses new ones and closes none.
    places: Arc<Semaphore>,
}

fn most_responders(rail: &Rail) -> usize {
    RESPONDERS.min(rail.attributes.max_qp as usize / 2)
}

impl PerRail {
    fn new(rail: &Rail) -> Self {
        let places = Arc::new(Semaphore::new(most_responders(rail)));
        Self {
            queue: Mutex::default(),
            places,
        }
    }
}

impl Owner {
    pub fn new(
        context: Context,
        rails: Arc<Rails>,
        cache: Arc<Cache>,
        counter: Arc<AtomicUsize>,
    ) -> Self {
        let per_rail = rails.all.iter().map(PerRail::new).collect();
        let (responders, granted, releasers) = (
            Mutex::default(),
            Mutex::default(),
            Semaphore::new(RELEASERS),
        );
        Self {
            context,
            rails,
            cache,
            counter,
            responders,
            per_rail,
            granted,
            registering: Turns::new(),
            releasers,
        }
    }

    fn open(
        self: &Arc<Self>,
        Open {
            connection,
            rail: index,
            from,
        }: Open,
    ) -> Result<Endpoint, Unopened> {
        let rail = self
            .rails
            .all
            .get(index as usize)
            .ok_or_else(|| "the owner has no such port".to_owned())?;
        let address = rail
            .address()
            .ok_or_else(|| format!("the owner's {} is down", rail.name))?;
        let place = self.per_rail[index as usize].places.clone().try_acquire_owned().map_err(|_| {
            let (name, most) = (&rail.name, most_responders(rail));
            Unopened::Full(format!(
                "the owner's {name} has its limit of {most} queue pairs; spread its readers over relays"
            ))
        })?;
        let connect = || -> io::Result<_> {
            let mut queue = self.per_rail[index as usize].queue.lock();
            let shared = queue
                .clone()
                .map_or_else(|| CompletionQueue::new(&rail.device, 1), Ok)?;
            let responder = Unconnected::responder(queue.insert(shared), address)?;
            Ok((responder.endpoint, responder.connect(&from)?))
        };
        let refused = |error| {
            format!(
                "the owner's {}",
                explain(&rail.name, "connect a queue pair", &error)
            )
        };
        let (endpoint, pair) = self.cache.with_room(connect).map_err(refused)?;
        let mut responders = self.responders.lock();
        let pairs = responders.entry(connection.requester).or_insert_with(|| {
            let (owner, ended) = (self.clone(), self.context.proc.ended(connection.requester));
            self.context.runtime.spawn(async move {
                ended.await;
                tokio::task::spawn_blocking(move || {
                    _ = owner.responders.lock().remove(&connection.requester)
                });
            });
            FxHashMap::default()
        });
        pairs.insert(connection.number, (pair, place));
        Ok(endpoint)
    }

    pub fn close(&self, connection: Connection) {
        if let Some(pairs) = self.responders.lock().get_mut(&connection.requester) {
            pairs.remove(&connection.number);
        }
    }

    fn grant(&self, target: Target, rail: Option<u8>) -> Option<Grant> {
        let (entry, region) = match target {
            Target::Exposure { slot, key } => {
                let entry = self
                    .context
                    .table
                    .find(slot, key)
                    .ok()
                    .filter(|entry| !is_revoked(entry))?;
                (Some(entry.clone()), entry.region()?)
            }
            Target::ControlPage(page) => (None, self.control_page(page)?),
        };
        let keys = match rail {
            Some(rail) => Some(self.keys(target, entry.as_deref(), &region, rail)?),
            None => None,
        };
        let writable = entry.is_some_and(|entry| entry.writable);
        Some(Grant {
            len: region.len(),
            writable,
            location: region.location(),
            near: self.rails.nearest(&region),
            keys,
        })
    }

    fn control_page(&self, page: u32) -> Option<Region> {
        let (control, len) = (
            &self.context.table.control,
            PAGE_SLOTS as usize * SLOT_BYTES,
        );
        control.slot(page.checked_mul(PAGE_SLOTS)?)?;
        self.context.table.keep_control_pages();
        let start = control.0.start().wrapping_add(page as usize * len);
        // SAFETY: the table is a whole number of pages, and this one has a slot. The region keeps the mapping, is
        // read-only, and is read only by NICs; the only references to the words are to atomics.
        Some(unsafe { Region::from_raw(start, len, false, control.clone()) })
    }

    /// Registers on first use, which blocks. `None` if the exposure is revoked meanwhile.
    fn keys(
        &self,
        target: Target,
        entry: Option<&Entry>,
        region: &Region,
        index: u8,
    ) -> Option<Result<Keys, String>> {
        let rail = self.rails.all.get(index as usize)?;
        let _turn = self
            .context
            .runtime
            .block_on(self.registering.take((target, index)));
        if let Some(granted) = self.granted.lock().get(&target)
            && let Some((_, known)) = granted.by_rail.iter().find(|(rail, _)| *rail == index)
        {
            return Some(Ok(known.keys.clone()));
        }
        let rights = if entry.is_some_and(|entry| entry.writable) {
            Rights::ReadWrite
        } else {
            Rights::Read
        };
        let registration = match self.cache.with_room(|| rail.register(region, rights)) {
            Ok(made) if entry.is_some() => made.counted(&self.counter),
            Ok(made) => made,
            Err(error) => {
                return Some(Err(format!(
                    "the owner's {}",
                    explain(&rail.name, "register the memory", &error)
                )));
            }
        };
        // Revocation looks in `granted` after it has marked the entry, so one of the two sees the other.
        let mut granted = self.granted.lock();
        if entry.is_some_and(is_revoked) {
            return None;
        }
        let keys = registration.keys.clone();
        granted
            .entry(target)
            .or_default()
            .by_rail
            .push((index, registration));
        Some(Ok(keys))
    }

    /// Whether peers may still reach a revoked exposure. Readers of a read-only one see the revocation in its slot.
    /// Nobody looks at a writable one's slot, so for its revocation to be immediate it is deregistered here.
    pub fn holds(&self, entry: &Entry) -> bool {
        let target = target_of(entry);
        if entry.writable {
            !self.deregister(target)
        } else {
            self.granted.lock().contains_key(&target)
        }
    }

    pub async fn release(self: Arc<Self>, entry: &Entry) {
        let target = target_of(entry);
        if self.granted.lock().contains_key(&target) {
            let (_turn, owner) = (self.releasers.acquire().await, self.clone());
            if let Ok(true) = tokio::task::spawn_blocking(move || owner.deregister(target)).await {
                return;
            }
            drop(_turn);
            std::future::pending().await
        }
    }

    /// True once no NIC reaches the target.
    fn deregister(&self, target: Target) -> bool {
        let Some(mut granted) = self.granted.lock().remove(&target) else {
            return true;
        };
        for (_, mut registration) in granted.by_rail.drain(..) {
            if let Err(error) = registration.close() {
                tracing::error!(%error, "a device failed to deregister memory, which is now quarantined for good");
                granted.is_stuck = true;
            }
        }
        let is_quiet = !granted.is_stuck;
        self.granted
            .lock()
            .extend(granted.is_stuck.then_some((target, granted)));
        is_quiet
    }
}

fn target_of(entry: &Entry) -> Target {
    Target::Exposure {
        slot: entry.index,
        key: entry.key,
    }
}

fn is_revoked(entry: &Entry) -> bool {
    entry.version() == Err(Refusal::Revoked)
}

/// Answers requesters, on a thread of its own.
pub struct Service(pub Arc<Owner>);

impl Actor for Service {
    type Context = actix::Context<Self>;
}

impl Handler<Describe> for Service {
    type Result = MessageResult<Describe>;

    fn handle(&mut self, _: Describe, _: &mut Self::Context) -> Self::Result {
        MessageResult(self.0.rails.addresses())
    }
}

impl Handler<Open> for Service {
    type Result = Result<Endpoint, Unopened>;

    fn handle(&mut self, open: Open, _: &mut Self::Context) -> Self::Result {
        self.0.open(open)
    }
}

impl Handler<Close> for Service {
    type Result = ();

    fn handle(&mut self, Close(connection): Close, _: &mut Self::Context) {
        self.0.close(connection);
    }
}

impl Handler<Fetch> for Service {
    type Result = ResponseFuture<Vec<Option<Grant>>>;

    /// Pinning takes a good part of a second for each gigabyte, so it is done elsewhere.
    fn handle(&mut self, Fetch(wants): Fetch, _: &mut Self::Context) -> Self::Result {
        let owner = self.0.clone();
        let grant_all = move || {
            wants
                .into_iter()
                .map(|(target, rail)| owner.grant(target, rail))
                .collect()
        };
        let granting = self.0.context.runtime.spawn_blocking(grant_all);
        Box::pin(async { granting.await.unwrap_or_default() })
    }
}

actix_mesh::remote!(Service: Describe, Open, Close, Fetch);

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use actix_mesh::Proc;

    use super::RESPONDERS;
    use crate::{Rdma, Region, Transport};

    /// It has the first `ports` active ports.
    async fn proc_with(ports: usize) -> Proc {
        let devices = crate::devices()
            .into_iter()
            .filter(|port| port.active)
            .take(ports)
            .map(|port| port.to_string());
        let rdma = Rdma::default()
            .transports([Transport::Verbs])
            .devices(devices);
        Proc::builder()
            .secret("the same for all")
            .plugin(rdma)
            .start()
            .await
            .unwrap()
    }

    async fn proc() -> Proc {
        proc_with(1).await
    }

    #[actix::test]
    #[ignore = "needs the Soft-RoCE guest"]
    async fn a_full_port_leaves_its_work_to_another() {
        let (owner, bytes) = (
            proc_with(2).await,
            fastrand::u128(..).to_ne_bytes().repeat(64 << 10),
        );
        let exposure = Rdma::of(&owner)
            .unwrap()
            .expose(Region::from(bytes.clone()))
            .await
            .unwrap();
        let mut readers = Vec::new();
        for ports in [1; RESPONDERS].into_iter().chain([2]) {
            readers.push(proc_with(ports).await);
            let rdma = Rdma::of(readers.last().unwrap()).unwrap();
            let local = rdma
                .read(&exposure.handle(), Region::from(vec![0; bytes.len()]))
                .await
                .unwrap();
            assert!(local.to_vec().unwrap() == bytes);
        }
    }

    #[actix::test]
    #[ignore = "needs an RDMA device"]
    async fn a_reader_beyond_the_limit_is_refused_until_another_ends() {
        let (owner, bytes) = (proc().await, fastrand::u128(..).to_ne_bytes().to_vec());
        let exposure = Rdma::of(&owner)
            .unwrap()
            .expose(Region::from(bytes.clone()))
            .await
            .unwrap();
        let read = async |reader: &Proc| {
            let (rdma, local) = (
                Rdma::of(reader).unwrap(),
                Region::from(vec![0; bytes.len()]),
            );
            let local = rdma
                .read(&exposure.handle(), local)
                .await
                .map_err(|failed| failed.error.to_string())?;
            assert_eq!(local.to_vec().unwrap(), bytes);
            Ok::<_, String>(())
        };
        let mut readers = Vec::new();
        for _ in 0..RESPONDERS {
            readers.push(proc().await);
            read(readers.last().unwrap()).await.unwrap();
        }
        let late = proc().await;
        let error = read(&late).await.unwrap_err();
        assert!(error.contains("limit of 2 queue pairs"), "{error}");
        // A large read needs a pair of its own, and its refusal must not cost the reader the one that it has.
        let rdma = Rdma::of(&readers[0]).unwrap();
        let large = Rdma::of(&owner)
            .unwrap()
            .expose(Region::from(bytes.repeat(8192)))
            .await
            .unwrap();
        let refused = rdma
            .read(&large.handle(), Region::from(vec![0; large.handle().len()]))
            .await
            .unwrap_err()
            .error;
        assert!(
            refused.to_string().contains("limit of 2 queue pairs"),
            "{refused}"
        );
        read(&readers[0]).await.unwrap();

        readers[1].stop().await;
        let start = Instant::now();
        while let Err(error) = read(&late).await {
            assert!(start.elapsed() < Duration::from_secs(120), "{error}");
        }
    }
}
