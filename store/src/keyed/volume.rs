//! The actor that holds stored bytes.
//!
//! It knows blobs by their ids, and nothing of keys. The controller keeps the account of its
//! memory, and says when to fill a blob and when to free one. Gets read the blobs one-sidedly, so
//! they take none of this actor's time.

use std::{collections::HashMap, sync::Arc, time::Duration};

use actix::{
    Actor, ActorFutureExt, Context, Handler, Message, ResponseActFuture, ResponseFuture, WrapFuture,
};
use actix_mesh::{BoxError, Place, Proc, Spawnable, remote};
use actix_mesh_metrics::{Meter, Metrics};
use actix_mesh_runtime::{Deadline, in_parallel};
use actix_rdma::{Exposure, Handle, HostMemory, Region};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::{
    error::{Error, Result},
    geometry::{Block, Layout},
    observe::{Observed, Op, SERVED_PUT},
    spares::Spares,
    tensor::{Tensor, expose_all_unversioned},
    transfer::{Assignment, Reader, Traffic},
    worker::Worker,
};

/// Holds a store's bytes in its proc's memory. List it with `ProcBuilder::actor`, and
/// [`Store::add_volumes`](crate::Store::add_volumes) can start it on other procs.
pub struct Volume {
    worker: Arc<Worker>,
    limit: usize,
    /// By id. A blob is `None` while it is being filled.
    blobs: HashMap<u64, Option<Exposure<Region>>>,
    /// The bytes of the blobs that have been filled.
    stored: usize,
    /// The bytes that are being read in.
    filling: usize,
    /// The memory of freed blobs. It is never more than is stored, or than the limit leaves.
    spares: Spares,
    fills: Meter,
}

impl Volume {
    pub(super) fn new(proc: &Proc, limit: Option<usize>) -> Result<Self> {
        Ok(Self {
            worker: Worker::of(proc)?,
            limit: limit.unwrap_or_else(|| HostMemory::now().total / 2),
            blobs: HashMap::new(),
            stored: 0,
            filling: 0,
            spares: Spares::default(),
            fills: Metrics::of(proc).meter(SERVED_PUT, &[]),
        })
    }

    /// Keeps the blobs that have been filled, and gives their handles.
    fn keep(&mut self, ids: Vec<u64>, filled: Vec<Exposure<Region>>) -> Vec<Handle> {
        let mut handles = Vec::with_capacity(filled.len());
        for (id, exposure) in ids.into_iter().zip(filled) {
            handles.push(exposure.handle());

            // A blob that was freed meanwhile has no entry, and is dropped here.
            if let Some(blob) = self.blobs.get_mut(&id) {
                self.stored += exposure.region().len();
                *blob = Some(exposure);
            }
        }
        handles
    }

    /// Packed memory for each blob, which may have old contents.
    fn allocate(&self, blobs: &[NewBlob]) -> Result<Vec<Tensor>> {
        let mut copies = Vec::new();
        for NewBlob { layout, .. } in blobs {
            let memory = self
                .spares
                .take_or_alloc(&self.worker, layout.grid.byte_len())?;
            copies.push(Tensor::over(&memory, 0, layout.repacked(layout.dtype))?);
        }
        Ok(copies)
    }

    fn trim_spares(&self) {
        let room = self.limit.saturating_sub(self.stored + self.filling);
        self.spares.shrink_to(room.min(self.stored));
    }

