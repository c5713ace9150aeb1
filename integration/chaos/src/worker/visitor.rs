//! The loop in which a worker uses one peer, which may be itself.

use std::time::{Duration, Instant};

use actix_mesh::{BoxError, SendError};
use actix_rdma::Handle;
use tokio::time::sleep;

use super::{
    memory::{INBOX, PRIVATE_AREA, Versioned},
    owner::{Inspect, Offer, Visit},
    shared::{Peer, Shared, Watched},
    sync::Subscription,
};
use crate::{
    content::fill,
    history::{Event, Haste, Place, Target},
};

const LONGEST_REST: Duration = Duration::from_secs(3);

/// What a worker carries from one visit to the next.
#[derive(Default)]
struct Visits {
    /// The last write to the area, which is to be inspected once more.
    last_write: Option<Inspect>,
    /// Those of reads that have ended.
    destinations: Watched,
    subscription: Option<Subscription>,
}

impl Shared {
    /// Ends when the peer does.
    pub(super) async fn keep_visiting(&self, peer: &Peer) -> Result<(), BoxError> {
        let mut visits = Visits::default();
        loop {
            self.pause(10).await;

            let round = self.rounds.read().await;
            let start = Instant::now();
            if let Err(error) = self.visit(peer, &mut visits).await {
                self.record(Event::Refused(*error.downcast::<SendError>()?));
                return Ok(());
            }
            drop(round);

            // A slow machine rests as long as it worked, so that faults get their share of it.
            if self.slowness > 1 {
                sleep(start.elapsed().min(LONGEST_REST)).await;
            }
        }
    }

    /// Sends some messages, and then does one kind of work on the peer's memory.
    async fn visit(&self, peer: &Peer, visits: &mut Visits) -> Result<(), BoxError> {
        self.talk(peer).await;

        let Offer {
            fixtures,
            current,
            area,
        } = peer.addr.send(Visit(self.id())).await?;

        // A new worker's loops may not have made all of these yet.
        let [Some(small), Some(large)] = &current.changing else {
            return Ok(());
        };
        let (Some(inbox), Some(revoked)) = (&current.inbox, &current.revoked) else {
            return Ok(());
        };
        let steady = &fixtures.steady;

        match self.pick(10) {
            0 | 1 => {
                for _ in 0..4 {
                    self.read_and_reuse(small, Target::Changing, visits).await;
                }
            }
            2 | 3 => match self.pick(3) {
                0 | 1 => self.read_and_reuse(large, Target::Changing, visits).await,
                _ => self.read_and_reuse(steady, Target::Steady, visits).await,
            },
            4 => {
                let changing = self.choose(&[small, small, large]);
                self.read_batch(changing, steady, revoked).await?;
            }
            5 => self.write_area(peer, &area, &mut visits.last_write).await?,
            6 | 7 => self.write_until_revoked(inbox).await,
            8 => self.try_forbidden_ops(peer, &steady.handle, revoked).await,
            _ => {
                self.pull(peer.id, &fixtures, &mut visits.subscription)
                    .await?
            }
        }
        Ok(())
    }

    async fn read_and_reuse(&self, from: &Versioned, target: Target, visits: &mut Visits) {
        let local = self.read(from, target, self.haste()).await;
        self.reuse(&mut visits.destinations, Place::Returned, local);
    }

    /// A run of writes, so that the revocation often comes in the middle of one.
    async fn write_until_revoked(&self, inbox: &Handle) {
        let source = self.memory(INBOX, self.seed());

        for _ in 0..(24 / self.slowness).max(3) {
            let write = self.write(inbox, &source, Target::Changing, Haste::Patient);
            if !write.await {
                break;
            }
        }
    }

    /// Each of these must be refused.
    async fn try_forbidden_ops(&self, peer: &Peer, read_only: &Handle, revoked: &Handle) {
        let source = self.memory(1000, self.seed());

        self.write(revoked, &source, Target::Revoked, Haste::Patient)
            .await;
        self.touch(revoked, Target::Revoked).await;
        self.write(read_only, &source, Target::Forbidden, Haste::Patient)
            .await;

        if peer.id != self.id() {
            let outcome = self.rdma.release(read_only).await;
            self.record(Event::Released(outcome));
        }
    }

    /// Writes that may fail, and then one that must win over them, now and later.
    async fn write_area(
        &self,
        peer: &Peer,
        area: &Handle,
        last: &mut Option<Inspect>,
    ) -> Result<(), SendError> {
        if let Some(last) = last.take() {
            let place = Place::WrittenEarlier;
            peer.addr.send(Inspect { place, ..last }).await?;
        }

        for _ in 0..self.pick(6) {
            let source = self.memory(PRIVATE_AREA, self.seed());
            self.write(area, &source, Target::Steady, Haste::Hasty)
                .await;
        }

        let len = self.choose(&[0, 1, 5000, PRIVATE_AREA, PRIVATE_AREA, PRIVATE_AREA]);
        let seed = self.seed();
        let source = self.memory(len, seed);
        let write = self.write(area, &source, Target::Steady, Haste::Patient);
        if !write.await {
            return Ok(());
        }

        // An engine that still read the source would now send these.
        fill(&source, self.seed());

        let inspect = Inspect {
            visitor: self.id(),
            place: Place::Written,
            len,
            seed,
        };
        *last = Some(inspect);
        peer.addr.send(inspect).await
    }
}
