//! Keeps a failed write from landing after a later one.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::Transport;

/// Something abandoned, from which a write may yet land until the owner confirms that it can't.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Fence {
    Connection(Transport, u64),
    /// A request to the manager. Messages keep their order, so any later answer confirms it. The number tells them apart.
    Request(u64),
}

#[derive(Default)]
struct State {
    fences: Vec<Fence>,
    /// How many [`WritesHeld`] there are.
    holds: usize,
}

/// What stands between this proc and its next write to one owner.
#[derive(Default)]
pub(crate) struct Fences {
    state: Mutex<State>,
    any: AtomicBool,
    changed: Notify,
}

impl Fences {
    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        self.any
            .store(state.holds > 0 || !state.fences.is_empty(), SeqCst);
        self.changed.notify_waiters();
    }

    #[inline]
    pub fn is_clear(&self) -> bool {
        !self.any.load(SeqCst)
    }

    pub fn leave(&self, fence: Fence) {
        self.change(|state| state.fences.push(fence));
    }

    /// Makes later writes wait until the guard is dropped. It stands for a cancelled write that has
    /// yet to end, and so to leave its fence.
    pub fn hold_writes(self: &Arc<Self>) -> WritesHeld {
        self.change(|state| state.holds += 1);
        WritesHeld(self.clone())
    }

    /// The fences that the owner must confirm, once all dropped writes have left theirs.
    pub async fn unconfirmed(&self) -> Vec<Fence> {
        loop {
            let changed = self.changed.notified();
            if let state = self.state.lock()
                && state.holds == 0
            {
                return state.fences.clone();
            }
            changed.await;
        }
    }

    pub fn confirm(&self, confirmed: &[Fence]) {
        self.change(|state| state.fences.retain(|fence| !confirmed.contains(fence)));
    }
}

/// See [`Fences::hold_writes`].
pub(crate) struct WritesHeld(Arc<Fences>);

impl Drop for WritesHeld {
    fn drop(&mut self) {
        self.0.change(|state| state.holds -= 1);
    }
}
