//! Tells an address that is being deserialized which proc it has arrived in.

use std::{cell::RefCell, sync::Arc};

use serde::de;

use crate::node::Node;

thread_local!(static CURRENT: RefCell<Option<Arc<Node>>> = const { RefCell::new(None) });

/// Binds what this thread deserializes to a proc, until it is dropped.
pub(super) struct Binding(Option<Arc<Node>>);

impl Binding {
    pub fn to(node: &Arc<Node>) -> Self {
        Self(CURRENT.replace(Some(node.clone())))
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        CURRENT.set(self.0.take());
    }
}

pub(crate) fn current_node<E: de::Error>() -> Result<Arc<Node>, E> {
    let outside = "an address can be deserialized only from a message; elsewhere keep its ActorId, for Proc::addr";
    CURRENT
        .with_borrow(Clone::clone)
        .ok_or_else(|| E::custom(outside))
}
