//! A worker's own memory: what it offers, and the loops that update and revoke it.

use std::{cell::RefCell, collections::HashMap, time::Duration};

use actix::prelude::*;
use actix_mesh::{BoxError, Proc, ProcId};
use actix_rdma::{ErrorKind, Exposure, Handle, RdmaClient, Region};
use actix_tensor_store::Feed;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{Shared, Watched, Worker};
use crate::{
    content::{LARGEST, fill},
    history::{Event, Place},
};

pub const LANE: usize = 300_001;
pub const INBOX: usize = 512 << 10;
const MARGIN: usize = 5000;
/// For each of the two changing exposures: its lengths, and its longest pauses between versions, in milliseconds.
const CHANGING: [(&[usize], &[usize]); 2] = [
    (&[0, 1, 4099, 100_000, 256 << 10, 700_001], &[2, 8]),
    (&[2 << 20, 3_500_000, LARGEST], &[15, 80]),
];

/// Read-only memory. At version `v` it holds the bytes of `seed + v`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Versioned {
    pub handle: Handle,
    pub seed: u64,
    /// This one, at least, is committed.
    pub version: u64,
}

/// What lasts as long as its worker.
#[derive(Clone, Serialize, Deserialize)]
pub struct Fixtures {
    pub steady: Versioned,
    /// Anyone may write anything here.
    pub scratch: Handle,
    pub feed: Feed,
    pub seed: u64,
}

/// What is replaced as the worker goes.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Current {
    pub changing: [Option<Versioned>; 2],
    /// Writable, and soon revoked.
    pub inbox: Option<Handle>,
    /// The inbox before it.
    pub revoked: Option<Handle>,
}

/// Memory that one visitor writes. Only its middle is exposed.
struct Lane {
    whole: Region,
    seed: u64,
    exposure: Exposure<Region>,
}

pub struct Owned {
    pub fixtures: Fixtures,
    pub current: watch::Sender<Current>,
    lanes: RefCell<HashMap<ProcId, Lane>>,
    exposures: RefCell<Vec<Exposure<Region>>>,
}

impl Owned {
    pub async fn new(proc: &Proc, rdma: &RdmaClient, seed: u64) -> Result<Self, BoxError> {
        let (steady, scratch) = (
            Region::from(rdma.alloc(LARGEST)?),
            Region::from(rdma.alloc(LANE)?),
        );
        [&steady, &scratch]
            .into_iter()
            .for_each(|region| fill(region, seed));
        let (steady, scratch) = (
            rdma.expose(steady).await?,
            rdma.expose_writable(scratch).await?,
        );
        let fixtures = Fixtures {
            steady: Versioned {
                handle: steady.handle(),
                seed,
                version: 0,
            },
            scratch: scratch.handle(),
            feed: Feed::start(proc, "weights").await?,
            seed,
        };
        let exposures = vec![steady, scratch].into();
        Ok(Self {
            fixtures,
            current: Default::default(),
            lanes: RefCell::default(),
            exposures,
        })
    }

    pub fn drop_all(&self) {
        self.lanes.take();
        self.exposures.take();
    }

    pub fn keep_lanes(&self, is_alive: impl Fn(&ProcId) -> bool) {
        self.lanes
            .borrow_mut()
            .retain(|visitor, _| is_alive(visitor));
    }
}

impl Shared {
    pub(super) async fn keep_updating(&self, index: usize) -> Result<(), BoxError> {
        loop {
            let (seed, pace) = (self.seed(), self.choose(CHANGING[index].1));
            let mut exposure = self
                .rdma
                .expose(self.memory(self.choose(CHANGING[index].0), seed))
                .await?;
            for _ in 0..2 + self.pick(10) {
                let (handle, version) = (exposure.handle(), exposure.version());
                let offered = Some(Versioned {
                    handle,
                    seed,
                    version,
                });
                self.owned
                    .current
                    .send_modify(|current| current.changing[index] = offered);
                self.pause(pace).await;
                let _round = self.rounds.read().await;
                if self.pick(8) == 0 {
                    // Nobody may see an update that is dropped.
                    fill(exposure.update().await.region(), self.seed());
                    self.pause(2).await;
                }
                let next = exposure.update().await;
                fill(next.region(), seed + version + 1);
                next.commit()?;
            }
            // Nor may a read that is still under way see the memory's next use.
            if let Some(region) = self.revoke(exposure).await? {
                fill(&region, self.seed());
            }
        }
    }

