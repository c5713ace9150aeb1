//! Keeps a member known to its hub, through every restart and pause of either.
//!
//! A task sends the hub the member's whole state once a second, and soon after each change. There
//! is no other way to join, so joining again takes no code of its own. Nothing waits for that task:
//! a commit or a pull only changes the state that it sends.

use std::{
    path::Path,
    sync::{Arc, LazyLock, OnceLock},
    time::Duration,
};

use actix_mesh::{Cause, Fault, Rejection};
use actix_mesh_runtime::Deadline;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    feed::HubClient,
    hub::PROBE_TIMEOUT,
    protocol::{Attend, HubId, Membership, Process, Role, Standing},
};
use crate::{
    deadline::{DEFAULT_TIMEOUT, DeadlineExt},
    error::{Error, Result},
    home::{Locator, Miss, RETRY_PAUSE},
    worker::{Task, Worker},
};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// Changes that come faster than this share a heartbeat.
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);
/// A member that knew a store has found its successor by then.
const HEAD_START: Duration = Duration::from_millis(1500);

/// What the last heartbeat has brought. It is `None` while the hub is away.
pub(super) type News = watch::Receiver<Option<Standing>>;

type Answer = (Standing, HubId);

/// A member's state, of which the hub is kept informed.
pub(super) trait Reported: Clone + Send + Sync + 'static {
    fn into_role(self) -> Role;
}

/// The task of one publisher or subscriber, which ends when this is dropped.
pub(super) struct Attendance {
    pub news: News,
    /// Set if the hub has refused the member, which then stays off the feed.
    pub refusal: Arc<OnceLock<Error>>,
    _task: Task,
}

impl Attendance {
    /// Joins the feed as the actor `actor`. That fails if the hub refuses, or if it was given by
    /// its proc's id and is not there. A hub that has an address is joined whenever it comes.
    pub async fn start<S: Reported>(
        worker: &Arc<Worker>,
        hub: HubClient,
        actor: &str,
        state: watch::Receiver<S>,
    ) -> Result<Self> {
        let (news, watched_news) = watch::channel(None);
        let mut heartbeats = Heartbeats {
            hub,
            actor: actor.to_owned(),
            state,
            last_hub: None,
            refusal: Arc::default(),
            news,
        };

        heartbeats.join().await?;
        Ok(Self {
            news: watched_news,
            refusal: heartbeats.refusal.clone(),
            _task: worker.spawn(heartbeats.keep_sending())?,
        })
    }
}

struct Heartbeats<S> {
    hub: HubClient,
    actor: String,
    state: watch::Receiver<S>,
    last_hub: Option<HubId>,
    refusal: Arc<OnceLock<Error>>,
    news: watch::Sender<Option<Standing>>,
}

impl<S: Reported> Heartbeats<S> {
    fn membership(&mut self) -> Membership {
        Membership {
            topic: self.hub.topic.clone(),
            actor: self.actor.clone(),
            role: self.state.borrow_and_update().clone().into_role(),
            last_hub: self.last_hub.filter(|_| !self.hub.is_attached()),
        }
    }

    fn note_answer(&mut self, (standing, hub): Answer) -> Standing {
        self.last_hub = Some(hub);
        standing
    }

    async fn join(&mut self) -> Result<()> {
        let membership = Some(self.membership());

        let answer = if self.hub.is_attached() {
            match attend(&self.hub, membership, PROBE_TIMEOUT + HEARTBEAT).await {
                Ok(answer) => Some(answer?),
                Err(Miss::Away(_)) => None,
                Err(Miss::Refused(error)) => return Err(error),
            }
        } else {
            let deadline = Deadline::after(DEFAULT_TIMEOUT);
            let hub = self.hub.hub_on(self.hub.locator.find(deadline).await?);

            let request = hub.send(heartbeat(&self.hub, membership));
            let answer = request.timeout(deadline.left()).await;
            Some(answer.map_err(|error| deadline.unanswered("the feed", error))??)
        };

        let standing = answer.map(|answer| self.note_answer(answer));
        self.news.send_replace(standing);
        Ok(())
    }

    /// A publisher that has started while the store was away must not take the feed from a trainer
    /// that had it before, by being the quicker to find the new store.
    async fn let_incumbents_go_first(&mut self) {
        if self.last_hub.is_some() || !matches!(self.membership().role, Role::Publisher(_)) {
            return;
        }

        while let Err(Miss::Away(_)) = attend(&self.hub, None, HEARTBEAT).await {
            sleep(RETRY_PAUSE).await;
        }
        sleep(HEAD_START).await;
    }

    async fn keep_sending(mut self) {
        let mut trouble = None;
        let mut has_news = false;
        self.let_incumbents_go_first().await;

        loop {
            // News is asked for again at once, since pulls act only on what they have heard twice.
            let is_hub_there = self.news.borrow().is_some();
            sleep(if is_hub_there {
                SHORTEST_PAUSE
            } else {
                RETRY_PAUSE
            })
            .await;
            if is_hub_there && !has_news {
                let _ = timeout(HEARTBEAT - SHORTEST_PAUSE, self.state.changed()).await;
            }

            let membership = Some(self.membership());
            let (standing, latest) = match attend(&self.hub, membership, HEARTBEAT).await {
                Ok(Ok(answer)) => (Some(self.note_answer(answer)), None),
                Err(Miss::Refused(Error::NotRunning(_))) => return,
                Ok(Err(refusal)) => {
                    let _ = self.refusal.set(refusal);
                    return;
                }
                Err(miss) => (None, Some(Trouble::from(miss))),
            };

            has_news = self.news.send_replace(standing) != standing;
            if standing == Some(Standing::Dismissed) {
                return;
            }

            self.log(trouble.as_ref(), latest.as_ref());
            trouble = latest;
        }
    }

