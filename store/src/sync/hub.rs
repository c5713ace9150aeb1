//! The actor behind a feed, where publishers and subscribers find each other.
//!
//! No version and no tensor's bytes pass through it. It keeps two lists for each feed, or *topic*:
//!
//! - The publishers, one for each rank. A dead one keeps its rank until another asks for it, so
//!   that pulls can say which is gone.
//! - The subscribers, each with its last relayed pull. A new pull is told only of earlier ones, so
//!   no two pulls of a chain can wait for each other.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashMap},
    rc::Rc,
    time::Duration,
};

use actix::{Actor, Context, Handler, Message, ResponseFuture};
use actix_mesh::{ActorId, Proc, remote};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::server::{Confirm, VersionServer};
use crate::{
    error::{Error, Result},
    rank::{Rank, describe_missing},
};

/// How many earlier pulls a new one is told of. If all fail it, it reads from the trainer.
const MAX_UPSTREAMS: usize = 8;

/// A store's feeds share one hub, and go by their names there. A feed with a hub of its own needs
/// no name.
pub(super) type TopicName = Option<String>;

/// One version from one set of publishers. Pulls of the same epoch read the same values.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Epoch {
    /// A fingerprint of their ids.
    pub publishers: u64,
    pub version: u64,
}

/// A pull that others can read from.
#[derive(Serialize, Deserialize)]
pub(super) struct RelayedPull {
    pub relay: ActorId,
    pub pull_id: u64,
}

/// The publishers of one topic.
#[derive(Default, Clone)]
struct Publishers {
    /// How many ranks there are to be. It is 0 until the first has joined.
    ranks: usize,
    /// By rank, the servers of those that have joined.
    servers: BTreeMap<usize, ActorId>,
}

impl Publishers {
    fn are_complete(&self) -> bool {
        self.ranks > 0 && self.servers.len() == self.ranks
    }

    /// All the servers, by rank. The error says what a pull has yet to wait for.
    fn list(&self) -> Result<Vec<ActorId>, String> {
        if self.are_complete() {
            return Ok(self.servers.values().cloned().collect());
        }
        if self.ranks == 0 {
            return Err("a publisher to start".to_owned());
        }

        let missing = describe_missing(self.ranks, |rank| self.servers.contains_key(&rank));
        Err(format!("{missing} to publish"))
    }

    /// Fails if another publisher has this rank, or counts the ranks otherwise.
    fn check_vacant(&self, rank: Rank) -> Result<()> {
        let Rank { index, count } = rank;
        let in_the_way = if count == self.ranks {
            self.servers.get_key_value(&index)
        } else {
            self.servers.first_key_value()
        };

        match in_the_way {
            None => Ok(()),
            Some((other, server)) => Err(Error::Invalid(format!(
                "can't publish as rank {index} of {count}: rank {other} of {} is publishing from \
                 {}; close that one, or give each publisher its own rank",
                self.ranks,
                server.proc()
            ))),
        }
    }

    /// The servers that don't answer, or whose publisher has been dropped.
    async fn find_dead(&self, proc: &Proc) -> Vec<&ActorId> {
        // Any version will do, since a publisher that is alive answers with yes or no.
        let probe = |id: &ActorId| {
            let server = proc.addr::<VersionServer>(id.clone());
            server.send(Confirm { version: 0 })
        };
        let answers = join_all(self.servers.values().map(probe)).await;

        let mut dead = Vec::new();
        for (id, answer) in self.servers.values().zip(answers) {
            if !matches!(answer, Ok(Ok(_))) {
                dead.push(id);
            }
        }
        dead
    }
}

/// One subscriber of a topic.
struct Subscription {
    relay: ActorId,
    /// A fingerprint, which is the same for subscribers with the same tensors and shards.
    layout: u64,
    /// Its last pull, if it relays that.
    last_pull: Option<LastPull>,
}

#[derive(Clone, Copy)]
struct LastPull {
    epoch: Epoch,
    pull_id: u64,
}

/// The state of one feed.
#[derive(Default)]
struct Topic {
    publishers: watch::Sender<Publishers>,
    /// Those that joined a chain last come last.
    subscriptions: RefCell<Vec<Subscription>>,
    /// How many of its publishers and subscribers are running.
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

    fn topic(&self, name: &TopicName) -> Option<Rc<Topic>> {
        self.topics.borrow().get(name).cloned()
    }

    /// Finds or makes the topic, and keeps it for as long as the actor `user` runs.
    fn use_topic(&self, name: TopicName, user: ActorId) -> Rc<Topic> {
        let mut topics = self.topics.borrow_mut();
        let topic = topics.entry(name.clone()).or_default().clone();
        topic.users.update(|users| users + 1);

        actix::spawn(self.remove_when_ended(name, topic.clone(), user));
        topic
    }

    /// Waits for the end of `user` and takes it off `topic`, which goes too if it was the last.
    fn remove_when_ended(
        &self,
        name: TopicName,
        topic: Rc<Topic>,
        user: ActorId,
    ) -> impl Future<Output = ()> + use<> {
        let ended = self.proc.addr::<()>(user.clone()).ended();
        let topics = self.topics.clone();

        async move {
            ended.await;

            let mut subscriptions = topic.subscriptions.borrow_mut();
            subscriptions.retain(|subscription| subscription.relay != user);
            topic.users.update(|users| users - 1);

            // If the feed was stopped, its name may stand for a new topic by now.
            let mut topics = topics.borrow_mut();
            if topic.users.get() == 0
                && let Some(listed) = topics.get(&name)
                && Rc::ptr_eq(listed, &topic)
            {
                topics.remove(&name);
            }
        }
    }
}

