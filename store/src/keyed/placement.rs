//! Chooses a volume for each value of a put, and has the volumes read the values in.

use std::{cmp::Reverse, rc::Rc};

use actix_mesh::Fault;
use actix_rdma::Handle;
use futures_util::future::try_join_all;

use super::{
    account::{Blob, Footprint, Reservation, VolumeAccount},
    protocol::{Put, Upload},
    volume::{Fill, NewBlob},
};
use crate::{
    error::{Error, Result},
    transfer::Traffic,
};

/// Makes a blob of each upload, in their order. If a volume ends meanwhile, it starts again with
/// the others.
pub(super) async fn store(
    put: &Put,
    volumes: &[Rc<VolumeAccount>],
) -> Result<(Vec<Blob>, Traffic)> {
    loop {
        let alive: Vec<_> = volumes.iter().filter(|volume| volume.is_alive()).collect();
        if alive.is_empty() {
            return Err(Error::invalid("the store has no running volume; add one"));
        }

        let mut reservations = Vec::new();
        for upload in &put.uploads {
            reservations.push(reserve(put, upload, &alive)?);
        }

        let fills = alive.iter().map(|volume| fill(put, volume, &reservations));
        let filled = try_join_all(fills).await;
        match filled {
            Ok(by_volume) => {
                let mut filled = Vec::new();
                let mut traffic = Traffic::default();
                for (of_volume, its_traffic) in by_volume {
                    filled.extend(of_volume);
                    traffic.merge(its_traffic);
                }
                return Ok((into_blobs(put, reservations, filled), traffic));
            }
            Err(_) if alive.iter().any(|volume| !volume.is_alive()) => continue,
            Err(error) => return Err(error),
        }
    }
}

/// Reserves room on a volume that has it: one on the writer's host if possible, and of those the
/// emptiest.
fn reserve(put: &Put, upload: &Upload, alive: &[&Rc<VolumeAccount>]) -> Result<Reservation> {
    let footprint = Footprint::of(upload);

    let best = alive
        .iter()
        .filter(|volume| volume.has_room_for(footprint))
        .min_by_key(|volume| {
            (
                Reverse(volume.is_on_host_of(put.lease.client)),
                volume.used(),
            )
        });
    if let Some(volume) = best {
        return Ok(volume.reserve(footprint));
    }

    let free = alive
        .iter()
        .map(|volume| volume.free_beside(footprint.overhead));
    Err(Error::Full {
        key: put.label(upload),
        needed: footprint.bytes,
        free: free.max().unwrap_or(0),
    })
}

/// An upload that a volume has read in.
struct Filled {
    /// Its index in the put.
    upload: usize,
    handle: Handle,
}

/// Has `volume` read the uploads whose room is there.
async fn fill(
    put: &Put,
    volume: &Rc<VolumeAccount>,
    reservations: &[Reservation],
) -> Result<(Vec<Filled>, Traffic)> {
    let mut indices = Vec::new();
    let mut blobs = Vec::new();
    for (index, reservation) in reservations.iter().enumerate() {
        if Rc::ptr_eq(&reservation.volume, volume) {
            let upload = &put.uploads[index];
            indices.push(index);
            blobs.push(NewBlob {
                id: reservation.blob_id,
                layout: upload.layout.clone(),
                source: upload.handle.clone(),
            });
        }
    }
    if blobs.is_empty() {
        return Ok(Default::default());
    }

    let limit = put.lease.limit;
    let reason = match volume.addr.send(Fill { blobs, limit }).await {
        Ok(Ok((handles, traffic))) => {
            let filled = |(upload, handle)| Filled { upload, handle };
            return Ok((
                indices.into_iter().zip(handles).map(filled).collect(),
                traffic,
            ));
        }
        Ok(Err(error)) => error.to_string(),
        Err(error) => {
            // The account's own watch may not have heard yet, and the retry depends on this.
            if let Fault::Ended(cause) = error.fault() {
                volume.mark_lost(cause.clone());
            }
            error.fault().to_string()
        }
    };

    Err(Error::PutFailed {
        key: put.label(&put.uploads[indices[0]]),
        volume: volume.addr.id().clone().into(),
        reason,
    })
}

/// Joins each upload's reservation with the handle that its volume gave.
fn into_blobs(put: &Put, reservations: Vec<Reservation>, mut filled: Vec<Filled>) -> Vec<Blob> {
    filled.sort_unstable_by_key(|filled| filled.upload);

    let mut blobs = Vec::with_capacity(filled.len());
    for (Filled { upload, handle }, reservation) in filled.into_iter().zip(reservations) {
        let layout = &put.uploads[upload].layout;
        blobs.push(Blob {
            rank: put.participant.rank,
            layout: layout.repacked(layout.dtype),
            handle,
            reservation,
        });
    }
    blobs
}
