//! An actor that keeps changing and revoking its own memory, and using its peers'.
//!
//! A worker is several endless loops on one thread, around one [`Shared`]. Some work on its own
//! memory (`owner`, `sync`), and one for each worker uses that worker's (`visitor`). They record
//! what they see, and the run's own proc collects the records with [`Debrief`].

mod gate;
mod mail;
mod memory;
mod ops;
mod owner;
mod probes;
mod shards;
mod shared;
mod sync;
mod visitor;

use std::{cell::RefCell, collections::hash_map::Entry, rc::Rc};

use actix::prelude::*;
use actix_mesh::{BoxError, RemoteAddr, Spawnable, remote};
use actix_mesh_integration::process::Process;
use actix_rdma::{Rdma, Stats};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::sync::{RwLock, watch};

pub use self::{
    gate::{Gate, Pass, Stall, StartDaemon},
    memory::Fixtures,
    probes::{Condition, ConfirmGone, Probe},
    shards::PutSteps,
    shared::Worker,
};
use self::{
    mail::{Call, Note},
    memory::Owned,
    owner::{Inspect, Visit},
    shared::{Peer, Shared},
};
use crate::history::Event;

#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub seed: u64,
    /// Stretches pauses and short deadlines, for a slow machine.
    pub slowness: u32,
    /// The most reused regions that a loop holds before it compares the oldest.
    pub most_watched: usize,
}

impl Spawnable for Worker {
    type Args = Setup;

    async fn build(setup: Setup, place: actix_mesh::Place) -> Result<Self, BoxError> {
        let Setup {
            seed,
            slowness,
            most_watched,
        } = setup;
        let proc = place.proc().clone();
        let rdma = Rdma::of(&proc)?;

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
                this.record(Event::Reported(report.error));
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

/// The answer to a [`Debrief`].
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
        let this = &self.0;
        let mut peers = self.0.peers.borrow_mut();

        peers.retain(|id, _| workers.iter().any(|worker| worker.id().proc() == *id));
        for worker in workers {
            if let Entry::Vacant(entry) = peers.entry(worker.id().proc()) {
                let peer = entry.insert(Rc::new(Peer::new(worker))).clone();
                this.spawn(async move |this| this.keep_visiting(&peer).await);
            }
        }
        this.owned.keep_areas(|visitor| peers.contains_key(visitor));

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

/// Drops all work in mid-step, and all memory, and tells what the library still holds. It can be
/// asked again.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Stats, String>")]
pub struct Retire;

impl Handler<Retire> for Worker {
    type Result = Result<Stats, String>;

    fn handle(&mut self, _: Retire, _: &mut Context<Self>) -> Self::Result {
        let was_retired = self.0.is_retired.send_replace(true);
        let events = self.0.events.take();
        self.0.owned.drop_all();

        // Until now, a peer that retired first may have caused anything.
        let is_crash = |event: &&Event| matches!(event, Event::Crashed(_));
        if was_retired && let Some(crash) = events.iter().find(is_crash) {
            return Err(format!("dropping its work: {crash:?}"));
        }
        Ok(self.0.rdma.stats())
    }
}

remote!(
    Worker: Note, Call, Visit, Inspect, Stall, Probe, ConfirmGone, PutSteps, Debrief, Settle, Retire
);
