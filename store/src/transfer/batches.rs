//! A reader's batches: it queues reads, and runs them when there are enough.
//!
//! Progress is known only at a batch's end. So a reader that reports it runs a batch for each step,
//! and cuts longer reads. One that doesn't has no bound on a batch's bytes.

use std::iter::repeat_n;

use actix_mesh::ProcId;
use actix_rdma::{Handle, Path, Region};

use super::reader::Reader;
use crate::{
    error::{Error, Result},
    geometry::Walk,
};

/// The most reads that are under way at once.
const OPS_PER_BATCH: usize = 1 << 16;
/// A large batch takes milliseconds to build, so the thread's other tasks run after this many ops.
const OPS_PER_YIELD: usize = 1 << 11;

/// Ops that follow each other in a batch, and are alike.
pub(super) struct Queued {
    count: usize,
    owner: ProcId,
    /// The bytes of each.
    len: usize,
    /// They go through host memory on their way to a GPU, in a way that the transport doesn't see.
    is_detour: bool,
}

impl Reader {
    /// Adds a read to the batch for each run of `walk`, whose cells are `width` bytes. With
    /// `is_detour`, they count as staged.
    pub(super) async fn queue(
        &mut self,
        source: &Handle,
        walk: &Walk,
        width: usize,
        dest: &Region,
        is_detour: bool,
    ) -> Result<()> {
        let source = self.renew(source).await?;
        let run_len = walk.run * width;
        let step = self.progress.step();

        for (from, to) in walk.runs() {
            // An empty run is one empty read.
            for start in (0..run_len.max(1)).step_by(step) {
                let len = step.min(run_len - start);
                let bytes_at = |cell: usize| cell * width + start..cell * width + start + len;
                let remote = source.slice(bytes_at(from))?;
                self.add_op(&remote, dest.slice(bytes_at(to))?, is_detour)?;

                if self.batch.len() == OPS_PER_BATCH || self.queued_bytes >= step {
                    self.flush().await?;
                } else if self.batch.len().is_multiple_of(OPS_PER_YIELD) {
                    tokio::task::yield_now().await;
                }
            }
        }
        Ok(())
    }

    fn add_op(&mut self, remote: &Handle, local: Region, is_detour: bool) -> Result<()> {
        let op = self.batch.read(remote, local)?;
        if self.required_version.is_some() {
            self.batch.version(op, self.required_version)?;
        }

        let owner = remote.owner();
        let len = remote.len();
        self.queued_bytes += len;

        match self.queued.last_mut() {
            Some(last) if last.len == len && last.is_detour == is_detour && last.owner == owner => {
                last.count += 1;
            }
            _ => self.queued.push(Queued {
                count: 1,
                owner,
                len,
                is_detour,
            }),
        }
        Ok(())
    }

    /// Runs the reads that are queued, and waits until they have ended.
    pub(super) async fn flush(&mut self) -> Result<()> {
        let batch = std::mem::take(&mut self.batch);
        let queued = std::mem::take(&mut self.queued);
        let bytes = std::mem::take(&mut self.queued_bytes);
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
        let ops = queued.iter().flat_map(|alike| repeat_n(alike, alike.count));
        for (op, done) in ops.zip(report.outcomes().flatten()) {
            let path = if op.is_detour {
                Path::Staged
            } else {
                done.path()
            };
            self.traffic.add(op.len, done.transport(), path);
        }
        for alike in &queued {
            self.traffic.credit(alike.owner, alike.count * alike.len);
        }

        let gaps = self.gap_bytes.min(bytes);
        self.gap_bytes -= gaps;
        self.progress.advance(bytes - gaps);
        Ok(())
    }
}
