//! The actor on rank 0 that waits for every rank, and then tells each of all the others.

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

type Roll = Result<Arc<[Member]>, JoinError>;

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Roll")]
pub(super) struct Arrive {
    pub member: Member,
    pub rank: usize,
    pub world_size: usize,
    pub job: String,
    /// How much longer this rank will wait.
    pub patience: Duration,
}

pub(super) struct Registry {
    job: String,
    members: Vec<Option<Member>>,
    absent: usize,
    roll: watch::Sender<Option<Roll>>,
}

impl Registry {
    /// With no `$` in front, a stopping proc lets it answer first.
    pub const NAME: &str = "mesh:roll-call";

    pub fn new(job: String, world_size: usize) -> Self {
        Self {
            job,
            members: vec![None; world_size],
            absent: world_size,
            roll: watch::Sender::new(None),
        }
    }

    fn conclude(&self, roll: Roll) {
        self.roll
            .send_if_modified(|current| current.is_none() && current.replace(roll).is_none());
    }

    fn admit(&mut self, arrival: &Arrive) -> Result<(), JoinError> {
        let (rank, ours, theirs) = (arrival.rank, self.members.len(), arrival.world_size);
        if arrival.job != self.job {
            // A stray from another job spoils only its own.
            return Err(JoinError::Mismatch(format!(
                "job {:?} came to the rendezvous of job {:?}",
                arrival.job, self.job
            )));
        }
        let error = match self.members.get_mut(rank).filter(|_| ours == theirs) {
            None => JoinError::Mismatch(format!(
                "rank {rank} counts {theirs} ranks, but rank 0 counts {ours}"
            )),
            Some(Some(first)) => JoinError::DuplicateRank {
                rank,
                first: first.id,
                second: arrival.member.id,
            },
            Some(place) => {
                *place = Some(arrival.member);
                self.absent -= 1;
                return Ok(());
            }
        };
        self.conclude(Err(error.clone()));
        Err(error)
    }
}

impl Actor for Registry {
    type Context = Context<Self>;
}

impl Handler<Arrive> for Registry {
    type Result = ResponseFuture<Roll>;

    fn handle(&mut self, arrival: Arrive, ctx: &mut Context<Self>) -> Self::Result {
        let (admitted, mut roll) = (self.admit(&arrival), self.roll.subscribe());
        if admitted.is_ok() && self.absent == 0 {
            self.conclude(Ok(self.members.iter().flatten().copied().collect()));
        } else if admitted.is_ok() {
            ctx.run_later(arrival.patience, |this, _| {
                if this.roll.borrow().is_none() {
                    let missing =
                        (0..this.members.len()).filter(|rank| this.members[*rank].is_none());
                    this.conclude(Err(JoinError::Missing(missing.collect())));
                }
            });
        }
        Box::pin(async move {
            admitted?;
            let concluded = roll
                .wait_for(Option::is_some)
                .await
                .ok()
                .and_then(|roll| roll.clone());
            concluded.unwrap_or(Err(JoinError::Missing(vec![0])))
        })
    }
}

crate::remote!(Registry: Arrive);
