//! Tells procs that run this very code from all others.
//!
//! A build is known by the id that the linker hashes from its contents. The low bits of a proc's
//! incarnation are a hash of that and of the incarnation's random bits, so whoever has a proc's id
//! knows whether it runs the same build.

use std::{
    any::TypeId,
    hash::{BuildHasher, RandomState},
    sync::LazyLock,
};

use findshlibs::{Avma, Segment, SharedLibrary, TargetSharedLibrary};
use rustc_hash::FxBuildHasher;
use sha2::{Digest, Sha256};

use crate::ProcId;

/// How many of an incarnation's low bits tell its build.
const CHECK_BITS: u32 = 24;

static BUILD: LazyLock<u64> = LazyLock::new(identify);

/// Hashes the ids of the program, and of the library that holds this crate if that is another file.
fn identify() -> u64 {
    let here = Avma((identify as fn() -> u64) as usize);
    let mut digest = Sha256::new();
    let mut is_program = true;
    let mut is_known = false;

    TargetSharedLibrary::each(|file| {
        let holds_us = file
            .segments()
            .any(|segment| segment.is_load() && segment.contains_avma(file, here));
        if (is_program || holds_us)
            && let Some(id) = file.id()
        {
            digest.update(id.as_bytes());
            is_known |= holds_us;
        }

        // The program is the first file that is listed.
        is_program = false;
    });

    if !is_known {
        tracing::debug!("the program has no build id, so its messages take the slower form");
        return RandomState::new().hash_one(());
    }
    u64::from_le_bytes(digest.finalize().as_chunks().0[0])
}

/// Stands for a type of this build. It is never zero.
#[inline]
pub(crate) fn stamp(of: TypeId) -> u64 {
    (*BUILD ^ FxBuildHasher.hash_one(of)) | 1
}

/// Makes a random number into an incarnation for a proc of this build.
pub(crate) fn with_check_bits(number: u64) -> u64 {
    let random = number >> CHECK_BITS;
    // Fibonacci hashing, whose top bits are the best mixed.
    let hash = (random ^ *BUILD).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let check = hash >> (u64::BITS - CHECK_BITS);

    random << CHECK_BITS | check
}

/// Whether `proc` runs this build. One in 16 million of those that don't passes too, and refuses
/// our stamps.
pub(crate) fn is_ours(proc: ProcId) -> bool {
    with_check_bits(proc.run) == proc.run
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proc_id_tells_its_build() {
        let id = |incarnation| ProcId::new(([127, 0, 0, 1], 1).into(), incarnation);
        let ours = with_check_bits(getrandom::u64().unwrap());
        assert!(is_ours(id(ours)));
        assert!(!is_ours(id(ours ^ 1)));
        assert_eq!(identify(), *BUILD, "the linker gave no build id");
    }
}
