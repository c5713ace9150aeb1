//! The actor that knows every key. No tensor's bytes pass through it.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    rc::Rc,
    time::{Duration, Instant},
};

use actix::{Actor, Context, Handler, MessageResult, ResponseFuture};
use actix_mesh::{ActorId, Proc, ProcId, RemoteAddr, remote};
use futures_util::future::join_all;
use tokio::sync::oneshot;

use super::{
    catalog::{self, Catalog, Item, Items},
    pairing::{Pairing, Round},
    protocol::*,
    replicas,
    space::{self, Blob, Space},
    volume::{Limit, Volume},
};
use crate::{error::Result, sync::Hub, worker::Deadline};

pub(super) struct Controller {
    proc: Proc,
    state: Rc<RefCell<State>>,
    /// It has all the store's feeds.
    hub: RemoteAddr<Hub>,
}

#[derive(Default)]
struct State {
    catalog: Catalog,
    spaces: Vec<Rc<Space>>,
    tickets: HashMap<u64, Open>,
    /// Of puts by several ranks, by the first key that they change.
    pairings: HashMap<String, HashMap<Topic, Pairing<ProcId>>>,
    /// The procs that have made such puts.
    watched: HashSet<ProcId>,
}

/// Dropping it closes the ticket.
struct Open {
    _lease: Vec<Rc<Blob>>,
    _closer: oneshot::Sender<()>,
}

impl Controller {
    pub fn new(proc: Proc) -> Result<Self> {
        Ok(Self {
            hub: proc.export(&Hub::fresh_name(), Hub::new(proc.clone()).start())?,
            proc,
            state: Rc::default(),
        })
    }

    /// Gives a future that ends when the ticket does. It tells whether that was at its deadline.
    fn open(&self, ticket: Ticket, lease: Vec<Rc<Blob>>) -> impl Future<Output = bool> + use<> {
        let (closer, closed) = oneshot::channel();
        let open = Open {
            _lease: lease,
            _closer: closer,
        };
        self.state.borrow_mut().tickets.insert(ticket.id, open);
        let client_gone = self.proc.ended(ticket.client);
        async move {
            tokio::select! {
                _ = closed => false,
                _ = client_gone => false,
                () = tokio::time::sleep(ticket.limit) => true,
            }
        }
    }

    fn round_of(&self, part: &Part) -> Rc<Round> {
        let Part {
            topic,
            rank,
            proc,
            uptime,
        } = part;
        if topic.ranks == 1 {
            return Round::new(topic.name(), 1);
        }

        let mut state = self.state.borrow_mut();
        if state.watched.insert(*proc) {
            let (state, proc) = (self.state.clone(), *proc);
            let ended = self.proc.ended(proc);
            actix::spawn(async move {
                ended.await;
                state.borrow_mut().mourn(proc);
            });
        }
        let pairings = state.pairings.entry(topic.name().to_owned()).or_default();
        if let Some(overtaken) = order_steps(pairings, part) {
            return overtaken;
        }
        let pairing = pairings.entry(topic.clone());
        let pairing = pairing.or_insert_with(|| Pairing::new(topic.name(), topic.ranks));
        let now = Instant::now();
        pairing.enter(*rank, *proc, born_by(&self.proc, *proc, *uptime, now), now)
    }
}

/// A time by which `peer` had started. Its uptime alone makes it younger by as long as its message took to come, and
/// a put that began in that time would fail as one from before its own.
fn born_by(here: &Proc, peer: ProcId, uptime: Duration, now: Instant) -> Instant {
    let by_uptime = now.checked_sub(uptime).unwrap_or(now);
    here.linked_since(peer)
        .map_or(by_uptime, |linked| linked.min(by_uptime))
}

/// No rank goes back to a step that it has passed, so only the highest step that waits can land. The others fail at once,
/// which lets a rank that is behind catch up. Gives a failed round if `part` is one of them.
fn order_steps(pairings: &HashMap<Topic, Pairing<ProcId>>, part: &Part) -> Option<Rc<Round>> {
    let step = part.topic.step?;
    for (topic, pairing) in pairings {
        let is_same_put = part.topic
            == Topic {
                step: Some(step),
                ..topic.clone()
            };
        let (Some(other), Some((waiting, ahead))) =
            (topic.step.filter(|_| is_same_put), pairing.waiting())
        else {
            continue;
        };
        if other < step {
            waiting.abandon(part.rank, &format!("has gone on to step {step}"));
        } else if other > step {
            let round = Round::new(topic.name(), topic.ranks);
            round.abandon(ahead, &format!("has gone on to step {other}"));
            return Some(round);
        }
    }
    None
}

impl State {
    fn mourn(&mut self, proc: ProcId) {
        self.watched.remove(&proc);
        self.pairings.retain(|_, pairings| {
            pairings.retain(|_, pairing| {
                pairing.mourn(proc);
                !pairing.is_over()
            });
            !pairings.is_empty()
        });
    }

    /// Forgets the counts of the puts of `key` that `choose` picks.
    fn forget_puts(&mut self, key: &str, choose: impl Fn(&Topic, &Pairing<ProcId>) -> bool) {
        let Some(pairings) = self.pairings.get_mut(key) else {
            return;
        };
        pairings.retain(|topic, pairing| !choose(topic, pairing));
        if pairings.is_empty() {
            self.pairings.remove(key);
        }
    }

    /// Puts that name their step need no count.
    fn leave(&mut self, topic: &Topic) {
        if topic.step.is_some() {
            self.forget_puts(topic.name(), |other, pairing| {
                other == topic && pairing.waiting().is_none()
            });
        }
    }
}

impl Actor for Controller {
    type Context = Context<Self>;
}

