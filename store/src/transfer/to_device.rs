//! Carries out the moves whose destination is on a GPU.
//!
//! - If the source is on a GPU of this host that can be mapped, the destination's GPU copies each
//!   move by one call, with its gaps and its cast. All of them share one wait, or one for
//!   each step of a progress.
//! - Otherwise, long runs are read straight into the destination. The rest is read into a buffer on
//!   that GPU, which then unpacks and casts it.

use std::{collections::HashMap, sync::Arc};

use actix_mesh_dtype::Dtype;
use actix_rdma::{DeviceCopies, Handle, Region};

use super::{plan::Move, reader::Reader};
use crate::{
    device::{Scratch, gpu_of},
    error::Result,
    geometry::{Step, Unpack, Walk},
    tensor::Tensor,
};

/// Each read starts at a multiple of this in its buffer, so that kernels can take wide steps.
const ALIGNMENT: usize = 16;

/// Bytes that have been queued to be read into a buffer.
struct Packed {
    bytes: Region,
    dtype: Dtype,
    unpack: Box<Unpack>,
    dest: usize,
}

/// Copies out of mapped sources that have not been made yet.
#[derive(Default)]
struct MappedCopies {
    copies: DeviceCopies,
    bytes: usize,
}

impl Reader {
    pub(super) async fn read_to_devices(
        &mut self,
        moves: Vec<&Move>,
        sources: &[Handle],
        dests: &Arc<[Tensor]>,
    ) -> Result<()> {
        self.prepare_casts(&moves, dests).await?;
        let mut rest = self.copy_mapped(moves, sources, dests).await?;

        let gpu = |planned: &&Move| gpu_of(dests[planned.dest].region());
        rest.sort_by_key(gpu);
        for moves in rest.chunk_by(|one, next| gpu(one) == gpu(next)) {
            let gpu = gpu(&moves[0]).expect("these moves are to a GPU");
            self.read_by_ops(gpu, moves, sources, dests).await?;
        }
        Ok(())
    }

    /// Planning the first cast on a GPU would compile its kernels, on a thread that is shared.
    async fn prepare_casts(&self, moves: &[&Move], dests: &[Tensor]) -> Result<()> {
        let mut by_gpu = HashMap::new();
        for planned in moves {
            let dest = &dests[planned.dest];
            if dest.dtype() != planned.source_dtype {
                by_gpu.insert(gpu_of(dest.region()), dest.region());
            }
        }

        for region in by_gpu.into_values() {
            let region = region.clone();
            let prepare = move || {
                DeviceCopies::prepare(&region);
                Ok(())
            };
            self.worker.compute(prepare).await?;
        }
        Ok(())
    }

