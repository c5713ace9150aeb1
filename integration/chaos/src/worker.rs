//! An actor that keeps changing and revoking its own memory, and using its peers'.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, VecDeque},
    rc::Rc,
    time::Duration,
};

use actix::prelude::*;
use actix_mesh::{BoxError, Fault, Place, Proc, ProcId, RemoteAddr, SendError, Spawnable, remote};
use actix_mesh_integration::{
    data::{Kind, checksum, fill, random},
    process::Process,
};
use actix_rdma::{Exposure, Handle, Rdma, RdmaClient, Region, Stats};
use actix_tensor_store::{Dtype, Feed, Publisher, StateDict, Subscriber, Tensor};
use futures_util::future::try_join4;
use serde::{Deserialize, Serialize};
use tokio::{task::JoinHandle, time::sleep};

use crate::history::Event;

const WEIGHTS: usize = 256 << 10;
const LANE: usize = 128 << 10;
const LANES: usize = 4;
const TENSOR: usize = 16 << 10;
const TENSORS: usize = 4;
/// Revoked or abandoned memory is watched until this many more have joined it.
const WATCHED: usize = 24;

struct Shared {
    proc: Proc,
    rdma: RdmaClient,
    random: RefCell<fastrand::Rng>,
    peers: RefCell<Vec<RemoteAddr<Worker>>>,
    events: RefCell<Vec<Event>>,
    is_finishing: Cell<bool>,
    /// The current read-only memory, and its seed.
    weights: RefCell<Option<(Handle, u64)>>,
    /// The current writable memory, and who has each of its lanes.
    inbox: RefCell<Option<(Handle, Region, Vec<ProcId>)>>,
    feed: (Feed, u64),
}

pub struct Worker(Rc<Shared>, Option<JoinHandle<Result<(), BoxError>>>);

impl Actor for Worker {
    type Context = Context<Self>;
}

fn model(rdma: &RdmaClient) -> Result<StateDict, BoxError> {
    (0..TENSORS).map(|index| Ok((index.to_string(), Tensor::alloc(rdma, Dtype::U8, &[TENSOR])?))).collect()
}

fn fill_model(model: &StateDict, seed: u64) -> Result<(), BoxError> {
    let bytes = random(TENSORS * TENSOR, seed);
    for (tensor, bytes) in model.values().zip(bytes.chunks(TENSOR)) {
        tensor.modify(|old| old.copy_from_slice(bytes))?;
    }
    Ok(())
}

impl Spawnable for Worker {
    type Args = u64;

    async fn build(seed: u64, place: Place) -> Result<Self, BoxError> {
        let (proc, rdma) = (place.proc().clone(), Rdma::of(place.proc())?);
        let (feed, model) = (Feed::start(&proc, "weights").await?, model(&rdma)?);
        fill_model(&model, seed)?;
        let publisher = Publisher::builder(&feed).start(&proc, &model).await?;
        let shared = Rc::new(Shared {
            proc,
            rdma,
            random: fastrand::Rng::with_seed(seed).into(),
            peers: RefCell::default(),
            events: RefCell::default(),
            is_finishing: false.into(),
            weights: RefCell::default(),
            inbox: RefCell::default(),
            feed: (feed, seed),
        });
        let this = shared.clone();
        let work = async move {
            try_join4(this.update(), this.revoke(), this.publish(publisher, model), this.use_peers()).await
        };
        Ok(Self(shared, Some(actix::spawn(async { work.await.map(drop) }))))
    }
}

/// What one worker remembers of another.
#[derive(Default)]
struct Acquaintance {
    next_number: u64,
    last_write: Option<(Handle, u32)>,
    subscription: Option<(Subscriber, StateDict)>,
}

impl Shared {
    fn pick(&self, below: u64) -> u64 {
        self.random.borrow_mut().u64(..below)
    }

    fn note(&self, event: Event) {
        self.events.borrow_mut().push(event);
    }

    fn memory(&self, len: usize, seed: u64) -> Region {
        [Kind::Allocated, Kind::Foreign][self.pick(2) as usize].make(&self.rdma, len, seed)
    }

    /// Waits up to `milliseconds`. False once it is time to finish.
    async fn pause(&self, milliseconds: u64) -> bool {
        sleep(Duration::from_millis(self.pick(milliseconds + 1))).await;
        !self.is_finishing.get()
    }

