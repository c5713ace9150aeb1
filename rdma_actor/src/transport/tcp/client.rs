//! The end of transfer connections that asks.

use std::{io, sync::Arc};

use actix_mesh::{
    ProcId,
    plugin::{ProcExt, Reach},
};
use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use super::{
    SERVICE,
    protocol::{Ask, decode_verdict},
    wire::Wire,
};
use crate::{
    Transport,
    transport::{
        Channel, Context, Fence, Fences, Ops, Outcome, Trouble,
        job::{Job, Piece},
        pool::Pool,
        stream_trouble,
    },
};

/// Runs up to this size have connections of their own, so that they never wait behind bulk.
const SMALL: usize = 64 << 10;
const SMALL_CONNECTIONS: usize = 4;
const MAX_STREAMS: usize = 8;
/// Up to this size, a second stream costs more in hand-overs than it gains.
const ONE_STREAM: usize = 1 << 20;

struct Connection {
    id: u64,
    wire: Wire,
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
    pub async fn connect(context: &Context, owner: ProcId, fences: Arc<Fences>) -> Result<Self, Trouble> {
        let streams = context.settings.threads.min(MAX_STREAMS);
        let (small, bulk) = (Pool::new(SMALL_CONNECTIONS), Pool::new(streams));
        let client = Self { context: context.clone(), owner, fences, streams, small, bulk };
        client.small.take().await.0.give_back(client.dial().await?);
        Ok(client)
    }

    async fn dial(&self) -> Result<Connection, Trouble> {
        let socket =
            self.context.proc.open_stream(self.owner, SERVICE, Reach::Network).await.map_err(stream_trouble)?;
        let mut wire = Wire::new(socket).map_err(Trouble::broken)?;
        Ok(Connection { id: u64::from_le_bytes(wire.take().await.map_err(Trouble::broken)?), wire })
    }

    async fn work(&self, job: &Job) {
        let mut bundle = Vec::new();
        while job.next_bundle(&mut bundle) {
            let mut answered = 0;
            if let Some(Err(trouble)) = job.stop.run_until_cancelled(self.carry(job, &bundle, &mut answered)).await {
                bundle[answered..].iter().for_each(|piece| job.record(piece, Err(trouble.clone())));
                job.abandon(&trouble);
            }
            if job.has_more() {
                crate::turn::give_way().await;
            }
        }
    }

    /// If this fails or is dropped, its connection closes.
    async fn carry(&self, job: &Job, bundle: &[Piece], answered: &mut usize) -> Result<(), Trouble> {
        let pool = if job.weight() <= SMALL { &self.small } else { &self.bulk };
        let (turn, idle) = pool.take().await;
        let mut connection = match idle {
            Some(connection) => connection,
            None => Box::pin(self.dial()).await?,
        };
        let writes = bundle.iter().any(|piece| job.ops[piece.index].write);
        let mut unanswered =
            Unanswered(&self.fences, writes.then_some(Fence::Connection(Transport::Tcp, connection.id)));
        if let Err(error) = exchange(&mut connection.wire, job, bundle, answered).await {
            pool.clear();
            return Err(Trouble::broken(error));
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

async fn exchange(wire: &mut Wire, job: &Job, bundle: &[Piece], answered: &mut usize) -> io::Result<()> {
    let pieces = || bundle.iter().map(|piece| (piece, &job.ops[piece.index]));
    wire.put(&(bundle.len() as u16).to_le_bytes());
    for (piece, op) in pieces() {
        let (slot, key, offset) = (op.remote.slot, op.remote.key, piece.remote_offset(op));
        wire.put(&Ask { write: op.write, slot, key, offset, len: piece.len, demand: op.demand }.encode());
    }
    for piece in bundle {
        if let op = &job.ops[piece.index]
            && op.write
        {
            let Ok(()) = wire.send(piece.len, &piece.local(op)).await?;
        }
    }
    wire.flush().await?;
    for piece in bundle {
        let (op, mut verdict) = (&job.ops[piece.index], decode_verdict(wire.take().await?)?);
        if verdict.is_ok() && !op.write {
            let Ok(()) = wire.receive(piece.len, &piece.local(op)).await?;
            verdict = decode_verdict(wire.take().await?)?;
        }
        job.record(piece, verdict.map_err(Trouble::from));
        *answered += 1;
    }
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
