//! What a worker must be able to do while a peer is in trouble, and once it is gone.
//!
//! A fault is held until these have answered. So a broken promise shows as a hang, and a slow machine only as a wait.

use std::time::Instant;

use actix::prelude::*;
use actix_mesh::ProcId;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{
    Fixtures, Shared, Worker,
    mail::{Note, Peer},
    owner::{LANE, Versioned},
};
use crate::history::{Event, Haste, LOAD, TICK, Target};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Trouble {
    /// Its proc is suspended or cut off.
    Unreachable,
    /// Its worker's thread is blocked.
    Stalled,
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub struct Probe(pub Trouble, pub Fixtures);

impl Handler<Probe> for Worker {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, Probe(trouble, theirs): Probe, _: &mut Context<Self>) -> Self::Result {
        let (this, peer) = (
            self.0.clone(),
            self.0.peers.borrow()[&theirs.steady.handle.owner()].clone(),
        );
        Box::pin(async move {
            let haste = match trouble {
                Trouble::Unreachable => Haste::Hasty,
                Trouble::Stalled => Haste::Patient,
            };
            let (stamp, call) = this.call(&peer, Haste::Hasty);
            this.answered(&peer, stamp, call.await);
            let handle = theirs.steady.handle.slice(..1 << 20).expect("it is longer");
            this.read(
                &Versioned {
                    handle,
                    ..theirs.steady
                },
                Target::Steady,
                haste,
            )
            .await;
            this.write(
                &theirs.scratch,
                &this.memory(LANE, this.seed()),
                Target::Steady,
                haste,
            )
            .await;
            match trouble {
                Trouble::Unreachable => this.see_updates().await,
                Trouble::Stalled => this.flood(&peer).await,
            }
        })
    }
}

impl Shared {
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
            if let Err(error) = peer
                .addr
                .post(Note(stamp, load.clone()))
                .timeout(self.short_deadline())
                .await
            {
                self.answered(peer, stamp, Err(error));
                break;
            }
            admitted += LOAD;
        }
        self.note(Event::Flooded { admitted });
    }

    async fn ticks_until_gone(&self, peer: ProcId) -> u32 {
        let (mut gone, mut ticks) = (Box::pin(self.proc.ended(peer)), 0);
        while timeout(TICK, &mut gone).await.is_err() {
            ticks += 1;
        }
        ticks
    }
}

/// Sent once a peer's process has ended, or has been suspended until its verdict.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub struct Mourn {
    pub theirs: Fixtures,
    pub was_silent: bool,
}

impl Handler<Mourn> for Worker {
    type Result = ResponseFuture<()>;

    fn handle(
        &mut self,
        Mourn { theirs, was_silent }: Mourn,
        _: &mut Context<Self>,
    ) -> Self::Result {
        let (this, peer) = (
            self.0.clone(),
            self.0.peers.borrow()[&theirs.steady.handle.owner()].clone(),
        );
        Box::pin(async move {
            let start = Instant::now();
            let (ticks, waited) = (this.ticks_until_gone(peer.id).await, start.elapsed());
            let later_call = this.call(&peer, Haste::Patient).1.await;
            this.note(Event::Verdict {
                peer: peer.id,
                was_silent,
                waited,
                ticks,
                later_call,
            });

            let mut reports = this.proc.undelivered();
            peer.addr
                .do_send(Note(this.stamp(&peer, Haste::Patient), String::new()));
            while reports
                .next()
                .await
                .is_some_and(|report| report.error.actor() != peer.addr.id())
            {}

            // The engine hears the verdict a moment after this task, and mapped memory can be read until then.
            while this.touch(&theirs.steady.handle, Target::Steady).await {
                this.pause(1).await;
            }
        })
    }
}
