//! Keeps a failed write from landing after a later one.
//!
//! When a write times out or is cancelled, its bytes may still be on their way: in a socket's
//! queue, say. If its caller then writes again, by any transport, the old bytes could land on top
//! of the new. So the failed write leaves a *fence*, which names what it has abandoned, and later
//! writes to that owner wait until the owner confirms that nothing more can come from there.
//!
//! ```text
//! writer                                        owner
//!   gives up a write, and leaves its fence
//!   the next write finds the fences not clear
//!   ------------- the unconfirmed fences ----->   closes each connection that they name
//!   <------------ confirmed -------------------
//!   removes those fences, and sends the write
//! ```
//!
//! This module is the writer's record. The engine sends the messages.
//!
//! # Invariants
//!
//! - A write leaves its fence before it ends, so whoever has seen its end finds the fence.
//! - A write that is cancelled may end after its caller has started the next one. It has left no
//!   fence by then, so a [hold](Fences::hold_writes) stands in from the cancel until its end.
//! - A confirmation removes only the fences that were sent, and none that was left meanwhile.
//! - Reads on their own never wait. With no fence and no hold, a write pays one atomic load.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::name::Transport;

/// Something abandoned, from which a write may yet land until the owner confirms that it can't.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Fence {
    /// A transport's connection, by the number that the owner's end of that transport knows.
    Connection(Transport, u64),
    /// A request to the owner's engine. Messages keep their order, so any later answer confirms
    /// it. The number only tells such fences apart.
    Request(u64),
    /// All connections from those of the writer's incarnations that the owner has declared dead.
    DeadIncarnations,
}

/// What stands between this proc and its next write to one owner.
#[derive(Default)]
pub(crate) struct Fences {
    state: Mutex<State>,
    /// Whether `state` has a fence or a hold. It is set under that lock, and read without it.
    is_blocked: AtomicBool,
    changed: Notify,
}

#[derive(Default)]
struct State {
    fences: Vec<Fence>,
    /// How many [`WritesHeld`] there are.
    holds: usize,
}

impl Fences {
    /// Whether a write may go ahead at once.
    #[inline]
    pub fn is_clear(&self) -> bool {
        !self.is_blocked.load(SeqCst)
    }

    /// Makes later writes wait until the owner has confirmed `fence`.
    pub fn add(&self, fence: Fence) {
        self.change(|state| state.fences.push(fence));
    }

    /// Makes later writes wait until the guard is dropped. It stands for a cancelled write that has
    /// yet to end, and so to leave its fence.
    pub fn hold_writes(self: &Arc<Self>) -> WritesHeld {
        self.change(|state| state.holds += 1);
        WritesHeld(self.clone())
    }

    /// The fences that the owner must confirm, once all cancelled writes have left theirs.
    pub async fn unconfirmed(&self) -> Vec<Fence> {
        loop {
            // This is made before the look, so that no change in between is missed.
            let changed = self.changed.notified();
            if let Some(fences) = self.fences_unless_held() {
                return fences;
            }
            changed.await;
        }
    }

    fn fences_unless_held(&self) -> Option<Vec<Fence>> {
        let state = self.state.lock();
        (state.holds == 0).then(|| state.fences.clone())
    }

    /// Removes fences that the owner has confirmed.
    pub fn confirm(&self, confirmed: &[Fence]) {
        self.change(|state| state.fences.retain(|fence| !confirmed.contains(fence)));
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);

        let is_blocked = state.holds > 0 || !state.fences.is_empty();
        self.is_blocked.store(is_blocked, SeqCst);
        self.changed.notify_waiters();
    }
}

/// See [`Fences::hold_writes`].
pub(crate) struct WritesHeld(Arc<Fences>);

impl Drop for WritesHeld {
    fn drop(&mut self) {
        self.0.change(|state| state.holds -= 1);
    }
}
