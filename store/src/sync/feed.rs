//! Where publishers and subscribers find each other. No version and no byte passes through it.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashMap},
    rc::Rc,
    time::Duration,
};

use actix::{Actor, Context, Handler, Message, ResponseFuture};
use actix_mesh::{Accepts, ActorId, Proc, ProcId, RemoteMessage, remote};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::source::{Confirm, Source};
use crate::{
    Error,
    error::Result,
    group::{Seat, absent},
    worker::{Deadline, fresh_id},
};

/// The relays that one pull is told of. After them it reads from the trainer.
const UPSTREAMS: usize = 8;

/// Names one stream of versions, in any proc of the mesh. Send it in a message.
///
/// It lasts until it is stopped or its proc ends, so if trainers are to be replaced, start it on another proc.
///
/// ```
/// # use actix_tensor_store::Feed;
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().start().await?;
/// let feed = Feed::start(&proc, "policy").await?;
/// assert_eq!(feed, Feed::at(proc.id(), "policy"));
/// feed.stop(&proc).await;
/// Feed::start(&proc, "policy").await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Feed {
    hub: ActorId,
    topic: TopicName,
}

/// A store's feeds share one hub, and go by their names there. A feed with a hub of its own needs none.
pub(super) type TopicName = Option<String>;

impl Feed {
    /// Starts a feed on `proc`, as the actor `name`. [`Store::feed`](crate::Store::feed) keeps feeds by name too.
    pub async fn start(proc: &Proc, name: &str) -> Result<Self> {
        let home = actix_mesh::plugin::ProcExt::downgrade(proc);
        proc.start_actor(name, || async { Ok(Hub::new(home)) })
            .await?;
        Ok(Self::at(proc.id(), name))
    }

    /// The feed that was started on `home` as `name`. Nothing is checked until it is used.
    pub fn at(home: ProcId, name: &str) -> Self {
        Self {
            hub: ActorId::new(home, name),
            topic: None,
        }
    }

    pub(crate) fn in_hub(hub: ActorId, name: &str) -> Self {
        Self {
            hub,
            topic: Some(name.to_owned()),
        }
    }

    /// Stops it, from any proc, and frees its name. Nobody can join it afterwards, and pulls that need it fail. A store's
    /// feed forgets its members instead, and starts anew when it is next used.
    pub async fn stop(&self, proc: &Proc) {
        let hub = proc.addr::<Hub>(self.hub.clone());
        match self.topic {
            Some(_) => drop(hub.send(Forget(self.topic.clone())).await),
            None => drop(hub.stop().await),
        }
    }

    pub(super) async fn ask<M: RemoteMessage>(
        &self,
        proc: &Proc,
        message: impl FnOnce(TopicName) -> M,
        deadline: Deadline,
    ) -> Result<M::Result>
    where
        Hub: Accepts<M>,
    {
        let hub = proc.addr::<Hub>(self.hub.clone());
        let answer = hub
            .send(message(self.topic.clone()))
            .timeout(deadline.left())
            .await;
        answer.map_err(|error| deadline.unanswered("the feed", error))
    }
}

#[derive(Default, Clone)]
struct Seats {
    ranks: usize,
    taken: BTreeMap<usize, ActorId>,
}

impl Seats {
    fn are_full(&self) -> bool {
        self.ranks > 0 && self.taken.len() == self.ranks
    }

    fn clash(&self, seat: Seat) -> Option<String> {
        let (rank, other) = self
            .taken
            .iter()
            .find(|(rank, _)| **rank == seat.rank || self.ranks != seat.ranks)?;
        let (ranks, proc) = (self.ranks, other.proc());
        Some(format!(
            "can't publish as rank {} of {}: rank {rank} of {ranks} is publishing from {proc}; \
             close that one, or give each publisher its own rank",
            seat.rank, seat.ranks
        ))
    }
}

struct Member {
    relay: ActorId,
    /// Subscribers with the same tensors and shards have the same.
    layout: u64,
    /// What it last pulled as a relay, and that pull's ticket.
    pull: Option<(Edition, u64)>,
}

/// One feed's state. A dead publisher keeps its seat until another needs it, so that pulls can name it.
#[derive(Default)]
struct Topic {
    seats: watch::Sender<Seats>,
    /// In the order that they last enlisted.
    members: RefCell<Vec<Member>>,
    /// The publishers and subscribers that are running.
    users: Cell<usize>,
}

pub(crate) struct Hub {
    proc: Proc,
    /// A topic is here only while it has users.
    topics: Rc<RefCell<HashMap<TopicName, Rc<Topic>>>>,
}

impl Hub {
    pub fn new(proc: Proc) -> Self {
        Self {
            proc,
            topics: Rc::default(),
        }
    }

    pub fn fresh_name() -> String {
        format!("feeds-{:016x}", fresh_id())
    }

    fn topic(&self, name: &TopicName) -> Option<Rc<Topic>> {
        self.topics.borrow().get(name).cloned()
    }

    /// The topic, which stays for as long as the actor `user` does.
    fn topic_for(&self, name: TopicName, user: ActorId) -> Rc<Topic> {
        let topic = self
            .topics
            .borrow_mut()
            .entry(name.clone())
            .or_default()
            .clone();
        topic.users.update(|users| users + 1);

        let ended = self.proc.addr::<()>(user.clone()).ended();
        let topics = self.topics.clone();
        let used = topic.clone();
        actix::spawn(async move {
            ended.await;
            used.members
                .borrow_mut()
                .retain(|member| member.relay != user);
            used.users.update(|users| users - 1);

            let mut topics = topics.borrow_mut();
            let is_listed = topics
                .get(&name)
                .is_some_and(|listed| Rc::ptr_eq(listed, &used));
            if is_listed && used.users.get() == 0 {
                topics.remove(&name);
            }
        });
        topic
    }
}

