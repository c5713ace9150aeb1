//! A rank's place in its job, after it has joined.
//!
//! Rank 0 keeps the list of members, and a new rank 0 starts with none. So every other rank watches
//! rank 0, and arrives again when that is lost. It doesn't after a clean shutdown, which ends the
//! job: the next proc at the rendezvous then belongs to another. So does any new rank 0 under
//! torchrun, which never restarts one rank alone.

use std::{sync::Arc, time::Duration};

use actix_mesh_runtime::Deadline;
use tokio::{sync::watch, time::sleep};

use super::{
    environment::Launcher,
    join::{arrive, find_rank_zero, lay_out},
    registry::{ListMembers, Member, Registry},
    rendezvous::RETRY_PAUSE,
};
use crate::{ActorId, Cause, Error, Fault, JoinError, Proc, ProcId, ProcMesh};

/// The members as this rank last heard of them, or why it is no longer one.
type Standing = Result<Arc<[Member]>, JoinError>;

/// A proc that has joined keeps this as an extension.
pub(crate) struct Membership {
    launcher: Launcher,
    /// The rendezvous, with its host not resolved, since a new rank 0 may be on another.
    rendezvous: String,
    start_timeout: Duration,
    /// Rank 0's id in it is the one that this rank has arrived at.
    standing: watch::Sender<Standing>,
}

impl Membership {
    pub(super) fn record(
        proc: &Proc,
        launcher: Launcher,
        rendezvous: String,
        start_timeout: Duration,
        members: Arc<[Member]>,
    ) {
        proc.node.plugins.insert_extension(Arc::new(Self {
            launcher,
            rendezvous,
            start_timeout,
            standing: watch::Sender::new(Ok(members)),
        }));
    }

    /// Makes a rank that has joined arrive again whenever it loses rank 0.
    pub fn keep(proc: &Proc) {
        if let Some(this) = proc.node.plugins.extension::<Self>()
            && this.launcher.rank != 0
        {
            proc.node.spawn(this.follow_rank_zero(proc.borrowed()));
        }
    }

    async fn follow_rank_zero(self: Arc<Self>, proc: Proc) {
        let mut standing = self.standing.borrow().clone();

        while let Ok(members) = standing {
            let cause = proc.ended(members[0].id).await;
            standing = match cause {
                Cause::LocalStop => return,
                Cause::ShutDown => Err(JoinError::Left("rank 0 has shut down".to_owned())),
                _ => self.arrive_again(&proc, members[0].id, &cause).await,
            };
            self.standing
                .send_modify(|known| known.clone_from(&standing));
        }
    }

    /// Keeps trying for the start timeout, since a new rank 0 may fail too.
    async fn arrive_again(&self, proc: &Proc, lost: ProcId, cause: &Cause) -> Standing {
        tracing::info!(%cause, "rank 0 is gone; waiting for it to come back");
        let deadline = Deadline::after(self.start_timeout);

        let reason = loop {
            let arrived = async {
                let rank_zero = find_rank_zero(proc, &self.rendezvous, deadline).await?;
                if self.launcher.restarts_together && !rank_zero.is_same_proc(lost) {
                    let reason = "rank 0 has died, and torchrun has started another job";
                    return Err(JoinError::Left(reason.to_owned()).into());
                }
                arrive(proc, &self.launcher, rank_zero, deadline, true).await
            };

            match arrived.await {
                Ok(members) => return Ok(members),
                Err(Error::Send(_) | Error::Join(JoinError::Missing(_)))
                    if !deadline.has_passed() =>
                {
                    sleep(RETRY_PAUSE).await;
                }
                Err(Error::Join(JoinError::Left(reason))) => break reason,
                Err(error) => break error.to_string(),
            }
        };

        if !proc.node.stopping.is_cancelled() {
            tracing::warn!(reason, "this rank could not join its job again");
        }
        Err(JoinError::Left(reason))
    }

    /// Asks rank 0, and if that is lost, the next. It needs the timers of the I/O thread.
    async fn members(&self, proc: &Proc) -> Result<Vec<Member>, Error> {
        let deadline = Deadline::after(self.start_timeout);
        let mut standing = self.standing.subscribe();

        loop {
            let known = standing.borrow_and_update().clone()?;
            let rank_zero = known[0].id;

            let ids = known.iter().map(|member| member.id);
            let request = ListMembers {
                suspects: ids
                    .filter(|id| proc.cause_of_death(*id).is_some())
                    .collect(),
                time_left: deadline.left(),
            };
            let registry = proc.addr::<Registry>(ActorId::new(rank_zero, Registry::NAME));

            match registry.send(request).await {
                Ok(members) => return Ok(self.take_in(proc, rank_zero, &members?).await),
                Err(error) if self.launcher.rank == 0 => return Err(error.into()),
                Err(error) if !matches!(error.fault(), Fault::Ended(_)) => return Err(error.into()),
                Err(_) => {}
            }

            if deadline.run(standing.changed()).await.is_none() {
                return Err(JoinError::Missing(vec![0]).into());
            }
        }
    }

    /// Remembers a list from `rank_zero`, and gives it with ids by which this proc reaches them.
    async fn take_in(&self, proc: &Proc, rank_zero: ProcId, members: &[Member]) -> Vec<Member> {
        let mut members = members.to_vec();
        members[0].id = rank_zero;

        // Rank 0 has just heard from those, so it was only this proc that had lost them.
        for member in &mut members[1..] {
            if proc.cause_of_death(member.id).is_some()
                && let Ok(id) = proc.reconnect(member.id).await
            {
                member.id = id;
            }
        }

        self.standing.send_if_modified(|standing| {
            if let Ok(known) = standing
                && known[0].id == rank_zero
            {
                *known = members.as_slice().into();
            }
            false
        });
        members
    }
}

impl Proc {
    /// The mesh of all of a launcher's ranks as it is now, with restarted ranks in their places.
    ///
    /// While a rank is known to be gone, this waits for its replacement, up to the start timeout.
    /// Any executor can await it.
    ///
    /// # Errors
    ///
    /// - [`JoinError::Missing`] names the ranks that did not come back in time.
    /// - [`JoinError::Left`] if the job is over for this rank, as after rank 0 has shut down.
    /// - [`JoinError::NotJoined`] if this proc is no launcher's rank.
    pub async fn world(&self) -> Result<ProcMesh, Error> {
        self.node.check_running()?;
        let membership = self.node.plugins.extension::<Membership>();
        let membership = membership.ok_or(JoinError::NotJoined)?;

        let proc = self.borrowed();
        let ask = async move {
            let members = membership.members(&proc);
            proc.node.stopping.run_until_cancelled(members).await
        };

        match self.node.run(ask).await {
            Some(members) => Ok(lay_out(self, &members?)?),
            None => Err(Error::NotRunning(Cause::LocalStop)),
        }
    }
}
