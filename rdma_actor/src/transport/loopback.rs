//! A direct copy within one proc.

use std::sync::Arc;

use actix_mesh::ProcId;
use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use super::{
    Backend, Channel, Context, Fences, INLINE_LIMIT, Op, Ops, Outcome, Trouble,
    job::{Job, Piece},
};
use crate::{Handle, memory::Atomic, table::Refusal};

#[derive(Clone)]
struct Loopback(Context);

pub(super) fn start(context: &Context) -> Arc<dyn Backend> {
    Arc::new(Loopback(context.clone()))
}

impl Backend for Loopback {
    fn connect(&self, owner: ProcId, _: Arc<Fences>) -> BoxFuture<'_, Result<Arc<dyn Channel>, Trouble>> {
        Box::pin(async move {
            match owner == self.0.proc.id() {
                true => Ok(Arc::new(self.clone()) as _),
                false => Err(Trouble::unsupported("the owner is another proc")),
            }
        })
    }
}

impl Loopback {
    fn copy(&self, op: &Op, piece: &Piece, streaming: bool) -> Outcome {
        let entry = self.0.table.find(op.remote.slot, op.remote.key)?;
        let pinned = entry.pin(op.write, op.remote.offset, op.remote.len)?;
        if op.demand.is_some_and(|version| version != pinned.version) {
            return Err(Refusal::Stale.into());
        }
        if !pinned.span().overlaps(&op.local.span()) {
            piece.copy(op, pinned.span().slice(piece.offset, piece.len), streaming);
        } else if piece.offset == 0 {
            // Pieces of an overlapping copy would overwrite each other's source, so the first does it all.
            Piece::all_of(op).copy(op, pinned.span(), false);
        }
        Ok(pinned.version)
    }
}

impl Channel for Loopback {
    fn run(self: Arc<Self>, ops: Ops, stop: CancellationToken) -> BoxFuture<'static, Vec<Outcome>> {
        let job = Job::new(ops, stop, &self.0.settings, self.0.settings.threads, INLINE_LIMIT);
        Box::pin(job.run(move |job| {
            let this = self.clone();
            async move { job.copy_each(|op, piece, streaming| this.copy(op, piece, streaming)).await }
        }))
    }

    fn run_now(&self, op: &Op) -> Option<Outcome> {
        Some(self.copy(op, &Piece::all_of(op), false))
    }

    fn apply_now(&self, word: &Handle, op: Atomic) -> Option<Result<u64, Refusal>> {
        Some(self.0.table.find(word.slot, word.key).and_then(|entry| entry.apply(word.offset, op)))
    }
}
