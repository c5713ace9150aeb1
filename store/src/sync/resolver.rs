//! The first half of a pull, which writes nothing: it finds a version, and where to read it.
//!
//! As a rule that is the trainer, at whose ranks it pins the version. The publishers are remembered
//! from pull to pull, so the hub is asked only at first and when they change, and pulls go on while
//! the hub is away. While the trainer is away, subscribers that hold a version take its place.
//!
//! Where one program has started all the parties, it must hear of a death, so a pull fails as soon
//! as a party is gone. Where either side has *attached* by an address, parties come and go by
//! themselves, and a pull waits for them until its deadline.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use actix_mesh::{ActorId, RemoteAddr};
use actix_mesh_runtime::Deadline;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::{
    attendance::News,
    feed::HubClient,
    pins::{Pinned, Servers, trainer_of},
    protocol::{Epoch, ListHolders, ListPublishers, RelayedPull, Standing, TrainerId},
    relay::{AwaitChunk, DescribeHeld, Description, Relay},
    request::VersionSelector,
    snapshot_store::VersionReq,
    source::{Holders, Source},
};
use crate::{
    deadline::DeadlineExt,
    error::{Error, Result},
    home::{CONNECT_TIMEOUT, RETRY_PAUSE},
    id::fresh_id,
    worker::Worker,
};

/// How long the hub or a holder has to answer, beyond any wait that was asked of it.
const GRACE: Duration = Duration::from_secs(1);
/// The longest that one question waits at the hub, where it outlasts a pull that is dropped.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// How long a holder has to describe its version, for which it reads all its tensors.
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(30);

/// What a pull is looking for.
#[derive(Clone, Copy)]
pub(super) struct Search {
    pub selector: VersionSelector,
    /// That of the destination, if other subscribers may serve it.
    pub layout: Option<u64>,
    pub deadline: Deadline,
}

/// Turns one subscriber's version selectors into sources.
pub(super) struct Resolver {
    pub hub: HubClient,
    pub news: News,
    worker: Arc<Worker>,
    /// The name of the subscriber's relay.
    own_name: String,
    known: Mutex<Option<Servers>>,
    is_trainer_attached: AtomicBool,
    last_pulled: Mutex<Option<Epoch>>,
}

impl Resolver {
    pub fn new(hub: HubClient, news: News, worker: Arc<Worker>, own_name: &str) -> Self {
        Self {
            hub,
            news,
            worker,
            own_name: own_name.to_owned(),
            known: Mutex::default(),
            is_trainer_attached: AtomicBool::new(false),
            last_pulled: Mutex::default(),
        }
    }

    /// Whether the parties are separate programs.
    pub fn waits_for_parties(&self) -> bool {
        self.hub.is_attached() || self.is_trainer_attached.load(Relaxed)
    }

    /// The next version is counted from this one.
    pub fn note_pulled(&self, epoch: Epoch) {
        *self.last_pulled.lock() = Some(epoch);
    }

    /// Waits until there is a version that the search accepts.
    pub async fn find(&self, search: Search) -> Result<Source> {
        let pinned = tokio::select! {
            biased;
            pinned = self.pin(search) => pinned,
            holders = self.await_holders(search) => return Ok(Source::Holders(holders)),
        };

        // A newcomer has nothing to go on with, so a peer's version is better than the error.
        let is_newcomer = self.last_pulled.lock().is_none();
        if let Err(Error::PublisherGone { .. }) = pinned
            && is_newcomer
            && let Some(holders) = self.find_holders(search).await
        {
            return Ok(Source::Holders(holders));
        }
        pinned.map(Source::Trainer)
    }

    /// Ends when the hub has another trainer than this one. A host that has vanished would
    /// otherwise be waited for until the liveness limit.
    pub async fn superseded(&self, trainer: TrainerId) {
        let mut news = self.news.clone();
        news.mark_unchanged();

        // The first answer may have left the hub before this trainer was known.
        let mut in_a_row = 0;
        while news.changed().await.is_ok() {
            match *news.borrow_and_update() {
                Some(Standing::Trainer(other)) if other != trainer => in_a_row += 1,
                _ => in_a_row = 0,
            }
            if in_a_row == 2 {
                return;
            }
        }
        pending().await
    }
}

