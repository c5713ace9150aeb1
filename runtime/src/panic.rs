//! The text of a panic.

use std::any::Any;

/// What was passed to `panic!`, given the payload that `catch_unwind` or a hook gets.
pub fn panic_message(payload: &dyn Any) -> &str {
    if let Some(text) = payload.downcast_ref::<String>() {
        text
    } else if let Some(text) = payload.downcast_ref::<&str>() {
        text
    } else {
        "(no message)"
    }
}
