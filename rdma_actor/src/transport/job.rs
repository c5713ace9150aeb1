//! Cuts a run's ops into pieces for several workers, and puts their outcomes together again.

use std::{
    panic::{AssertUnwindSafe, resume_unwind},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use actix_mesh_runtime::spin::offer_core;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{Op, Ops, Outcome, TransportError};
use crate::{memory::Span, settings::Settings, table::Refusal};

/// The most pieces in a bundle.
pub(super) const MAX_PIECES: usize = 1024;
/// Less than this is not worth a worker of its own.
const SMALLEST_SHARE: usize = 256 << 10;
/// What a piece costs beyond its bytes, in bytes.
const PIECE_COST: usize = 256;
/// Runs this large, all together, would only push everything else out of the cache.
const STREAM_FROM: usize = 24 << 20;
/// Workers that take every core offer theirs after this much, so that a call needn't wait out their time slices.
const COPY_STEP: usize = 512 << 10;

/// The weight of the jobs under way in this process, which share its caches.
static UNDER_WAY: AtomicUsize = AtomicUsize::new(0);

/// A range of one op. An empty op has one empty piece, since its handle must still be checked.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Piece {
    pub index: usize,
    pub offset: usize,
    pub len: usize,
}

impl Piece {
    pub fn all_of(op: &Op) -> Self {
        Self {
            index: 0,
            offset: 0,
            len: op.local.len(),
        }
    }

    pub fn local<'a>(&self, op: &'a Op) -> Span<'a> {
        op.local.span().slice(self.offset, self.len)
    }

    /// Its offset in the exposure.
    pub fn remote_offset(&self, op: &Op) -> usize {
        op.remote.offset + self.offset
    }

    /// Copies between the op's local memory and the piece's place in the exposure.
    #[inline]
    pub fn copy(&self, op: &Op, remote: Span<'_>, streaming: bool) {
        let (to, from) = if op.write {
            (remote, self.local(op))
        } else {
            (self.local(op), remote)
        };
        if streaming {
            to.stream_from(from)
        } else {
            to.copy_from(from)
        }
    }
}

struct Progress {
    next: (usize, usize),
    /// For each op: its outcome so far, and the bytes still to be heard of.
    ops: Vec<(Option<Outcome>, usize)>,
}

pub(crate) struct Job {
    pub ops: Ops,
    pub stop: CancellationToken,
    weight: usize,
    bundle_weight: usize,
    workers: usize,
    progress: Mutex<Progress>,
}

impl Drop for Job {
    fn drop(&mut self) {
        UNDER_WAY.fetch_sub(self.weight, Relaxed);
    }
}

impl Job {
    /// A job that weighs up to `solo_limit` gets one worker.
    pub fn new(
        ops: Ops,
        stop: CancellationToken,
        settings: &Settings,
        workers: usize,
        solo_limit: usize,
    ) -> Arc<Self> {
        let weight: usize = ops.iter().map(|op| op.local.len().max(PIECE_COST)).sum();
        let workers = if weight <= solo_limit {
            1
        } else {
            workers.min(weight.div_ceil(SMALLEST_SHARE))
        };
        let bundle_weight = weight
            .div_ceil(workers)
            .next_multiple_of(4096)
            .min(settings.chunk_size);
        let progress = Progress {
            next: (0, 0),
            ops: ops.iter().map(|op| (None, op.local.len())).collect(),
        };
        UNDER_WAY.fetch_add(weight, Relaxed);
        Arc::new(Self {
            ops,
            stop,
            weight,
            bundle_weight,
            workers,
            progress: Mutex::new(progress),
        })
    }

    /// Its bytes, with a little added for tiny ops.
    pub fn weight(&self) -> usize {
        self.weight
    }

    fn is_streaming(&self) -> bool {
        self.weight >= SMALLEST_SHARE && UNDER_WAY.load(Relaxed) >= STREAM_FROM
    }

    /// Puts the next pieces in `bundle`. False if there are none, or the job is stopped. Failed ops are skipped.
    pub fn next_bundle(&self, bundle: &mut Vec<Piece>) -> bool {
        bundle.clear();
        let (mut progress, mut room) = (self.progress.lock(), self.bundle_weight);
        while let (index, offset) = progress.next
            && let Some(op) = self
                .ops
                .get(index)
                .filter(|_| room > 0 && bundle.len() < MAX_PIECES)
        {
            let (has_failed, len) = (
                matches!(progress.ops[index].0, Some(Err(_))),
                (op.local.len() - offset).min(room),
            );
            if !has_failed {
                bundle.push(Piece { index, offset, len });
                room = room.saturating_sub(len.max(PIECE_COST));
            }
            let is_last = has_failed || offset + len == op.local.len();
            progress.next = if is_last {
                (index + 1, 0)
            } else {
                (index, offset + len)
            };
        }
        !bundle.is_empty() && !self.stop.is_cancelled()
    }

