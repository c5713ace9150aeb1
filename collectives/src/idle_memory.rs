//! Bounds what a proc's groups keep between ops, however many groups there are.
//!
//! Scratch buffers are never exposed, so all groups use the same ones. A group's pools are its own,
//! since its peers hold handles to its outboxes. Only the groups that used theirs last keep them.

use std::collections::VecDeque;

use actix_rdma::Buffer;
use parking_lot::Mutex;

use crate::wire::MemberId;

/// The most scratch buffers that are kept.
const IDLE_SCRATCH: usize = 16;
/// How many groups keep their pools. A training step uses about one for each kind of parallelism.
const KEEPERS: usize = 16;

#[derive(Default)]
pub(crate) struct IdleMemory {
    /// What reductions read into, kept so that it stays mapped, registered and in cache.
    scratch: Mutex<Vec<Buffer>>,
    /// The members whose pools may hold something, with the last to use them at the back.
    keepers: Mutex<VecDeque<MemberId>>,
}

impl IdleMemory {
    /// The buffer that was used last, which is the likeliest to be in cache.
    pub fn take_scratch(&self) -> Option<Buffer> {
        self.scratch.lock().pop()
    }

    pub fn put_scratch(&self, buffer: Buffer) {
        let mut scratch = self.scratch.lock();
        if scratch.len() < IDLE_SCRATCH {
            scratch.push(buffer);
        }
    }

    /// Notes that `member` has put something into its pools.
    #[must_use = "this member must empty its pools"]
    pub fn note_keeper(&self, member: MemberId) -> Option<MemberId> {
        let mut keepers = self.keepers.lock();
        keepers.retain(|other| *other != member);
        keepers.push_back(member);

        if keepers.len() > KEEPERS {
            keepers.pop_front()
        } else {
            None
        }
    }

    /// Forgets a member that has left, and frees the scratch that it may have added. The groups
    /// that remain allocate what they need again.
    pub fn forget(&self, member: MemberId) {
        self.keepers.lock().retain(|other| *other != member);
        self.scratch.lock().clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_member_that_has_been_idle_longest_makes_room() {
        let idle = IdleMemory::default();
        for member in (0..KEEPERS as MemberId).chain([0]) {
            assert_eq!(idle.note_keeper(member), None);
        }
        assert_eq!(idle.note_keeper(100), Some(1));

        idle.forget(5);
        assert_eq!(idle.note_keeper(101), None);
        assert_eq!(idle.note_keeper(102), Some(2));
    }
}
