//! Asks one proc after another for its status, many at a time.

use std::{
    collections::{HashSet, VecDeque},
    io, mem,
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use actix_mesh_runtime::Deadline;
use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use tokio::task::spawn_blocking;

use super::{
    answer::answer,
    protocol::{self, Answer, Question, SERVICE},
    types::{ProcState, ProcStatus},
};
use crate::{
    Cause, Error, Proc, ProcId, Rejection,
    net::{DialError, Endpoint, Purpose},
    node::Node,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
/// Each takes a descriptor.
const ASKED_AT_ONCE: usize = 256;

impl Proc {
    /// The status of this proc, of all that descend from it, and of its launcher's other ranks with
    /// theirs.
    pub fn status(&self) -> GetStatus {
        GetStatus {
            node: self.node.clone(),
            address: None,
            question: Question {
                wants_ranks: true,
                wants_all_stacks: false,
                timeout: DEFAULT_TIMEOUT,
            },
        }
    }

    /// The same for the proc that listens at `host:port`, whose secret this one must hold.
    pub fn status_of(&self, address: impl ToString) -> GetStatus {
        GetStatus {
            address: Some(address.to_string()),
            ..self.status()
        }
    }
}

/// A mesh's status, about to be asked for. Await it, on any executor, for a list in which each proc
/// is followed by those that it has spawned.
///
/// # Errors
///
/// Only the first proc can make it fail: with [`Error::Io`] if nothing answers there in time, and
/// with [`Error::Rejected`] if it holds another secret. Any other's trouble is in its
/// [`state`](ProcStatus::state).
#[must_use = "nobody is asked until this is awaited"]
pub struct GetStatus {
    node: Arc<Node>,
    /// `None` for the proc itself.
    address: Option<String>,
    question: Question,
}

impl GetStatus {
    /// How long each proc may take to answer. The default is 5 s.
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.question.timeout = limit;
        self
    }

    /// Asks for the stack of every Python thread and task. By default a proc gives only those of
    /// the actors that have been in one call for a second or more.
    pub fn all_stacks(mut self, is_wanted: bool) -> Self {
        self.question.wants_all_stacks = is_wanted;
        self
    }

    async fn run(self) -> Result<Vec<ProcStatus>, Error> {
        let first = match &self.address {
            Some(address) => self.ask_first(address).await?,
            None => answer(&self.node, self.question).await,
        };

        let mut walk = Walk::default();
        walk.seen.insert(first.own.id.first());
        walk.take_answer(vec![first.own.rank.unwrap_or(0)], first);

        let mut asking = FuturesUnordered::new();
        loop {
            while asking.len() < ASKED_AT_ONCE
                && let Some((path, known)) = walk.unasked.pop_front()
            {
                asking.push(self.follow(known).map(|outcome| (path, outcome)));
            }

            match asking.next().await {
                Some((path, Ok(answer))) => walk.take_answer(path, answer),
                Some((path, Err(known))) => walk.listed.push((path, *known)),
                None if walk.elsewhere.is_empty() => return Ok(walk.into_list()),
                None => walk.take_those_elsewhere(),
            }
        }
    }

    async fn ask_first(&self, address: &str) -> Result<Answer, Error> {
        let endpoint = Endpoint::parse_with_port("the address", address)?;
        let resolve = async { spawn_blocking(move || endpoint.resolve()).await? };
        let resolved = resolve.await;
        let resolved = resolved.map_err(Error::io(format!("resolve {address:?}")))?;

        let reason = match self.ask(resolved, self.question).await {
            Ok(answer) => return Ok(answer),
            Err(DialError::Io(error)) => return Err(Error::io(format!("reach {address}"))(error)),
            Err(DialError::Rejected(reason)) => reason,
            Err(DialError::Expelled(_)) => Rejection::Expelled,
        };
        let address = address.to_owned();
        Err(Error::Rejected { address, reason })
    }

    /// Asks a proc that another has listed. Without an answer, it gives what is known of that proc.
    async fn follow(&self, mut known: ProcStatus) -> Result<Answer, Box<ProcStatus>> {
        // Only rank 0 hears of every restart.
        let question = Question {
            wants_ranks: known.rank == Some(0),
            ..self.question
        };

        let state = match self.ask(known.id.address(), question).await {
            Ok(mut answer) if answer.own.id.is_same_proc(known.id) => {
                answer.own.owner = known.owner;
                if answer.own.rank.is_none() {
                    answer.own.rank = known.rank;
                    answer.own.coordinates = known.coordinates;
                }
                return Ok(answer);
            }
            Ok(_) => ProcState::Ended(Cause::Rejected(Rejection::Replaced)),
            Err(DialError::Io(error)) if error.kind() == io::ErrorKind::ConnectionRefused => {
                let reason = format!("nothing listens at {}", known.id.address());
                ProcState::Ended(Cause::Unreachable(reason))
            }
            Err(error) => ProcState::Silent(error.to_string()),
        };

        // A peer's verdict says more than a failed try does.
        if known.state == ProcState::Up {
            known.state = state;
        }
        Err(Box::new(known))
    }

    /// The handshake is with whichever proc listens, so it changes nothing between the two.
    async fn ask(&self, address: SocketAddr, question: Question) -> Result<Answer, DialError> {
        let exchange = Box::pin(async {
            let purpose = Purpose::Service(SERVICE.to_owned());
            let credentials = &self.node.settings.credentials;
            let mut peer = credentials.dial(&address.into(), None, purpose).await?;

            protocol::send(&mut peer.stream, &question).await?;
            Ok(protocol::receive(&mut peer.stream).await?)
        });

        let limit = question.timeout;
        let Some(outcome) = Deadline::after(limit).run(exchange).await else {
            let reason = format!("it didn't answer in {limit:?}, so is suspended or out of reach");
            return Err(io::Error::new(io::ErrorKind::TimedOut, reason).into());
        };
        outcome
    }
}

impl IntoFuture for GetStatus {
    type Output = Result<Vec<ProcStatus>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        async move {
            let node = self.node.clone();
            node.check_not_forked()?;
            node.run(self.run()).await
        }
        .boxed()
    }
}