    /// Whether there is more to hand out.
    pub fn has_more(&self) -> bool {
        self.progress.lock().next.0 < self.ops.len()
    }

    /// An op succeeds if all its pieces do, at one version.
    pub fn record(&self, piece: &Piece, outcome: Outcome) {
        let (so_far, left) = &mut self.progress.lock().ops[piece.index];
        *left -= piece.len;
        *so_far = Some(match (so_far.take(), outcome) {
            (Some(Err(earlier)), _) => Err(earlier),
            (Some(Ok(earlier)), Ok(version)) if earlier != version => Err(Refusal::Stale.into()),
            (_, outcome) => outcome,
        });
    }

    /// Fails all that has not been handed out.
    pub fn abandon(&self, trouble: &TransportError) {
        let mut progress = self.progress.lock();
        let (first, _) = std::mem::replace(&mut progress.next, (self.ops.len(), 0));
        for (outcome, _) in progress.ops[first..]
            .iter_mut()
            .filter(|(outcome, _)| !matches!(outcome, Some(Err(_))))
        {
            *outcome = Some(Err(trouble.clone()));
        }
    }

    /// Runs the workers, the first on this task, until all have ended. A panic in any is this one's.
    pub async fn run<F: Future<Output = ()> + Send + 'static>(
        self: Arc<Self>,
        worker: impl Fn(Arc<Self>) -> F,
    ) -> Vec<Outcome> {
        let others: Vec<_> = (1..self.workers)
            .map(|_| tokio::spawn(worker(self.clone())))
            .collect();
        if !others.is_empty() {
            // The newest task waits in a slot that idle threads can't steal from, until another takes its place.
            tokio::spawn(async {});
        }
        // No worker may still touch the ops' memory when this ends, even by a panic.
        let mut panic = AssertUnwindSafe(worker(self.clone()))
            .catch_unwind()
            .await
            .err();
        for other in others {
            if let Err(error) = other.await {
                panic = panic.or(error.try_into_panic().ok());
            }
        }
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
        let finish = |(outcome, left): (Option<Outcome>, usize)| match outcome {
            Some(Ok(_)) if left > 0 => Err(TransportError::Stopped),
            outcome => outcome.unwrap_or(Err(TransportError::Stopped)),
        };
        std::mem::take(&mut self.progress.lock().ops)
            .into_iter()
            .map(finish)
            .collect()
    }

    /// A worker for transports that copy with the processor.
    pub async fn copy_each(&self, copy: impl Fn(&Op, &Piece, bool) -> Outcome) {
        let (mut bundle, mut since_offer) = (Vec::new(), 0);
        while self.next_bundle(&mut bundle) {
            for piece in &bundle {
                let op = &self.ops[piece.index];
                let step = if self.workers == 1 || op.is_on_device() {
                    usize::MAX
                } else {
                    COPY_STEP
                };
                for done in (0..piece.len.max(1)).step_by(step) {
                    let part = Piece {
                        offset: piece.offset + done,
                        len: (piece.len - done).min(step),
                        ..*piece
                    };
                    self.record(&part, copy(op, &part, self.is_streaming()));
                    since_offer += part.len.max(PIECE_COST);
                    if since_offer >= step {
                        since_offer = 0;
                        offer_core();
                    }
                }
            }
            if self.has_more() {
                actix_mesh_runtime::yield_now().await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn any_workers_panic_is_the_jobs_once_all_have_ended() {
        for panicking in 0..3 {
            let job = Arc::new(Job {
                ops: Ops::default(),
                stop: CancellationToken::new(),
                weight: 0,
                bundle_weight: 0,
                workers: 3,
                progress: Mutex::new(Progress {
                    next: (0, 0),
                    ops: Vec::new(),
                }),
            });
            let started = AtomicUsize::new(0);
            let worker = |job: Arc<Job>| {
                let number = started.fetch_add(1, Relaxed);
                async move {
                    assert_ne!(number, panicking);
                    tokio::task::yield_now().await;
                    drop(job);
                }
            };
            assert!(
                AssertUnwindSafe(job.clone().run(worker))
                    .catch_unwind()
                    .await
                    .is_err()
            );
            assert_eq!(Arc::strong_count(&job), 1);
        }
    }
}