impl Handler<Put> for Controller {
    type Result = ResponseFuture<Result<()>>;

    fn handle(&mut self, put: Put, _: &mut Context<Self>) -> Self::Result {
        let state = self.state.clone();
        let closed = self.open(put.ticket, Vec::new());
        let round = self.round_of(&put.part);
        Box::pin(async move {
            let rank = put.part.rank;
            let take_part = async {
                if let Err(error) = contribute(&state, &put, &round).await {
                    round.end(Err(error));
                }
                round.outcome().await
            };
            let outcome = tokio::select! {
                biased;
                outcome = round.outcome() => outcome,
                is_late = closed => {
                    let awaited = round.awaited(rank);
                    let reason = match is_late {
                        true => format!("has left this put, at its deadline, while waiting for {awaited}"),
                        false => "has left this put".to_owned(),
                    };
                    round.abandon(rank, &reason);
                    Err(Deadline::after(put.ticket.limit).missed(awaited))
                }
                outcome = take_part => outcome,
            };

            let mut state = state.borrow_mut();
            state.tickets.remove(&put.ticket.id);
            state.leave(&put.part.topic);
            outcome
        })
    }
}

/// Stores one rank's part. The last rank to arrive commits for all.
async fn contribute(state: &RefCell<State>, put: &Put, round: &Round) -> Result<()> {
    let spaces = state.borrow().spaces.clone();
    let blobs = space::store(put, &spaces).await?;
    let mut part = Items::new();
    for (upload, blob) in put.uploads.iter().zip(blobs) {
        let item = Item {
            digest: upload.digest,
            blobs: vec![Rc::new(blob)],
        };
        part.extend(upload.names.iter().map(|name| (name.clone(), item.clone())));
    }
    let Some(parts) = round.arrive(put.part.rank, part) else {
        return Ok(());
    };

    let topic = &put.part.topic;
    let joined = catalog::join(&topic.scope, parts)?;
    let items = catalog::without_replicas(&topic.scope, &joined)?;
    replicas::compare(&topic.scope, &joined).await?;
    if !round.has_ended() {
        round.end(state.borrow_mut().catalog.commit(topic, items));
    }
    Ok(())
}

impl Handler<Skip> for Controller {
    type Result = ();

    fn handle(&mut self, Skip(part): Skip, _: &mut Context<Self>) {
        let reason = "has left this put, which failed or was cancelled there";
        self.round_of(&part).abandon(part.rank, reason);
        self.state.borrow_mut().leave(&part.topic);
    }
}

impl Handler<Lookup> for Controller {
    type Result = Result<Vec<Found>>;

    fn handle(
        &mut self,
        Lookup { ticket, selection }: Lookup,
        _: &mut Context<Self>,
    ) -> Self::Result {
        let (found, lease) = self.state.borrow().catalog.find(&selection)?;
        let (state, closed) = (self.state.clone(), self.open(ticket, lease));
        actix::spawn(async move {
            closed.await;
            state.borrow_mut().tickets.remove(&ticket.id);
        });
        Ok(found)
    }
}

impl Handler<Close> for Controller {
    type Result = ();

    fn handle(&mut self, Close(ticket): Close, _: &mut Context<Self>) {
        self.state.borrow_mut().tickets.remove(&ticket);
    }
}

impl Handler<Delete> for Controller {
    type Result = usize;

    fn handle(&mut self, Delete(keys): Delete, _: &mut Context<Self>) -> usize {
        let mut state = self.state.borrow_mut();
        for key in &keys {
            state.forget_puts(key, |_, pairing| pairing.is_level());
        }
        keys.iter().filter(|key| state.catalog.delete(key)).count()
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
        let (state, addr) = (self.state.clone(), self.proc.addr::<Volume>(id));
        Box::pin(async move {
            let limit = addr.send(Limit).await?;
            let spaces = &mut state.borrow_mut().spaces;
            spaces.retain(|space| space.is_alive());
            spaces.push(Space::new(addr, limit));
            Ok(())
        })
    }
}

impl Handler<Usage> for Controller {
    type Result = MessageResult<Usage>;

    fn handle(&mut self, _: Usage, _: &mut Context<Self>) -> Self::Result {
        MessageResult(
            self.state
                .borrow()
                .spaces
                .iter()
                .filter(|space| space.is_alive())
                .map(|space| space.usage())
                .collect(),
        )
    }
}

impl Handler<FindHub> for Controller {
    type Result = Result<ActorId>;

    fn handle(&mut self, _: FindHub, _: &mut Context<Self>) -> Self::Result {
        Ok(self.hub.id().clone())
    }
}

impl Handler<Dismantle> for Controller {
    type Result = ResponseFuture<()>;

    fn handle(&mut self, _: Dismantle, _: &mut Context<Self>) -> Self::Result {
        let volumes = join_all(
            self.state
                .take()
                .spaces
                .iter()
                .map(|space| space.addr.stop()),
        );
        let feeds = self.hub.stop();
        Box::pin(async { drop(tokio::join!(volumes, feeds)) })
    }
}

remote!(Controller: Put, Skip, Lookup, Close, Delete, Exists, Keys, AddVolume, Usage, FindHub, Dismantle);

#[cfg(test)]
mod tests {
    use super::*;

    #[actix::test]
    async fn a_rank_whose_put_is_slow_to_come_is_no_younger_for_it() {
        let start = || Proc::builder().secret("shared").start();
        let (home, rank) = (start().await.unwrap(), start().await.unwrap());
        let _no_such_actor = home.lookup::<Controller>(rank.id(), "store").await;
        let round_began = Instant::now();

        let arrival = round_began + Duration::from_secs(60);
        assert!(born_by(&home, rank.id(), rank.uptime(), arrival) < round_began);
    }
}
