//! Lets other procs read tensors.

use actix_rdma::{Exposure, Failed, RdmaClient, Region};

use super::view::Tensor;
use crate::error::Result;

/// Exposes each tensor's memory for reading, at version 0. A write through any region of that
/// memory moves the version on, and makes the reads that it overlaps stale.
pub(crate) async fn expose_all(
    rdma: &RdmaClient,
    tensors: &[Tensor],
) -> Result<Vec<Exposure<Region>>> {
    expose_each(tensors, |region| rdma.expose(region)).await
}

/// Like [`expose_all`], for tensors that never change, or whose readers check what they get.
pub(crate) async fn expose_all_unversioned(
    rdma: &RdmaClient,
    tensors: &[Tensor],
) -> Result<Vec<Exposure<Region>>> {
    expose_each(tensors, |region| rdma.expose_unversioned(region)).await
}

async fn expose_each<F: Future<Output = Result<Exposure<Region>, Failed<Region>>>>(
    tensors: &[Tensor],
    expose: impl Fn(Region) -> F,
) -> Result<Vec<Exposure<Region>>> {
    let mut exposures = Vec::with_capacity(tensors.len());
    for tensor in tensors {
        let exposed = expose(tensor.region().clone()).await;
        exposures.push(exposed.map_err(|failed| failed.error)?);
    }
    Ok(exposures)
}