    /// Views a blob as a tensor, and gives that with the block that `part` is about.
    fn view(&self, part: BlobPart) -> Result<(Tensor, Block)> {
        // If it has been freed, the put that asks has ended already.
        let Some(Some(blob)) = self.blobs.get(&part.blob) else {
            return Err(Error::cancelled());
        };

        let tensor = Tensor::over(blob.region(), 0, part.layout)?;
        Ok((tensor, part.block))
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

/// Asks for the most bytes that the volume takes.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "usize")]
pub(super) struct Limit;

impl Handler<Limit> for Volume {
    type Result = usize;

    fn handle(&mut self, _: Limit, _: &mut Context<Self>) -> usize {
        self.limit
    }
}

/// Makes new blobs, and answers with their handles in the same order, and with its reads.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<(Vec<Handle>, Traffic)>")]
pub(super) struct Fill {
    pub blobs: Vec<NewBlob>,
    /// How long the reads may take.
    pub limit: Duration,
}

#[derive(Serialize, Deserialize)]
pub(super) struct NewBlob {
    pub id: u64,
    /// How the shard lies in the client's memory. In the blob it is packed.
    pub layout: Layout,
    pub source: Handle,
}

impl Handler<Fill> for Volume {
    type Result = ResponseActFuture<Self, Result<(Vec<Handle>, Traffic)>>;

    fn handle(&mut self, fill: Fill, _: &mut Context<Self>) -> Self::Result {
        let observed = Observed::begin(Op::Fill, &self.fills);
        let copies = match self.allocate(&fill.blobs) {
            Ok(copies) => copies,
            Err(error) => {
                observed.fail(&error);
                return Box::pin(actix::fut::err(error));
            }
        };
        let bytes: usize = copies.iter().map(Tensor::byte_len).sum();
        self.filling += bytes;
        self.trim_spares();

        // The entries are made now, so that a `Free` which comes during the reads is not lost.
        let ids: Vec<_> = fill.blobs.iter().map(|blob| blob.id).collect();
        self.blobs.extend(ids.iter().map(|id| (*id, None)));

        let reading = read_in(self.worker.clone(), fill, copies.into());
        let reading = reading.instrument(observed.span.clone()).into_actor(self);
        Box::pin(reading.map(move |filled, volume, _| {
            volume.filling -= bytes;
            observed.end(&filled, |(_, traffic)| traffic);

            let (exposures, traffic) = filled?;
            Ok((volume.keep(ids, exposures), traffic))
        }))
    }
}

/// Reads each source into its copy, and exposes that.
async fn read_in(
    worker: Arc<Worker>,
    fill: Fill,
    copies: Arc<[Tensor]>,
) -> Result<(Vec<Exposure<Region>>, Traffic)> {
    let mut moves = Vec::new();
    let mut sources = Vec::new();
    for (index, NewBlob { layout, source, .. }) in fill.blobs.into_iter().enumerate() {
        let copy = &copies[index];
        if copy.byte_len() > 0 {
            let whole = Assignment {
                source: index,
                dest: index,
                block: layout.grid.block.clone(),
            };
            whole.plan(&layout, &copy.layout, &mut moves);
        }
        sources.push(source);
    }

    let deadline = Deadline::after(fill.limit);
    let mut reader = Reader::new(&worker, deadline, CancellationToken::new());
    // Any other version is a change that the writer has made since its put began.
    reader.required_version = Some(0);
    reader.read(&moves, &sources, &copies).await?;

    let exposures = expose_all_unversioned(&worker.rdma, &copies).await?;
    Ok((exposures, reader.traffic))
}

/// Drops the blobs that have these ids.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct Free(pub Vec<u64>);

impl Handler<Free> for Volume {
    type Result = ();

    fn handle(&mut self, Free(ids): Free, _: &mut Context<Self>) {
        for id in ids {
            if let Some(Some(blob)) = self.blobs.remove(&id) {
                self.stored -= blob.region().len();
                self.spares.keep(&self.worker, blob.region().clone());
            }
        }
        self.trim_spares();

        if self.blobs.len() < self.blobs.capacity() / 4 {
            self.blobs.shrink_to_fit();
        }
    }
}

/// Some of a blob's cells.
#[derive(Serialize, Deserialize)]
pub(super) struct BlobPart {
    pub blob: u64,
    /// Of the whole blob.
    pub layout: Layout,
    pub block: Block,
}

/// Asks for the CRC-32 of each part.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<Vec<u32>>")]
pub(super) struct Checksums(pub Vec<BlobPart>);

impl Handler<Checksums> for Volume {
    type Result = ResponseFuture<Result<Vec<u32>>>;

    fn handle(&mut self, Checksums(parts): Checksums, _: &mut Context<Self>) -> Self::Result {
        let views: Result<Vec<_>> = parts.into_iter().map(|part| self.view(part)).collect();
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
