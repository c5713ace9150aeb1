//! Turns a trainer's tensors, wherever and however they lie now, into something that can be published.

use std::sync::Arc;

use actix_rdma::{Exposure, Location, Region};

use super::{
    budget::Budget,
    manifest::{Grant, Manifest},
    snapshot::{Camera, Snapshot},
    source::{Held, SharedVersions},
};
use crate::{
    Dtype, Error, Tensor, error::Result, geometry::Layout, tensor::Distinct, worker::Worker,
};

/// A version that is ready, and that no subscriber has seen.
pub(super) struct Captured {
    pub grant: Grant,
    pub held: Held,
}

pub(super) enum Mode {
    Direct(Direct),
    Snapshots(Snapshots),
}

type Exposures = Arc<[Exposure<Region>]>;

#[derive(Default)]
pub(super) struct Direct {
    /// Of the last tensors.
    exposed: Option<(Arc<Manifest>, Exposures)>,
}

impl Direct {
    pub async fn capture(&mut self, worker: &Worker, weights: &Distinct) -> Result<Captured> {
        let layouts: Vec<_> = weights.layouts().cloned().collect();
        let (manifest, exposures) = match self.exposed.take() {
            Some((manifest, exposures))
                if manifest.describes(&weights.names, &layouts) && weights.lie_in(&exposures) =>
            {
                (manifest, exposures)
            }
            _ => {
                let exposures = worker.expose(&weights.tensors).await?;
                let live = exposures.iter().map(Exposure::handle).collect();
                let manifest = Manifest::new(&weights.names, layouts, Some(live), false);
                (Arc::new(manifest), exposures.into())
            }
        };
        self.exposed = Some((manifest.clone(), exposures.clone()));

        let is_on_host =
            |exposure: &Exposure<Region>| exposure.region().location() == Location::Host;
        if exposures.iter().all(is_on_host) {
            commit_writes(&exposures)?;
        } else {
            worker.compute(move || commit_writes(&exposures)).await?;
        }
        Ok(Captured {
            grant: Grant::of(&manifest),
            held: Held {
                manifest,
                snapshot: None,
            },
        })
    }
}

/// It blocks until the work on device tensors' streams has finished.
fn commit_writes(exposures: &[Exposure<Region>]) -> Result<()> {
    for exposure in exposures {
        exposure.region().synchronize()?;
        if !exposure.is_at(exposure.version()) {
            exposure.commit_update()?;
        }
    }
    Ok(())
}

pub(super) struct Snapshots {
    pub budget: Budget,
    pub cast: Option<Dtype>,
    pub deltas: bool,
    /// For the last tensors' names and layouts.
    pub camera: Option<Arc<Camera>>,
}

impl Snapshots {
    pub async fn capture(
        &mut self,
        worker: &Worker,
        versions: &SharedVersions,
        weights: &Distinct,
    ) -> Result<Captured> {
        // These are never read. They tell whether anything writes to the tensors meanwhile.
        let witnesses = worker.expose(&weights.tensors).await?;
        let camera = self.camera_for(weights);
        let manifest = camera.manifest.clone();
        let snapshot = self.take_snapshot(worker, versions, &manifest).await?;

        let target = snapshot.region().clone();
        let base = base_for_deltas(versions, &manifest)?;
        let tensors = weights.tensors.clone();
        let shoot = move || camera.shoot(&tensors, &target, base.as_ref());
        let deltas = worker.compute(shoot).await?;
        if let Some(changed) = witnesses.iter().position(|witness| !witness.is_at(0)) {
            return Err(Error::changed_meanwhile(
                &weights.names[changed][0],
                "commit",
            ));
        }

        let grant = Grant {
            snapshot: Some(snapshot.handle()),
            deltas,
            ..Grant::of(&manifest)
        };
        let held = Held {
            manifest,
            snapshot: Some(snapshot),
        };
        Ok(Captured { grant, held })
    }

    fn camera_for(&mut self, weights: &Distinct) -> Arc<Camera> {
        let layouts: Vec<_> = weights
            .tensors
            .iter()
            .map(|tensor| self.packed(tensor))
            .collect();
        if let Some(camera) = &self.camera
            && camera.manifest.describes(&weights.names, &layouts)
        {
            return camera.clone();
        }
        let manifest = Manifest::new(&weights.names, layouts, None, self.deltas);
        let camera = Arc::new(Camera::new(Arc::new(manifest)));
        self.camera.insert(camera).clone()
    }

    fn packed(&self, tensor: &Tensor) -> Layout {
        match self.cast {
            Some(dtype) if tensor.dtype() == Dtype::F32 => tensor.layout.repacked(dtype),
            _ => tensor.layout.repacked(tensor.dtype()),
        }
    }

    /// Memory for the next version: that of one which makes way, if it fits.
    async fn take_snapshot(
        &mut self,
        worker: &Worker,
        versions: &SharedVersions,
        manifest: &Manifest,
    ) -> Result<Snapshot> {
        let len = manifest.snapshot_len();
        let (held, pinned) = versions
            .lock()
            .map(|versions| (versions.count(), versions.pinned()))?;
        let room = self.budget.room(len, held, pinned)?;
        let freed = loop {
            let made = versions.lock()?.make_room(room);
            match made {
                Ok(freed) => break freed,
                Err(unpinned) => unpinned.notified().await,
            }
        };

        let mut snapshots = freed.into_iter().filter_map(|held| held.snapshot);
        let reusable = snapshots.find(|snapshot| snapshot.region().len() == len);
        drop(snapshots);
        if let Some(snapshot) = reusable {
            return Ok(snapshot);
        }
        let exposed = worker
            .rdma
            .expose_unversioned(worker.rdma.alloc(len)?)
            .await;
        Ok(exposed.map_err(|failed| failed.error)?)
    }
}

/// The snapshot of the version just before the next, if deltas are on and it is laid out alike.
fn base_for_deltas(versions: &SharedVersions, manifest: &Manifest) -> Result<Option<Region>> {
    let versions = versions.lock()?;
    let before = versions.next_version().checked_sub(1);
    Ok(match before.and_then(|before| versions.get(before)) {
        Some(Held {
            manifest: old,
            snapshot: Some(snapshot),
        }) if manifest.deltas && old.id == manifest.id => Some(snapshot.region().clone()),
        _ => None,
    })
}
