//! The controller's account of its volumes' memory.
//!
//! Room is counted as used from the moment that it is reserved, so a volume is never asked to take
//! more than its limit. Dropping the reservation is the only way in which a blob is freed.

use std::{
    cell::{Cell, OnceCell},
    rc::Rc,
};

use actix_mesh::{Cause, ProcId, RemoteAddr};
use actix_rdma::Handle;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{
    protocol::{Shard, Upload},
    volume::{Free, Volume},
};
use crate::{
    error::{Error, Result},
    geometry::Layout,
    id::fresh_id,
    status::VolumeUsage,
};

/// The memory that the controller and the volume take for one blob, beside its bytes and its names.
const OVERHEAD_PER_BLOB: usize = 1536;
/// Overhead up to this size isn't counted, so that a limit of exactly a model's size holds that
/// model.
const FREE_OVERHEAD: usize = 1 << 20;
/// The most blobs that one message frees.
const FREES_PER_MESSAGE: usize = 1 << 16;

/// The memory that one blob takes, or several.
#[derive(Clone, Copy, Default)]
pub(super) struct Footprint {
    /// Of the values themselves.
    pub bytes: usize,
    /// What the controller and the volume keep about them.
    pub overhead: usize,
}

impl Footprint {
    pub fn of(upload: &Upload) -> Self {
        let names: usize = upload.names.iter().map(String::len).sum();
        Self {
            bytes: upload.layout.grid.byte_len(),
            overhead: OVERHEAD_PER_BLOB + names,
        }
    }
}

/// What the controller knows of one volume.
pub(super) struct VolumeAccount {
    pub addr: RemoteAddr<Volume>,
    limit: usize,
    /// Of all its reservations.
    reserved: Cell<Footprint>,
    /// Set once the volume is known to have ended.
    lost: OnceCell<Cause>,
    /// The ids of the blobs to free. It is bounded in effect, by one id for each blob.
    garbage: UnboundedSender<u64>,
}

impl VolumeAccount {
    /// Opens the account of an empty volume, with the tasks that keep the two in step.
    pub fn open(addr: RemoteAddr<Volume>, limit: usize) -> Rc<Self> {
        let (garbage, to_free) = unbounded_channel();
        let account = Rc::new(Self {
            addr: addr.clone(),
            limit,
            reserved: Cell::default(),
            lost: OnceCell::new(),
            garbage,
        });

        let watched = account.clone();
        let ended = addr.ended();
        actix::spawn(async move { watched.mark_lost(ended.await) });

        actix::spawn(free_garbage(addr, to_free));
        account
    }

    pub fn is_alive(&self) -> bool {
        self.lost.get().is_none()
    }

    /// Only the first cause counts.
    pub fn mark_lost(&self, cause: Cause) {
        let _ = self.lost.set(cause);
    }

    pub fn is_on_host_of(&self, proc: ProcId) -> bool {
        self.addr.id().proc().address().ip() == proc.address().ip()
    }

    /// The bytes that count against its limit.
    pub fn used(&self) -> usize {
        self.used_with(Footprint::default())
    }

    fn used_with(&self, more: Footprint) -> usize {
        let reserved = self.reserved.get();
        let overhead = (reserved.overhead + more.overhead).saturating_sub(FREE_OVERHEAD);
        (reserved.bytes + overhead).saturating_add(more.bytes)
    }

    pub fn has_room_for(&self, blob: Footprint) -> bool {
        self.used_with(blob) <= self.limit
    }

    /// The size of the largest blob with this overhead that it has room for.
    pub fn free_beside(&self, overhead: usize) -> usize {
        let used = self.used_with(Footprint { bytes: 0, overhead });
        self.limit.saturating_sub(used)
    }

    pub fn usage(&self) -> VolumeUsage {
        VolumeUsage {
            volume: self.addr.id().clone(),
            used: self.used(),
            limit: self.limit,
        }
    }

    /// Takes room for a new blob, which must fit.
    pub fn reserve(self: &Rc<Self>, footprint: Footprint) -> Reservation {
        self.reserved.update(|reserved| Footprint {
            bytes: reserved.bytes + footprint.bytes,
            overhead: reserved.overhead + footprint.overhead,
        });

        Reservation {
            blob_id: fresh_id(),
            volume: self.clone(),
            footprint,
        }
    }
}

/// Tells a volume of the blobs that are no longer needed, many to a message.
async fn free_garbage(volume: RemoteAddr<Volume>, mut garbage: UnboundedReceiver<u64>) {
    let mut ids = Vec::new();
    while garbage.recv_many(&mut ids, FREES_PER_MESSAGE).await > 0 {
        let _ = volume.send(Free(std::mem::take(&mut ids))).await;
    }
}

/// Room for one blob on a volume. Dropping it gives the room back, and frees the blob if the volume
/// has made it.
pub(super) struct Reservation {
    pub blob_id: u64,
    pub volume: Rc<VolumeAccount>,
    footprint: Footprint,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.volume.reserved.update(|reserved| Footprint {
            bytes: reserved.bytes - self.footprint.bytes,
            overhead: reserved.overhead - self.footprint.overhead,
        });
        let _ = self.volume.garbage.send(self.blob_id);
    }
}

/// One stored shard, packed.
pub(super) struct Blob {
    /// The rank that put it.
    pub rank: usize,
    pub layout: Layout,
    /// To its bytes on the volume.
    pub handle: Handle,
    pub reservation: Reservation,
}

impl Blob {
    pub fn id(&self) -> u64 {
        self.reservation.blob_id
    }

    pub fn volume(&self) -> &RemoteAddr<Volume> {
        &self.reservation.volume.addr
    }

    /// What a get needs in order to read it. If its volume is gone, the error calls it `label()`.
    pub fn locate(&self, label: impl FnOnce() -> String) -> Result<Shard> {
        let volume = self.volume().id().clone();

        if let Some(cause) = self.reservation.volume.lost.get() {
            return Err(Error::VolumeGone {
                key: label(),
                volume: volume.into(),
                cause: cause.clone(),
            });
        }

        Ok(Shard {
            blob: self.id(),
            volume,
            layout: self.layout.clone(),
            handle: self.handle.clone(),
        })
    }
}
