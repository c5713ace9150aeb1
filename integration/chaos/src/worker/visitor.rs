//! The loop in which a worker uses one peer, which may be itself.

use std::time::{Duration, Instant};

use actix_mesh::{BoxError, SendError};
use actix_rdma::Handle;
use tokio::time::sleep;

use super::{
    Shared, Watched,
    mail::Peer,
    owner::{INBOX, Inspect, LANE, Offer, Visit},
    sync::Subscription,
};
use crate::{
    content::fill,
    history::{Event, Haste, Place, Target},
};

const LONGEST_REST: Duration = Duration::from_secs(3);

/// What a worker carries from one visit to the next.
#[derive(Default)]
struct Memory {
    last_write: Option<Inspect>,
    destinations: Watched,
    subscription: Option<Subscription>,
}

impl Shared {
    /// Ends when the peer does.
    pub(super) async fn keep_visiting(&self, peer: &Peer) -> Result<(), BoxError> {
        let mut memory = Memory::default();
        loop {
            self.pause(10).await;
            let (round, start) = (self.rounds.read().await, Instant::now());
            if let Err(error) = self.visit(peer, &mut memory).await {
                self.note(Event::Refused(*error.downcast::<SendError>()?));
                return Ok(());
            }
            drop(round);
            // A slow machine rests as long as it worked, so that faults get their share of it.
            if self.slowness > 1 {
                sleep(start.elapsed().min(LONGEST_REST)).await;
            }
        }
    }

    async fn visit(&self, peer: &Peer, memory: &mut Memory) -> Result<(), BoxError> {
        self.talk(peer).await;
        let Offer {
            fixtures,
            current,
            lane,
        } = peer.addr.send(Visit(self.proc.id())).await?;
        let [Some(small), Some(large)] = &current.changing else {
            return Ok(());
        };
        let (Some(inbox), Some(revoked)) = (&current.inbox, &current.revoked) else {
            return Ok(());
        };
        match self.pick(10) {
            0 | 1 => {
                for _ in 0..4 {
                    let local = self.read(small, Target::Changing, self.haste()).await;
                    self.reuse(&mut memory.destinations, Place::Returned, local);
                }
            }
            2 | 3 => {
                let (from, target) = self.choose(&[
                    (large, Target::Changing),
                    (large, Target::Changing),
                    (&fixtures.steady, Target::Steady),
                ]);
                let local = self.read(from, target, self.haste()).await;
                self.reuse(&mut memory.destinations, Place::Returned, local);
            }
            4 => {
                self.read_batch(
                    self.choose(&[small, small, large]),
                    &fixtures.steady,
                    revoked,
                )
                .await?
            }
            5 => self.write_lane(peer, &lane, &mut memory.last_write).await?,
            6 | 7 => {
                // A run of writes, so that the revocation often comes in the middle of one.
                let source = self.memory(INBOX, self.seed());
                for _ in 0..(24 / self.slowness).max(3) {
                    if !self
                        .write(inbox, &source, Target::Changing, Haste::Patient)
                        .await
                    {
                        break;
                    }
                }
            }
            8 => {
                let source = self.memory(1000, self.seed());
                self.write(revoked, &source, Target::Revoked, Haste::Patient)
                    .await;
                self.touch(revoked, Target::Revoked).await;
                self.write(
                    &fixtures.steady.handle,
                    &source,
                    Target::Forbidden,
                    Haste::Patient,
                )
                .await;
                if peer.id != self.proc.id() {
                    self.note(Event::Released(
                        self.rdma.release(&fixtures.steady.handle).await,
                    ));
                }
            }
            _ => {
                self.pull(peer.id, &fixtures, &mut memory.subscription)
                    .await?
            }
        }
        Ok(())
    }

    /// Writes that may fail, and then one that must win over them, now and later.
    async fn write_lane(
        &self,
        peer: &Peer,
        lane: &Handle,
        last: &mut Option<Inspect>,
    ) -> Result<(), SendError> {
        if let Some(last) = last.take() {
            peer.addr
                .send(Inspect {
                    place: Place::WrittenEarlier,
                    ..last
                })
                .await?;
        }
        for _ in 0..self.pick(6) {
            self.write(
                lane,
                &self.memory(LANE, self.seed()),
                Target::Steady,
                Haste::Hasty,
            )
            .await;
        }
        let (len, seed) = (self.choose(&[0, 1, 5000, LANE, LANE, LANE]), self.seed());
        let source = self.memory(len, seed);
        if self
            .write(lane, &source, Target::Steady, Haste::Patient)
            .await
        {
            // An engine that still read the source would now send these.
            fill(&source, self.seed());
            let inspect = Inspect {
                visitor: self.proc.id(),
                place: Place::Written,
                len,
                seed,
            };
            peer.addr.send(*last.insert(inspect)).await?;
        }
        Ok(())
    }
}