    pub(super) async fn keep_revoking(&self) -> Result<(), BoxError> {
        let mut watched = Watched::default();
        loop {
            let inbox = self
                .rdma
                .expose_writable(self.memory(INBOX, self.seed()))
                .await?;
            let handle = inbox.handle();
            self.owned
                .current
                .send_modify(|current| current.inbox = Some(handle.clone()));
            self.pause(30).await;
            if let Some(region) = self.revoke(inbox).await? {
                self.reuse(&mut watched, Place::Revoked, region);
                self.owned
                    .current
                    .send_modify(|current| current.revoked = Some(handle));
            }
        }
    }

    async fn revoke(&self, exposure: Exposure<Region>) -> Result<Option<Region>, BoxError> {
        let _round = self.rounds.read().await;
        match exposure
            .revoke_within(Duration::from_millis(20) * self.slowness)
            .await
        {
            Err(error) if *error.kind() == ErrorKind::Quarantined => {
                self.note(Event::Quarantined);
                Ok(None)
            }
            revoked => Ok(Some(revoked?)),
        }
    }

    async fn lane_of(&self, visitor: ProcId) -> Handle {
        if let Some(lane) = self.owned.lanes.borrow().get(&visitor) {
            return lane.exposure.handle();
        }
        let seed = self.seed();
        let whole = self.memory(LANE + 2 * MARGIN, seed);
        let middle = whole.slice(MARGIN..MARGIN + LANE).expect("it has margins");
        let exposure = self
            .rdma
            .expose_writable(middle)
            .await
            .expect("it is writable");
        let handle = exposure.handle();
        self.owned.lanes.borrow_mut().insert(
            visitor,
            Lane {
                whole,
                seed,
                exposure,
            },
        );
        handle
    }
}

#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub fixtures: Fixtures,
    pub current: Current,
    /// Only this visitor writes here.
    pub lane: Handle,
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Offer")]
pub struct Visit(pub ProcId);

impl Handler<Visit> for Worker {
    type Result = ResponseFuture<Offer>;

    fn handle(&mut self, Visit(visitor): Visit, _: &mut Context<Self>) -> Self::Result {
        let this = self.0.clone();
        Box::pin(async move {
            let lane = this.lane_of(visitor).await;
            Offer {
                fixtures: this.owned.fixtures.clone(),
                current: this.owned.current.borrow().clone(),
                lane,
            }
        })
    }
}

/// Has the owner compare the start of a visitor's lane with what was last written there.
#[derive(Clone, Copy, Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub struct Inspect {
    pub visitor: ProcId,
    pub place: Place,
    pub len: usize,
    pub seed: u64,
}

impl Handler<Inspect> for Worker {
    type Result = ();

    fn handle(
        &mut self,
        Inspect {
            visitor,
            place,
            len,
            seed,
        }: Inspect,
        _: &mut Context<Self>,
    ) {
        let lanes = self.0.owned.lanes.borrow();
        let Some(lane) = lanes.get(&visitor) else {
            return;
        };
        let part = |start: usize, len: usize| {
            lane.whole
                .slice(start..start + len)
                .expect("it is in the lane")
        };
        self.0.compare(place, &part(MARGIN, len), seed, 0);
        for start in [0, MARGIN + LANE] {
            self.0
                .compare(Place::Margin, &part(start, MARGIN), lane.seed, start);
        }
    }
}
