//! The actor behind feeds, where publishers and subscribers find each other.
//!
//! No version and no tensor's bytes pass through it, and all that it knows is soft state: its
//! members' heartbeats rebuild that within a second (`attendance.rs`). It keeps a feed's state, its
//! *topic*, only while that has members.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    rc::Rc,
    time::Duration,
};

use actix::{Actor, AsyncContext, Context, Handler, MessageResult, ResponseFuture};
use actix_mesh::{ActorId, Fault, Proc, ProcId, SendError, remote};
use futures_util::future::join_all;
use tokio::sync::Notify;

use super::{
    protocol::{
        Attend, Epoch, GetStatus, HubId, JoinRelays, ListHolders, ListPublishers, Listing,
        Membership, Process, PublisherState, RelayedPull, RemoveTopic, Role, Standing, TopicName,
        Upstreams,
    },
    server::{Describe, VersionServer},
    topic::{SILENT_TICKS, Tick, Topic},
};
use crate::{
    error::{Error, Result},
    id::fresh_id,
    status::MemberStatus,
};

const TICK: Duration = Duration::from_millis(500);
/// How long a publisher has to answer when another asks for its rank. A host that has vanished
/// would otherwise keep its successor out until the liveness limit.
pub(super) const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// How many of the publishers that have lost their ranks are remembered.
const MAX_SUPERSEDED: usize = 4096;

/// A proc that sends heartbeats.
struct Attendee {
    id: ProcId,
    process: Process,
    heard: Tick,
    /// Whether it has attached to the store, and so is a member even with no feed.
    has_attached: bool,
}

#[derive(Default)]
struct State {
    now: Tick,
    topics: HashMap<TopicName, Topic>,
    /// By their first ids.
    procs: BTreeMap<ProcId, Attendee>,
    /// The members' actors whose end is awaited.
    watched: HashSet<ActorId>,
    /// The names of the members of topics that were removed.
    dismissed: HashSet<String>,
    /// The names of the publishers whose trainer another has replaced.
    superseded: VecDeque<String>,
}

impl State {
    fn supersede(&mut self, servers: &[ActorId]) {
        let names = servers.iter().map(|id| id.name().to_owned());
        self.superseded.extend(names);

        let excess = self.superseded.len().saturating_sub(MAX_SUPERSEDED);
        self.superseded.drain(..excess);
    }

    fn is_superseded(&self, server: &ActorId) -> bool {
        self.superseded.iter().any(|old| old == server.name())
    }
}

#[derive(Clone)]
pub(crate) struct Hub {
    id: HubId,
    proc: Proc,
    state: Rc<RefCell<State>>,
    /// Wakes those who wait for publishers.
    publisher_came: Rc<Notify>,
}

impl Hub {
    pub fn new(proc: Proc) -> Self {
        Self {
            id: HubId {
                proc: proc.id(),
                number: fresh_id(),
            },
            proc,
            state: Rc::default(),
            publisher_came: Rc::default(),
        }
    }

    /// Runs `change` on a topic, which is made if need be.
    fn with_topic<T>(&self, name: &TopicName, change: impl FnOnce(&mut Topic, Tick) -> T) -> T {
        let state = &mut *self.state.borrow_mut();
        let topic = state.topics.entry(name.clone());
        change(topic.or_insert_with(|| Topic::new(state.now)), state.now)
    }

    fn note_proc(&self, id: ProcId, process: Process, has_attached: bool) {
        let mut state = self.state.borrow_mut();
        let last = state.procs.remove(&id.first());
        let is_watched = last.as_ref().is_some_and(|last| last.id == id);

        let attendee = Attendee {
            id,
            process,
            heard: state.now,
            has_attached: has_attached || last.is_some_and(|last| last.has_attached),
        };
        state.procs.insert(id.first(), attendee);
        if is_watched {
            return;
        }

        let ended = self.proc.ended(id);
        let state = self.state.clone();
        actix::spawn(async move {
            ended.await;

            let procs = &mut state.borrow_mut().procs;
            if procs.get(&id.first()).is_some_and(|latest| latest.id == id) {
                procs.remove(&id.first());
            }
        });
    }

