//! Ids that need no agreement between procs.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};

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
    let mut hasher = Fnv(0xcbf2_9ce4_8422_2325);
    value.hash(&mut hasher);
    hasher.finish()
}

/// FNV-1a.
struct Fnv(u64);

impl Hasher for Fnv {
    fn write(&mut self, bytes: &[u8]) {
        for byte in bytes {
            self.0 = (self.0 ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
        }
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
