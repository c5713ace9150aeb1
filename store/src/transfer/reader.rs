//! Carries out moves as one-sided reads, in batches of bounded size.
//!
//! A direct move's runs are read straight into the destination. A staged move is read into a
//! buffer on the host, and another thread then unpacks it.

use std::{collections::HashMap, sync::Arc};

use actix_mesh::ProcId;
use actix_mesh_runtime::{Deadline, in_parallel};
use actix_rdma::{Batch, Handle, Region, Transport};
use tokio_util::sync::CancellationToken;

use super::plan::Move;
use crate::{
    error::{Error, Result},
    geometry::{Step, Walk},
    tensor::Tensor,
    worker::Worker,
};

/// The most reads that are under way at once.
const OPS_PER_BATCH: usize = 1 << 16;
/// A large batch takes milliseconds to build, so the thread's other tasks run after this many ops.
const OPS_PER_YIELD: usize = 1 << 11;
/// The most that is staged at once.
const STAGING_BYTES: usize = 16 << 20;

/// How much was read, and by what.
#[derive(Debug, Clone, Default)]
pub(crate) struct Traffic {
    pub bytes: usize,
    /// Each appears once.
    pub transports: Vec<Transport>,
}

impl Traffic {
    pub fn add(&mut self, bytes: usize, transports: impl IntoIterator<Item = Transport>) {
        self.bytes += bytes;

        for transport in transports {
            if !self.transports.contains(&transport) {
                self.transports.push(transport);
            }
        }
    }
}

/// Takes staged bytes to their destination.
type Finish = Box<dyn Fn(&[u8]) -> Result<()> + Send + Sync>;

/// Bytes that are fetched to the host, and then handed to `finish`.
pub(crate) struct StagedRead {
    pub source: Handle,
    pub fetch: Walk,
    /// The size in bytes of the cells that `fetch` counts.
    pub width: usize,
    pub finish: Finish,
}

impl StagedRead {
    fn byte_len(&self) -> usize {
        self.fetch.len() * self.width
    }
}

/// Reads remote memory into tensors.
///
/// Whenever one of its methods returns, with an error too, nothing more will land. So to stop it,
/// cancel its token and go on awaiting it.
pub(crate) struct Reader {
    worker: Arc<Worker>,
    deadline: Deadline,
    cancel: CancellationToken,
    /// The reads that are queued, and have not started.
    batch: Batch,
    /// For each owner that a handle names, the incarnation to read from.
    owners: HashMap<ProcId, ProcId>,
    /// If this is set, a read fails unless its source's exposure is at this version.
    pub required_version: Option<u64>,
    pub traffic: Traffic,
}

impl Reader {
    /// Once `cancel` is cancelled, its reads end soon, with an error.
    pub fn new(worker: &Arc<Worker>, deadline: Deadline, cancel: CancellationToken) -> Self {
        Self {
            worker: worker.clone(),
            deadline,
            cancel,
            batch: Batch::new(),
            owners: HashMap::new(),
            required_version: None,
            traffic: Traffic::default(),
        }
    }

    /// Carries out `moves`, whose indices are into `sources` and `dests`.
    pub async fn read(
        &mut self,
        moves: &[Move],
        sources: &[Handle],
        dests: &Arc<[Tensor]>,
    ) -> Result<()> {
        let mut staged = Vec::new();

        for planned in moves {
            let source = &sources[planned.source];
            let dest = planned.dest;
            let dtype = planned.source_dtype;

            match &planned.step {
                Step::Direct(walk) => {
                    let region = dests[dest].region();
                    self.queue(source, walk, dtype.size(), region).await?;
                }
                Step::Staged { fetch, unpack } => {
                    let dests = dests.clone();
                    let unpack = unpack.clone();
                    staged.push(StagedRead {
                        source: source.clone(),
                        fetch: fetch.clone(),
                        width: dtype.size(),
                        finish: Box::new(move |bytes| dests[dest].unpack(&unpack, bytes, dtype)),
                    });
                }
            }
        }

        self.flush().await?;
        self.read_staged(staged).await
    }