// From the trainer.
impl Resolver {
    /// Waits until a version that the search accepts is pinned at every rank.
    async fn pin(&self, search: Search) -> Result<Pinned> {
        let deadline = search.deadline;
        let mut servers = match self.known_servers() {
            Some(servers) => servers,
            None => self.look_up(deadline).await?,
        };

        loop {
            let trainer = trainer_of(&servers);
            let wanted = self.version_req(search.selector, trainer);
            let pinning = Pinned::acquire(servers.clone(), wanted, self.worker.clone(), deadline);

            let gone = tokio::select! {
                biased;
                pinned = pinning => match pinned {
                    Err(gone @ Error::PublisherGone { .. }) => gone,
                    result => return result,
                },
                () = self.superseded(trainer) => {
                    servers = self.look_up(deadline).await?;
                    continue;
                }
            };
            servers = self.successors(&servers, gone, deadline).await?;
        }
    }

    /// The publishers of the last pull, unless the hub has told of others since.
    fn known_servers(&self) -> Option<Servers> {
        let servers = self.known.lock().clone()?;

        match *self.news.borrow() {
            Some(Standing::Trainer(latest)) if latest != trainer_of(&servers) => None,
            _ => Some(servers),
        }
    }

    fn version_req(&self, selector: VersionSelector, trainer: TrainerId) -> VersionReq {
        match (selector, *self.last_pulled.lock()) {
            (VersionSelector::Version(version), _) => VersionReq::Exactly(version),
            (VersionSelector::Next, Some(last)) if last.trainer == trainer => {
                VersionReq::AtLeast(last.version + 1)
            }
            (VersionSelector::Next | VersionSelector::Latest, _) => VersionReq::AtLeast(0),
        }
    }

    /// The servers to try after one of `failed` was `gone`: the same ones if they have come back,
    /// or those that have taken their place.
    async fn successors(
        &self,
        failed: &Servers,
        gone: Error,
        deadline: Deadline,
    ) -> Result<Servers> {
        let is_alive = |server: &RemoteAddr<_>| {
            let cause = self.worker.proc.cause_of_death(server.id().proc());
            cause.is_none()
        };
        let are_new = |servers: &Servers| servers != failed && servers.iter().all(is_alive);

        loop {
            let waiting_for = match self.ask_for_servers(deadline).await {
                Ok(Ok(listed)) if are_new(&listed) => return Ok(listed),
                Ok(Ok(listed)) if self.waits_for_parties() => self.explain_wait(&gone, &listed),
                Ok(Err(missing)) => missing,
                Err(error @ (Error::Timeout { .. } | Error::Unreachable { .. })) => {
                    return Err(error);
                }
                Ok(Ok(_)) | Err(_) => return Err(gone),
            };
            if deadline.has_passed() {
                return Err(deadline.missed(waiting_for));
            }

            // The hub may be away too, and these need none.
            let revived = self.revive(failed.iter().map(RemoteAddr::id)).await;
            if are_new(&revived) {
                *self.known.lock() = Some(revived.clone());
                return Ok(revived);
            }
            sleep(RETRY_PAUSE.min(deadline.left())).await;
        }
    }

    fn explain_wait(&self, gone: &Error, servers: &Servers) -> String {
        let is_loopback = |id: &ActorId| id.proc().address().ip().is_loopback();
        let is_hidden = servers.iter().any(|server| is_loopback(server.id()))
            && !self.worker.proc.id().address().ip().is_loopback();

        if is_hidden {
            return "a trainer that other hosts can reach; give it the store's address as they \
                    know it, and not a loopback one"
                .to_owned();
        }
        format!("a trainer, since {gone}")
    }

