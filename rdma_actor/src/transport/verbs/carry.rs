//! Carries jobs to their end: fetches keys, opens lanes, and replays what a failed lane left undone.

use std::time::Instant;

use futures_util::future::join_all;
use tokio_util::sync::CancellationToken;

use super::{
    lane::{Fault, Lane},
    peer::Peer,
    plan::{Job, Plan},
    protocol::{Close, Fetch, Target, Unopened},
    strand::{Strand, drive},
};
use crate::{
    Transport,
    transport::{Fence, Outcome, TransportError},
};

/// Targets asked for in one message, which keeps it far below the mesh's limit.
const FETCH: usize = 16_384;
/// Paths on which a crew keeps a lane between runs.
const KEPT_STRANDS: usize = 16;

pub struct Carrier<'a> {
    pub peer: &'a Peer,
    pub stop: &'a CancellationToken,
    pub began: Instant,
    pub plan: &'a mut Plan,
}

impl Carrier<'_> {
    /// Does the plan's work, and sets the outcome of each job that fails. Local memory is then quiet.
    pub async fn carry<'j>(&mut self, jobs: impl Fn(usize) -> Job<'j>, outcomes: &mut [Outcome]) {
        if let Err(trouble) = self.rounds(&jobs, outcomes).await {
            let mut fail =
                |job: usize| outcomes[job] = outcomes[job].clone().and(Err(trouble.clone()));
            self.plan.todo.drain(..).for_each(|span| fail(span.job));
            for strand in self
                .plan
                .strands
                .iter_mut()
                .filter(|strand| !strand.window.is_done())
            {
                strand.window.unconfirmed_jobs().for_each(&mut fail);
                if strand.window.has_posted() {
                    abandon(self.peer, strand);
                }
            }
            self.plan.remote_wants.clear();
            self.plan.local_wants.clear();
        }
        self.plan.strands.truncate(KEPT_STRANDS);
        self.plan
            .strands
            .iter_mut()
            .for_each(|strand| strand.window.clear());
        self.plan.held.clear();
        self.plan.revoked.clear();
        self.plan.full_rails = 0;
    }

    async fn rounds<'j>(
        &mut self,
        jobs: &impl Fn(usize) -> Job<'j>,
        outcomes: &mut [Outcome],
    ) -> Result<(), TransportError> {
        let mut suspects = Vec::new();
        while !self.plan.todo.is_empty()
            || self
                .plan
                .strands
                .iter()
                .any(|strand| !strand.window.is_done())
        {
            self.plan.lay_out(self.peer, jobs, outcomes, self.began);
            if !self.plan.todo.is_empty() {
                Box::pin(self.fetch_keys(jobs)).await?;
                continue;
            }
            let (epoch, mut lacks_a_lane) = (self.peer.epoch(), false);
            for strand in self
                .plan
                .strands
                .iter_mut()
                .filter(|strand| !strand.window.is_done())
            {
                strand.window.flush();
                strand.lane.take_if(|lane| lane.epoch != epoch);
                lacks_a_lane |= strand.lane.is_none();
            }
            if lacks_a_lane {
                Box::pin(self.open_lanes()).await?;
            }
            if !drive(&mut self.plan.strands, &self.peer.shared.rails, self.stop).await {
                return Err(TransportError::Stopped);
            }
            if lacks_a_lane {
                let worked = self
                    .plan
                    .strands
                    .iter()
                    .filter(|strand| strand.window.has_progressed() && strand.fault.is_none());
                worked.for_each(|strand| self.peer.known.lock().routes.worked(strand.path));
            }
            if self
                .plan
                .strands
                .iter()
                .any(|strand| strand.fault.is_some())
            {
                Box::pin(self.recover(jobs, outcomes, &mut suspects)).await?;
            }
            self.plan
                .strands
                .iter_mut()
                .for_each(|strand| strand.window.clear());
        }
        Ok(())
    }

    /// Both ends register at the same time.
    async fn fetch_keys<'j>(
        &mut self,
        jobs: &impl Fn(usize) -> Job<'j>,
    ) -> Result<(), TransportError> {
        let Self {
            peer,
            stop,
            began,
            ref mut plan,
        } = *self;
        let (mut remote_wants, local_wants) = (
            std::mem::take(&mut plan.remote_wants),
            std::mem::take(&mut plan.local_wants),
        );
        let registering = (!local_wants.is_empty()).then(|| {
            let wants = local_wants.into_iter().map(|(job, rail)| (jobs(job), rail));
            let wants: Vec<_> = wants
                .map(|(job, rail)| (job.local.clone(), rail, job.target))
                .collect();
            let (shared, stop) = (peer.shared.clone(), stop.clone());
            tokio::task::spawn_blocking(move || -> Vec<_> {
                let register = |(region, rail, target)| {
                    shared.cache.register(
                        &region,
                        rail,
                        matches!(target, Target::Exposure { .. }),
                        began,
                        &stop,
                    )
                };
                wants
                    .into_iter()
                    .take_while(|_| !stop.is_cancelled())
                    .filter_map(register)
                    .collect()
            })
        });
        remote_wants.sort_unstable();
        remote_wants.dedup();
        let asking = async {
            for wants in remote_wants.chunks(FETCH) {
                let answers = peer
                    .service
                    .send(Fetch(wants.to_vec()))
                    .await
                    .map_err(TransportError::broken)?;
                if answers.len() != wants.len() {
                    return Err(TransportError::broken("the owner is stopping"));
                }
                let grants = &mut peer.known.lock().grants;
                for (&(target, rail), answer) in wants.iter().zip(answers) {
                    match answer {
                        Some(grant) => grants.record(target, rail, grant, began),
                        None => {
                            grants.forget(target);
                            plan.revoked.insert(target);
                        }
                    }
                }
            }
            Ok(())
        };
        let asked = stop.run_until_cancelled(asking).await;
        // It holds local memory, so it is awaited even after a stop.
        if let Some(registering) = registering {
            plan.held
                .extend(registering.await.map_err(TransportError::broken)?);
        }
        asked.unwrap_or(Err(TransportError::Stopped))
    }

    /// The work of a path that can't be opened goes back to `todo`.
    async fn open_lanes(&mut self) -> Result<(), TransportError> {
        let (
            peer,
            Plan {
                strands,
                todo,
                full_rails,
                ..
            },
        ) = (self.peer, &mut *self.plan);
        let lacking = strands
            .iter_mut()
            .filter(|strand| strand.lane.is_none() && !strand.window.is_done());
        let opening = join_all(
            lacking
                .map(async |strand| (Lane::open(peer, strand.path).await, strand))
                .collect::<Vec<_>>(),
        );
        for (opened, strand) in self
            .stop
            .run_until_cancelled(opening)
            .await
            .ok_or(TransportError::Stopped)?
        {
            match opened {
                Ok(lane) => {
                    strand.lane = Some(lane);
                    continue;
                }
                // The path doesn't rest, since other runs may have lanes on it.
                Err(Unopened::Full(reason)) => {
                    *full_rails |= 1 << strand.path.remote;
                    peer.known.lock().failure = reason.into();
                }
                Err(Unopened::Failed(reason)) => peer.path_failed(strand.path, reason, true),
            }
            todo.extend(strand.window.unfinished());
            strand.window.clear();
        }
        Ok(())
    }

    /// Replaces failed lanes, and puts their unfinished work back in `todo`. One bad key flushes a whole queue, so the
    /// owner is asked about all of it again: that finds every revoked exposure at the price of one lane.
    async fn recover<'j>(
        &mut self,
        jobs: &impl Fn(usize) -> Job<'j>,
        outcomes: &mut [Outcome],
        suspects: &mut Vec<usize>,
    ) -> Result<(), TransportError> {
        let (peer, Plan { strands, todo, .. }) = (self.peer, &mut *self.plan);
        // A striped op faults on each of its strands at once, and that is still its first time.
        let (mut fenced, earlier) = (Vec::new(), suspects.len());
        for strand in strands.iter_mut() {
            let (Some(fault), Some(lane)) = (strand.fault.take(), &strand.lane) else {
                continue;
            };
            let reason = format!(
                "on {}, {fault}",
                peer.shared.rails.all[strand.path.local as usize].name
            );
            match fault.culprit().and_then(|id| strand.window.job_of(id)) {
                Some(job) if suspects[..earlier].contains(&job) => {
                    outcomes[job] = Err(TransportError::broken(reason))
                }
                Some(job) => suspects.push(job),
                None => peer.path_failed(
                    strand.path,
                    reason,
                    !lane.is_proven || matches!(fault, Fault::PortDown),
                ),
            }
            fenced.extend(
                strand
                    .window
                    .has_posted_a_write()
                    .then(|| lane.connection()),
            );
            abandon(peer, strand);
            let grants = &mut peer.known.lock().grants;
            todo.extend(
                strand
                    .window
                    .unfinished()
                    .inspect(|span| grants.forget(jobs(span.job).target)),
            );
        }
        // No write is replayed, or reported, while a packet of the first try may yet land.
        for connection in fenced {
            let closed = self
                .stop
                .run_until_cancelled(peer.service.send(Close(connection)))
                .await;
            closed
                .ok_or(TransportError::Stopped)?
                .map_err(TransportError::broken)?;
            peer.fences
                .confirm(&[Fence::Connection(Transport::Verbs, connection.number)]);
        }
        Ok(())
    }
}

/// Ends a strand's lane, which makes local memory quiet. Its writes may still land, so they leave a fence.
fn abandon(peer: &Peer, strand: &mut Strand) {
    strand.fault = None;
    if let Some(lane) = strand.lane.take() {
        if strand.window.has_posted_a_write() {
            peer.fences.leave(Fence::Connection(
                Transport::Verbs,
                lane.connection().number,
            ));
        }
        lane.abandon();
    }
}