impl Actor for Hub {
    type Context = Context<Self>;
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<()>")]
pub(super) struct Join {
    pub topic: TopicName,
    pub seat: Seat,
    pub source: ActorId,
}

impl Handler<Join> for Hub {
    type Result = ResponseFuture<Result<()>>;

    fn handle(
        &mut self,
        Join {
            topic,
            seat,
            source,
        }: Join,
        _: &mut Context<Self>,
    ) -> Self::Result {
        let seats = self.topic_for(topic, source.clone()).seats.clone();
        let proc = self.proc.clone();
        Box::pin(async move {
            let before = seats.borrow().clone();
            if before.clash(seat).is_some() {
                // All the dead go at once, so that a pull waits for the whole of a trainer that is restarting.
                let is_gone = |id: &ActorId| proc.addr::<Source>(id.clone()).send(Confirm(0));
                let answers = join_all(before.taken.values().map(is_gone)).await;
                let gone = before
                    .taken
                    .values()
                    .zip(answers)
                    .filter(|(_, answer)| !matches!(answer, Ok(Ok(_))));
                let gone: Vec<_> = gone.map(|(id, _)| id).collect();
                seats.send_modify(|seats| seats.taken.retain(|_, id| !gone.contains(&&*id)));
            }
            if let Some(clash) = seats.borrow().clash(seat) {
                return Err(Error::Invalid(clash));
            }
            seats.send_modify(|seats| {
                seats.ranks = seat.ranks;
                seats.taken.insert(seat.rank, source);
            });
            Ok(())
        })
    }
}

/// Waits a while for every rank. The error says which are missing.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Vec<ActorId>, String>")]
pub(super) struct Roster {
    pub topic: TopicName,
    pub wait: Duration,
}

impl Handler<Roster> for Hub {
    type Result = ResponseFuture<Result<Vec<ActorId>, String>>;

    fn handle(&mut self, Roster { topic, wait }: Roster, _: &mut Context<Self>) -> Self::Result {
        let topic = self.topic(&topic).unwrap_or_default();
        Box::pin(async move {
            let mut seats = topic.seats.subscribe();
            drop(tokio::time::timeout(wait, seats.wait_for(Seats::are_full)).await);
            match &*seats.borrow() {
                seats if seats.are_full() => Ok(seats.taken.values().cloned().collect()),
                Seats { ranks: 0, .. } => Err("a publisher to start".to_owned()),
                Seats { ranks, taken } => Err(format!(
                    "{} to publish",
                    absent(*ranks, |rank| taken.contains_key(&rank))
                )),
            }
        })
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct Subscribe {
    pub topic: TopicName,
    pub relay: ActorId,
    pub layout: u64,
}

impl Handler<Subscribe> for Hub {
    type Result = ();

    fn handle(
        &mut self,
        Subscribe {
            topic,
            relay,
            layout,
        }: Subscribe,
        _: &mut Context<Self>,
    ) {
        let topic = self.topic_for(topic, relay.clone());
        topic.members.borrow_mut().push(Member {
            relay,
            layout,
            pull: None,
        });
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct Forget(TopicName);

impl Handler<Forget> for Hub {
    type Result = ();

    fn handle(&mut self, Forget(topic): Forget, _: &mut Context<Self>) {
        self.topics.borrow_mut().remove(&topic);
    }
}

/// One version from one set of publishers.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Edition {
    pub roster: u64,
    pub version: u64,
}

/// Joins the chain of pulls of one edition. The answer is the relays to try, each with its pull's ticket, or `None`
/// if no other subscriber has this layout.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Option<Vec<(ActorId, u64)>>")]
pub(super) struct Enlist {
    pub topic: TopicName,
    pub relay: ActorId,
    pub layout: u64,
    pub edition: Edition,
    pub ticket: u64,
}

impl Handler<Enlist> for Hub {
    type Result = Option<Vec<(ActorId, u64)>>;

    fn handle(&mut self, enlist: Enlist, _: &mut Context<Self>) -> Self::Result {
        let Enlist {
            topic,
            relay,
            layout,
            edition,
            ticket,
        } = enlist;
        let topic = self.topic(&topic)?;
        let mut members = topic.members.borrow_mut();
        let place = members.iter().position(|member| member.relay == relay)?;
        members.remove(place);

        // Only earlier pulls are offered, so no two can wait for each other.
        let mut has_peers = false;
        let mut ahead = Vec::new();
        for member in members
            .iter()
            .rev()
            .filter(|member| member.layout == layout)
        {
            has_peers = true;
            if let Some((pulled, ticket)) = member.pull
                && pulled == edition
            {
                ahead.push((member.relay.clone(), ticket));
            }
        }
        let host = relay.proc().address().ip();
        ahead.sort_by_key(|(other, _)| other.proc().address().ip() != host);
        ahead.truncate(UPSTREAMS);

        let pull = has_peers.then_some((edition, ticket));
        members.push(Member {
            relay,
            layout,
            pull,
        });
        has_peers.then_some(ahead)
    }
}

remote!(Hub: Join, Roster, Subscribe, Forget, Enlist);
