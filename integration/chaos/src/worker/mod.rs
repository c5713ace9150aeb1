//! An actor that keeps changing and revoking its own memory, and using its peers'.

mod gate;
mod mail;
mod ops;
mod owner;
mod probes;
mod shards;
mod sync;
mod visitor;

use std::{
    cell::RefCell,
    collections::{HashMap, VecDeque},
    panic::AssertUnwindSafe,
    rc::Rc,
    time::Duration,
};

use actix::prelude::*;
use actix_mesh::{BoxError, Proc, ProcId, RemoteAddr, Spawnable, remote};
use actix_mesh_integration::process::Process;
use actix_rdma::{Rdma, RdmaClient, Region, Stats};
use actix_tensor_store::Store;
use futures_util::{FutureExt, StreamExt};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{RwLock, watch},
    time::sleep,
};

pub use self::{
    gate::{Gate, Pass, Stall, StartDaemon},
    owner::Fixtures,
    probes::{Mourn, Probe, Trouble},
    shards::PutSteps,
};
use self::{
    mail::{Call, Note, Peer},
    owner::{Inspect, Owned, Visit},
};
use crate::{
    content::{bytes, fill, first_wrong},
    history::{Event, Place},
};

/// Reused memory is compared once this much has joined it.
const WATCHED_BYTES: usize = 16 << 20;

#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub seed: u64,
    /// Stretches pauses and short deadlines, for a slow machine.
    pub slowness: u32,
    /// The most reused regions that a loop holds before it compares the oldest.
    pub most_watched: usize,
}

/// What a worker's loops and handlers have in common.
struct Shared {
    proc: Proc,
    rdma: RdmaClient,
    slowness: u32,
    most_watched: usize,
    random: RefCell<fastrand::Rng>,
    events: RefCell<Vec<Event>>,
    peers: RefCell<HashMap<ProcId, Rc<Peer>>>,
    owned: Owned,
    /// Its client as a rank, from its first put on.
    store: RefCell<Option<Store>>,
    /// Each round of each loop holds this for reading.
    rounds: RwLock<()>,
    is_retired: watch::Sender<bool>,
}

pub struct Worker(Rc<Shared>);

impl Actor for Worker {
    type Context = Context<Self>;
}

impl Spawnable for Worker {
    type Args = Setup;

    async fn build(
        Setup {
            seed,
            slowness,
            most_watched,
        }: Setup,
        place: actix_mesh::Place,
    ) -> Result<Self, BoxError> {
        let (proc, rdma) = (place.proc().clone(), Rdma::of(place.proc())?);
        let shared = Rc::new(Shared {
            owned: Owned::new(&proc, &rdma, seed).await?,
            proc,
            rdma,
            slowness,
            most_watched,
            random: fastrand::Rng::with_seed(seed).into(),
            events: RefCell::default(),
            peers: RefCell::default(),
            store: RefCell::default(),
            rounds: RwLock::default(),
            is_retired: watch::Sender::new(false),
        });
        let mut reports = shared.proc.undelivered();
        shared.spawn(async move |this| {
            while let Some(report) = reports.next().await {
                this.note(Event::Reported(report.error));
            }
            Ok(())
        });
        shared.spawn(async |this| this.keep_updating(0).await);
        shared.spawn(async |this| this.keep_updating(1).await);
        shared.spawn(async |this| this.keep_revoking().await);
        shared.spawn(async |this| this.keep_publishing().await);
        Ok(Self(shared))
    }
}

/// Memory that nothing may touch any more, and the seed of what it was given to hold.
#[derive(Default)]
struct Watched(VecDeque<(Region, u64)>);

impl Shared {
    fn spawn(self: &Rc<Self>, work: impl AsyncFnOnce(&Self) -> Result<(), BoxError> + 'static) {
        let this = self.clone();
        actix::spawn(async move {
            let mut is_retired = this.is_retired.subscribe();
            let until_retired = async {
                tokio::select! {
                    biased;
                    _ = is_retired.wait_for(|is_retired| *is_retired) => Ok(()),
                    ended = work(&this) => ended,
                }
            };
            let ended = AssertUnwindSafe(until_retired).catch_unwind().await;
            if let Err(error) = ended.unwrap_or_else(|_| Err("it panicked".into())) {
                this.note(Event::Crashed(error.to_string()));
            }
        });
    }

