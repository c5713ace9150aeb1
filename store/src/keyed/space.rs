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

pub(super) struct Space {
    pub addr: RemoteAddr<Volume>,
    limit: usize,
    used: Cell<usize>,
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
            used: Cell::new(0),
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

    fn free(&self) -> usize {
        self.limit - self.used.get()
    }

    pub fn usage(&self) -> VolumeUsage {
        VolumeUsage {
            volume: self.addr.id().clone(),
            used: self.used.get(),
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
    space: Rc<Space>,
}

impl Drop for Room {
    fn drop(&mut self) {
        self.space.used.update(|used| used - self.len);
        let _ = self.space.garbage.send(self.id);
    }
}

/// One stored shard.
pub(super) struct Blob {
    pub layout: Layout,
    handle: Handle,
    room: Room,
}

impl Blob {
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
    let rooms = put.uploads.iter().map(|upload| {
        let len = upload.layout.grid.byte_len();
        let roomy = alive.iter().filter(|space| space.free() >= len);
        let Some(space) = roomy.min_by_key(|space| {
            (
                Reverse(space.is_beside(put.ticket.client)),
                space.used.get(),
            )
        }) else {
            let free = alive.iter().map(|space| space.free()).max().unwrap_or(0);
            return Err(Error::Full {
                key: put.scope.label(&upload.names[0]),
                needed: len,
                free,
            });
        };
        space.used.update(|used| used + len);
        Ok(Room {
            id: fresh_id(),
            len,
            space: Rc::clone(space),
        })
    });
    rooms.collect()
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
        key: put.scope.label(&first.names[0]),
        volume: space.addr.id().clone().into(),
        reason,
    })
}
