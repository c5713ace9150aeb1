//! Random ids, which need no agreement between procs.

use std::hash::{BuildHasher, RandomState};

/// A number that no other process will come up with.
pub(crate) fn fresh_id() -> u64 {
    // A fork inherits the hasher's random keys, so the pid is mixed in.
    RandomState::new().hash_one(std::process::id())
}

/// A name for an actor, which begins with its `role`.
pub(crate) fn fresh_name(role: &str) -> String {
    format!("{role}-{:016x}", fresh_id())
}