    /// Takes `member` off its topic once it has ended. The topic goes too if that was the last.
    fn watch(&self, name: &TopicName, member: &ActorId) {
        if !self.state.borrow_mut().watched.insert(member.clone()) {
            return;
        }

        let ended = self.proc.addr::<()>(member.clone()).ended();
        let state = self.state.clone();
        let name = name.clone();
        let member = member.clone();
        actix::spawn(async move {
            ended.await;

            let mut state = state.borrow_mut();
            state.watched.remove(&member);
            state.dismissed.remove(member.name());

            let now = state.now;
            if let Some(topic) = state.topics.get_mut(&name) {
                topic.note_ended(&member, now);
                if topic.members().next().is_none() {
                    state.topics.remove(&name);
                }
            }
        });
    }

    /// Gives a publisher its rank, unless one that is alive is in the way.
    async fn note_publisher(
        &self,
        name: &TopicName,
        server: &ActorId,
        state: PublisherState,
    ) -> Result<()> {
        let is_listed = self.with_topic(name, |topic, _| topic.has_publisher(state.rank, server));
        if !is_listed && self.state.borrow().is_superseded(server) {
            return Err(Error::invalid(
                "another trainer has taken this one's place; end this one, or \
                 start a new publisher once the other has gone",
            ));
        }

        if let Some(holder) = self.with_topic(name, |topic, _| topic.in_the_way(state.rank, server))
        {
            self.evict_dead(name, &holder, state.version).await;

            let leftovers = self.with_topic(name, |topic, _| topic.leftovers(&state, server));
            self.with_topic(name, |topic, _| topic.evict(&leftovers));
            self.state.borrow_mut().supersede(&leftovers);
        }

        // Another publisher may have come during that wait.
        self.with_topic(name, |topic, now| {
            topic.note_publisher(server.clone(), state, now)
        })?;
        self.publisher_came.notify_waiters();
        Ok(())
    }

    /// Frees the ranks of all that are dead or silent at once, so that a pull waits for the whole
    /// of a trainer that is restarting.
    ///
    /// If the `holder` that is in the way has ended, it alone may be being replaced, and the other
    /// ranks go on. But if it is only silent, or the newcomer's `version` starts the count anew,
    /// the whole trainer is being replaced. Its ranks then stay out, or a version could be of both.
    async fn evict_dead(&self, name: &TopicName, holder: &ActorId, version: u64) {
        // No publisher has this version, but one that is alive says so.
        let probe = |id: &ActorId| {
            let server = self.proc.addr::<VersionServer>(id.clone());
            server
                .send(Describe { version: u64::MAX })
                .timeout(PROBE_TIMEOUT)
        };
        let servers: Vec<_> = self.with_topic(name, |topic, _| topic.servers().cloned().collect());
        let answers = join_all(servers.iter().map(probe)).await;

        let mut dead = Vec::new();
        let mut is_holder_silent = false;
        for (id, answer) in servers.iter().cloned().zip(answers) {
            if id == *holder {
                let fault = answer.as_ref().err().map(SendError::fault);
                is_holder_silent = matches!(fault, Some(Fault::Timeout(_)));
            }
            if !matches!(answer, Ok(Ok(_))) {
                dead.push(id);
            }
        }

        let (was_silent, last_version) = self.with_topic(name, |topic, _| {
            (topic.has_ended_in_silence(holder), topic.version_of(holder))
        });
        let counts_anew = version == 0 && last_version > Some(0) && dead.contains(holder);
        if counts_anew {
            dead = servers;
        }
        self.with_topic(name, |topic, _| topic.evict(&dead));

        if is_holder_silent || was_silent || counts_anew {
            self.state.borrow_mut().supersede(&dead);
        }
    }

    async fn note_member(&self, proc: ProcId, membership: Membership) -> Result<Standing> {
        let Membership {
            topic,
            actor,
            role,
            last_hub,
        } = membership;

        let is_predecessor = |last: HubId| last != self.id && last.proc.is_same_proc(self.id.proc);
        if last_hub.is_some_and(is_predecessor) || self.state.borrow().dismissed.contains(&actor) {
            return Ok(Standing::Dismissed);
        }

        let member = ActorId::new(proc, &actor);
        match role {
            Role::Publisher(state) => self.note_publisher(&topic, &member, state).await?,
            Role::Subscriber(state) => self.with_topic(&topic, |topic, now| {
                topic.note_subscriber(member.clone(), state, now);
            }),
        }
        self.watch(&topic, &member);

        let trainer = self.with_topic(&topic, |topic, now| topic.trainer(now));
        Ok(trainer.map_or(Standing::NoTrainer, Standing::Trainer))
    }

