//! Ids that need no agreement between procs.

use std::hash::{BuildHasher, Hash, RandomState};

use fnv::FnvBuildHasher;

/// A number that no other process will come up with.
pub(crate) fn fresh_id() -> u64 {
    // A fork inherits the hasher's random keys, so the pid is mixed in.
    RandomState::new().hash_one(std::process::id())
}

/// A name for an actor, which begins with its `role`.
pub(crate) fn fresh_name(role: &str) -> String {
    format!("{role}-{:016x}", fresh_id())
}

/// A hash that is the same in every process and every build, which the standard hasher's need not
/// be.
pub(crate) fn fingerprint(value: impl Hash) -> u64 {
    FnvBuildHasher::default().hash_one(value)
}
