//! The actor that knows every key. No tensor's bytes pass through it.
//!
//! Its handlers for puts are futures, which share its state and run on its thread. None holds a
//! borrow of that state across an await, so each change to it, such as a commit, is atomic.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, HashSet},
    rc::Rc,
    time::{Duration, Instant},
};

use actix::{Actor, Context, Handler, MessageResult, ResponseFuture};
use actix_mesh::{Proc, ProcId, RemoteAddr, remote};
use actix_mesh_metrics::{Meter, Metrics};
use actix_mesh_runtime::Deadline;
use futures_util::future::join_all;
use tokio::sync::oneshot;

use super::{
    account::{Blob, VolumeAccount},
    catalog::{self, Catalog, Item, Items},
    connection::hub_name,
    pairing_table::PairingTable,
    placement,
    protocol::{
        AddVolume, Delete, EndLease, Exists, Found, IsReady, Keys, Lease, Lookup, Participant, Put,
        Shutdown, Skip, Usage,
    },
    replicas,
    round::Round,
    volume::{Limit, Volume},
};
use crate::{
    deadline::DeadlineExt,
    error::{Error, Result},
    observe::{SERVED_GET, Took, count_served},
    sync::Hub,
    transfer::Traffic,
};

pub(super) struct Controller {
    proc: Proc,
    state: Rc<RefCell<State>>,
    /// It has all the store's feeds, and runs on the controller's thread.
    hub: RemoteAddr<Hub>,
    gets: Meter,
}

#[derive(Default)]
struct State {
    catalog: Catalog,
    volumes: Vec<Rc<VolumeAccount>>,
    /// By id, the leases of the puts and gets that are under way.
    leases: HashMap<u64, OpenLease>,
    pairings: PairingTable,
    /// The procs whose end `pairings` will be told of.
    watched: HashSet<ProcId>,
}

/// Dropping it ends the lease.
struct OpenLease {
    /// What a get is reading, which must not be freed meanwhile.
    _blobs: Vec<Rc<Blob>>,
    /// Its use or its drop wakes the future that [`Controller::open_lease`] gave.
    end: oneshot::Sender<Took>,
}

/// Why a lease has ended.
enum LeaseEnd {
    /// The client has ended it, or is gone. A get that has succeeded says what it took.
    ClientLeft(Option<Took>),
    DeadlinePassed,
}

impl Controller {
    pub fn new(proc: Proc, name: &str) -> Result<Self> {
        let hub = Hub::new(proc.clone()).start();
        Ok(Self {
            hub: proc.export(&hub_name(name), hub)?,
            gets: Metrics::of(&proc).meter(SERVED_GET, &[]),
            proc,
            state: Rc::default(),
        })
    }

    /// Holds `blobs` under the lease, and gives a future that waits for the lease's end. The caller
    /// then removes the lease from the state.
    fn open_lease(
        &self,
        lease: Lease,
        blobs: Vec<Rc<Blob>>,
    ) -> impl Future<Output = LeaseEnd> + use<> {
        let (end, ended) = oneshot::channel();
        let open = OpenLease { _blobs: blobs, end };
        self.state.borrow_mut().leases.insert(lease.id, open);

        let client_gone = self.proc.ended(lease.client);
        async move {
            tokio::select! {
                biased;
                took = ended => LeaseEnd::ClientLeft(took.ok()),
                _ = client_gone => LeaseEnd::ClientLeft(None),
                () = tokio::time::sleep(lease.limit) => LeaseEnd::DeadlinePassed,
            }
        }
    }

    /// Counts one put of this participant, and gives the round that it is part of.
    fn enter_round(&self, participant: &Participant) -> Rc<Round> {
        let signature = &participant.signature;
        if signature.ranks == 1 {
            return Round::new(signature.name(), 1);
        }

        self.watch(participant.proc);

        let now = Instant::now();
        let started = started_by(&self.proc, participant.proc, participant.uptime, now);
        let mut state = self.state.borrow_mut();
        state.pairings.enter(participant, started, now)
    }

    /// Sees to it that the pairings hear of the end of `proc`.
    fn watch(&self, proc: ProcId) {
        let is_new = self.state.borrow_mut().watched.insert(proc);
        if !is_new {
            return;
        }

        let state = self.state.clone();
        let ended = self.proc.ended(proc);
        actix::spawn(async move {
            ended.await;

            let mut state = state.borrow_mut();
            state.watched.remove(&proc);
            state.pairings.proc_ended(proc);
        });
    }
}

