//! Carries out moves as one-sided reads, in batches of bounded size.
//!
//! A direct move's runs are read straight into the destination. A staged move is read into a
//! buffer on the host, and another thread then unpacks it. Where the source is mapped in this
//! process, a move that casts or has many short runs needs neither ops nor a buffer: its rows are
//! copied from where they are. Destinations on a GPU are in `to_device.rs`, and the batches in
//! `batches.rs`.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use actix_mesh::ProcId;
use actix_mesh_dtype::Dtype;
use actix_mesh_runtime::{Deadline, in_parallel};
use actix_rdma::{Batch, Handle, Mapped, Path, Region};
use tokio_util::sync::CancellationToken;

use super::{batches::Queued, plan::Move, traffic::Traffic};
use crate::{
    deadline::DeadlineExt,
    error::{Error, Result},
    geometry::{Step, Walk},
    progress::Tracker,
    tensor::{PIECE_BYTES, Tensor},
    worker::Worker,
};

/// The most that is staged at once.
const STAGING_BYTES: usize = 16 << 20;
/// Beside a run of this many bytes, an op costs little.
const CHEAP_AS_OP: usize = 64 << 10;

/// The indexes of sources that are a GPU's tensors in host memory. For a destination on a GPU, they
/// count as staged, however they are read.
pub(crate) type Spilled = Arc<HashSet<usize>>;

/// Takes staged bytes to their destination.
type Finish = Box<dyn Fn(&Region) -> Result<()> + Send + Sync>;

/// Bytes that are fetched to the host, and then handed to `finish`.
pub(crate) struct StagedRead {
    pub source: Handle,
    pub fetch: Walk,
    /// The size in bytes of the cells that `fetch` counts.
    pub width: usize,
    /// Whether `finish` takes them on to a GPU.
    pub is_for_device: bool,
    pub finish: Finish,
}

impl StagedRead {
    pub fn byte_len(&self) -> usize {
        self.fetch.len() * self.width
    }
}

/// Staged reads that share a buffer, and are fetched together.
#[derive(Default)]
struct Staging {
    capacity: usize,
    /// Allocated by the first read.
    buffer: Option<Region>,
    used: usize,
    /// Each with its part of the buffer.
    reads: Vec<(Finish, Region)>,
}

impl Staging {
    /// For reads of so many bytes in all.
    fn new(total: usize) -> Self {
        Self {
            capacity: total.min(STAGING_BYTES),
            ..Self::default()
        }
    }
}

/// A bounded copy from a source that is mapped here.
struct RowCopy {
    owner: ProcId,
    source: Mapped,
    source_dtype: Dtype,
    dest: usize,
    walk: Walk,
}

/// Reads remote memory into tensors.
///
/// Whenever one of its methods returns, with an error too, nothing more will land. So to stop it,
/// cancel its token and go on awaiting it.
pub(crate) struct Reader {
    pub(super) worker: Arc<Worker>,
    pub(super) deadline: Deadline,
    pub(super) cancel: CancellationToken,
    /// The reads that are queued, and have not started.
    pub(super) batch: Batch,
    pub(super) queued: Vec<Queued>,
    pub(super) queued_bytes: usize,
    /// Bytes between rows that are read with them, and have yet to be left out of the progress.
    pub(super) gap_bytes: usize,
    /// For each owner that a handle names, the incarnation to read from.
    owners: HashMap<ProcId, ProcId>,
    /// The owners on this host whose memory a read has not mapped.
    pub(super) unmappable: HashSet<ProcId>,
    /// If this is set, a read fails unless its source's exposure is at this version.
    pub required_version: Option<u64>,
    pub spilled: Spilled,
    pub traffic: Traffic,
    /// The caller begins and finishes it.
    pub progress: Tracker,
}

impl Reader {
    /// Once `cancel` is cancelled, its reads end soon, with an error.
    pub fn new(worker: &Arc<Worker>, deadline: Deadline, cancel: CancellationToken) -> Self {
        Self {
            worker: worker.clone(),
            deadline,
            cancel,
            batch: Batch::new(),
            queued: Vec::new(),
            queued_bytes: 0,
            gap_bytes: 0,
            owners: HashMap::new(),
            unmappable: HashSet::new(),
            required_version: None,
            spilled: Spilled::default(),
            traffic: Traffic::default(),
            progress: Tracker::default(),
        }
    }

