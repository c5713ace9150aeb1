//! The actor on rank 0 that knows which proc has each rank.
//!
//! It first waits for every rank, and gives all the same outcome: the members when the last rank
//! arrives, or an error when two ranks clash or one runs out of time. An error is final.
//!
//! After that a rank may change hands. A proc that arrives for a rank that is taken gets it if, and
//! only if, the holder is gone. The registry asks the holder itself, since a restart can be quicker
//! than the news of a death.

use std::{sync::Arc, time::Duration};

use actix::{Actor, Context, Handler, Message, ResponseFuture};
use actix_mesh_runtime::Deadline;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{ActorId, JoinError, Proc, ProcId, grid::Host};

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
    /// It has been a member before, and has lost rank 0 since.
    #[serde(default)]
    pub is_returning: bool,
}

/// Asks for the members. It is answered once none is known to be gone.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Outcome")]
pub(super) struct ListMembers {
    /// Those that the sender has declared dead, which rank 0 may not have yet.
    pub suspects: Vec<ProcId>,
    pub time_left: Duration,
}

struct Table {
    /// By rank.
    members: Vec<Option<Member>>,
    /// How many of those are `None`.
    absent: usize,
    /// Whether any of them has come from an earlier rank 0.
    has_survivors: bool,
    outcome: Option<Outcome>,
}

impl Table {
    /// Gives the rank to the arrival, unless another proc than `gone` has it, which is returned.
    fn place(&mut self, arrival: &Arrive, gone: Option<ProcId>) -> Option<ProcId> {
        match self.members[arrival.rank].map(|holder| holder.id) {
            Some(holder) if holder.is_same_proc(arrival.member.id) || Some(holder) == gone => {}
            Some(holder) => return Some(holder),
            None => self.absent -= 1,
        }
        self.members[arrival.rank] = Some(arrival.member);
        self.has_survivors |= arrival.is_returning;

        if self.absent == 0 && !matches!(self.outcome, Some(Err(_))) {
            self.outcome = Some(Ok(self.members.iter().flatten().copied().collect()));
        }
        None
    }

    fn missing(&self) -> JoinError {
        let ranks = 0..self.members.len();
        JoinError::Missing(ranks.filter(|rank| self.members[*rank].is_none()).collect())
    }
}

#[derive(Clone)]
pub(super) struct Registry {
    proc: Proc,
    job: Arc<str>,
    /// Its receivers are woken when the outcome changes, and not by every arrival.
    table: watch::Sender<Table>,
}

impl Registry {
    /// With no `$` in front, a stopping proc lets it answer first.
    pub const NAME: &str = "mesh:registry";

    pub fn new(proc: &Proc, job: &str, world_size: usize) -> Self {
        let table = Table {
            members: vec![None; world_size],
            absent: world_size,
            has_survivors: false,
            outcome: None,
        };
        Self {
            proc: proc.borrowed(),
            job: job.into(),
            table: watch::Sender::new(table),
        }
    }

    /// Fails the whole job, unless it has an outcome already.
    fn fail(&self, error: JoinError) {
        self.table.send_if_modified(|table| {
            let is_open = table.outcome.is_none();
            table.outcome.get_or_insert(Err(error));
            is_open
        });
    }

    async fn arrive(self, arrival: Arrive) -> Outcome {
        let deadline = Deadline::after(arrival.time_left);

        // A stray from another job spoils only its own.
        if *arrival.job != *self.job {
            return Err(JoinError::Mismatch(format!(
                "job {:?} came to the rendezvous of job {:?}",
                arrival.job, self.job
            )));
        }

        // A clash fails a job that is just starting, but not one whose ranks are at work.
        if let Err(clash) = self.admit(&arrival).await {
            if !arrival.is_returning && !self.table.borrow().has_survivors {
                self.fail(clash.clone());
            }
            return Err(clash);
        }

        let mut table = self.table.subscribe();
        let decided = table.wait_for(|table| table.outcome.is_some());
        if deadline.run(decided).await.is_none() {
            let missing = self.table.borrow().missing();
            if arrival.is_returning {
                return Err(missing);
            }
            self.fail(missing);
        }

        let outcome = self.table.borrow().outcome.clone();
        outcome.expect("it was decided just now")
    }

    /// Fails unless the arrival's rank exists, and no other live proc has it.
    async fn admit(&self, arrival: &Arrive) -> Result<(), JoinError> {
        let rank = arrival.rank;
        let ours = self.table.borrow().members.len();
        let theirs = arrival.world_size;
        if ours != theirs || rank >= ours {
            return Err(JoinError::Mismatch(format!(
                "rank {rank} counts {theirs} ranks, but rank 0 counts {ours}"
            )));
        }

        // The rank may change hands while its holder is being asked.
        let mut gone = None;
        while let Some(holder) = self.place(arrival, gone) {
            if self.answers(holder).await {
                return Err(JoinError::DuplicateRank {
                    rank,
                    first: holder,
                    second: arrival.member.id,
                });
            }
            gone = Some(holder);
        }

        self.proc
            .node
            .roster
            .lock()
            .set_rank(rank, arrival.member.id);
        Ok(())
    }

    fn place(&self, arrival: &Arrive, gone: Option<ProcId>) -> Option<ProcId> {
        let mut holder = None;
        self.table.send_if_modified(|table| {
            holder = table.place(arrival, gone);
            holder.is_none() && table.outcome.is_some()
        });
        holder
    }

    /// Whether the proc lives. For a silent one, that takes the liveness limit to tell.
    async fn answers(&self, proc: ProcId) -> bool {
        let host = self.proc.addr::<Host>(ActorId::new(proc, Host::NAME));
        host.check_type().await.is_ok()
    }

    async fn list(self, request: ListMembers) -> Outcome {
        let deadline = Deadline::after(request.time_left);
        let mut table = self.table.subscribe();

        loop {
            let outcome = table.borrow_and_update().outcome.clone();
            let error = match outcome.transpose()? {
                Some(members) => match self.ranks_gone(&members, &request.suspects).await {
                    gone if gone.is_empty() => return Ok(members),
                    gone => JoinError::Missing(gone),
                },
                None => self.table.borrow().missing(),
            };

            // A proc that is stopping waits for this answer.
            let changed = deadline.run(table.changed());
            let waited = self.proc.node.stopping.run_until_cancelled(changed).await;
            if waited.flatten().is_none() {
                return Err(error);
            }
        }
    }

    async fn ranks_gone(&self, members: &[Member], suspects: &[ProcId]) -> Vec<usize> {
        let mut gone = Vec::new();

        for (rank, Member { id, .. }) in members.iter().enumerate() {
            let is_suspect = suspects.iter().any(|suspect| suspect.is_same_proc(*id));
            let is_dead = self.proc.cause_of_death(*id).is_some();
            if is_dead || (is_suspect && !self.answers(*id).await) {
                gone.push(rank);
            }
        }
        gone
    }
}

impl Actor for Registry {
    type Context = Context<Self>;
}

impl Handler<Arrive> for Registry {
    type Result = ResponseFuture<Outcome>;

    fn handle(&mut self, arrival: Arrive, _: &mut Context<Self>) -> Self::Result {
        Box::pin(self.clone().arrive(arrival))
    }
}

impl Handler<ListMembers> for Registry {
    type Result = ResponseFuture<Outcome>;

    fn handle(&mut self, request: ListMembers, _: &mut Context<Self>) -> Self::Result {
        Box::pin(self.clone().list(request))
    }
}

crate::remote!(Registry: Arrive, ListMembers);
