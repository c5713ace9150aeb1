//! What an owner tells requesters about its memory, and what they remember of that.
//!
//! A handle carries no keys, since an exposure is registered only with the rails that somebody
//! uses. So a requester asks on first use, and keeps the answer until a key comes into doubt.

use std::{sync::atomic::AtomicU64, time::Instant};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::{rail_keys::RailKeys, registration::Keys, topology::RailSet};
use crate::{Handle, Location, table::SLOT_WORDS};

/// The size of one exposure's slot in the control table.
pub const SLOT_BYTES: usize = SLOT_WORDS * size_of::<AtomicU64>();
/// The slots in a page of the control table. It is registered a page at a time, so that only the
/// part in use is pinned.
pub const PAGE_SLOTS: u32 = 64;

/// Memory that an owner registers for requesters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Target {
    Exposure { slot: u32, key: u64 },
    ControlPage(u32),
}

impl From<&Handle> for Target {
    fn from(handle: &Handle) -> Self {
        Self::Exposure {
            slot: handle.slot,
            key: handle.key,
        }
    }
}

/// A question to an owner, which it answers with a [`Grant`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyRequest {
    pub target: Target,
    /// The owner's rail on which keys are wanted. With `None`, the target is only described, so
    /// that the requester can choose among the rails.
    pub rail: Option<u8>,
}

/// An owner's description of a target.
#[derive(Serialize, Deserialize)]
pub struct Grant {
    pub len: usize,
    pub writable: bool,
    pub location: Location,
    /// The owner's rails that are nearest to it.
    pub near: RailSet,
    /// The keys on the rail that was named, or why that rail refuses the memory.
    pub keys: Option<Result<Keys, String>>,
}

/// All that an owner has said about a target.
pub struct RemoteMemory {
    target: Target,
    pub len: usize,
    pub writable: bool,
    pub location: Location,
    pub keys: RailKeys<Keys>,
}

/// The grants of one owner.
#[derive(Default)]
pub struct Grants {
    /// They are kept by slot, so those of revoked exposures give way as the owner reuses its slots.
    by_slot: FxHashMap<u64, RemoteMemory>,
    revision: u64,
}

impl Grants {
    /// A target's key in `by_slot`. Control pages count down from the top, clear of all slots.
    #[inline]
    fn slot_of(target: Target) -> u64 {
        match target {
            Target::Exposure { slot, .. } => slot.into(),
            Target::ControlPage(page) => !u64::from(page),
        }
    }

    /// Grows whenever a key comes into doubt.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    #[inline]
    pub fn get(&self, target: Target) -> Option<&RemoteMemory> {
        let memory = self.by_slot.get(&Self::slot_of(target))?;
        (memory.target == target).then_some(memory)
    }

    /// Drops a target's keys, so that its next use asks the owner again.
    pub fn forget(&mut self, target: Target) {
        self.revision += 1;
        if self.get(target).is_some() {
            self.by_slot.remove(&Self::slot_of(target));
        }
    }

    /// Notes the owner's answer to a run that began at `began`.
    pub fn record(&mut self, request: KeyRequest, grant: Grant, began: Instant) {
        let KeyRequest { target, rail } = request;
        let fresh = || RemoteMemory {
            target,
            len: grant.len,
            writable: grant.writable,
            location: grant.location,
            keys: RailKeys::new(grant.near),
        };

        let slot = Self::slot_of(target);
        let memory = self.by_slot.entry(slot).or_insert_with(fresh);
        if memory.target != target {
            *memory = fresh();
        }

        if let Some(rail) = rail
            && let Some(answer) = grant.keys
        {
            memory.keys.record(rail, answer, began);
        }
    }
}