/// A time by which `peer` had started.
///
/// Its uptime alone makes it younger by as long as its message took to come, and a put that began
/// in that time would fail as one from before its own. The age of the link to it corrects that.
fn started_by(here: &Proc, peer: ProcId, uptime: Duration, now: Instant) -> Instant {
    let by_uptime = now.checked_sub(uptime).unwrap_or(now);
    match here.linked_since(peer) {
        Some(linked) => linked.min(by_uptime),
        None => by_uptime,
    }
}

impl Actor for Controller {
    type Context = Context<Self>;
}

impl Handler<Put> for Controller {
    type Result = ResponseFuture<Result<(u64, Traffic)>>;

    fn handle(&mut self, put: Put, _: &mut Context<Self>) -> Self::Result {
        // These happen in the order in which the messages came, before any future runs.
        let lease_ended = self.open_lease(put.lease, Vec::new());
        let round = self.enter_round(&put.participant);

        let state = self.state.clone();
        Box::pin(async move {
            let traffic = Cell::default();
            let take_part = async {
                if let Err(error) = contribute(&state, &put, &round, &traffic).await {
                    round.end(Err(error));
                }
                round.outcome().await
            };

            // The order matters: a round that has ended is not left, and a put whose lease has
            // ended goes no further towards its commit.
            let outcome = tokio::select! {
                biased;
                outcome = round.outcome() => outcome,
                end = lease_ended => Err(leave(&put, &round, end)),
                outcome = take_part => outcome,
            };

            let mut state = state.borrow_mut();
            state.leases.remove(&put.lease.id);
            state.pairings.put_ended(&put.participant.signature);
            outcome.map(|()| (round.number.get(), traffic.take()))
        })
    }
}

/// Stores one rank's part, and leaves its reads in `traffic`. The last rank to do so commits for all.
async fn contribute(
    state: &RefCell<State>,
    put: &Put,
    round: &Round,
    traffic: &Cell<Traffic>,
) -> Result<()> {
    let volumes = state.borrow().volumes.clone();
    let (blobs, reads) = placement::store(put, &volumes).await?;
    traffic.set(reads);

    let mut part = Items::new();
    for (upload, blob) in put.uploads.iter().zip(blobs) {
        // Tied names share the blob, and a name may have several shards.
        let blob = Rc::new(blob);
        for name in &upload.names {
            let item = part.entry(name.clone()).or_insert_with(|| Item {
                digest: upload.digest,
                blobs: Vec::new(),
            });
            item.blobs.push(blob.clone());
        }
    }
    let Some(parts) = round.add_part(put.participant.rank, part) else {
        return Ok(());
    };

    let signature = &put.participant.signature;
    let joined = catalog::join(&signature.scope, parts)?;
    let items = catalog::without_replicas(&signature.scope, &joined)?;
    replicas::compare(&signature.scope, &joined).await?;

    // A rank may have left while the replicas were compared.
    if !round.has_ended() {
        round.end(state.borrow_mut().catalog.commit(signature, items));
    }
    Ok(())
}

/// Fails the round for the other ranks, and gives the error for the rank whose lease has ended.
fn leave(put: &Put, round: &Round, end: LeaseEnd) -> Error {
    let rank = put.participant.rank;
    let awaited = round.awaited_by(rank);

    let reason = match end {
        LeaseEnd::ClientLeft(_) => "has left this put".to_owned(),
        LeaseEnd::DeadlinePassed => {
            format!("has left this put, at its deadline, while waiting for {awaited}")
        }
    };
    round.abandon(rank, &reason);

    Deadline::after(put.lease.limit).missed(awaited)
}

impl Handler<Skip> for Controller {
    type Result = ();

    fn handle(&mut self, Skip(participant): Skip, _: &mut Context<Self>) {
        let round = self.enter_round(&participant);
        let reason = "has left this put, which failed or was cancelled there";
        round.abandon(participant.rank, reason);

        let mut state = self.state.borrow_mut();
        state.pairings.put_ended(&participant.signature);
    }
}

impl Handler<Lookup> for Controller {
    type Result = Result<Vec<Found>>;

