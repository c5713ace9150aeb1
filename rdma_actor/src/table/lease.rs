//! Leases: how a writer in another process keeps the owner from reusing memory under it.
//!
//! A reader can discard what it has copied, but a write can't be taken back. So each peer shares a
//! few words with the owner, and a writer puts the slot's number in one for as long as it copies.
//!
//! Each side first announces itself, and then looks for the other:
//!
//! | | Announces | Then, after a `SeqCst` fence |
//! |---|---|---|
//! | a writer | takes a lease | reads the slot, and writes only if the key is still there |
//! | the owner | revokes the slot | reads the leases, and keeps the memory while any names it |
//!
//! Invariants:
//!
//! - At least one side sees the other. So once the owner has seen no lease, nothing more lands.
//! - A lease has no time limit. A suspended writer keeps it, and the memory stays in quarantine
//!   until that writer goes on or dies.
//!
//! This file uses nothing of the crate but `word`, so that the model checker can compile it too.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};

use super::word::Word;

/// What a word holds while it is no lease.
const FREE: u64 = 0;

/// What a word holds while it is a lease on `slot`.
#[inline]
fn naming(slot: u32) -> u64 {
    u64::from(slot) + 1
}

/// A writer's claim on a slot, which ends when this is dropped.
pub(crate) struct Lease<'a, W: Word>(&'a W);

impl<'a, W: Word> Lease<'a, W> {
    /// To be called before the slot is read. `None` if all of this writer's words are in use.
    #[inline]
    pub fn take(words: &'a [W], slot: u32) -> Option<Self> {
        for word in words {
            if word.replace_if(FREE, naming(slot)) {
                W::fence(SeqCst);
                return Some(Self(word));
            }
        }
        None
    }

    /// Whether the writer that has these words holds a lease on `slot`.
    pub fn is_held(words: &[W], slot: u32) -> bool {
        words.iter().any(|word| word.get(Acquire) == naming(slot))
    }
}

impl<W: Word> Drop for Lease<'_, W> {
    #[inline]
    fn drop(&mut self) {
        self.0.set(FREE, Release);
    }
}