    /// Carries out `reads`, as many at a time as fit in one staging buffer.
    pub async fn read_staged(&mut self, reads: Vec<StagedRead>) -> Result<()> {
        if reads.is_empty() {
            return Ok(());
        }

        let total: usize = reads.iter().map(StagedRead::byte_len).sum();
        let capacity = total.min(STAGING_BYTES);
        let staging = Region::from(self.worker.rdma.alloc(capacity)?);

        // The reads that are in the buffer, each with its part of it.
        let mut group = Vec::new();
        let mut used = 0;
        for read in reads {
            let len = read.byte_len();
            if used + len > capacity {
                self.finish_group(std::mem::take(&mut group), used).await?;
                used = 0;
            }

            let part = staging.slice(used..used + len)?;
            self.queue(&read.source, &read.fetch, read.width, &part)
                .await?;
            group.push((read.finish, part));
            used += len;
        }
        self.finish_group(group, used).await
    }

    /// Fetches a group of staged reads, which are `bytes` in all, and hands each its bytes.
    async fn finish_group(&mut self, group: Vec<(Finish, Region)>, bytes: usize) -> Result<()> {
        self.flush().await?;

        let finish_all =
            move || in_parallel(&group, bytes, |(finish, part)| finish(&part.to_vec()?));
        self.worker.compute(finish_all).await?;
        Ok(())
    }

    /// Adds a read to the batch for each run of `walk`, whose cells are `width` bytes.
    async fn queue(
        &mut self,
        source: &Handle,
        walk: &Walk,
        width: usize,
        dest: &Region,
    ) -> Result<()> {
        let source = self.renew(source).await?;
        let len = walk.run * width;
        let bytes_at = |cell: usize| cell * width..cell * width + len;

        for (from, to) in walk.runs() {
            let remote = source.slice(bytes_at(from))?;
            let local = dest.slice(bytes_at(to))?;
            let op = self.batch.read(&remote, local)?;
            if self.required_version.is_some() {
                self.batch.version(op, self.required_version)?;
            }

            if self.batch.len() == OPS_PER_BATCH {
                self.flush().await?;
            } else if self.batch.len().is_multiple_of(OPS_PER_YIELD) {
                tokio::task::yield_now().await;
            }
        }
        Ok(())
    }

    /// Handles outlive verdicts in snapshots and in the catalog. Renewing them is right, since
    /// every caller checks a version, a pin or a checksum, or reads a blob that never changes.
    async fn renew(&mut self, source: &Handle) -> Result<Handle> {
        let named = source.owner();
        let owner = match self.owners.get(&named) {
            Some(owner) => *owner,
            None => {
                let reviving = self.cancel.run_until_cancelled(self.worker.revive(named));
                let owner = reviving.await.ok_or_else(Error::cancelled)?;
                self.owners.insert(named, owner);
                owner
            }
        };
        Ok(source.renewed(owner).unwrap_or_else(|| source.clone()))
    }

    /// Runs the reads that are queued, and waits until they have ended.
    async fn flush(&mut self) -> Result<()> {
        let batch = std::mem::take(&mut self.batch);
        if batch.is_empty() {
            return Ok(());
        }
        if self.cancel.is_cancelled() {
            return Err(Error::cancelled());
        }

        let limit = self.deadline.left();
        let mut running = self.worker.rdma.run(&batch).timeout(limit).start();
        let ended = match self.cancel.run_until_cancelled(&mut running).await {
            Some(ended) => ended,
            None => {
                // Only its end shows that nothing more will land.
                running.cancel();
                running.await
            }
        };

        let report = ended.map_err(|failed| failed.error)?;
        self.traffic.add(batch.bytes(), report.transports());
        Ok(())
    }
}