    /// One line for each outage or refusal, and one for its end.
    fn log(&self, before: Option<&Trouble>, now: Option<&Trouble>) {
        let store = &self.hub.locator.home;
        let feed = self.hub.topic.as_ref().unwrap_or(&self.hub.name);

        let text = match (before, now) {
            (Some(before), Some(now)) if before.is_refusal == now.is_refusal => return,
            (_, Some(now)) => format!("not on the feed for now, and trying again: {}", now.reason),
            (Some(_), None) => "on the feed again".to_owned(),
            (None, None) => return,
        };

        // Where one program has all the parties, they may well end in any order.
        if self.hub.is_attached() {
            tracing::warn!(feed, %store, "{text}");
        } else {
            tracing::info!(feed, %store, "{text}");
        }
    }
}

/// Why a heartbeat has failed.
struct Trouble {
    reason: String,
    is_refusal: bool,
}

impl From<Miss> for Trouble {
    fn from(miss: Miss) -> Self {
        let is_refusal = matches!(miss, Miss::Refused(_));
        let reason = match miss {
            Miss::Away(reason) => reason,
            Miss::Refused(error) => error.to_string(),
        };
        Self { reason, is_refusal }
    }
}

/// Makes one try at a heartbeat. The inner error is the hub's refusal.
async fn attend(
    client: &HubClient,
    membership: Option<Membership>,
    limit: Duration,
) -> Result<Result<Answer>, Miss> {
    let home = client.locator.try_find().await?;
    let request = client.hub_on(home).send(heartbeat(client, membership));

    let error = match request.timeout(limit).await {
        Ok(answer) => return Ok(answer),
        Err(error) => error,
    };
    client.locator.doubt(home);

    match error.fault() {
        Fault::Ended(Cause::LocalStop) => Err(Miss::Refused(Error::NotRunning(Cause::LocalStop))),
        // It was stopped on purpose.
        Fault::Ended(Cause::Stopped) if !client.is_attached() => {
            let stopped = HubId {
                proc: home,
                number: 0,
            };
            Ok(Ok((Standing::Dismissed, stopped)))
        }
        Fault::NoSuchActor => Err(Miss::Away("the proc there has no store".to_owned())),
        Fault::Timeout(_) => Err(Miss::Away("it doesn't answer".to_owned())),
        Fault::Ended(Cause::Rejected(Rejection::Expelled)) => {
            Err(Miss::Away("it has declared this proc dead".to_owned()))
        }
        fault => Err(Miss::Away(fault.to_string())),
    }
}

fn heartbeat(client: &HubClient, membership: Option<Membership>) -> Attend {
    static PROGRAM: LazyLock<String> = LazyLock::new(program_name);

    Attend {
        proc: client.locator.proc.id(),
        process: Process {
            host: rustix::system::uname()
                .nodename()
                .to_string_lossy()
                .into_owned(),
            pid: std::process::id(),
            program: PROGRAM.clone(),
        },
        membership,
    }
}

/// The name of the program's file, or of the script that an interpreter runs. Other arguments may
/// hold secrets.
fn program_name() -> String {
    let mut arguments = std::env::args_os();
    let program = arguments.next().unwrap_or_default();
    let script = arguments.find(|argument| Path::new(argument).extension() == Some("py".as_ref()));

    let path = script.unwrap_or(program);
    let name = Path::new(&path).file_name().unwrap_or_default();
    name.to_string_lossy().into_owned()
}

/// The task that lists an attached proc among a store's members, until this is dropped.
pub(crate) struct Presence {
    hub: HubClient,
    _task: Task,
}

impl Presence {
    pub fn start(worker: &Arc<Worker>, locator: Arc<Locator>, hub_name: String) -> Result<Self> {
        let hub = HubClient {
            locator,
            name: hub_name,
            topic: None,
        };

        let client = hub.clone();
        let keep_sending = async move {
            // A mistyped address should show long before a deadline. Later outages are for the
            // publishers and subscribers to log.
            let mut tries_until_warning = 3;

            loop {
                match attend(&client, None, HEARTBEAT).await {
                    Err(Miss::Refused(Error::NotRunning(_))) => return,
                    Err(Miss::Away(reason)) if tries_until_warning > 0 => {
                        tries_until_warning -= 1;
                        if tries_until_warning == 0 {
                            let store = &client.locator.home;
                            tracing::warn!(%store, reason, "waiting for the store");
                        }
                    }
                    _ => tries_until_warning = 0,
                }
                sleep(HEARTBEAT).await;
            }
        };

        Ok(Self {
            hub,
            _task: worker.spawn(keep_sending)?,
        })
    }

    /// Sends a heartbeat now. If that fails, a later one will do.
    pub async fn announce(&self, deadline: Deadline) {
        let _ = attend(&self.hub, None, HEARTBEAT.min(deadline.left())).await;
    }
}
