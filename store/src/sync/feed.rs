//! Where publishers and subscribers find each other. No version and no byte passes through it.

use std::{collections::BTreeMap, time::Duration};

use actix::{
    Actor, ActorFutureExt, AsyncContext, Context, Handler, Message, ResponseFuture, WrapFuture,
};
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
pub struct Feed(pub(crate) ActorId);

impl Feed {
    /// Starts a feed on `proc`, as the actor `name`. [`Store::feed`](crate::Store::feed) keeps feeds by name too.
    pub async fn start(proc: &Proc, name: &str) -> Result<Self> {
        let home = actix_mesh::plugin::ProcExt::downgrade(proc);
        Ok(Self(
            proc.start_actor(name, || async { Ok(Hub::new(home)) })
                .await?
                .id()
                .clone(),
        ))
    }

    /// The feed that was started on `home` as `name`. Nothing is checked until it is used.
    pub fn at(home: ProcId, name: &str) -> Self {
        Self(ActorId::new(home, name))
    }

    /// Stops it, from any proc, and frees its name. Nobody can join it afterwards, and pulls that need it fail.
    pub async fn stop(&self, proc: &Proc) {
        proc.addr::<Hub>(self.0.clone()).stop().await;
    }

    pub(super) async fn ask<M: RemoteMessage>(
        &self,
        proc: &Proc,
        message: M,
        deadline: Deadline,
    ) -> Result<M::Result>
    where
        Hub: Accepts<M>,
    {
        let answer = proc
            .addr::<Hub>(self.0.clone())
            .send(message)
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

pub(crate) struct Hub {
    proc: Proc,
    seats: watch::Sender<Seats>,
    /// In the order that they last enlisted.
    members: Vec<Member>,
}

impl Hub {
    pub fn new(proc: Proc) -> Self {
        Self {
            proc,
            seats: watch::Sender::default(),
            members: Vec::new(),
        }
    }

    pub fn fresh_name() -> String {
        format!("feed-{:016x}", fresh_id())
    }
}

impl Actor for Hub {
    type Context = Context<Self>;
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<()>")]
pub(super) struct Join {
    pub seat: Seat,
    pub source: ActorId,
}

impl Handler<Join> for Hub {
    type Result = ResponseFuture<Result<()>>;

    fn handle(&mut self, Join { seat, source }: Join, _: &mut Context<Self>) -> Self::Result {
        let (seats, proc) = (self.seats.clone(), self.proc.clone());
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

/// Waits at most this long for every rank. The error says which are missing.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Vec<ActorId>, String>")]
pub(super) struct Roster(pub Duration);

impl Handler<Roster> for Hub {
    type Result = ResponseFuture<Result<Vec<ActorId>, String>>;

    fn handle(&mut self, Roster(limit): Roster, _: &mut Context<Self>) -> Self::Result {
        let mut seats = self.seats.subscribe();
        Box::pin(async move {
            drop(tokio::time::timeout(limit, seats.wait_for(Seats::are_full)).await);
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
    pub relay: ActorId,
    pub layout: u64,
}

impl Handler<Subscribe> for Hub {
    type Result = ();

    fn handle(&mut self, Subscribe { relay, layout }: Subscribe, ctx: &mut Context<Self>) {
        self.members.push(Member {
            relay: relay.clone(),
            layout,
            pull: None,
        });
        let ended = self.proc.addr::<()>(relay.clone()).ended().into_actor(self);
        ctx.spawn(ended.map(move |_, hub, _| hub.members.retain(|member| member.relay != relay)));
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
    pub relay: ActorId,
    pub edition: Edition,
    pub ticket: u64,
}

impl Handler<Enlist> for Hub {
    type Result = Option<Vec<(ActorId, u64)>>;

    fn handle(
        &mut self,
        Enlist {
            relay,
            edition,
            ticket,
        }: Enlist,
        _: &mut Context<Self>,
    ) -> Self::Result {
        let mut asker = self.members.remove(
            self.members
                .iter()
                .position(|member| member.relay == relay)?,
        );
        let mut alike = self
            .members
            .iter()
            .rev()
            .filter(|member| member.layout == asker.layout)
            .peekable();
        let has_peers = alike.peek().is_some();
        // Only earlier pulls are offered, so no two can wait for each other.
        let ahead = alike.filter_map(|member| {
            Some((
                member.relay.clone(),
                member.pull.filter(|pull| pull.0 == edition)?.1,
            ))
        });
        let mut ahead: Vec<_> = ahead.collect();
        ahead.sort_by_key(|(other, _)| other.proc().address().ip() != relay.proc().address().ip());
        ahead.truncate(UPSTREAMS);
        asker.pull = has_peers.then_some((edition, ticket));
        self.members.push(asker);
        has_peers.then_some(ahead)
    }
}

remote!(Hub: Join, Roster, Subscribe, Enlist);
