//! Tells an address that is being deserialized which proc it has arrived in.
//!
//! An address is sent as a bare id, but needs a proc to send from, and serde passes no context. So
//! whoever deserializes a message first binds its thread to the receiving proc.

use std::{cell::RefCell, sync::Arc};

use serde::de;

use crate::node::Node;

thread_local!(static CURRENT: RefCell<Option<Arc<Node>>> = const { RefCell::new(None) });

/// Binds what this thread deserializes to a proc, until it is dropped.
pub(crate) struct Binding {
    previous: Option<Arc<Node>>,
}

impl Binding {
    pub fn to(node: &Arc<Node>) -> Self {
        let previous = CURRENT.replace(Some(node.clone()));
        Self { previous }
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        CURRENT.set(self.previous.take());
    }
}

/// The proc that this thread is bound to.
pub(crate) fn current_node<E: de::Error>() -> Result<Arc<Node>, E> {
    let unbound = "an address can be deserialized only from a message; \
                   elsewhere keep its ActorId, for Proc::addr";
    CURRENT
        .with_borrow(Clone::clone)
        .ok_or_else(|| E::custom(unbound))
}