    fn watch(&self, watched: &mut VecDeque<(Region, u32)>, region: Region, event: fn(u32, u32) -> Event) {
        watched.push_back((region.clone(), checksum(&region)));
        if let Some((oldest, then)) = (watched.len() > WATCHED).then(|| watched.pop_front()).flatten() {
            self.note(event(then, checksum(&oldest)));
        }
    }

    async fn update(&self) -> Result<(), BoxError> {
        while !self.is_finishing.get() {
            let seed = self.pick(1 << 60);
            let mut weights = self.rdma.expose(self.memory(WEIGHTS, seed)).await?;
            self.weights.replace(Some((weights.handle(), seed)));
            while weights.version() < 50 && self.pause(3).await {
                let next_seed = seed + weights.version() + 1;
                let next = weights.update().await;
                fill(next.region(), next_seed);
                next.commit()?;
            }
        }
        Ok(())
    }

    async fn revoke(&self) -> Result<(), BoxError> {
        let mut watched = VecDeque::new();
        while !self.is_finishing.get() {
            let inbox: Exposure<Region> = self.rdma.expose_writable(self.memory(LANES * LANE, 0)).await?;
            self.inbox.replace(Some((inbox.handle(), inbox.region().clone(), Vec::new())));
            self.pause(60).await;
            if let Ok(region) = inbox.revoke_within(Duration::from_millis(20)).await {
                self.watch(&mut watched, region, |then, later| Event::Revoked { then, later });
            }
        }
        Ok(())
    }

    async fn publish(&self, publisher: Publisher, model: StateDict) -> Result<(), BoxError> {
        let mut version = 0;
        while self.pause(20).await {
            let update = publisher.update()?;
            fill_model(&model, self.feed.1 + version + 1)?;
            version = update.commit().await?;
        }
        Ok(())
    }

    async fn use_peers(&self) -> Result<(), BoxError> {
        let (mut known, mut abandoned) = (HashMap::<ProcId, Acquaintance>::new(), VecDeque::new());
        while self.pause(1).await {
            let peers = self.peers.borrow().clone();
            known.retain(|id, _| peers.iter().any(|peer| peer.id().proc() == *id));
            let Some(peer) = peers.get(self.pick(peers.len().max(1) as u64) as usize) else { continue };
            let acquaintance = known.entry(peer.id().proc()).or_default();
            match self.visit(peer, acquaintance, &mut abandoned).await {
                Err(error) if matches!(error.fault(), Fault::Ended(_)) => self.note(Event::Gone(peer.id().proc())),
                other => other?,
            }
        }
        Ok(())
    }

    async fn visit(
        &self,
        peer: &RemoteAddr<Worker>,
        known: &mut Acquaintance,
        abandoned: &mut VecDeque<(Region, u32)>,
    ) -> Result<(), SendError> {
        let mut numbered = || {
            known.next_number += 1;
            Numbered(self.proc.id(), known.next_number - 1)
        };
        (0..self.pick(20)).for_each(|_| peer.do_send(Note(numbered())));
        let Some(offer) = peer.send(Visit(numbered())).await? else { return Ok(()) };
        let limit = || Duration::from_micros([300, 5_000, 60_000_000][self.pick(3) as usize]);

        if let Some((lane, sent)) = known.last_write.take() {
            peer.send(Inspect(lane)).await?.into_iter().for_each(|found| self.note(Event::Wrote { sent, found }));
        }
        let (weights, seed) = offer.weights;
        for _ in 0..4 {
            match self.rdma.read(&weights, self.memory(WEIGHTS, 0)).timeout(limit()).start().await {
                Ok((local, done)) => {
                    let (version, transport) = (done.version().unwrap_or(u64::MAX), done.transport());
                    self.note(Event::Read { seed, version, len: WEIGHTS, checksum: checksum(&local), transport });
                }
                Err(failed) => {
                    self.watch(abandoned, failed.memory, |then, later| Event::Abandoned { then, later });
                    self.note(Event::Failed(failed.error));
                }
            }
        }
        if let Some(lane) = offer.lane {
            let sources = [(); 3].map(|()| self.memory(LANE, self.pick(1 << 60)));
            for source in sources.iter().cycle().take(12) {
                let written = self.rdma.write(&lane, source.clone()).timeout(limit()).await;
                known.last_write = written
                    .map_err(|failed| self.note(Event::Failed(failed.error)))
                    .ok()
                    .map(|_| (lane.clone(), checksum(source)));
            }
        }
        // A pull that fails is only a pull that a fault met. One that succeeds must be whole.
        let _ = self.pull(known, offer.feed).await;
        Ok(())
    }

