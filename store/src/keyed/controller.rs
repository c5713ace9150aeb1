//! The actor that knows every key. No tensor's bytes pass through it.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap},
    rc::Rc,
};

use actix::{Actor, Context, Handler, MessageResult, ResponseFuture};
use actix_mesh::{ActorId, Proc, RemoteAddr, remote};
use futures_util::future::join_all;
use tokio::sync::oneshot;

use super::{
    catalog::{Catalog, Item, Items},
    protocol::*,
    space::{self, Blob, Space},
    volume::{Limit, Volume},
};
use crate::{
    Error,
    error::Result,
    group::{Seat, absent},
    sync::Hub,
    worker::Deadline,
};

pub(super) struct Controller {
    proc: Proc,
    state: Rc<RefCell<State>>,
    feeds: HashMap<String, RemoteAddr<Hub>>,
}

#[derive(Default)]
struct State {
    catalog: Catalog,
    spaces: Vec<Rc<Space>>,
    tickets: HashMap<u64, Open>,
    /// Puts that wait for their other ranks, by what they put and then by rank.
    gatherings: HashMap<Topic, BTreeMap<usize, Arrival>>,
    /// How many puts each rank has begun since one landed. Only puts with the same number belong together.
    rounds: HashMap<Topic, HashMap<usize, u64>>,
}

/// The ranks of one put agree on this: the scope, the keys if it isn't a state dict, and how many they are.
type Topic = (Scope, Vec<String>, usize);

/// Dropping it closes the ticket.
struct Open {
    _lease: Vec<Rc<Blob>>,
    _closer: oneshot::Sender<()>,
}

struct Arrival {
    ticket: u64,
    round: u64,
    items: Result<Items>,
    outcome: oneshot::Sender<Result<()>>,
}

impl Controller {
    pub fn new(proc: Proc) -> Self {
        Self {
            proc,
            state: Rc::default(),
            feeds: HashMap::new(),
        }
    }

    /// Gives a future that ends when the ticket does, for whatever reason.
    fn open(&self, ticket: Ticket, lease: Vec<Rc<Blob>>) -> impl Future<Output = ()> + use<> {
        let (closer, closed) = oneshot::channel();
        self.state.borrow_mut().tickets.insert(
            ticket.id,
            Open {
                _lease: lease,
                _closer: closer,
            },
        );
        let client_gone = self.proc.ended(ticket.client);
        async move {
            tokio::select! {
                _ = closed => {}
                _ = client_gone => {}
                () = tokio::time::sleep(ticket.limit) => {}
            }
        }
    }
}

impl State {
    fn begin(&mut self, topic: &Topic, seat: Seat) -> u64 {
        if seat.ranks == 1 {
            return 0;
        }
        let round = self
            .rounds
            .entry(topic.clone())
            .or_default()
            .entry(seat.rank)
            .or_default();
        *round += 1;
        *round
    }

    /// The last rank to arrive commits for all.
    fn arrive(&mut self, topic: &Topic, seat: Seat, arrival: Arrival) {
        let gathering = self.gatherings.entry(topic.clone()).or_default();
        let rounds = self.rounds.get(topic).into_iter().flatten();
        let (ahead, newest) = rounds
            .max_by_key(|(_, round)| **round)
            .map_or((0, 0), |(rank, round)| (*rank, *round));
        let mut behind: Vec<_> = gathering
            .extract_if(.., |_, early| early.round != newest)
            .map(|(_, early)| early)
            .collect();
        match arrival.round == newest {
            true => drop(gathering.insert(seat.rank, arrival)),
            false => behind.push(arrival),
        }
        for arrival in behind {
            let reason = format!(
                "rank {ahead} has left this put for a later one; go on to that, and give each rank its own number"
            );
            let _ = arrival.outcome.send(Err(Error::Invalid(reason)));
        }
        gathering.retain(|_, arrival| self.tickets.contains_key(&arrival.ticket));
        if gathering.len() < seat.ranks {
            return;
        }
        self.rounds.remove(topic);
        let arrivals = std::mem::take(gathering).into_values();
        let (items, outcomes): (Vec<_>, Vec<_>) = arrivals
            .map(|arrival| (arrival.items, arrival.outcome))
            .unzip();
        let committed = items
            .into_iter()
            .collect::<Result<Vec<_>>>()
            .and_then(|items| self.catalog.commit(&topic.0, items));
        outcomes
            .into_iter()
            .for_each(|outcome| drop(outcome.send(committed.clone())));
    }

