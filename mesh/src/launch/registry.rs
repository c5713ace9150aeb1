//! The actor on rank 0 that waits for every rank, and then tells each of all the others.
//!
//! It decides once, and every rank of the job gets that same outcome: the members when the last
//! rank arrives, or an error when two ranks clash or one runs out of time.

use std::{sync::Arc, time::Duration};

use actix::{Actor, AsyncContext, Context, Handler, Message, ResponseFuture};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{JoinError, ProcId};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct Member {
    pub id: ProcId,
    pub local_rank: Option<u32>,
}

/// The members in rank order, or why they can't form a mesh.
type Outcome = Result<Arc<[Member]>, JoinError>;

/// A rank's registration. It is answered once there is an outcome.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Outcome")]
pub(super) struct Arrive {
    pub member: Member,
    pub rank: usize,
    pub world_size: usize,
    pub job: String,
    /// How much longer this rank will wait.
    pub time_left: Duration,
}

pub(super) struct Registry {
    job: String,
    /// By rank.
    members: Vec<Option<Member>>,
    /// How many of those are `None`.
    absent: usize,
    outcome: watch::Sender<Option<Outcome>>,
}

impl Registry {
    /// With no `$` in front, a stopping proc lets it answer first.
    pub const NAME: &str = "mesh:registry";

    pub fn new(job: String, world_size: usize) -> Self {
        Self {
            job,
            members: vec![None; world_size],
            absent: world_size,
            outcome: watch::Sender::new(None),
        }
    }

    fn is_decided(&self) -> bool {
        self.outcome.borrow().is_some()
    }

    /// The first outcome stands.
    fn decide(&self, outcome: Outcome) {
        if !self.is_decided() {
            self.outcome.send_replace(Some(outcome));
        }
    }

    fn admit(&mut self, arrival: &Arrive) -> Result<(), JoinError> {
        // A stray from another job spoils only its own.
        if arrival.job != self.job {
            return Err(JoinError::Mismatch(format!(
                "job {:?} came to the rendezvous of job {:?}",
                arrival.job, self.job
            )));
        }

        // A clash within the job fails all of it.
        if let Err(clash) = self.check_rank(arrival) {
            self.decide(Err(clash.clone()));
            return Err(clash);
        }

        self.members[arrival.rank] = Some(arrival.member);
        self.absent -= 1;
        Ok(())
    }

    /// Fails unless the arrival's rank exists, and is free.
    fn check_rank(&self, arrival: &Arrive) -> Result<(), JoinError> {
        let rank = arrival.rank;
        let ours = self.members.len();
        let theirs = arrival.world_size;
        if ours != theirs || rank >= ours {
            return Err(JoinError::Mismatch(format!(
                "rank {rank} counts {theirs} ranks, but rank 0 counts {ours}"
            )));
        }

        match self.members[rank] {
            Some(first) => Err(JoinError::DuplicateRank {
                rank,
                first: first.id,
                second: arrival.member.id,
            }),
            None => Ok(()),
        }
    }

    /// A rank's time has run out.
    fn give_up(&self) {
        if self.is_decided() {
            return;
        }

        let ranks = 0..self.members.len();
        let missing = ranks.filter(|rank| self.members[*rank].is_none());
        self.decide(Err(JoinError::Missing(missing.collect())));
    }
}

impl Actor for Registry {
    type Context = Context<Self>;
}

impl Handler<Arrive> for Registry {
    type Result = ResponseFuture<Outcome>;

    fn handle(&mut self, arrival: Arrive, ctx: &mut Context<Self>) -> Self::Result {
        if let Err(error) = self.admit(&arrival) {
            return Box::pin(async { Err(error) });
        }

        if self.absent == 0 {
            self.decide(Ok(self.members.iter().flatten().copied().collect()));
        } else {
            ctx.run_later(arrival.time_left, |this, _| this.give_up());
        }

        let mut outcome = self.outcome.subscribe();
        Box::pin(async move {
            match outcome.wait_for(Option::is_some).await.as_deref() {
                Ok(Some(outcome)) => outcome.clone(),
                // The registry has stopped, and so rank 0 is the one that is missing.
                _ => Err(JoinError::Missing(vec![0])),
            }
        })
    }
}

crate::remote!(Registry: Arrive);
