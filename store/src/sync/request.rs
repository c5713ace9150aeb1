//! What the caller of a pull has asked for.

use std::sync::Arc;

use actix_mesh_runtime::Deadline;
use tokio_util::sync::CancellationToken;

use crate::{
    error::{Error, Result},
    progress::Tracker,
    tensor::{DistinctTensors, Tensor},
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

/// What memory that a pull fills is for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// The caller's weights.
    Live,
    /// The subscriber's own copy, which a fetch fills and an apply reads.
    Staging,
    /// A [`Model`](crate::Model) that nobody has seen yet.
    Model,
}

/// The tensors to fill.
#[derive(Clone)]
pub(super) struct Destination {
    pub tensors: Arc<DistinctTensors>,
    pub role: Role,
    /// The same for subscribers that can read each other's tensors.
    pub layout: u64,
}

/// The terms of one pull, which hold for all its attempts.
#[derive(Clone)]
pub(super) struct Request {
    pub selector: VersionSelector,
    pub dest: Destination,
    /// Other tensors of this subscriber that may hold its last version, for deltas to start from.
    pub previous: Option<Arc<[Tensor]>>,
    /// Whether `dest` is a copy in host memory of tensors that are on a GPU.
    pub is_detour: bool,
    pub deadline: Deadline,
    pub progress: Tracker,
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