    fn pick(&self, below: usize) -> usize {
        self.random.borrow_mut().usize(..below)
    }

    fn choose<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.pick(choices.len())]
    }

    fn seed(&self) -> u64 {
        self.random.borrow_mut().u64(..1 << 60)
    }

    fn note(&self, event: Event) {
        self.events.borrow_mut().push(event);
    }

    /// Allocated or foreign memory, at random.
    fn memory(&self, len: usize, seed: u64) -> Region {
        if self.pick(2) == 0 {
            return bytes(seed, len).to_vec().into();
        }
        let region = self.rdma.alloc(len).expect("there is memory").into();
        fill(&region, seed);
        region
    }

    async fn pause(&self, most_milliseconds: usize) {
        sleep(Duration::from_millis(self.pick(most_milliseconds + 1) as u64) * self.slowness).await;
    }

    fn short_deadline(&self) -> Duration {
        Duration::from_micros(self.choose(&[100, 1_000, 5_000])) * self.slowness.min(20)
    }

    fn compare(&self, place: Place, region: &Region, seed: u64, start: usize) {
        self.note(Event::Compared {
            place,
            len: region.len(),
            first_wrong: first_wrong(region, seed, start),
        });
    }

    /// Puts memory to another use at once, as its owner may, and later sees whether it was left alone.
    fn reuse(&self, Watched(watched): &mut Watched, place: Place, region: Region) {
        let seed = self.seed();
        fill(&region, seed);
        watched.push_back((region, seed));
        while watched
            .iter()
            .map(|(region, _)| region.len())
            .sum::<usize>()
            > WATCHED_BYTES
            || watched.len() > self.most_watched
        {
            let (oldest, seed) = watched.pop_front().expect("it is over its limit");
            self.compare(place, &oldest, seed, 0);
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub events: Vec<Event>,
    pub process: Process,
    pub stats: Stats,
    pub fixtures: Fixtures,
}

/// Names the living workers, and takes this one's events.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Report")]
pub struct Debrief(pub Vec<RemoteAddr<Worker>>);

impl Handler<Debrief> for Worker {
    type Result = MessageResult<Debrief>;

    fn handle(&mut self, Debrief(workers): Debrief, _: &mut Context<Self>) -> Self::Result {
        let (this, mut peers) = (&self.0, self.0.peers.borrow_mut());
        peers.retain(|id, _| workers.iter().any(|worker| worker.id().proc() == *id));
        for worker in workers {
            peers.entry(worker.id().proc()).or_insert_with(|| {
                let peer = Rc::new(Peer::new(worker));
                let visited = peer.clone();
                this.spawn(async move |this| this.keep_visiting(&visited).await);
                peer
            });
        }
        this.owned.keep_lanes(|visitor| peers.contains_key(visitor));
        MessageResult(Report {
            events: this.events.take(),
            process: Process::current(),
            stats: this.rdma.stats(),
            fixtures: this.owned.fixtures.clone(),
        })
    }
}

/// Answered once every call and op that the worker has under way has ended.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub struct Settle;

impl Handler<Settle> for Worker {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, _: Settle, _: &mut Context<Self>) -> Self::Result {
        let this = self.0.clone();
        Box::pin(async move { drop(this.rounds.write().await) })
    }
}

/// Drops all work in mid-step, and all memory, and tells what the library still holds. It can be asked again.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Stats, String>")]
pub struct Retire;

impl Handler<Retire> for Worker {
    type Result = Result<Stats, String>;

    fn handle(&mut self, _: Retire, _: &mut Context<Self>) -> Self::Result {
        let (was_retired, events) = (self.0.is_retired.send_replace(true), self.0.events.take());
        self.0.owned.drop_all();
        // Until now, a peer that retired first may have caused anything.
        match events
            .into_iter()
            .find(|event| was_retired && matches!(event, Event::Crashed(_)))
        {
            Some(crash) => Err(format!("dropping its work: {crash:?}")),
            None => Ok(self.0.rdma.stats()),
        }
    }
}

remote!(Worker: Note, Call, Visit, Inspect, Stall, Probe, Mourn, PutSteps, Debrief, Settle, Retire);
