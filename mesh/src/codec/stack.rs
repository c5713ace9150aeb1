//! Bounds the nesting of what is deserialized, by the stack that it takes.

use crate::limits::DECODE_STACK;

pub(super) const TOO_DEEP: &str = "it is nested too deeply";

/// Holds the position of the stack at which deserializing began.
///
/// Every level of a recursive type reads at least a byte, so a reader is the place to check this.
pub(super) struct StackLimit(usize);

#[inline(always)]
fn stack_position() -> usize {
    let marker = 0u8;
    (&raw const marker).addr()
}

impl StackLimit {
    #[inline(always)]
    pub fn from_here() -> Self {
        Self(stack_position())
    }

    #[inline(always)]
    pub fn is_exceeded(&self) -> bool {
        stack_position().abs_diff(self.0) > DECODE_STACK
    }
}
