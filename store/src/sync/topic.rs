//! What a hub knows of one feed. It has no I/O, and its clock is the hub's count of ticks.
//!
//! - The publishers, one for each rank. One that has ended keeps its rank until another asks for
//!   it, so that pulls can say which is gone. They are a trainer only if they are of one job.
//! - The subscribers, each with its last relayed pull.
//!
//! Members go by their actors' names, which are random, and outlast their procs' incarnations.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fmt,
    time::SystemTime,
};

use actix_mesh::ActorId;

use super::{
    protocol::{
        Epoch, JoinRelays, Listing, PublisherState, RelayedPull, SubscriberState, TrainerId,
        UNKNOWN_LAYOUT, Upstreams,
    },
    tree,
};
use crate::{
    error::{Error, Result},
    rank::{Rank, describe_missing},
    status::{FeedStatus, PublisherStatus, SubscriberStatus},
};

/// A hub's time, in half seconds. A hub that is suspended counts none, and so blames nobody.
pub(super) type Tick = u64;
/// A member that has missed about three heartbeats is *silent*.
pub(super) const SILENT_TICKS: Tick = 6;
/// A trainer that is running has found a new hub by then.
const SETTLING_TICKS: Tick = 5;

struct Publishing {
    server: ActorId,
    state: PublisherState,
    heard: Tick,
    ended: Option<Tick>,
}

impl fmt::Display for Publishing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let address = self.server.proc().address();
        write!(f, "rank {} at {address}", self.state.rank.index)
    }
}

struct Subscription {
    relay: ActorId,
    state: SubscriberState,
    heard: Tick,
    /// Its last pull, if it relays that.
    last_pull: Option<LastPull>,
}

#[derive(Clone, Copy)]
struct LastPull {
    epoch: Epoch,
    pull_id: u64,
    /// Among all the topic's pulls.
    number: u64,
}

pub(super) struct Topic {
    created: Tick,
    /// How many ranks there are to be. It is 0 until the first has joined.
    ranks: usize,
    /// By rank.
    publishers: BTreeMap<usize, Publishing>,
    /// By their relays' names.
    subscriptions: HashMap<String, Subscription>,
    pulls: u64,
}

// The trainer.
impl Topic {
    pub fn new(now: Tick) -> Self {
        Self {
            created: now,
            ranks: 0,
            publishers: BTreeMap::new(),
            subscriptions: HashMap::new(),
            pulls: 0,
        }
    }

    pub fn has_publisher(&self, rank: Rank, server: &ActorId) -> bool {
        let holder = self.publishers.get(&rank.index);
        holder.is_some_and(|holder| holder.server.name() == server.name())
    }

    /// Another publisher than `server` that has this rank, or counts the ranks otherwise.
    fn rival(&self, rank: Rank, server: &ActorId) -> Option<&Publishing> {
        let holder = if rank.count == self.ranks {
            self.publishers.get(&rank.index)
        } else {
            self.publishers.values().next()
        };
        holder.filter(|holder| holder.server.name() != server.name())
    }

    pub fn in_the_way(&self, rank: Rank, server: &ActorId) -> Option<ActorId> {
        self.rival(rank, server).map(|rival| rival.server.clone())
    }

    /// The ranks in a newcomer's way, if they must yield: their job is earlier than the newcomer's,
    /// and lacks some rank. Ranks often outlast a colleague's crash by minutes.
    pub fn leftovers(&self, newcomer: &PublisherState, server: &ActorId) -> Vec<ActorId> {
        let Some(rival) = self.rival(newcomer.rank, server) else {
            return Vec::new();
        };
        let (Some(theirs), Some(ours)) = (&rival.state.job, &newcomer.job) else {
            return Vec::new();
        };

        let we_started = self.start_of(ours).unwrap_or(newcomer.started);
        if theirs == ours || self.is_whole() || self.start_of(theirs) > Some(we_started) {
            return Vec::new();
        }

        // The rival's colleagues may be about to join the newcomer's job.
        if newcomer.rank.count == self.ranks {
            return vec![rival.server.clone()];
        }
        self.servers().cloned().collect()
    }

    fn start_of(&self, job: &str) -> Option<SystemTime> {
        let states = self.publishers.values().map(|one| &one.state);
        let of_job = states.filter(|state| state.job.as_deref() == Some(job));
        of_job.map(|state| state.started).min()
    }

    pub fn version_of(&self, server: &ActorId) -> Option<u64> {
        let publishing = self.publishers.values().find(|one| one.server == *server);
        publishing.map(|one| one.state.version)
    }

    /// Whether a publisher was only declared dead, and so may still be running.
    pub fn has_ended_in_silence(&self, server: &ActorId) -> bool {
        let publishing = self.publishers.values().find(|one| one.server == *server);
        publishing.is_some_and(|one| {
            one.ended
                .is_some_and(|ended| ended - one.heard >= SILENT_TICKS)
        })
    }