    async fn pull(&self, known: &mut Acquaintance, (feed, seed): (Feed, u64)) -> Result<(), BoxError> {
        let (subscriber, model) = match &mut known.subscription {
            Some(subscription) => subscription,
            unset => {
                let model = model(&self.rdma)?;
                unset.insert((Subscriber::builder(&feed).start(&self.proc, &model).await?, model))
            }
        };
        let version = subscriber.pull().timeout(Duration::from_millis(200)).await?.version();
        let bytes = model.values().map(Tensor::to_vec).collect::<Result<Vec<_>, _>>()?.concat();
        self.note(Event::Pulled { seed, version, len: bytes.len(), checksum: crc32fast::hash(&bytes) });
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
struct Numbered(ProcId, u64);

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
struct Note(Numbered);

impl Handler<Note> for Worker {
    type Result = ();

    fn handle(&mut self, Note(Numbered(from, number)): Note, _: &mut Context<Self>) {
        self.0.note(Event::Handled { from, number });
    }
}

#[derive(Serialize, Deserialize)]
struct Offer {
    weights: (Handle, u64),
    lane: Option<Handle>,
    feed: (Feed, u64),
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Option<Offer>")]
struct Visit(Numbered);

impl Handler<Visit> for Worker {
    type Result = Option<Offer>;

    fn handle(&mut self, Visit(numbered): Visit, ctx: &mut Context<Self>) -> Option<Offer> {
        let visitor = numbered.0;
        self.handle(Note(numbered), ctx);
        let mut inbox = self.0.inbox.borrow_mut();
        let (handle, _, writers) = inbox.as_mut()?;
        if !writers.contains(&visitor) {
            writers.push(visitor);
        }
        let start = writers.iter().position(|writer| *writer == visitor)? * LANE;
        Some(Offer {
            weights: self.0.weights.borrow().clone()?,
            lane: handle.slice(start..start + LANE).ok(),
            feed: self.0.feed.clone(),
        })
    }
}

/// Gives a lane's checksum, unless its inbox has been replaced.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Option<u32>")]
struct Inspect(Handle);

impl Handler<Inspect> for Worker {
    type Result = Option<u32>;

    fn handle(&mut self, Inspect(lane): Inspect, _: &mut Context<Self>) -> Option<u32> {
        let inbox = self.0.inbox.borrow();
        let (handle, region, _) = inbox.as_ref()?;
        let range = (0..LANES)
            .map(|index| index * LANE..(index + 1) * LANE)
            .find(|range| handle.slice(range.clone()).as_ref() == Ok(&lane))?;
        region.slice(range).ok().as_ref().map(checksum)
    }
}

/// Names the worker's peers, and takes its events.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "(Vec<Event>, Process, Stats)")]
pub struct Debrief(pub Vec<RemoteAddr<Worker>>);

impl Handler<Debrief> for Worker {
    type Result = MessageResult<Debrief>;

    fn handle(&mut self, Debrief(peers): Debrief, _: &mut Context<Self>) -> Self::Result {
        self.0.peers.replace(peers);
        MessageResult((self.0.events.take(), Process::current(), self.0.rdma.stats()))
    }
}

/// Answered once every call and op of the worker has ended.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<(), String>")]
pub struct Finish;

impl Handler<Finish> for Worker {
    type Result = ResponseFuture<Result<(), String>>;

    fn handle(&mut self, _: Finish, _: &mut Context<Self>) -> Self::Result {
        self.0.is_finishing.set(true);
        let work = self.1.take();
        Box::pin(async {
            let Some(work) = work else { return Ok(()) };
            work.await.map_err(|error| error.to_string())?.map_err(|error| error.to_string())
        })
    }
}

remote!(Worker: Note, Visit, Inspect, Debrief, Finish);
