//! The primitives that `pins.rs` is built from. The model checker gives it loom's in their place.

pub(super) use std::sync::atomic::{AtomicBool, AtomicUsize, fence};

pub(super) use tokio::sync::Notify;