    /// Makes the moves whose source can be mapped, and gives the others.
    async fn copy_mapped<'a>(
        &mut self,
        moves: Vec<&'a Move>,
        sources: &[Handle],
        dests: &[Tensor],
    ) -> Result<Vec<&'a Move>> {
        let is_hopeful = |planned: &&Move| {
            let source = &sources[planned.source];
            self.required_version.is_none() && source.is_on_device() && self.may_map(source)
        };
        let (hopeful, mut rest): (Vec<_>, Vec<_>) = moves.into_iter().partition(is_hopeful);

        let mut copies = MappedCopies::default();
        let mut unmapped = Vec::new();
        for planned in hopeful {
            let source = &sources[planned.source];
            let dest = &dests[planned.dest];
            if !self.add_mapped(&mut copies, planned, source, dest).await? {
                // An empty read maps it, if that can be done.
                self.queue(source, &Walk::single(0, 0), 1, dest.region(), false)
                    .await?;
                unmapped.push((planned, source, dest));
            }
        }
        self.flush().await?;

        for (planned, source, dest) in unmapped {
            if !self.add_mapped(&mut copies, planned, source, dest).await? {
                self.unmappable.insert(source.owner());
                rest.push(planned);
            }
        }

        self.run_copies(copies).await?;
        Ok(rest)
    }

    async fn run_copies(&self, MappedCopies { copies, bytes }: MappedCopies) -> Result<()> {
        if !copies.is_empty() {
            self.check_may_go_on()?;
            self.worker.compute(move || Ok(copies.run()?)).await?;
            self.progress.advance(bytes);
        }
        Ok(())
    }

    async fn add_mapped(
        &mut self,
        mapped: &mut MappedCopies,
        planned: &Move,
        source: &Handle,
        dest: &Tensor,
    ) -> Result<bool> {
        tokio::task::coop::consume_budget().await;
        let source = self.renew(source).await?;

        let mut way = None;
        for shape in dest.strided_from(&planned.whole, planned.source_dtype) {
            way = mapped
                .copies
                .add_read(&self.worker.rdma, dest.region(), &source, shape)?;
            if way.is_none() {
                return Ok(false);
            }
        }

        if let Some((transport, path)) = way {
            let bytes = planned.byte_len();
            self.traffic.add(bytes, transport, path);
            self.traffic.credit(source.owner(), bytes);
            mapped.bytes += bytes;
        }

        if mapped.bytes >= self.progress.step() {
            self.run_copies(std::mem::take(mapped)).await?;
        }
        Ok(true)
    }

    async fn read_by_ops(
        &mut self,
        gpu: u32,
        moves: &[&Move],
        sources: &[Handle],
        dests: &Arc<[Tensor]>,
    ) -> Result<()> {
        let mut buffer: Option<Scratch> = None;
        let mut used = 0;
        let mut packed = Vec::new();

        for (planned, step) in moves.iter().copied().flat_map(Move::each_step) {
            let source = &sources[planned.source];
            let dtype = planned.source_dtype;
            let dest = planned.dest;
            let is_spilled = self.spilled.contains(&planned.source);

            let (fetch, unpack) = match step {
                Step::Staged {
                    fetch,
                    unpack,
                    whole,
                } => {
                    self.gap_bytes += fetch.len().saturating_sub(whole.len()) * dtype.size();
                    (fetch, unpack.clone())
                }
                Step::Direct(walk) => {
                    let region = dests[dest].region();
                    self.queue(source, walk, dtype.size(), region, is_spilled)
                        .await?;
                    continue;
                }
            };

            let buffer = match &buffer {
                Some(buffer) => buffer,
                None => buffer.insert(self.worker.compute(move || Ok(Scratch::near(gpu))).await?),
            };
            let len = fetch.len() * dtype.size();
            if used + len > buffer.len() {
                self.unpack(std::mem::take(&mut packed), dests).await?;
                used = 0;
            }

            let bytes = buffer.slice(used..used + len)?;
            used = (used + len).next_multiple_of(ALIGNMENT);

            // A driver that compiles no kernels leaves the cast to the host.
            let into = &dests[dest];
            let can_unpack =
                into.add_walk(&mut DeviceCopies::new(), &unpack.direct, (&bytes, dtype))?;
            let is_detour = is_spilled || !can_unpack || !bytes.is_on_device();

            self.queue(source, fetch, dtype.size(), &bytes, is_detour)
                .await?;
            packed.push(Packed {
                bytes,
                dtype,
                unpack,
                dest,
            });
        }

        self.unpack(packed, dests).await
    }

    /// Runs all that is queued, and takes what has come into the buffer to its places.
    async fn unpack(&mut self, packed: Vec<Packed>, dests: &Arc<[Tensor]>) -> Result<()> {
        self.flush().await?;
        if packed.is_empty() {
            return Ok(());
        }

        let dests = dests.clone();
        let unpack_all = move || {
            let mut copies = DeviceCopies::new();
            for one in &packed {
                let dest = &dests[one.dest];
                if !dest.add_walk(&mut copies, &one.unpack.direct, (&one.bytes, one.dtype))? {
                    dest.unpack(&one.unpack, &one.bytes, one.dtype)?;
                }
            }
            Ok(copies.run()?)
        };
        self.worker.compute(unpack_all).await
    }
}