    fn awaited(&self, topic: &Topic, seat: Seat) -> String {
        match self
            .gatherings
            .get(topic)
            .filter(|gathering| gathering.contains_key(&seat.rank))
        {
            Some(gathering) => {
                format!(
                    "the same put from {}",
                    absent(seat.ranks, |rank| gathering.contains_key(&rank))
                )
            }
            None => "a volume to take the put".to_owned(),
        }
    }

    fn leave(&mut self, topic: &Topic, ticket: u64) {
        self.tickets.remove(&ticket);
        let Some(gathering) = self.gatherings.get_mut(topic) else {
            return;
        };
        gathering.retain(|_, arrival| arrival.ticket != ticket);
        if gathering.is_empty() {
            self.gatherings.remove(topic);
        }
    }
}

impl Put {
    fn topic(&self) -> Topic {
        let uploads = self.uploads.iter().filter(|_| self.scope == Scope::Keys);
        let mut keys: Vec<_> = uploads.flat_map(|upload| upload.names.clone()).collect();
        keys.sort_unstable();
        (self.scope.clone(), keys, self.seat.ranks)
    }

    fn items(&self, blobs: Vec<Blob>) -> Items {
        let mut items = Items::new();
        for (upload, blob) in self.uploads.iter().zip(blobs) {
            let item = Item {
                opaque: upload.opaque,
                blobs: vec![Rc::new(blob)],
            };
            items.extend(upload.names.iter().map(|name| (name.clone(), item.clone())));
        }
        items
    }
}

impl Actor for Controller {
    type Context = Context<Self>;
}

impl Handler<Put> for Controller {
    type Result = ResponseFuture<Result<()>>;

    fn handle(&mut self, put: Put, _: &mut Context<Self>) -> Self::Result {
        let (state, closed) = (self.state.clone(), self.open(put.ticket, Vec::new()));
        let topic = put.topic();
        let round = state.borrow_mut().begin(&topic, put.seat);
        Box::pin(async move {
            let spaces = state.borrow().spaces.clone();
            let committed = async {
                let items = space::store(&put, &spaces)
                    .await
                    .map(|blobs| put.items(blobs));
                let (outcome, decided) = oneshot::channel();
                state.borrow_mut().arrive(
                    &topic,
                    put.seat,
                    Arrival {
                        ticket: put.ticket.id,
                        round,
                        items,
                        outcome,
                    },
                );
                decided.await.ok()
            };
            let outcome = tokio::select! {
                biased;
                outcome = committed => outcome,
                () = closed => None,
            };
            let mut state = state.borrow_mut();
            let missed =
                || Err(Deadline::after(put.ticket.limit).missed(state.awaited(&topic, put.seat)));
            let outcome = outcome.unwrap_or_else(missed);
            state.leave(&topic, put.ticket.id);
            outcome
        })
    }
}

impl Handler<Lookup> for Controller {
    type Result = Result<Vec<Found>>;

    fn handle(
        &mut self,
        Lookup {
            ticket,
            scope,
            names,
        }: Lookup,
        _: &mut Context<Self>,
    ) -> Self::Result {
        let (found, lease) = self.state.borrow().catalog.find(&scope, names)?;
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
        keys.iter()
            .filter(|key| self.state.borrow_mut().catalog.delete(key))
            .count()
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

impl Handler<FindFeed> for Controller {
    type Result = Result<ActorId>;

    fn handle(&mut self, FindFeed(name): FindFeed, _: &mut Context<Self>) -> Self::Result {
        if !self.feeds.contains_key(&name) {
            let hub = self
                .proc
                .export(&Hub::fresh_name(), Hub::new(self.proc.clone()).start())?;
            self.feeds.insert(name.clone(), hub);
        }
        Ok(self.feeds[&name].id().clone())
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
        let feeds = join_all(self.feeds.drain().map(|(_, hub)| hub.stop()));
        Box::pin(async { drop(tokio::join!(volumes, feeds)) })
    }
}

remote!(Controller: Put, Lookup, Close, Delete, Exists, Keys, AddVolume, Usage, FindFeed, Dismantle);