    pub fn note_publisher(
        &mut self,
        server: ActorId,
        state: PublisherState,
        now: Tick,
    ) -> Result<()> {
        if let Some(rival) = self.rival(state.rank, &server) {
            let Rank { index, count } = state.rank;
            let cure = match (&rival.state.job, &state.job) {
                (Some(theirs), Some(ours)) if theirs != ours => {
                    format!("end the job {theirs:?}, or give this other job a feed of its own")
                }
                _ => "close that one, or give each publisher its own rank".to_owned(),
            };
            return Err(Error::Invalid(format!(
                "can't publish as rank {index} of {count}: rank {} of {} is publishing from {}; \
                 {cure}",
                rival.state.rank.index,
                self.ranks,
                rival.server.proc()
            )));
        }

        self.ranks = state.rank.count;
        let publishing = Publishing {
            server,
            state,
            heard: now,
            ended: None,
        };
        self.publishers
            .insert(publishing.state.rank.index, publishing);
        Ok(())
    }

    pub fn servers(&self) -> impl Iterator<Item = &ActorId> {
        self.publishers
            .values()
            .map(|publishing| &publishing.server)
    }

    /// Frees the ranks of these servers.
    pub fn evict(&mut self, servers: &[ActorId]) {
        self.publishers
            .retain(|_, publishing| !servers.contains(&publishing.server));
    }

    fn has_every_rank(&self) -> bool {
        self.ranks > 0 && self.publishers.len() == self.ranks
    }

    /// Two ranks that are of different jobs. A rank that names no job goes with any.
    fn strangers(&self) -> Option<[&Publishing; 2]> {
        let mut named = self
            .publishers
            .values()
            .filter(|one| one.state.job.is_some());
        let first = named.next()?;
        let other = named.find(|other| other.state.job != first.state.job)?;
        Some([first, other])
    }

    /// Whether the ranks make one trainer, though some may have ended.
    fn is_whole(&self) -> bool {
        self.has_every_rank() && self.strangers().is_none()
    }

    /// The error says what a pull has yet to wait for.
    pub fn list_publishers(&self) -> Result<Listing, String> {
        if self.ranks == 0 {
            return Err("a publisher to start".to_owned());
        }
        if !self.has_every_rank() {
            let missing = describe_missing(self.ranks, |rank| self.publishers.contains_key(&rank));
            return Err(format!("{missing} to publish"));
        }
        if let Some([one, other]) = self.strangers() {
            return Err(format!(
                "all ranks to be of one job ({one} and {other} are not; \
                 end the one that is left over)"
            ));
        }

        Ok(Listing {
            servers: self.servers().cloned().collect(),
            is_attached: self.publishers.values().any(|one| one.state.is_attached),
        })
    }

    /// The trainer, if all its ranks are there and none is silent.
    pub fn trainer(&self, now: Tick) -> Option<TrainerId> {
        let is_there = |one: &Publishing| one.ended.is_none() && now - one.heard < SILENT_TICKS;
        (self.is_whole() && self.publishers.values().all(is_there))
            .then(|| TrainerId::of(self.servers()))
    }
}

// The subscribers.
impl Topic {
    pub fn note_subscriber(&mut self, relay: ActorId, state: SubscriberState, now: Tick) {
        let last = self.subscriptions.remove(relay.name());
        let subscription = Subscription {
            state,
            heard: now,
            last_pull: last.and_then(|last| last.last_pull),
            relay,
        };

        let name = subscription.relay.name().to_owned();
        self.subscriptions.insert(name, subscription);
    }

    /// Notes a pull, and gives the earlier ones that it can read from.
    pub fn join_relays(&mut self, join: &JoinRelays, now: Tick) -> Option<Upstreams> {
        let own_name = join.pull.relay.name();
        let own = self.subscriptions.get_mut(own_name)?;
        own.state.layout = join.layout;
        own.last_pull = None;

        let mut hosts = HashSet::new();
        let mut alike = 0;
        let mut earlier = Vec::new();
        for other in self.subscriptions.values() {
            if other.state.layout != join.layout || now - other.heard >= SILENT_TICKS {
                continue;
            }

            alike += 1;
            hosts.insert(other.relay.proc().address().ip());
            if other.relay.name() != own_name {
                earlier.extend(other.pull_of(join.epoch, join.layout));
            }
        }
        if alike < 2 {
            return None;
        }

        self.pulls += 1;
        self.subscriptions.get_mut(own_name)?.last_pull = Some(LastPull {
            epoch: join.epoch,
            pull_id: join.pull.pull_id,
            number: self.pulls,
        });

        earlier.sort_by_key(|(number, _)| *number);
        let earlier: Vec<_> = earlier.into_iter().map(|(_, pull)| pull).collect();
        Some(tree::choose(
            &earlier,
            tree::host_of(&join.pull),
            hosts.len(),
        ))
    }