impl Actor for Hub {
    type Context = Context<Self>;
}

/// Gives a publisher its rank, unless one that is alive is in the way.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<()>")]
pub(super) struct AddPublisher {
    pub topic: TopicName,
    pub rank: Rank,
    pub server: ActorId,
}

impl Handler<AddPublisher> for Hub {
    type Result = ResponseFuture<Result<()>>;

    fn handle(&mut self, message: AddPublisher, _: &mut Context<Self>) -> Self::Result {
        let AddPublisher {
            topic,
            rank,
            server,
        } = message;
        let publishers = self.use_topic(topic, server.clone()).publishers.clone();
        let proc = self.proc.clone();

        Box::pin(async move {
            // All the dead go at once, so that a pull waits for the whole of a trainer that is
            // restarting.
            let before = publishers.borrow().clone();
            if before.check_vacant(rank).is_err() {
                let dead = before.find_dead(&proc).await;
                publishers.send_modify(|now| now.servers.retain(|_, id| !dead.contains(&&*id)));
            }

            // Another publisher may have joined during that wait.
            publishers.borrow().check_vacant(rank)?;
            publishers.send_modify(|now| {
                now.ranks = rank.count;
                now.servers.insert(rank.index, server);
            });
            Ok(())
        })
    }
}

/// Waits for at most `wait` until every rank has a publisher, and lists their servers. The error
/// says which are missing.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Vec<ActorId>, String>")]
pub(super) struct ListPublishers {
    pub topic: TopicName,
    pub wait: Duration,
}

impl Handler<ListPublishers> for Hub {
    type Result = ResponseFuture<Result<Vec<ActorId>, String>>;

    fn handle(&mut self, message: ListPublishers, _: &mut Context<Self>) -> Self::Result {
        let topic = self.topic(&message.topic).unwrap_or_default();

        Box::pin(async move {
            let mut publishers = topic.publishers.subscribe();
            let complete = publishers.wait_for(Publishers::are_complete);
            let _ = tokio::time::timeout(message.wait, complete).await;

            publishers.borrow().list()
        })
    }
}

/// Makes a subscriber known, so that those with the same layout will relay their pulls for it.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct AddSubscriber {
    pub topic: TopicName,
    pub relay: ActorId,
    pub layout: u64,
}

impl Handler<AddSubscriber> for Hub {
    type Result = ();

    fn handle(&mut self, message: AddSubscriber, _: &mut Context<Self>) {
        let topic = self.use_topic(message.topic, message.relay.clone());

        topic.subscriptions.borrow_mut().push(Subscription {
            relay: message.relay,
            layout: message.layout,
            last_pull: None,
        });
    }
}

/// Adds a pull to the end of the chain of its epoch and layout.
///
/// The answer is the earlier pulls to read from, best first. It is empty for the head of a chain,
/// and `None` if no other subscriber has this layout, in which case there is no chain.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Option<Vec<RelayedPull>>")]
pub(super) struct JoinChain {
    pub topic: TopicName,
    pub layout: u64,
    pub epoch: Epoch,
    pub pull: RelayedPull,
}

impl Handler<JoinChain> for Hub {
    type Result = Option<Vec<RelayedPull>>;

    fn handle(&mut self, join: JoinChain, _: &mut Context<Self>) -> Self::Result {
        let topic = self.topic(&join.topic)?;
        let mut subscriptions = topic.subscriptions.borrow_mut();

        // The subscriber moves to the end of the list, with this pull in place of its last.
        let own = subscriptions
            .iter()
            .position(|subscription| subscription.relay == join.pull.relay)?;
        subscriptions.remove(own);

        let has_peers = subscriptions
            .iter()
            .any(|other| other.layout == join.layout);
        let upstreams = has_peers.then(|| choose_upstreams(&subscriptions, &join));

        let last_pull = LastPull {
            epoch: join.epoch,
            pull_id: join.pull.pull_id,
        };
        subscriptions.push(Subscription {
            relay: join.pull.relay,
            layout: join.layout,
            last_pull: has_peers.then_some(last_pull),
        });
        upstreams
    }
}

/// The pulls that `join` can read from. Those on its host come first, and then the most recent,
/// which nobody follows yet.
fn choose_upstreams(others: &[Subscription], join: &JoinChain) -> Vec<RelayedPull> {
    let mut upstreams = Vec::new();
    for other in others.iter().rev() {
        if other.layout == join.layout
            && let Some(pull) = other.last_pull
            && pull.epoch == join.epoch
        {
            upstreams.push(RelayedPull {
                relay: other.relay.clone(),
                pull_id: pull.pull_id,
            });
        }
    }

    let host_of = |pull: &RelayedPull| pull.relay.proc().address().ip();
    upstreams.sort_by_key(|upstream| host_of(upstream) != host_of(&join.pull));
    upstreams.truncate(MAX_UPSTREAMS);
    upstreams
}

/// Forgets a topic, with all its publishers and subscribers.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct RemoveTopic(pub TopicName);

impl Handler<RemoveTopic> for Hub {
    type Result = ();

    fn handle(&mut self, RemoveTopic(name): RemoveTopic, _: &mut Context<Self>) {
        self.topics.borrow_mut().remove(&name);
    }
}

remote!(Hub: AddPublisher, ListPublishers, AddSubscriber, JoinChain, RemoveTopic);
