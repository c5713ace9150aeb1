//! The end of transfer connections that asks.

use std::{io, sync::Arc};

use actix_mesh::{
    ProcId,
    plugin::{ProcExt, Reach},
};
use futures_util::future::BoxFuture;
use smallvec::SmallVec;
use tokio_util::sync::CancellationToken;

use super::{
    SERVICE,
    protocol::{Ask, RECEIPT, Verdict, decode_verdict},
    wire::{DIRECT, Wire},
};
use crate::{
    Transport,
    transport::{
        Channel, Context, Fence, Fences, Ops, Outcome, TransportError,
        job::{Job, Piece},
        pool::Pool,
    },
};

/// Runs up to this size have connections of their own, so that they never wait behind bulk.
const SMALL: usize = 64 << 10;
const SMALL_CONNECTIONS: usize = 4;
const MAX_STREAMS: usize = 8;
/// Up to this size, a second stream costs more in hand-overs than it gains.
const ONE_STREAM: usize = 1 << 20;
/// From this size, sparing the owner its copy gains more than the round trip that must then confirm the bytes.
const WORTH_LENDING: usize = 512 << 10;

struct Connection {
    id: u64,
    wire: Wire,
}

impl Connection {
    async fn dial(context: &Context, owner: ProcId) -> Result<Self, TransportError> {
        let stream = context.proc.open_stream(owner, SERVICE, Reach::Network);
        let mut wire = Wire::new(stream.await.map_err(TransportError::of_stream)?)
            .map_err(TransportError::broken)?;
        Ok(Self {
            id: u64::from_le_bytes(wire.take().await.map_err(TransportError::broken)?),
            wire,
        })
    }
}

pub(super) struct Client {
    context: Context,
    owner: ProcId,
    fences: Arc<Fences>,
    streams: usize,
    small: Pool<Connection>,
    bulk: Pool<Connection>,
}

impl Client {
    pub async fn connect(
        context: &Context,
        owner: ProcId,
        fences: Arc<Fences>,
    ) -> Result<Self, TransportError> {
        let first = Connection::dial(context, owner).await?;
        let threads = context.settings.threads;
        let streams = if first.wire.is_plain() {
            threads.min(MAX_STREAMS)
        } else {
            // Encryption takes every core, so each needs a second stream for when its first one waits.
            2 * threads.min(MAX_STREAMS)
        };

        let small = Pool::new(SMALL_CONNECTIONS);
        small.take().await.0.give_back(first);
        Ok(Self {
            context: context.clone(),
            owner,
            fences,
            streams,
            small,
            bulk: Pool::new(streams),
        })
    }

    async fn work(&self, job: &Job) {
        let mut bundle = Vec::new();
        while job.next_bundle(&mut bundle) {
            if let Some(Err(trouble)) = job.stop.run_until_cancelled(self.carry(job, &bundle)).await
            {
                bundle
                    .iter()
                    .for_each(|piece| job.record(piece, Err(trouble.clone())));
                job.abandon(&trouble);
            }
            if job.has_more() {
                actix_mesh_runtime::yield_now().await;
            }
        }
    }

    /// If this fails or is dropped, its connection closes.
    async fn carry(&self, job: &Job, bundle: &[Piece]) -> Result<(), TransportError> {
        let pool = if job.weight() <= SMALL {
            &self.small
        } else {
            &self.bulk
        };
        let (turn, idle) = pool.take().await;
        let mut connection = match idle {
            Some(connection) => connection,
            None => Box::pin(Connection::dial(&self.context, self.owner)).await?,
        };
        let writes = bundle.iter().any(|piece| job.ops[piece.index].write);
        let mut unanswered = Unanswered(
            &self.fences,
            writes.then_some(Fence::Connection(Transport::Tcp, connection.id)),
        );
        if let Err(error) = exchange(&mut connection.wire, job, bundle).await {
            pool.clear();
            return Err(TransportError::broken(error));
        }
        unanswered.1 = None;
        turn.give_back(connection);
        Ok(())
    }
}

/// Leaves a fence, unless the owner has answered.
struct Unanswered<'a>(&'a Fences, Option<Fence>);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        self.1.into_iter().for_each(|fence| self.0.leave(fence));
    }
}

/// Records the outcome of every piece, or else of none.
async fn exchange(wire: &mut Wire, job: &Job, bundle: &[Piece]) -> io::Result<()> {
    let is_write = |piece: &Piece| job.ops[piece.index].write;
    let is_worth_lending = wire.is_plain() && job.weight() >= WORTH_LENDING;
    let may_lend = |piece: &Piece| is_worth_lending && !is_write(piece) && piece.len >= DIRECT;
    let local = |piece: &Piece| piece.local(&job.ops[piece.index]);
    wire.put(&(bundle.len() as u16).to_le_bytes());
    for piece in bundle {
        let op = &job.ops[piece.index];
        let (slot, key, offset, len) = (
            op.remote.slot,
            op.remote.key,
            piece.remote_offset(op),
            piece.len,
        );
        wire.put(
            &Ask {
                write: op.write,
                lend: may_lend(piece),
                slot,
                key,
                offset,
                len,
                demand: op.demand,
            }
            .encode(),
        );
    }
    for piece in bundle {
        if is_write(piece) {
            let Ok(()) = wire.send(piece.len, &local(piece)).await?;
        }
    }
    wire.finish().await?;
    let mut verdicts = SmallVec::<[Verdict; 1]>::new();
    for _ in bundle {
        verdicts.push(decode_verdict(wire.take().await?)?);
    }
    let mut is_owed = false;
    for (piece, verdict) in bundle.iter().zip(&verdicts) {
        if verdict.is_ok() && !is_write(piece) {
            let Ok(()) = wire.receive(piece.len, &local(piece)).await?;
            is_owed |= may_lend(piece);
        }
    }
    if is_owed {
        wire.put(&RECEIPT);
        wire.finish().await?;
    }
    for (piece, verdict) in bundle.iter().zip(&mut verdicts) {
        if verdict.is_ok() && !is_write(piece) {
            *verdict = decode_verdict(wire.take().await?)?;
        }
    }
    bundle
        .iter()
        .zip(verdicts)
        .for_each(|(piece, verdict)| job.record(piece, verdict.map_err(TransportError::from)));
    Ok(())
}

impl Channel for Client {
    fn run(self: Arc<Self>, ops: Ops, stop: CancellationToken) -> BoxFuture<'static, Vec<Outcome>> {
        let job = Job::new(ops, stop, &self.context.settings, self.streams, ONE_STREAM);
        Box::pin(job.run(move |job| {
            let client = self.clone();
            async move { client.work(&job).await }
        }))
    }
}
