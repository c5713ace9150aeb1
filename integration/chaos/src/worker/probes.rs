//! What a worker must be able to do while a peer is in trouble, and once it is gone.
//!
//! A fault is held until these have answered. So a broken promise shows as a hang, and a slow
//! machine only as a wait.

use std::{rc::Rc, time::Instant};

use actix::prelude::*;
use actix_mesh::ProcId;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{
    mail::Note,
    memory::{Fixtures, PRIVATE_AREA, Versioned},
    shared::{Peer, Shared, Worker},
};
use crate::history::{Event, Haste, LOAD, TICK, Target};

/// What a fault that is not fatal does to its victim.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Condition {
    /// Its proc is suspended or cut off.
    Unreachable,
    /// Its worker's thread is blocked.
    Stalled,
}

/// Answered once the worker has done all that a peer in this condition must not keep it from.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub struct Probe {
    pub condition: Condition,
    pub theirs: Fixtures,
}

impl Handler<Probe> for Worker {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, probe: Probe, _: &mut Context<Self>) -> Self::Result {
        let this = self.0.clone();
        let peer = this.owner_of(&probe.theirs);

        Box::pin(async move { this.probe(&peer, probe).await })
    }
}

impl Shared {
    fn owner_of(&self, fixtures: &Fixtures) -> Rc<Peer> {
        self.peers.borrow()[&fixtures.steady.handle.owner()].clone()
    }

    async fn probe(&self, peer: &Peer, Probe { condition, theirs }: Probe) {
        let (stamp, call) = self.call(peer, Haste::Hasty);
        self.answered(peer, stamp, call.await);

        // A transfer needs nothing of its owner's actor, so with a stalled one it must succeed.
        let haste = match condition {
            Condition::Unreachable => Haste::Hasty,
            Condition::Stalled => Haste::Patient,
        };

        let handle = theirs.steady.handle.slice(..1 << 20).expect("it is longer");
        let start = Versioned {
            handle,
            ..theirs.steady
        };
        self.read(&start, Target::Steady, haste).await;

        let source = self.memory(PRIVATE_AREA, self.seed());
        self.write(&theirs.scratch, &source, Target::Steady, haste)
            .await;
        drop(source);

        match condition {
            Condition::Unreachable => self.see_updates().await,
            Condition::Stalled => self.flood(peer).await,
        }
    }

    /// Waits until a changing exposure has moved on, whatever its readers were doing.
    async fn see_updates(&self) {
        let mut current = self.owned.current.subscribe();
        let before = current.borrow().changing[0].clone();
        let _ = current.wait_for(|now| now.changing[0] != before).await;
    }

    /// Posts until there is no room, or far more than the limit.
    async fn flood(&self, peer: &Peer) {
        let load = std::iter::repeat_with(fastrand::alphanumeric)
            .take(1024)
            .collect::<String>()
            .repeat(LOAD / 1024);

        let mut admitted = 0;
        while admitted < 32 * LOAD {
            let stamp = self.stamp(peer, Haste::Hasty);
            let post = peer.addr.post(Note(stamp, load.clone()));

            if let Err(error) = post.timeout(self.short_deadline()).await {
                self.answered(peer, stamp, Err(error));
                break;
            }
            admitted += LOAD;
        }

        self.record(Event::Flooded { admitted });
    }

    /// Records how long it took to hear that `peer` is gone, and how a call to it then ends.
    async fn await_verdict(&self, peer: &Peer, was_silent: bool) {
        let start = Instant::now();
        let ticks = self.ticks_until_gone(peer.id).await;
        let waited = start.elapsed();

        let (_, call) = self.call(peer, Haste::Patient);
        let later_call = call.await;

        self.record(Event::Verdict {
            peer: peer.id,
            was_silent,
            waited,
            ticks,
            later_call,
        });
    }

    /// Sends a one-way message to a peer that is gone, and waits to be told that it was lost.
    async fn await_report_of_lost_message(&self, peer: &Peer) {
        let mut reports = self.proc.undelivered();
        let stamp = self.stamp(peer, Haste::Patient);
        peer.addr.do_send(Note(stamp, String::new()));

        while let Some(report) = reports.next().await {
            if report.error.actor() == peer.addr.id() {
                break;
            }
        }
    }

    async fn ticks_until_gone(&self, peer: ProcId) -> u32 {
        let mut gone = Box::pin(self.proc.ended(peer));
        let mut ticks = 0;

        while timeout(TICK, &mut gone).await.is_err() {
            ticks += 1;
        }
        ticks
    }
}

/// Sent once a peer's process has ended, or has been suspended until its verdict.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub struct ConfirmGone {
    pub theirs: Fixtures,
    pub was_silent: bool,
}

impl Handler<ConfirmGone> for Worker {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, order: ConfirmGone, _: &mut Context<Self>) -> Self::Result {
        let this = self.0.clone();
        let peer = this.owner_of(&order.theirs);

        Box::pin(async move {
            this.await_verdict(&peer, order.was_silent).await;
            this.await_report_of_lost_message(&peer).await;

            // The engine hears the verdict a moment after this task, and mapped memory can be read
            // until then.
            while this
                .touch(&order.theirs.steady.handle, Target::Steady)
                .await
            {
                this.pause(1).await;
            }
        })
    }
}
