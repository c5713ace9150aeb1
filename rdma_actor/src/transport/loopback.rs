//! A direct copy within one proc.

use std::sync::Arc;

use actix_mesh::ProcId;
use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use super::{
    Backend, Capabilities, Channel, Context, Fences, INLINE_LIMIT, Op, Ops, Outcome, Path, Started,
    TransportError,
    job::{Job, Piece},
};
use crate::{Handle, memory::Atomic, table::Refusal};

#[derive(Clone)]
struct Loopback(Context);

pub(super) async fn start(context: &Context) -> Started {
    Ok(Arc::new(Loopback(context.clone())))
}

impl Backend for Loopback {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            maps_memory: true,
            ..Capabilities::default()
        }
    }

    fn connect(
        &self,
        owner: ProcId,
        _: Arc<Fences>,
    ) -> BoxFuture<'_, Result<Arc<dyn Channel>, TransportError>> {
        Box::pin(async move {
            match owner == self.0.proc.id() {
                true => Ok(Arc::new(self.clone()) as _),
                false => Err(TransportError::unsupported("the owner is another proc")),
            }
        })
    }
}

impl Loopback {
    fn copy(&self, op: &Op, piece: &Piece, streaming: bool) -> Outcome {
        let entry = self.0.table.find(op.remote.slot, op.remote.key)?;
        let pinned = entry.pin_anywhere(op.write, op.remote.offset, op.remote.len)?;
        if op.demand.is_some_and(|version| version != pinned.version) {
            return Err(Refusal::Stale.into());
        }
        let piece = match pinned.span().overlaps(&op.local.span()) {
            false => piece,
            // Pieces of an overlapping copy would overwrite each other's source, so the first does it all.
            true if piece.offset == 0 => &Piece::all_of(op),
            true => return Ok(pinned.version),
        };
        let remote = pinned.span().slice(piece.offset, piece.len);
        match op.local.device().or(pinned.region.device()) {
            None => piece.copy(op, remote, streaming),
            Some(device) if op.write => device
                .copy(&[(remote, piece.local(op))])
                .map_err(TransportError::failed)?,
            Some(device) => device
                .copy(&[(piece.local(op), remote)])
                .map_err(TransportError::failed)?,
        }
        Ok(pinned.version)
    }
}

impl Channel for Loopback {
    fn run(self: Arc<Self>, ops: Ops, stop: CancellationToken) -> BoxFuture<'static, Vec<Outcome>> {
        let job = Job::new(
            ops,
            stop,
            &self.0.settings,
            self.0.settings.threads,
            INLINE_LIMIT,
        );
        Box::pin(job.run(move |job| {
            let this = self.clone();
            async move {
                job.copy_each(|op, piece, streaming| this.copy(op, piece, streaming))
                    .await
            }
        }))
    }

    fn device_path(&self, _: &Op) -> Option<Path> {
        Some(Path::DeviceCopy)
    }

    fn run_now(&self, op: &Op) -> Option<Outcome> {
        Some(self.copy(op, &Piece::all_of(op), false))
    }

    fn apply_now(&self, word: &Handle, op: Atomic) -> Option<Result<u64, Refusal>> {
        Some(
            self.0
                .table
                .find(word.slot, word.key)
                .and_then(|entry| entry.apply(word.offset, op)),
        )
    }
}
