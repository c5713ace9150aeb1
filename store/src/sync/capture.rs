//! Turns a trainer's tensors, wherever and however they lie now, into a version that can be
//! published.

use std::sync::Arc;

use actix_mesh_dtype::Dtype;
use actix_rdma::{Exposure, Location, Region};

use super::{
    budget::Budget,
    manifest::{Manifest, VersionInfo},
    server::{SharedSnapshots, VersionData},
    snapshot::{Snapshot, SnapshotWriter},
};
use crate::{
    error::{Error, Result},
    geometry::Layout,
    tensor::{DistinctTensors, Tensor, expose_all},
    worker::Worker,
};

/// A version that is ready, and that no subscriber has seen.
pub(super) struct Captured {
    /// The commit fills in its number and its attachment.
    pub info: VersionInfo,
    pub data: VersionData,
}

/// How a publisher captures, with what it keeps from one capture to the next.
pub(super) enum Mode {
    Direct(DirectMode),
    Snapshots(SnapshotMode),
}

/// Subscribers read the tensors themselves.
#[derive(Default)]
pub(super) struct DirectMode {
    /// The tensors of the last capture.
    exposed: Option<Exposed>,
}

#[derive(Clone)]
struct Exposed {
    manifest: Arc<Manifest>,
    exposures: Arc<[Exposure<Region>]>,
}

impl DirectMode {
    pub async fn capture(
        &mut self,
        worker: &Worker,
        weights: &DistinctTensors,
    ) -> Result<Captured> {
        let Exposed {
            manifest,
            exposures,
        } = self.expose(worker, weights).await?;

        // Only device memory can make this block.
        let is_on_host =
            |exposure: &Exposure<Region>| exposure.region().location() == Location::Host;
        if exposures.iter().all(is_on_host) {
            commit_writes(&exposures)?;
        } else {
            worker.compute(move || commit_writes(&exposures)).await?;
        }

        let info = VersionInfo {
            manifest_id: manifest.id,
            ..VersionInfo::default()
        };
        let data = VersionData {
            manifest,
            snapshot: None,
        };
        Ok(Captured { info, data })
    }

    /// Exposes the tensors, unless they are those of the last capture.
    async fn expose(&mut self, worker: &Worker, weights: &DistinctTensors) -> Result<Exposed> {
        let layouts: Vec<_> = weights.layouts().cloned().collect();

        let exposed = match self.exposed.take() {
            Some(last)
                if last.manifest.describes(&weights.names, &layouts)
                    && weights.are_exposed_by(&last.exposures) =>
            {
                last
            }
            _ => {
                let exposures = expose_all(&worker.rdma, &weights.tensors).await?;
                let handles = exposures.iter().map(Exposure::handle).collect();
                Exposed {
                    manifest: Arc::new(Manifest::direct(&weights.names, layouts, handles)),
                    exposures: exposures.into(),
                }
            }
        };

        self.exposed = Some(exposed.clone());
        Ok(exposed)
    }
}

/// Makes the exposures readable with what has been written to their memory. It blocks until the
/// work on device tensors' streams has finished.
fn commit_writes(exposures: &[Exposure<Region>]) -> Result<()> {
    for exposure in exposures {
        exposure.region().synchronize()?;

        let is_readable = exposure.is_at(exposure.version());
        if !is_readable {
            exposure.commit_update()?;
        }
    }
    Ok(())
}

/// Subscribers read copies of the tensors.
pub(super) struct SnapshotMode {
    pub budget: Budget,
    /// What `F32` tensors become in a snapshot.
    pub cast: Option<Dtype>,
    pub has_deltas: bool,
    /// For the names and layouts of the last capture.
    pub writer: Option<Arc<SnapshotWriter>>,
}

impl SnapshotMode {
    pub async fn capture(
        &mut self,
        worker: &Worker,
        snapshots: &SharedSnapshots,
        weights: &DistinctTensors,
    ) -> Result<Captured> {
        // Nobody reads these. They stay at version 0 unless something writes to the tensors.
        let change_detectors = expose_all(&worker.rdma, &weights.tensors).await?;

        let writer = self.writer_for(weights);
        let manifest = writer.manifest.clone();
        let snapshot = self
            .allocate(worker, snapshots, manifest.snapshot_len())
            .await?;

        let tensors = weights.tensors.clone();
        let dest = snapshot.region().clone();
        let base = base_for_deltas(snapshots, &manifest)?;
        let write = move || writer.write(&tensors, &dest, base.as_ref());
        let deltas = worker.compute(write).await?;

        for (detector, names) in change_detectors.iter().zip(&weights.names) {
            if !detector.is_at(0) {
                return Err(Error::changed_meanwhile(&names[0], "commit"));
            }
        }

        let info = VersionInfo {
            manifest_id: manifest.id,
            snapshot: Some(snapshot.handle()),
            deltas,
            ..VersionInfo::default()
        };
        let data = VersionData {
            manifest,
            snapshot: Some(snapshot),
        };
        Ok(Captured { info, data })
    }

    /// The last writer if the names and layouts are the same, or else one with a new manifest.
    fn writer_for(&mut self, weights: &DistinctTensors) -> Arc<SnapshotWriter> {
        let tensors = weights.tensors.iter();
        let layouts: Vec<_> = tensors.map(|tensor| self.snapshot_layout(tensor)).collect();

        if let Some(writer) = &self.writer
            && writer.manifest.describes(&weights.names, &layouts)
        {
            return writer.clone();
        }

        let manifest = Manifest::for_snapshots(&weights.names, layouts, self.has_deltas);
        let writer = Arc::new(SnapshotWriter::new(manifest));
        self.writer = Some(writer.clone());
        writer
    }

    fn snapshot_layout(&self, tensor: &Tensor) -> Layout {
        match self.cast {
            Some(dtype) if tensor.dtype() == Dtype::F32 => tensor.layout.repacked(dtype),
            _ => tensor.layout.repacked(tensor.dtype()),
        }
    }

    /// Finds `len` bytes for the next version: those of a version that makes way, if they fit.
    async fn allocate(
        &mut self,
        worker: &Worker,
        snapshots: &SharedSnapshots,
        len: usize,
    ) -> Result<Snapshot> {
        let usage = snapshots.lock()?.usage();
        let retention = self.budget.retention(len, usage)?;

        let evicted = loop {
            // The lock is let go before the wait.
            let made_room = snapshots.lock()?.make_room(retention);
            match made_room {
                Ok(evicted) => break evicted,
                Err(unpinned) => unpinned.notified().await,
            }
        };

        // All the others are freed here, before any new memory is taken.
        let reusable = evicted
            .into_iter()
            .filter_map(|data| data.snapshot)
            .find(|snapshot| snapshot.region().len() == len);
        if let Some(snapshot) = reusable {
            return Ok(snapshot);
        }

        let buffer = worker.rdma.alloc(len)?;
        let exposed = worker.rdma.expose_unversioned(buffer).await;
        Ok(exposed.map_err(|failed| failed.error)?)
    }
}

/// The snapshot of the version just before the next, if deltas are on and it is laid out alike.
fn base_for_deltas(snapshots: &SharedSnapshots, manifest: &Manifest) -> Result<Option<Region>> {
    let snapshots = snapshots.lock()?;

    if manifest.has_deltas
        && let Some(previous) = snapshots.next_version().checked_sub(1)
        && let Some(data) = snapshots.get(previous)
        && data.manifest.id == manifest.id
        && let Some(snapshot) = &data.snapshot
    {
        return Ok(Some(snapshot.region().clone()));
    }
    Ok(None)
}