    /// Their addresses, at incarnations that are alive where there are any.
    async fn revive<'a>(&self, servers: impl Iterator<Item = &'a ActorId>) -> Servers {
        let revive = |server| self.worker.revive_actor(server);
        join_all(servers.map(revive)).await.into()
    }

    /// Waits until the hub has a publisher for every rank, and remembers them.
    async fn look_up(&self, deadline: Deadline) -> Result<Servers> {
        loop {
            match self.ask_for_servers(deadline).await? {
                Ok(servers) => return Ok(servers),
                Err(missing) if deadline.has_passed() => return Err(deadline.missed(missing)),
                Err(_) => {}
            }
        }
    }

    /// Asks the hub once. The inner error says what there is to wait for.
    async fn ask_for_servers(&self, deadline: Deadline) -> Result<Result<Servers, String>> {
        let wait = deadline.left().min(LONGEST_WAIT);
        let question = |topic| ListPublishers { topic, wait };

        // A hub that has an address may be replaced while it is silent.
        let is_attached = self.hub.is_attached();
        let limit = if is_attached { wait } else { deadline.left() };

        let listing = match self.hub.ask(question, Deadline::after(limit + GRACE)).await {
            Ok(Ok(listing)) => listing,
            Ok(Err(missing)) => {
                let feed = self.hub.topic.as_ref().unwrap_or(&self.hub.name);
                return Ok(Err(format!("{missing} on the feed {feed:?}")));
            }
            Err(Error::Timeout { waiting_for, .. }) if is_attached => return Ok(Err(waiting_for)),
            Err(Error::Send(error)) if is_attached || self.is_hub_revived().await => {
                sleep(RETRY_PAUSE.min(deadline.left())).await;
                return Ok(Err(format!(
                    "the store at {} ({error})",
                    self.hub.locator.home
                )));
            }
            Err(error) => return Err(error),
        };

        let servers = self.revive(listing.servers.iter()).await;
        self.is_trainer_attached.store(listing.is_attached, Relaxed);
        *self.known.lock() = Some(servers.clone());
        Ok(Ok(servers))
    }

    /// Whether a question has failed only because of a verdict that the hub's proc has outlived.
    async fn is_hub_revived(&self) -> bool {
        self.hub.locator.known().is_none() && self.hub.locator.try_find().await.is_ok()
    }
}

// From other subscribers.
impl Resolver {
    /// Ends only if the trainer is away, and other subscribers can take its place.
    async fn await_holders(&self, search: Search) -> Holders {
        let mut news = self.news.clone();

        loop {
            let has_no_trainer = |news: &Option<Standing>| *news == Some(Standing::NoTrainer);
            if search.layout.is_none() || news.wait_for(has_no_trainer).await.is_err() {
                return pending().await;
            }

            let is_newcomer = self.last_pulled.lock().is_none();
            if (is_newcomer || self.waits_for_parties())
                && let Some(holders) = self.find_holders(search).await
            {
                return holders;
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn find_holders(&self, search: Search) -> Option<Holders> {
        let layout = search.layout?;
        let version = match search.selector {
            VersionSelector::Version(version) => Some(version),
            VersionSelector::Latest | VersionSelector::Next => None,
        };

        let question = |topic| ListHolders {
            topic,
            layout,
            version,
        };
        let limit = Deadline::after(CONNECT_TIMEOUT.min(search.deadline.left()));
        let (epoch, pulls) = self.hub.ask(question, limit).await.ok()??;

        // Only a version that was named takes a subscriber back.
        let is_acceptable = match (search.selector, *self.last_pulled.lock()) {
            (VersionSelector::Next, Some(last)) => epoch.is_after(&last),
            (VersionSelector::Latest, Some(last)) => !last.is_after(&epoch),
            (VersionSelector::Version(_), _) | (_, None) => true,
        };
        if !is_acceptable {
            return None;
        }

        // The hub takes some seconds to notice a holder that is suspended.
        let answers = join_all(pulls.iter().map(|pull| self.answers(pull))).await;
        let answering = pulls
            .into_iter()
            .zip(answers)
            .filter(|(_, answers)| *answers);
        let mut pulls: Vec<_> = answering.map(|(pull, _)| pull).collect();

        // Its own copy is the nearest, and then those on its host.
        let host = self.worker.proc.id().address().ip();
        pulls.sort_by_key(|pull| {
            let is_own = pull.relay.name() == self.own_name;
            (!is_own, pull.relay.proc().address().ip() != host)
        });

        while let Some(first) = pulls.first() {
            if let Some(description) = self.describe(first, search.deadline).await {
                return Some(Holders {
                    epoch,
                    layout,
                    pulls,
                    description,
                    pull_id: fresh_id(),
                });
            }
            pulls.remove(0);
        }
        None
    }

    async fn answers(&self, holder: &RelayedPull) -> bool {
        let relay = self.worker.revive_actor::<Relay>(&holder.relay).await;
        let question = AwaitChunk {
            pull_id: holder.pull_id,
            needed: 0,
            limit: Duration::ZERO,
            known: 0,
            wants_handles: false,
        };
        matches!(relay.send(question).timeout(GRACE).await, Ok(Some(_)))
    }

    async fn describe(&self, holder: &RelayedPull, deadline: Deadline) -> Option<Description> {
        let relay = self.worker.revive_actor::<Relay>(&holder.relay).await;
        let pull_id = holder.pull_id;

        let limit = DESCRIBE_TIMEOUT.min(deadline.left());
        relay
            .send(DescribeHeld { pull_id })
            .timeout(limit)
            .await
            .ok()?
    }
}