    /// Some of the subscribers that hold the latest version in `layout`, or else `version` of the
    /// same trainer. `None` while there is a trainer, or may be one that the hub has yet to hear of.
    pub fn list_holders(
        &self,
        layout: u64,
        version: Option<u64>,
        now: Tick,
    ) -> Option<(Epoch, Vec<RelayedPull>)> {
        let is_settled = self.ranks > 0 || now - self.created >= SETTLING_TICKS;
        if !is_settled || self.trainer(now).is_some() {
            return None;
        }

        let mut holdings = Vec::new();
        for other in self.subscriptions.values() {
            if let Some(holding) = other.state.holding
                && (holding.layout == layout || layout == UNKNOWN_LAYOUT)
                && now - other.heard < SILENT_TICKS
            {
                holdings.push((holding, &other.relay));
            }
        }

        let epochs = holdings.iter().map(|(holding, _)| holding.epoch);
        let latest = epochs.reduce(|one, other| if other.is_after(&one) { other } else { one })?;
        let wanted = version.unwrap_or(latest.version);
        holdings.retain(|(holding, _)| {
            holding.epoch.trainer == latest.trainer && holding.epoch.version == wanted
        });

        // Each newcomer starts with another holder, which spreads the load.
        let epoch = holdings.first()?.0.epoch;
        let first = crate::id::fresh_id() as usize % holdings.len();
        holdings.rotate_left(first);

        let some = holdings.into_iter().take(tree::MAX_UPSTREAMS);
        let pulls = some.map(|(holding, relay)| RelayedPull {
            relay: relay.clone(),
            pull_id: holding.pull_id,
        });
        Some((epoch, pulls.collect()))
    }
}

impl Subscription {
    /// Its pull of `epoch`, after that pull's place in their order.
    fn pull_of(&self, epoch: Epoch, layout: u64) -> Option<(u64, RelayedPull)> {
        let (number, pull_id) = match (self.last_pull, self.state.holding) {
            (Some(pull), _) if pull.epoch == epoch => (pull.number, pull.pull_id),
            // It had no peers at the time, or this hub was not there yet.
            (_, Some(held)) if held.epoch == epoch && held.layout == layout => (0, held.pull_id),
            _ => return None,
        };

        let relay = self.relay.clone();
        Some((number, RelayedPull { relay, pull_id }))
    }
}

// Both.
impl Topic {
    /// Takes a member off, unless a later incarnation of it has come meanwhile.
    pub fn note_ended(&mut self, member: &ActorId, now: Tick) {
        let subscription = self.subscriptions.get(member.name());
        if subscription.is_some_and(|subscription| subscription.relay == *member) {
            self.subscriptions.remove(member.name());
            return;
        }

        for publishing in self.publishers.values_mut() {
            if publishing.server == *member {
                publishing.ended = Some(now);
            }
        }
    }

    /// The actors of the members that are running.
    pub fn members(&self) -> impl Iterator<Item = &ActorId> {
        let running = self.publishers.values().filter(|one| one.ended.is_none());
        let relays = self.subscriptions.values().map(|one| &one.relay);
        running.map(|one| &one.server).chain(relays)
    }

    pub fn status(&self, name: &str) -> FeedStatus {
        let versions = self.publishers.values().map(|one| one.state.version);
        let version = versions.min().filter(|_| self.is_whole());

        let running = self.publishers.values().filter(|one| one.ended.is_none());
        let publishers = running.map(|one| PublisherStatus {
            proc: one.server.proc().first().to_string(),
            rank: one.state.rank.index,
            version: one.state.version,
            job: one.state.job.clone(),
        });

        let trainer = TrainerId::of(self.servers());
        let lag = |live: Epoch, latest: u64| {
            if live.trainer == trainer {
                latest.saturating_sub(live.version)
            } else {
                latest + 1
            }
        };

        let mut subscriptions: Vec<_> = self.subscriptions.values().collect();
        subscriptions.sort_by_key(|one| &one.relay);
        let subscribers = subscriptions.into_iter().map(|one| SubscriberStatus {
            proc: one.relay.proc().first().to_string(),
            version: one.state.live.map(|live| live.version),
            lag: one
                .state
                .live
                .zip(version)
                .map(|(live, latest)| lag(live, latest)),
            is_of_earlier_trainer: version.is_some()
                && one.state.live.is_some_and(|live| live.trainer != trainer),
            fetched: one.state.fetched,
            last_pull: one.state.last_pull.clone(),
        });

        FeedStatus {
            name: name.to_owned(),
            version,
            ranks: self.ranks,
            publishers: publishers.collect(),
            subscribers: subscribers.collect(),
        }
    }
}
