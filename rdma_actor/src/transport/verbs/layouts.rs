//! The work requests of recent batches, so that one that is run again looks up no keys and no routes.

use std::sync::{Arc, Weak};

use super::{plan::Plan, registration::Registration, routes::Path, window::Window};
use crate::transport::{Op, Ops};

/// Batches that a crew remembers.
const KEPT: usize = 8;

/// It keeps neither memory nor registrations alive.
struct Layout {
    /// Ops can't change under this: a batch that is edited moves them elsewhere.
    ops: Weak<Vec<Op>>,
    windows: Vec<(Path, Window)>,
    registrations: Vec<Weak<Registration>>,
}

#[derive(Default)]
pub struct Layouts {
    /// That of the routes and keys which all were made from.
    revision: u64,
    kept: Vec<Layout>,
}

impl Layouts {
    /// Fills an empty plan as it was filled for `ops` before, unless something that it used has changed or gone.
    pub fn restore(&mut self, ops: &Ops, revision: u64, plan: &mut Plan) -> bool {
        let is_current = std::mem::replace(&mut self.revision, revision) == revision;
        self.kept
            .retain(|layout| is_current && layout.ops.strong_count() > 0);
        let Some(index) = self
            .kept
            .iter()
            .position(|layout| layout.ops.as_ptr() == Arc::as_ptr(ops))
        else {
            return false;
        };
        let Layout {
            windows,
            registrations,
            ..
        } = &self.kept[index];
        plan.held
            .extend(registrations.iter().map_while(Weak::upgrade));
        if plan.held.len() < registrations.len() {
            plan.held.clear();
            self.kept.remove(index);
            return false;
        }
        windows
            .iter()
            .for_each(|(path, window)| plan.strand(*path).window.copy_from(window));
        true
    }

    /// Remembers a plan that has all of `ops` and has posted none, after [`restore`](Self::restore) has failed.
    pub fn keep(&mut self, ops: &Ops, plan: &Plan) {
        if self.kept.len() == KEPT {
            self.kept.remove(0);
        }
        let used = plan
            .strands
            .iter()
            .filter(|strand| !strand.window.is_done());
        self.kept.push(Layout {
            ops: Arc::downgrade(ops),
            windows: used
                .map(|strand| (strand.path, strand.window.clone()))
                .collect(),
            registrations: plan.held.iter().map(Arc::downgrade).collect(),
        });
    }
}
