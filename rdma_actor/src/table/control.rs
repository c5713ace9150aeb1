//! The control file, which holds the slots. The owner writes it, and its peers read it.

use std::sync::atomic::AtomicU64;

use super::slot::{SLOT_WORDS, Slot};
use crate::memory::Mapping;

pub(super) const SLOT_BYTES: usize = SLOT_WORDS * size_of::<AtomicU64>();

/// A mapping of the control file: [`SLOT_WORDS`] words for each exposure.
pub(crate) struct Control(pub Mapping);

impl Control {
    /// `None` if the file has no such slot, as when a handle is forged.
    #[inline]
    pub fn slot(&self, index: u32) -> Option<Slot<'_, AtomicU64>> {
        let (slots, _) = self.0.words().as_chunks::<SLOT_WORDS>();
        slots.get(index as usize).map(Slot)
    }
}
