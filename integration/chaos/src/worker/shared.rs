//! A worker's state, and the small steps that all its loops use.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, VecDeque},
    panic::AssertUnwindSafe,
    rc::Rc,
    time::Duration,
};

use actix::{Actor, Context};
use actix_mesh::{ActorMesh, BoxError, Proc, ProcId, RemoteAddr, Shape, ValueMesh};
use actix_rdma::{RdmaClient, Region};
use actix_tensor_store::Store;
use futures_util::FutureExt;
use tokio::{
    sync::{RwLock, watch},
    time::sleep,
};

use super::memory::Owned;
use crate::{
    content::{bytes, fill, first_wrong},
    history::{Event, Place},
};

/// Reused memory is compared once this much has joined it.
const WATCHED_BYTES: usize = 16 << 20;

/// What a worker's loops and handlers have in common.
pub(super) struct Shared {
    pub proc: Proc,
    pub rdma: RdmaClient,
    pub slowness: u32,
    pub most_watched: usize,
    pub random: RefCell<fastrand::Rng>,
    /// What it has seen since the last debriefing.
    pub events: RefCell<Vec<Event>>,
    pub peers: RefCell<HashMap<ProcId, Rc<Peer>>>,
    pub owned: Owned,
    /// Its client as a rank, from its first put on.
    pub store: RefCell<Option<Store>>,
    /// Each round of each loop holds this for reading, so that `Settle` can wait for them all.
    pub rounds: RwLock<()>,
    pub is_retired: watch::Sender<bool>,
}

pub struct Worker(pub(super) Rc<Shared>);

impl Actor for Worker {
    type Context = Context<Self>;
}

/// Another worker, or this one, as a receiver.
pub struct Peer {
    pub id: ProcId,
    pub addr: RemoteAddr<Worker>,
    /// It alone, for casts.
    pub mesh: ActorMesh<Worker>,
    pub sent: Cell<u64>,
    pub patient_sent: Cell<u64>,
}

impl Peer {
    pub fn new(addr: RemoteAddr<Worker>) -> Self {
        let mesh = Shape::new([("workers", 1)])
            .and_then(|shape| ValueMesh::new(shape, vec![addr.clone()]));
        let mesh = mesh.expect("one actor fills one rank").into();

        Self {
            id: addr.id().proc(),
            addr,
            mesh,
            sent: 0.into(),
            patient_sent: 0.into(),
        }
    }
}

/// Memory that nothing may touch any more, and the seed of what it was given to hold.
#[derive(Default)]
pub struct Watched(VecDeque<(Region, u64)>);

impl Watched {
    fn bytes(&self) -> usize {
        self.0.iter().map(|(region, _)| region.len()).sum()
    }
}

impl Shared {
    /// Runs a loop until the worker retires. An error or a panic in it is recorded.
    pub fn spawn(self: &Rc<Self>, work: impl AsyncFnOnce(&Self) -> Result<(), BoxError> + 'static) {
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

            match AssertUnwindSafe(until_retired).catch_unwind().await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => this.record(Event::Crashed(error.to_string())),
                Err(_) => this.record(Event::Crashed("it panicked".into())),
            }
        });
    }

    /// The run knows each worker by its first id. A worker takes a new one if a silenced peer comes
    /// back to it, and to all others both mean the same proc.
    pub fn id(&self) -> ProcId {
        self.proc.id().first()
    }

    /// A random number.
    pub fn pick(&self, below: usize) -> usize {
        self.random.borrow_mut().usize(..below)
    }

    pub fn choose<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.pick(choices.len())]
    }

    pub fn seed(&self) -> u64 {
        self.random.borrow_mut().u64(..1 << 60)
    }

    pub fn record(&self, event: Event) {
        self.events.borrow_mut().push(event);
    }

    /// Allocated or foreign memory, at random.
    pub fn memory(&self, len: usize, seed: u64) -> Region {
        if self.pick(2) == 0 {
            return bytes(seed, len).to_vec().into();
        }

        let region = self.rdma.alloc(len).expect("there is memory").into();
        fill(&region, seed);
        region
    }

    pub async fn pause(&self, most_milliseconds: usize) {
        let milliseconds = self.pick(most_milliseconds + 1) as u64;
        sleep(Duration::from_millis(milliseconds) * self.slowness).await;
    }

    /// A deadline that an op may well miss.
    pub fn short_deadline(&self) -> Duration {
        Duration::from_micros(self.choose(&[100, 1_000, 5_000])) * self.slowness.min(20)
    }

    /// Records whether `region` holds the bytes of `seed` from `start` on.
    pub fn compare(&self, place: Place, region: &Region, seed: u64, start: usize) {
        self.record(Event::Compared {
            place,
            len: region.len(),
            first_wrong: first_wrong(region, seed, start),
        });
    }

    /// Puts memory to another use at once, as its owner may, and later sees whether it was left
    /// alone.
    pub fn reuse(&self, watched: &mut Watched, place: Place, region: Region) {
        let seed = self.seed();
        fill(&region, seed);
        watched.0.push_back((region, seed));

        while watched.bytes() > WATCHED_BYTES || watched.0.len() > self.most_watched {
            let (oldest, seed) = watched.0.pop_front().expect("it is over its limit");
            self.compare(place, &oldest, seed, 0);
        }
    }
}
