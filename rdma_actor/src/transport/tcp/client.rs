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
    protocol::{Ask, Verdict, decode_verdict},
    wire::{DIRECT, Wire},
};
use crate::{
    Transport,
    memory::Span,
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
/// From this size, sparing the owner its copy gains more than the round trip that must then confirm the bytes.
const WORTH_CONFIRMING: usize = 512 << 10;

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
        let (mut bundle, mut steps) = (Vec::new(), Vec::new());
        // What is left in `steps` are reads that have arrived, and that the next turn confirms.
        while (job.next_bundle(&mut bundle) || !steps.is_empty()) && !job.stop.is_cancelled() {
            steps.extend(bundle.iter().map(|piece| Step::new(job, piece)));
            match job.stop.run_until_cancelled(self.carry(job, &mut steps)).await {
                Some(Ok(())) => steps.retain_mut(|step| step.conclude(job)),
                Some(Err(trouble)) => {
                    steps.drain(..).for_each(|step| job.record(&step.piece, Err(trouble.clone())));
                    job.abandon(&trouble);
                }
                None => return,
            }
            if job.has_more() {
                crate::turn::give_way().await;
            }
        }
    }

    /// If this fails or is dropped, its connection closes.
    async fn carry(&self, job: &Job, steps: &mut [Step]) -> Result<(), Trouble> {
        let pool = if job.weight() <= SMALL { &self.small } else { &self.bulk };
        let (turn, idle) = pool.take().await;
        let mut connection = match idle {
            Some(connection) => connection,
            None => Box::pin(self.dial()).await?,
        };
        let writes = steps.iter().any(|step| step.ask.write);
        let mut unanswered =
            Unanswered(&self.fences, writes.then_some(Fence::Connection(Transport::Tcp, connection.id)));
        if let Err(error) = exchange(&mut connection.wire, job, steps).await {
            pool.clear();
            return Err(Trouble::broken(error));
        }
        unanswered.1 = None;
        turn.give_back(connection);
        Ok(())
    }
}

/// One piece's part in a turn.
struct Step {
    piece: Piece,
    ask: Ask,
    verdict: Verdict,
}

impl Step {
    fn new(job: &Job, piece: &Piece) -> Self {
        let op = &job.ops[piece.index];
        let ask = Ask {
            write: op.write,
            will_confirm: !op.write && piece.len >= DIRECT && job.weight() >= WORTH_CONFIRMING,
            slot: op.remote.slot,
            key: op.remote.key,
            offset: piece.remote_offset(op),
            len: piece.len,
            demand: op.demand,
        };
        Self { piece: *piece, ask, verdict: Ok(0) }
    }

    fn local<'a>(&self, job: &'a Job) -> Span<'a> {
        self.piece.local(&job.ops[self.piece.index])
    }

    /// Records the verdict, or else becomes an empty read of the same version, and returns true.
    fn conclude(&mut self, job: &Job) -> bool {
        if let (Ok(version), true) = (self.verdict, self.ask.will_confirm) {
            self.ask = Ask { will_confirm: false, len: 0, demand: Some(version), ..self.ask };
            return true;
        }
        job.record(&self.piece, self.verdict.map_err(Trouble::from));
        false
    }
}

/// Leaves a fence, unless the owner has answered.
struct Unanswered<'a>(&'a Fences, Option<Fence>);

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        self.1.into_iter().for_each(|fence| self.0.leave(fence));
    }
}

async fn exchange(wire: &mut Wire, job: &Job, steps: &mut [Step]) -> io::Result<()> {
    wire.put(&(steps.len() as u16).to_le_bytes());
    steps.iter().for_each(|step| wire.put(&step.ask.encode()));
    for step in steps.iter() {
        if step.ask.write {
            let Ok(()) = wire.send(step.ask.len, &step.local(job)).await?;
        }
    }
    wire.finish().await?;
    for step in steps.iter_mut() {
        step.verdict = decode_verdict(wire.take().await?)?;
    }
    let has_bytes = |step: &Step| !step.ask.write && step.verdict.is_ok();
    for step in steps.iter() {
        if has_bytes(step) {
            let Ok(()) = wire.receive(step.ask.len, &step.local(job)).await?;
        }
    }
    for step in steps {
        if has_bytes(step) {
            step.verdict = decode_verdict(wire.take().await?)?;
        }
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
