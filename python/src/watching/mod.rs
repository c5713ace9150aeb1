//! What a Python proc adds to its status: the endpoints that run, and the stacks.

mod faulthandler;
mod stacks;

use std::time::Duration;

use actix_mesh::{
    BoxError, Plugin, Proc,
    status::{ActorStatus, Inspector, Stacks},
};
use futures_util::{FutureExt, future::BoxFuture};
use pyo3::prelude::*;

use crate::activity::Activity;

/// The plugin that lets `status` look into the interpreter.
pub(crate) struct Watching;

impl Plugin for Watching {
    async fn start(&self, proc: Proc) -> Result<(), BoxError> {
        proc.inspect_with(Self);
        Ok(())
    }
}

impl Inspector for Watching {
    fn describe(&self, actor: &mut ActorStatus) {
        if let Some(activity) = Activity::named(&actor.name) {
            activity.describe(actor);
        }
    }

    fn stacks(&self, patience: Duration) -> BoxFuture<'_, Stacks> {
        stacks::take(patience).boxed()
    }
}

/// Sees to what can't be done any more once a thread keeps the GIL.
pub(crate) fn prepare(py: Python<'_>) -> PyResult<()> {
    stacks::prepare(py)?;
    faulthandler::prepare(py)
}
