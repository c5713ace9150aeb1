//! Numbered messages, sent in every way there is.

use std::cell::Cell;

use actix::prelude::*;
use actix_mesh::{ActorMesh, ProcId, RemoteAddr, Request, SendError, Shape, ValueMesh};
use serde::{Deserialize, Serialize};

use super::{Shared, Worker};
use crate::history::{Event, Haste, Stamp};

/// Another worker, or this one, as a receiver.
pub struct Peer {
    pub id: ProcId,
    pub addr: RemoteAddr<Worker>,
    /// It alone, for casts.
    mesh: ActorMesh<Worker>,
    sent: Cell<u64>,
    patient_sent: Cell<u64>,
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

impl Shared {
    pub(super) fn stamp(
        &self,
        Peer {
            sent, patient_sent, ..
        }: &Peer,
        haste: Haste,
    ) -> Stamp {
        let patient_before =
            patient_sent.replace(patient_sent.get() + u64::from(haste == Haste::Patient));
        Stamp {
            from: self.proc.id(),
            number: sent.replace(sent.get() + 1),
            patient_before,
            haste,
        }
    }

    pub(super) fn call(&self, peer: &Peer, haste: Haste) -> (Stamp, Request<u64>) {
        let stamp = self.stamp(peer, haste);
        let call = peer.addr.send(Call(stamp));
        (
            stamp,
            if haste == Haste::Hasty {
                call.timeout(self.short_deadline())
            } else {
                call
            },
        )
    }

    pub(super) fn answered(&self, peer: &Peer, stamp: Stamp, outcome: Result<u64, SendError>) {
        self.note(Event::Answered {
            to: peer.id,
            stamp,
            outcome,
        });
    }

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
        self.0.note(Event::Handled(stamp));
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "u64")]
pub struct Call(pub Stamp);

impl Handler<Call> for Worker {
    type Result = u64;

    fn handle(&mut self, Call(stamp): Call, _: &mut Context<Self>) -> u64 {
        self.0.note(Event::Handled(stamp));
        stamp.number
    }
}
