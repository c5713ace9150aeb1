//! The controller's account of its volumes' memory.

use std::{
    cell::{Cell, OnceCell},
    cmp::Reverse,
    rc::Rc,
    time::Duration,
};

use actix_mesh::{Cause, Fault, ProcId, RemoteAddr};
use actix_rdma::Handle;
use futures_util::future::try_join_all;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::{
    protocol::{Put, Shard, VolumeUsage},
    volume::{Fill, Free, Volume},
};
use crate::{Error, error::Result, geometry::Layout, worker::fresh_id};

/// The memory that the controller and the volume take for one blob, beside its bytes and its names.
const RECORD: usize = 1536;
/// Records up to this size aren't counted, so that a limit of exactly a model's size holds that model.
const FREE_RECORDS: usize = 1 << 20;

pub(super) struct Space {
    pub addr: RemoteAddr<Volume>,
    limit: usize,
    /// Of the values themselves.
    bytes: Cell<usize>,
    /// What the controller and the volume keep about them.
    records: Cell<usize>,
    lost: OnceCell<Cause>,
    /// Holds at most one number for each blob.
    garbage: UnboundedSender<u64>,
}

impl Space {
    pub fn new(addr: RemoteAddr<Volume>, limit: usize) -> Rc<Self> {
        let (garbage, mut freed) = unbounded_channel();
        let space = Rc::new(Self {
            addr: addr.clone(),
            limit,
            bytes: Cell::new(0),
            records: Cell::new(0),
            lost: OnceCell::new(),
            garbage,
        });
        let (watched, ended) = (space.clone(), addr.ended());
        actix::spawn(async move {
            let cause = ended.await;
            let _ = watched.lost.set(cause);
        });
        actix::spawn(async move {
            let mut ids = Vec::new();
            while freed.recv_many(&mut ids, 1 << 16).await > 0 {
                let _ = addr.send(Free(std::mem::take(&mut ids))).await;
            }
        });
        space
    }

    pub fn is_alive(&self) -> bool {
        self.lost.get().is_none()
    }

    /// What it would use with this much more.
    fn used_with(&self, bytes: usize, records: usize) -> usize {
        let records = (self.records.get() + records).saturating_sub(FREE_RECORDS);
        (self.bytes.get() + records).saturating_add(bytes)
    }

    fn used(&self) -> usize {
        self.used_with(0, 0)
    }

    pub fn usage(&self) -> VolumeUsage {
        VolumeUsage {
            volume: self.addr.id().clone(),
            used: self.used(),
            limit: self.limit,
        }
    }

    fn is_beside(&self, proc: ProcId) -> bool {
        self.addr.id().proc().address().ip() == proc.address().ip()
    }
}

/// Room on a volume, which is given back when this is dropped.
struct Room {
    id: u64,
    len: usize,
    record: usize,
    space: Rc<Space>,
}

impl Drop for Room {
    fn drop(&mut self) {
        self.space.bytes.update(|bytes| bytes - self.len);
        self.space.records.update(|records| records - self.record);
        let _ = self.space.garbage.send(self.id);
    }
}

/// One stored shard.
pub(super) struct Blob {
    /// The one that put it.
    pub rank: usize,
    pub layout: Layout,
    handle: Handle,
    room: Room,
}

impl Blob {
    pub fn id(&self) -> u64 {
        self.room.id
    }

    pub fn volume(&self) -> &RemoteAddr<Volume> {
        &self.room.space.addr
    }

    pub fn locate(&self, label: impl FnOnce() -> String) -> Result<Shard> {
        let volume = self.room.space.addr.id().clone();
        match self.room.space.lost.get() {
            Some(cause) => Err(Error::VolumeGone {
                key: label(),
                volume: volume.into(),
                cause: cause.clone(),
            }),
            None => Ok(Shard {
                blob: self.room.id,
                volume,
                layout: self.layout.clone(),
                handle: self.handle.clone(),
            }),
        }
    }
}

/// Stores each upload on a volume: one on the writer's host if it has room, and of those the emptiest.
pub(super) async fn store(put: &Put, spaces: &[Rc<Space>]) -> Result<Vec<Blob>> {
    loop {
        let alive: Vec<_> = spaces.iter().filter(|space| space.is_alive()).collect();
        let rooms = reserve(put, &alive)?;
        let filled = try_join_all(
            alive
                .iter()
                .map(|space| fill(put, space, &rooms, put.ticket.limit)),
        )
        .await;
        let mut handles: Vec<_> = match filled {
            Ok(handles) => handles.into_iter().flatten().collect(),
            Err(_) if alive.iter().any(|space| !space.is_alive()) => continue,
            Err(error) => return Err(error),
        };
        handles.sort_unstable_by_key(|(index, _)| *index);
        let layouts = put
            .uploads
            .iter()
            .map(|upload| upload.layout.repacked(upload.layout.dtype));
        let blobs = layouts
            .zip(handles)
            .zip(rooms)
            .map(|((layout, (_, handle)), room)| Blob {
                rank: put.part.rank,
                layout,
                handle,
                room,
            });
        return Ok(blobs.collect());
    }
}

fn reserve(put: &Put, alive: &[&Rc<Space>]) -> Result<Vec<Room>> {
    if alive.is_empty() {
        return Err(Error::Invalid(
            "the store has no running volume; add one".into(),
        ));
    }
    let mut rooms = Vec::new();
    for upload in &put.uploads {
        let len = upload.layout.grid.byte_len();
        let record = RECORD + upload.names.iter().map(String::len).sum::<usize>();
        let roomy = alive
            .iter()
            .filter(|space| space.used_with(len, record) <= space.limit);
        let best =
            roomy.min_by_key(|space| (Reverse(space.is_beside(put.ticket.client)), space.used()));
        let Some(space) = best else {
            let free = |space: &&Rc<Space>| space.limit.saturating_sub(space.used_with(0, record));
            return Err(Error::Full {
                key: put.part.topic.scope.label(&upload.names[0]),
                needed: len,
                free: alive.iter().map(free).max().unwrap_or(0),
            });
        };

        space.bytes.update(|bytes| bytes + len);
        space.records.update(|records| records + record);
        rooms.push(Room {
            id: fresh_id(),
            len,
            record,
            space: Rc::clone(space),
        });
    }
    Ok(rooms)
}

/// Fills the rooms that are on `space`, and gives their indices with their handles.
async fn fill(
    put: &Put,
    space: &Rc<Space>,
    rooms: &[Room],
    limit: Duration,
) -> Result<Vec<(usize, Handle)>> {
    let here: Vec<_> = (0..rooms.len())
        .filter(|index| Rc::ptr_eq(&rooms[*index].space, space))
        .collect();
    let Some(first) = here.first().map(|index| &put.uploads[*index]) else {
        return Ok(Vec::new());
    };
    let order = |index: &usize| {
        (
            rooms[*index].id,
            put.uploads[*index].layout.clone(),
            put.uploads[*index].handle.clone(),
        )
    };
    let reason = match space
        .addr
        .send(Fill {
            blobs: here.iter().map(order).collect(),
            limit,
        })
        .await
    {
        Ok(Ok(handles)) => return Ok(here.into_iter().zip(handles).collect()),
        Ok(Err(error)) => error.to_string(),
        Err(error) => {
            if let Fault::Ended(cause) = error.fault() {
                let _ = space.lost.set(cause.clone());
            }
            error.fault().to_string()
        }
    };
    Err(Error::PutFailed {
        key: put.part.topic.scope.label(&first.names[0]),
        volume: space.addr.id().clone().into(),
        reason,
    })
}
