//! One run of ops: the data, between two reads of the versions of read-only exposures.

use std::{sync::Arc, time::Instant};

use tokio_util::sync::CancellationToken;

use super::{
    devices::Port,
    execute::{Executor, Plan},
    peer::Peer,
};
use crate::{
    memory::invalidations,
    transport::{
        Ops, Outcome,
        nic::{Job, PlanCache, Segment, VersionReads},
    },
};

/// The connections and the working memory of one run at a time. It has at most one queue pair for
/// each flow, and keeps them for the next run.
#[derive(Default)]
pub struct QueuePairSet {
    /// Declared first, so that the connections are dropped before the memory that they fill.
    plan: Plan,
    versions: VersionReads,
    recent_plans: PlanCache<Port>,
}

impl QueuePairSet {
    pub fn has_a_connection(&self) -> bool {
        let mut queues = self.plan.queues.iter();
        queues.any(|queue| queue.connection.is_some())
    }

    /// Does the ops, and gives an outcome for each. `Channel::run` has the contract.
    pub async fn run(
        &mut self,
        peer: &Arc<Peer>,
        ops: &Ops,
        flows: u8,
        stop: &CancellationToken,
        began: Instant,
    ) -> Vec<Outcome> {
        let mut outcomes = vec![Ok(0); ops.len()];
        let mut executor = Executor {
            peer,
            flows,
            stop,
            began,
            plan: &mut self.plan,
        };

        // Read the versions. An op that fails here moves no data.
        if self.versions.watch(ops) {
            let (jobs, read_outcomes) = self.versions.jobs(&mut executor.plan.todo);
            executor.execute(jobs, read_outcomes).await;
            self.versions.check_before(ops, &mut outcomes);
        }

        // Move the data.
        plan_data(&mut executor, &mut self.recent_plans, ops, &mut outcomes);
        executor
            .execute(|index| Job::of(&ops[index]), &mut outcomes)
            .await;

        // Read the versions again. An op whose exposure has changed meanwhile is stale.
        if self.versions.watch_moved(ops, &outcomes) {
            let (jobs, read_outcomes) = self.versions.jobs(&mut executor.plan.todo);
            executor.execute(jobs, read_outcomes).await;
            self.versions.check_after(ops, &mut outcomes);
        }

        outcomes
    }
}

/// Fills the plan with the data of the ops that have not failed. For a batch that has run before,
/// that is a copy of its earlier plan.
#[inline]
fn plan_data(
    executor: &mut Executor<'_>,
    recent_plans: &mut PlanCache<Port>,
    ops: &Ops,
    outcomes: &mut [Outcome],
) {
    let peer = executor.peer;
    let plan = &mut *executor.plan;

    let is_whole_batch = ops.len() > 1 && outcomes.iter().all(Result::is_ok);
    if is_whole_batch {
        // Both only ever grow, so the sum changes with either.
        let revision = peer.state.lock().revision() + invalidations();
        if recent_plans.restore(ops, revision, plan) {
            return;
        }
    }

    for (index, op) in ops.iter().enumerate() {
        if !op.local.is_empty() && outcomes[index].is_ok() {
            plan.todo.push(Segment::whole(index, op.local.len()));
        }
    }
    plan.has_detour = false;
    let inputs = peer.plan_inputs(executor.flows, executor.began);
    plan.lay_out(inputs, &|index| Job::of(&ops[index]), outcomes);

    // Only a plan that has every op, each on its best paths, is worth repeating.
    if is_whole_batch
        && plan.todo.is_empty()
        && !plan.has_detour
        && outcomes.iter().all(Result::is_ok)
    {
        recent_plans.insert(ops, plan);
    }
}