    fn list_publishers(&self, name: &TopicName) -> Result<Listing, String> {
        match self.state.borrow().topics.get(name) {
            Some(topic) => topic.list_publishers(),
            None => Topic::new(0).list_publishers(),
        }
    }
}

impl Actor for Hub {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.run_interval(TICK, |hub, _| hub.state.borrow_mut().now += 1);
    }
}

impl Handler<Attend> for Hub {
    type Result = ResponseFuture<Result<(Standing, HubId)>>;

    fn handle(&mut self, attend: Attend, _: &mut Context<Self>) -> Self::Result {
        self.note_proc(attend.proc, attend.process, attend.membership.is_none());

        let hub = self.clone();
        Box::pin(async move {
            let standing = match attend.membership {
                Some(membership) => hub.note_member(attend.proc, membership).await?,
                None => Standing::NoTrainer,
            };
            Ok((standing, hub.id))
        })
    }
}

impl Handler<ListPublishers> for Hub {
    type Result = ResponseFuture<Result<Listing, String>>;

    fn handle(&mut self, message: ListPublishers, _: &mut Context<Self>) -> Self::Result {
        let hub = self.clone();

        Box::pin(async move {
            let complete = async {
                while hub.list_publishers(&message.topic).is_err() {
                    hub.publisher_came.notified().await;
                }
            };
            let _ = tokio::time::timeout(message.wait, complete).await;

            hub.list_publishers(&message.topic)
        })
    }
}

impl Handler<ListHolders> for Hub {
    type Result = Option<(Epoch, Vec<RelayedPull>)>;

    fn handle(&mut self, message: ListHolders, _: &mut Context<Self>) -> Self::Result {
        let state = self.state.borrow();
        let topic = state.topics.get(&message.topic)?;
        topic.list_holders(message.layout, message.version, state.now)
    }
}

impl Handler<JoinRelays> for Hub {
    type Result = Option<Upstreams>;

    fn handle(&mut self, join: JoinRelays, _: &mut Context<Self>) -> Self::Result {
        let state = &mut *self.state.borrow_mut();
        state
            .topics
            .get_mut(&join.topic)?
            .join_relays(&join, state.now)
    }
}

impl Handler<RemoveTopic> for Hub {
    type Result = ();

    fn handle(&mut self, RemoveTopic(name): RemoveTopic, _: &mut Context<Self>) {
        let mut state = self.state.borrow_mut();

        if let Some(topic) = state.topics.remove(&name) {
            let names = topic.members().map(|member| member.name().to_owned());
            state.dismissed.extend(names);
        }
    }
}

impl Handler<GetStatus> for Hub {
    type Result = MessageResult<GetStatus>;

    fn handle(&mut self, _: GetStatus, _: &mut Context<Self>) -> Self::Result {
        let state = self.state.borrow();

        let mut feeds = Vec::new();
        let mut on_feeds = HashSet::new();
        for (name, topic) in &state.topics {
            feeds.push(topic.status(name.as_deref().unwrap_or_default()));
            on_feeds.extend(topic.members().map(|member| member.proc().first()));
        }
        feeds.sort_by(|one, other| one.name.cmp(&other.name));

        let mut members = Vec::new();
        for (id, attendee) in &state.procs {
            if attendee.has_attached || on_feeds.contains(id) {
                members.push(MemberStatus {
                    proc: id.to_string(),
                    host: attendee.process.host.clone(),
                    pid: attendee.process.pid,
                    program: attendee.process.program.clone(),
                    is_silent: state.now - attendee.heard >= SILENT_TICKS,
                });
            }
        }
        MessageResult((members, feeds))
    }
}

remote!(Hub: Attend, ListPublishers, ListHolders, JoinRelays, RemoveTopic, GetStatus);