/// A proc's place in the list: the rank that it descends from, and then its own and its ancestors'
/// places among their siblings.
type Path = Vec<usize>;

#[derive(Default)]
struct Walk {
    /// By their [first](ProcId::first) ids.
    seen: HashSet<ProcId>,
    unasked: VecDeque<(Path, ProcStatus)>,
    listed: Vec<(Path, ProcStatus)>,
    /// Children that other hosts have started. Those know more of them, and so may list them first.
    elsewhere: Vec<(Path, ProcStatus)>,
}

impl Walk {
    fn take_answer(&mut self, path: Path, answer: Answer) {
        // A rank that is dead to one proc may have come back to the others, so each is asked.
        for rank in answer.ranks {
            if self.seen.insert(rank.id.first()) {
                self.unasked.push_back((Vec::from_iter(rank.rank), rank));
            }
        }

        for (index, child) in answer.children.into_iter().enumerate() {
            let path = [&path[..], &[index]].concat();
            match child.pid {
                Some(_) => self.take_child(path, child),
                None => self.elsewhere.push((path, child)),
            }
        }

        self.listed.push((path, answer.own));
    }

    fn take_those_elsewhere(&mut self) {
        for (path, child) in mem::take(&mut self.elsewhere) {
            self.take_child(path, child);
        }
    }

    fn take_child(&mut self, path: Path, child: ProcStatus) {
        if !self.seen.insert(child.id.first()) {
            return;
        }

        if child.state == ProcState::Up {
            self.unasked.push_back((path, child));
        } else {
            self.listed.push((path, child));
        }
    }

    fn into_list(mut self) -> Vec<ProcStatus> {
        // A rank that has been replaced comes before its successor, whose children then follow.
        let order = |(path, proc): &(Path, ProcStatus)| (path.clone(), proc.uptime.is_some());
        self.listed.sort_by_cached_key(order);
        self.listed.into_iter().map(|(_, proc)| proc).collect()
    }
}