    fn handle(&mut self, lookup: Lookup, _: &mut Context<Self>) -> Self::Result {
        let Lookup { lease, selection } = lookup;
        let found = self.state.borrow().catalog.find(&selection);
        let (found, blobs) = found.inspect_err(|_| self.gets.failed())?;

        let lease_ended = self.open_lease(lease, blobs);
        let state = self.state.clone();
        let gets = self.gets.clone();
        actix::spawn(async move {
            match lease_ended.await {
                LeaseEnd::ClientLeft(took) => count_served(&gets, took),
                LeaseEnd::DeadlinePassed => gets.failed(),
            }
            state.borrow_mut().leases.remove(&lease.id);
        });
        Ok(found)
    }
}

impl Handler<EndLease> for Controller {
    type Result = ();

    fn handle(&mut self, EndLease { id, took }: EndLease, _: &mut Context<Self>) {
        let lease = self.state.borrow_mut().leases.remove(&id);
        if let (Some(lease), Some(took)) = (lease, took) {
            let _ = lease.end.send(took);
        }
    }
}

impl Handler<Delete> for Controller {
    type Result = usize;

    fn handle(&mut self, Delete(keys): Delete, _: &mut Context<Self>) -> usize {
        let mut state = self.state.borrow_mut();

        let mut deleted = 0;
        for key in &keys {
            state.pairings.key_deleted(key);
            if state.catalog.delete(key) {
                deleted += 1;
            }
        }
        deleted
    }
}

impl Handler<Exists> for Controller {
    type Result = bool;

    fn handle(&mut self, Exists(key): Exists, _: &mut Context<Self>) -> bool {
        self.state.borrow().catalog.exists(&key)
    }
}

impl Handler<Keys> for Controller {
    type Result = Vec<String>;

    fn handle(&mut self, Keys(prefix): Keys, _: &mut Context<Self>) -> Vec<String> {
        self.state.borrow().catalog.keys(&prefix)
    }
}

impl Handler<AddVolume> for Controller {
    type Result = ResponseFuture<Result<()>>;

    fn handle(&mut self, AddVolume(id): AddVolume, _: &mut Context<Self>) -> Self::Result {
        let state = self.state.clone();
        let addr = self.proc.addr::<Volume>(id);

        Box::pin(async move {
            let limit = addr.send(Limit).await?;

            let volumes = &mut state.borrow_mut().volumes;
            volumes.retain(|volume| volume.is_alive());
            volumes.push(VolumeAccount::open(addr, limit));
            Ok(())
        })
    }
}

impl Handler<Usage> for Controller {
    type Result = MessageResult<Usage>;

    fn handle(&mut self, _: Usage, _: &mut Context<Self>) -> Self::Result {
        let state = self.state.borrow();
        let alive = state.volumes.iter().filter(|volume| volume.is_alive());
        MessageResult(alive.map(|volume| volume.usage()).collect())
    }
}

impl Handler<IsReady> for Controller {
    type Result = bool;

    fn handle(&mut self, _: IsReady, _: &mut Context<Self>) -> bool {
        // A dead volume leaves the list only when another enters it.
        !self.state.borrow().volumes.is_empty()
    }
}

impl Handler<Shutdown> for Controller {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, _: Shutdown, _: &mut Context<Self>) -> Self::Result {
        let state = self.state.take();
        let volumes = join_all(state.volumes.iter().map(|volume| volume.addr.stop()));
        drop(state);

        let hub = self.hub.stop();
        Box::pin(async {
            let _ = tokio::join!(volumes, hub);
        })
    }
}

remote!(Controller:
    Put, Skip, Lookup, EndLease, Delete, Exists, Keys, AddVolume, Usage, IsReady, Shutdown
);

#[cfg(test)]
mod tests {
    use super::*;

    #[actix::test]
    async fn a_rank_whose_put_is_slow_to_come_is_no_younger_for_it() {
        let start = || Proc::builder().secret("shared").start();
        let home = start().await.unwrap();
        let rank = start().await.unwrap();
        let _no_such_actor = home.lookup::<Controller>(rank.id(), "store").await;
        let round_began = Instant::now();

        let arrival = round_began + Duration::from_secs(60);
        assert!(started_by(&home, rank.id(), rank.uptime(), arrival) < round_began);
    }
}
