//! The work requests of recent batches, so that one that is run again looks up no keys and no
//! routes.
//!
//! A batch is known by the address of its ops. That is sound because ops can't change in place (a
//! batch that is edited moves them elsewhere), and a weak reference keeps the address from being
//! reused.

use std::sync::{Arc, Weak};

use super::{contract::Nic, plan::Plan, registration::Registration, stripes::Flow, window::Window};
use crate::transport::{Op, Ops};

/// How many batches are remembered.
const CAPACITY: usize = 8;

/// The plan of one batch. It keeps neither memory nor registrations alive.
struct CachedPlan<N: Nic> {
    ops: Weak<Vec<Op>>,
    windows: Vec<(Flow, Window)>,
    registrations: Vec<Weak<Registration<N::Regions>>>,
}

/// The plans of the last batches to one owner.
pub struct PlanCache<N: Nic> {
    /// The revision of the routes, grants and local pages that all were made from.
    revision: u64,
    /// Oldest first.
    plans: Vec<CachedPlan<N>>,
}

impl<N: Nic> Default for PlanCache<N> {
    fn default() -> Self {
        Self {
            revision: 0,
            plans: Vec::new(),
        }
    }
}

impl<N: Nic> PlanCache<N> {
    /// Fills an empty plan as it was filled for `ops` before. Returns false if it never was, or if
    /// something that it used has changed or gone.
    pub fn restore<C>(&mut self, ops: &Ops, revision: u64, plan: &mut Plan<N, C>) -> bool {
        if revision != self.revision {
            self.revision = revision;
            self.plans.clear();
        }
        self.plans.retain(|cached| cached.ops.strong_count() > 0);

        let is_for_ops = |cached: &CachedPlan<N>| cached.ops.as_ptr() == Arc::as_ptr(ops);
        let Some(index) = self.plans.iter().position(is_for_ops) else {
            return false;
        };
        let cached = &self.plans[index];

        let still_registered = cached.registrations.iter().map_while(Weak::upgrade);
        plan.held.extend(still_registered);
        if plan.held.len() < cached.registrations.len() {
            plan.held.clear();
            self.plans.remove(index);
            return false;
        }

        for (flow, window) in &cached.windows {
            plan.window(*flow).copy_from(window);
        }
        true
    }

    /// Remembers a plan that has all of `ops` in its windows, and has posted nothing. Call this
    /// only after [`restore`](Self::restore) has failed.
    pub fn insert<C>(&mut self, ops: &Ops, plan: &Plan<N, C>) {
        if self.plans.len() == CAPACITY {
            self.plans.remove(0);
        }

        let windows = plan
            .queues
            .iter()
            .filter(|queue| queue.has_work())
            .map(|queue| (queue.flow, queue.window.clone()));
        self.plans.push(CachedPlan {
            ops: Arc::downgrade(ops),
            windows: windows.collect(),
            registrations: plan.held.iter().map(Arc::downgrade).collect(),
        });
    }
}
