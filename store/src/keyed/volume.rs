//! The actor that holds stored bytes.

use std::{collections::HashMap, sync::Arc, time::Duration};

use actix::{
    Actor, ActorFutureExt, Context, Handler, Message, ResponseActFuture, ResponseFuture, WrapFuture,
};
use actix_mesh::{BoxError, Place, Proc, Spawnable, remote};
use actix_rdma::{Exposure, Handle, HostMemory, Region};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::{
    Tensor,
    error::Result,
    geometry::{Block, Layout},
    transfer::{Reader, Share},
    worker::{Deadline, Worker, cancelled, in_parallel},
};

/// Holds a store's bytes in its proc's memory. List it with `ProcBuilder::actor`, and
/// [`Store::add_volumes`](crate::Store::add_volumes) can start it on other procs.
pub struct Volume {
    worker: Arc<Worker>,
    limit: usize,
    /// `None` while it is being filled.
    blobs: HashMap<u64, Option<Exposure<Region>>>,
}

impl Volume {
    pub(super) fn new(proc: &Proc, limit: Option<usize>) -> Result<Self> {
        Ok(Self {
            worker: Worker::of(proc)?,
            limit: limit.unwrap_or_else(|| HostMemory::now().total / 2),
            blobs: HashMap::new(),
        })
    }
}

impl Actor for Volume {
    type Context = Context<Self>;
}

/// It can't be named outside the crate, so only the store starts volumes.
#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub(super) limit: Option<usize>,
}

impl Spawnable for Volume {
    type Args = Settings;

    async fn build(Settings { limit }: Settings, place: Place) -> Result<Self, BoxError> {
        Ok(Self::new(place.proc(), limit)?)
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "usize")]
pub(super) struct Limit;

impl Handler<Limit> for Volume {
    type Result = usize;

    fn handle(&mut self, _: Limit, _: &mut Context<Self>) -> usize {
        self.limit
    }
}

/// Copies each source, packed, to a new blob of that number.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Vec<Handle>>")]
pub(super) struct Fill {
    pub blobs: Vec<(u64, Layout, Handle)>,
    pub limit: Duration,
}

impl Handler<Fill> for Volume {
    type Result = ResponseActFuture<Self, Result<Vec<Handle>>>;

    fn handle(&mut self, order: Fill, _: &mut Context<Self>) -> Self::Result {
        let ids: Vec<_> = order.blobs.iter().map(|(id, ..)| *id).collect();
        self.blobs.extend(ids.iter().map(|id| (*id, None)));
        Box::pin(
            fill(self.worker.clone(), order)
                .into_actor(self)
                .map(|filled, volume, _| {
                    let keep = |(id, exposure): (u64, Exposure<Region>)| {
                        let handle = exposure.handle();
                        // A blob that was freed meanwhile is dropped here.
                        volume
                            .blobs
                            .entry(id)
                            .and_modify(|blob| *blob = Some(exposure));
                        handle
                    };
                    Ok(ids.into_iter().zip(filled?).map(keep).collect())
                }),
        )
    }
}

async fn fill(worker: Arc<Worker>, Fill { blobs, limit }: Fill) -> Result<Vec<Exposure<Region>>> {
    let (mut moves, mut sources, mut copies) = (Vec::new(), Vec::new(), Vec::new());
    for (index, (_, layout, handle)) in blobs.into_iter().enumerate() {
        let copy = Tensor::alloc_as(&worker.rdma, layout.repacked(layout.dtype))?;
        if copy.byte_len() > 0 {
            Share {
                source: index,
                dest: index,
                block: layout.grid.block.clone(),
            }
            .plan(&layout, &copy.layout, &mut moves);
        }
        sources.push(handle);
        copies.push(copy);
    }
    let copies = copies.into();
    let mut reader = Reader::new(&worker, Deadline::after(limit), CancellationToken::new());
    // Any other version is a change that the writer has made since its put began.
    reader.demand = Some(0);
    reader.read(&moves, &sources, &copies).await?;
    worker.expose_unversioned(&copies).await
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct Free(pub Vec<u64>);

impl Handler<Free> for Volume {
    type Result = ();

    fn handle(&mut self, Free(ids): Free, _: &mut Context<Self>) {
        ids.iter().for_each(|id| drop(self.blobs.remove(id)));
        if self.blobs.len() < self.blobs.capacity() / 4 {
            self.blobs.shrink_to_fit();
        }
    }
}

/// Some of a blob's cells.
#[derive(Serialize, Deserialize)]
pub(super) struct Stretch {
    pub blob: u64,
    pub layout: Layout,
    pub block: Block,
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Vec<u32>>")]
pub(super) struct Checksums(pub Vec<Stretch>);

impl Handler<Checksums> for Volume {
    type Result = ResponseFuture<Result<Vec<u32>>>;

    fn handle(&mut self, Checksums(stretches): Checksums, _: &mut Context<Self>) -> Self::Result {
        let view = |stretch: Stretch| match self.blobs.get(&stretch.blob) {
            Some(Some(blob)) => Ok((
                Tensor::over(blob.region(), 0, stretch.layout)?,
                stretch.block,
            )),
            _ => Err(cancelled()),
        };
        let views: Result<Vec<_>> = stretches.into_iter().map(view).collect();

        let worker = self.worker.clone();
        Box::pin(async move {
            let views = views?;
            let bytes = views.iter().map(|(tensor, _)| tensor.byte_len()).sum();
            let sums = move || in_parallel(&views, bytes, |(tensor, block)| tensor.checksum(block));
            worker.compute(sums).await
        })
    }
}

remote!(Volume: Limit, Fill, Checksums, Free);
