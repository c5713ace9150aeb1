//! Numbered messages, sent in every way there is.

use actix::prelude::*;
use actix_mesh::{Request, SendError};
use serde::{Deserialize, Serialize};

use super::shared::{Peer, Shared, Worker};
use crate::history::{Event, Haste, Stamp};

impl Shared {
    /// The stamp of the next message to `peer`, which must be sent before any other is stamped.
    pub(super) fn stamp(&self, peer: &Peer, haste: Haste) -> Stamp {
        let stamp = Stamp {
            from: self.id(),
            number: peer.sent.get(),
            patient_before: peer.patient_sent.get(),
            haste,
        };

        peer.sent.set(stamp.number + 1);
        if haste == Haste::Patient {
            peer.patient_sent.set(stamp.patient_before + 1);
        }
        stamp
    }

    pub(super) fn call(&self, peer: &Peer, haste: Haste) -> (Stamp, Request<u64>) {
        let stamp = self.stamp(peer, haste);

        let mut call = peer.addr.send(Call(stamp));
        if haste == Haste::Hasty {
            call = call.timeout(self.short_deadline());
        }
        (stamp, call)
    }

    pub(super) fn answered(&self, peer: &Peer, stamp: Stamp, outcome: Result<u64, SendError>) {
        self.record(Event::Answered {
            to: peer.id,
            stamp,
            outcome,
        });
    }

    /// Sends a burst of messages of all kinds, and waits for the calls among them.
    pub(super) async fn talk(&self, peer: &Peer) {
        let note = || Note(self.stamp(peer, Haste::Patient), String::new());
        let mut calls = Vec::new();

        for _ in 0..self.pick(20) {
            match self.pick(5) {
                0 => peer.addr.do_send(note()),
                1 => peer.mesh.broadcast(&note()),
                2 => {
                    let note = note();
                    let stamp = note.0;
                    if let Err(error) = peer.addr.post(note).await {
                        self.answered(peer, stamp, Err(error));
                    }
                }
                3 => calls.push(self.call(peer, Haste::Patient)),
                _ => calls.push(self.call(peer, Haste::Hasty)),
            }
        }

        // Backwards, since the order is that of the calls, not of their first polls.
        for (stamp, call) in calls.into_iter().rev() {
            self.answered(peer, stamp, call.await);
        }
    }
}

/// A one-way message, and its load.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub struct Note(pub Stamp, pub String);

impl Handler<Note> for Worker {
    type Result = ();

    fn handle(&mut self, Note(stamp, _): Note, _: &mut Context<Self>) {
        self.0.record(Event::Handled(stamp));
    }
}

/// It is answered with its stamp's number.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "u64")]
pub struct Call(pub Stamp);

impl Handler<Call> for Worker {
    type Result = u64;

    fn handle(&mut self, Call(stamp): Call, _: &mut Context<Self>) -> u64 {
        self.0.record(Event::Handled(stamp));
        stamp.number
    }
}
