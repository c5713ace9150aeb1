//! A worker as an owner: the loops that update and revoke its memory, and what it offers visitors.

use std::time::Duration;

use actix::prelude::*;
use actix_mesh::{BoxError, ProcId};
use actix_rdma::{ErrorKind, Exposure, Handle, Region};
use serde::{Deserialize, Serialize};

use super::{
    memory::{Current, Fixtures, INBOX, MARGIN, PRIVATE_AREA, PrivateArea, Versioned},
    shared::{Shared, Watched, Worker},
};
use crate::{
    content::{LARGEST, fill},
    history::{Event, Place},
};

/// How one of the changing exposures behaves. Each time, one of each list is chosen.
struct Changing {
    lens: &'static [usize],
    /// The longest pause between two versions, in milliseconds.
    pauses: &'static [usize],
}

/// A small one that changes quickly, and a large one.
const CHANGING: [Changing; 2] = [
    Changing {
        lens: &[0, 1, 4099, 100_000, 256 << 10, 700_001],
        pauses: &[2, 8],
    },
    Changing {
        lens: &[2 << 20, 3_500_000, LARGEST],
        pauses: &[15, 80],
    },
];

impl Shared {
    /// Exposes memory, commits a few versions of it and revokes it, again and again.
    pub(super) async fn keep_updating(&self, index: usize) -> Result<(), BoxError> {
        let Changing { lens, pauses } = CHANGING[index];
        let current = &self.owned.current;

        loop {
            let seed = self.seed();
            let longest_pause = self.choose(pauses);
            let memory = self.memory(self.choose(lens), seed);
            let mut exposure = self.rdma.expose(memory).await?;

            for _ in 0..2 + self.pick(10) {
                let version = exposure.version();
                let offered = Versioned {
                    handle: exposure.handle(),
                    seed,
                    version,
                };
                current.send_modify(|current| current.changing[index] = Some(offered));
                self.pause(longest_pause).await;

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

    /// Offers writable memory for a moment, revokes it and reuses it at once, again and again.
    pub(super) async fn keep_revoking(&self) -> Result<(), BoxError> {
        let current = &self.owned.current;
        let mut watched = Watched::default();

        loop {
            let memory = self.memory(INBOX, self.seed());
            let inbox = self.rdma.expose_writable(memory).await?;
            let handle = inbox.handle();
            current.send_modify(|current| current.inbox = Some(handle.clone()));
            self.pause(30).await;

            if let Some(region) = self.revoke(inbox).await? {
                self.reuse(&mut watched, Place::Revoked, region);
                current.send_modify(|current| current.revoked = Some(handle));
            }
        }
    }

    /// Gives the memory back, unless it was quarantined.
    async fn revoke(&self, exposure: Exposure<Region>) -> Result<Option<Region>, BoxError> {
        let _round = self.rounds.read().await;
        let limit = Duration::from_millis(20) * self.slowness;

        match exposure.revoke_within(limit).await {
            Err(error) if *error.kind() == ErrorKind::Quarantined => {
                self.record(Event::Quarantined);
                Ok(None)
            }
            revoked => Ok(Some(revoked?)),
        }
    }

    /// A visitor's private area, which its first visit makes.
    async fn area_of(&self, visitor: ProcId) -> Handle {
        if let Some(area) = self.owned.areas.borrow().get(&visitor) {
            return area.exposure.handle();
        }

        let seed = self.seed();
        let whole = self.memory(PRIVATE_AREA + 2 * MARGIN, seed);
        let middle = whole
            .slice(MARGIN..MARGIN + PRIVATE_AREA)
            .expect("it has margins");
        let exposure = self
            .rdma
            .expose_writable(middle)
            .await
            .expect("it is writable");

        let handle = exposure.handle();
        let area = PrivateArea {
            whole,
            seed,
            exposure,
        };
        self.owned.areas.borrow_mut().insert(visitor, area);
        handle
    }
}

/// The handles that a visitor may use.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub fixtures: Fixtures,
    pub current: Current,
    /// Only this visitor writes here.
    pub area: Handle,
}

/// Asks for an [`Offer`] to the visitor on this proc.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Offer")]
pub struct Visit(pub ProcId);

impl Handler<Visit> for Worker {
    type Result = ResponseFuture<Offer>;

    fn handle(&mut self, Visit(visitor): Visit, _: &mut Context<Self>) -> Self::Result {
        let this = self.0.clone();
        Box::pin(async move {
            let area = this.area_of(visitor).await;
            Offer {
                fixtures: this.owned.fixtures.clone(),
                current: this.owned.current.borrow().clone(),
                area,
            }
        })
    }
}

/// Has the owner compare the start of a visitor's private area with what was last written there.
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

    fn handle(&mut self, inspect: Inspect, _: &mut Context<Self>) {
        let areas = self.0.owned.areas.borrow();
        let Some(area) = areas.get(&inspect.visitor) else {
            return;
        };
        let part = |start: usize, len: usize| {
            area.whole
                .slice(start..start + len)
                .expect("it is in the area")
        };

        let written = part(MARGIN, inspect.len);
        self.0.compare(inspect.place, &written, inspect.seed, 0);

        for start in [0, MARGIN + PRIVATE_AREA] {
            self.0
                .compare(Place::Margin, &part(start, MARGIN), area.seed, start);
        }
    }
}
