//! What the caller of a pull has asked for.

use std::sync::Arc;

use actix_mesh_runtime::Deadline;
use tokio_util::sync::CancellationToken;

use crate::{
    error::{Error, Result},
    tensor::DistinctTensors,
};

/// Which version a pull takes.
#[derive(Debug, Clone, Copy)]
pub(super) enum VersionSelector {
    /// The latest that all ranks have.
    Latest,
    /// The latest, once that is later than the last that was pulled from these publishers.
    Next,
    /// This one and no other.
    Version(u64),
}

/// The terms of one pull, which hold for all its attempts.
pub(super) struct Request {
    pub selector: VersionSelector,
    /// The tensors to fill.
    pub dest: Arc<DistinctTensors>,
    pub deadline: Deadline,
    /// Cancelled if the caller drops the pull. The caller's thread then waits for the pull to end.
    pub cancel: CancellationToken,
}

impl Request {
    /// Runs a step that writes nothing, and so can be dropped if the pull is cancelled.
    pub async fn unless_cancelled<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        match self.cancel.run_until_cancelled(step).await {
            Some(result) => result,
            None => Err(Error::cancelled()),
        }
    }
}