    /// Carries out `moves`, whose indices are into `sources` and `dests`.
    pub async fn read<'a>(
        &mut self,
        moves: impl IntoIterator<Item = &'a Move>,
        sources: &[Handle],
        dests: &Arc<[Tensor]>,
    ) -> Result<()> {
        let is_to_device = |planned: &&Move| dests[planned.dest].region().is_on_device();
        let (to_devices, to_host): (Vec<_>, Vec<_>) = moves.into_iter().partition(is_to_device);

        self.read_to_devices(to_devices, sources, dests).await?;
        self.read_to_host(to_host, sources, dests).await
    }

    async fn read_to_host(
        &mut self,
        moves: Vec<&Move>,
        sources: &[Handle],
        dests: &Arc<[Tensor]>,
    ) -> Result<()> {
        let steps = moves
            .into_iter()
            .flat_map(Move::each_step)
            .collect::<Vec<_>>();
        let staged_len = |(planned, step): &(&Move, &Step)| match step {
            Step::Direct(_) => 0,
            Step::Staged { fetch, .. } => fetch.len() * planned.source_dtype.size(),
        };
        let mut staging = Staging::new(steps.iter().map(staged_len).sum());
        let mut row_copies = Vec::new();

        for (planned, step) in steps {
            let source = &sources[planned.source];
            let owner = source.owner();
            let dest = planned.dest;
            let dtype = planned.source_dtype;

            if let Step::Staged { whole, fetch, .. } = step
                && fetch.len() > whole.len()
            {
                self.try_mapping(source).await?;
            }

            // The first read of a source maps it, so this is asked anew for each move.
            if let Some((source, walk)) = self.as_rows(step, source, &dests[dest]) {
                let walks = walk.split(PIECE_BYTES / dtype.size()).into_iter();
                row_copies.extend(walks.map(|walk| RowCopy {
                    owner,
                    source: source.clone(),
                    source_dtype: dtype,
                    dest,
                    walk,
                }));
                tokio::task::coop::consume_budget().await;
                continue;
            }

            match step {
                Step::Direct(walk) => {
                    let region = dests[dest].region();
                    self.queue(source, walk, dtype.size(), region, false)
                        .await?;
                }
                Step::Staged {
                    fetch,
                    unpack,
                    whole,
                } => {
                    self.gap_bytes += fetch.len().saturating_sub(whole.len()) * dtype.size();

                    let dests = dests.clone();
                    let unpack = unpack.clone();
                    let read = StagedRead {
                        source: source.clone(),
                        fetch: fetch.clone(),
                        width: dtype.size(),
                        is_for_device: false,
                        finish: Box::new(move |part| dests[dest].unpack(&unpack, part, dtype)),
                    };
                    self.stage(&mut staging, read).await?;
                }
            }
        }

        self.finish_staged(&mut staging).await?;
        self.copy_rows(row_copies, dests.clone()).await
    }

    /// Whether its owner is on this host, and has not been found to be unmappable.
    pub(super) fn may_map(&self, source: &Handle) -> bool {
        let owner = source.owner();
        let is_near = owner.address().ip() == self.worker.proc.id().address().ip();
        is_near && !self.unmappable.contains(&owner)
    }

    /// Reads one byte of a source on this host, so that its rows need not be read with their gaps.
    async fn try_mapping(&mut self, source: &Handle) -> Result<()> {
        let rdma = self.worker.rdma.clone();
        let owner = source.owner();

        if source.is_on_device() || !self.may_map(source) || rdma.mapped(source).is_some() {
            return Ok(());
        }

        // A failure shows again in the move's own read.
        let source = self.renew(source).await?;
        let probe = self.deadline.run(rdma.transport_to(&source));
        self.cancel.run_until_cancelled(probe).await;

        if rdma.mapped(&source).is_none() {
            self.unmappable.insert(owner);
        }
        Ok(())
    }

    /// A step's source and its whole walk, if it is best made as a copy of rows.
    fn as_rows<'a>(
        &self,
        step: &'a Step,
        source: &Handle,
        dest: &Tensor,
    ) -> Option<(Mapped, &'a Walk)> {
        let walk = match step {
            Step::Staged { whole, .. } => whole,
            Step::Direct(walk)
                if walk.run < walk.len() && walk.run * dest.width() < CHEAP_AS_OP =>
            {
                walk
            }
            Step::Direct(_) => return None,
        };
        if self.required_version.is_some() || !dest.takes_rows(walk) {
            return None;
        }
        Some((self.worker.rdma.mapped(source)?, walk))
    }

    async fn copy_rows(&mut self, copies: Vec<RowCopy>, dests: Arc<[Tensor]>) -> Result<()> {
        if copies.is_empty() {
            return Ok(());
        }

        let mut bytes = 0;
        for copy in &copies {
            let len = copy.walk.len() * copy.source_dtype.size();
            self.traffic.add(len, copy.source.transport(), Path::Host);
            self.traffic.credit(copy.owner, len);
            bytes += len;
        }

        let cancel = self.cancel.clone();
        let deadline = self.deadline;
        let progress = self.progress.clone();
        let copy_one = move |copy: &RowCopy| {
            check_may_go_on(&cancel, deadline)?;
            dests[copy.dest].copy_rows(&copy.walk, &copy.source, copy.source_dtype)?;
            progress.advance(copy.walk.len() * copy.source_dtype.size());
            Ok(())
        };
        self.worker
            .compute(move || in_parallel(&copies, bytes, copy_one))
            .await?;
        Ok(())
    }

    /// Carries out `reads`, as many at a time as fit in one staging buffer.
    pub async fn read_staged(&mut self, reads: Vec<StagedRead>) -> Result<()> {
        let mut staging = Staging::new(reads.iter().map(StagedRead::byte_len).sum());
        for read in reads {
            self.stage(&mut staging, read).await?;
        }
        self.finish_staged(&mut staging).await
    }

    /// Queues a read into the buffer, after finishing the earlier ones if that is full.
    async fn stage(&mut self, staging: &mut Staging, read: StagedRead) -> Result<()> {
        let len = read.byte_len();
        if staging.used + len > staging.capacity {
            self.finish_staged(staging).await?;
        }

        let buffer = match &staging.buffer {
            Some(buffer) => buffer,
            None => staging
                .buffer
                .insert(self.worker.rdma.alloc(staging.capacity)?.into()),
        };
        let part = buffer.slice(staging.used..staging.used + len)?;
        self.queue(
            &read.source,
            &read.fetch,
            read.width,
            &part,
            read.is_for_device,
        )
        .await?;

        staging.reads.push((read.finish, part));
        staging.used += len;
        Ok(())
    }

    /// Runs all that is queued, and hands each staged read its bytes.
    async fn finish_staged(&mut self, staging: &mut Staging) -> Result<()> {
        self.flush().await?;

        let reads = std::mem::take(&mut staging.reads);
        let bytes = std::mem::take(&mut staging.used);
        if !reads.is_empty() {
            let finish_all = move || in_parallel(&reads, bytes, |(finish, part)| finish(part));
            self.worker.compute(finish_all).await?;
        }
        Ok(())
    }

    /// Handles outlive verdicts in snapshots and in the catalog. Renewing them is right, since
    /// every caller checks a version, a pin or a checksum, or reads a blob that never changes.
    pub(super) async fn renew(&mut self, source: &Handle) -> Result<Handle> {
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

    /// Fails if the reader has been cancelled, or its deadline has passed.
    pub(super) fn check_may_go_on(&self) -> Result<()> {
        check_may_go_on(&self.cancel, self.deadline)
    }
}

fn check_may_go_on(cancel: &CancellationToken, deadline: Deadline) -> Result<()> {
    if cancel.is_cancelled() {
        return Err(Error::cancelled());
    }
    if deadline.has_passed() {
        return Err(deadline.missed("the tensors to be copied"));
    }
    Ok(())
}
