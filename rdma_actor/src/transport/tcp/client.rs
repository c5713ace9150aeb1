//! The requester's end of transfer connections.

use std::{io, sync::Arc};

use actix_mesh::{
    ProcId,
    plugin::{ProcExt, Reach},
};
use actix_mesh_runtime::yield_now;
use futures_util::future::BoxFuture;
use smallvec::SmallVec;
use tokio_util::sync::CancellationToken;

use super::{
    protocol::{RECEIPT, Request, SERVICE, SMALL_JOB, Status, decode_status},
    wire::{DIRECT_RECEIVE, Wire},
};
use crate::transport::{
    contract::{Channel, Context, Op, Ops, Outcome, TransportError},
    fences::{Fence, Fences},
    job::{Job, Piece},
    name::Transport,
    pool::Pool,
};

const SMALL_CONNECTIONS: usize = 4;
/// The most connections for bulk to one owner. TLS doubles it.
const MAX_STREAMS: usize = 8;
/// Up to this size, a second stream costs more in hand-overs than it gains.
const ONE_STREAM: usize = 1 << 20;
/// From this size, sparing the owner its copy gains more than the round trip that must then confirm
/// the bytes.
const WORTH_LENDING: usize = 512 << 10;

struct Connection {
    /// The owner's number for it, by which a fence names it.
    id: u64,
    wire: Wire,
}

impl Connection {
    async fn dial(context: &Context, owner: ProcId) -> Result<Self, TransportError> {
        let opening = context.proc.open_stream(owner, SERVICE, Reach::Network);
        let stream = opening.await.map_err(TransportError::from_open_stream)?;
        let mut wire = Wire::new(stream).map_err(TransportError::broken)?;

        let id = wire.receive_array().await.map_err(TransportError::broken)?;
        Ok(Self {
            id: u64::from_le_bytes(id),
            wire,
        })
    }
}

/// The channel to one owner. It dials connections as they are needed.
pub(super) struct Client {
    context: Context,
    owner: ProcId,
    fences: Arc<Fences>,
    /// How many connections one large job uses side by side.
    streams: usize,
    small: Pool<Connection>,
    bulk: Pool<Connection>,
}

impl Channel for Client {
    fn run(self: Arc<Self>, ops: Ops, stop: CancellationToken) -> BoxFuture<'static, Vec<Outcome>> {
        let job = Job::new(ops, stop, &self.context.settings, self.streams, ONE_STREAM);
        Box::pin(job.run(move |job| self.clone().work(job)))
    }
}

impl Client {
    pub async fn connect(
        context: &Context,
        owner: ProcId,
        fences: Arc<Fences>,
    ) -> Result<Self, TransportError> {
        // The first connection shows whether the owner serves this transport, and if under TLS.
        let first = Connection::dial(context, owner).await?;

        // Each thread has a second stream for when its first waits, as it does between exchanges.
        let most = if first.wire.is_plain() {
            MAX_STREAMS
        } else {
            2 * MAX_STREAMS
        };
        let streams = (2 * context.settings.threads).min(most);

        let small = Pool::new(SMALL_CONNECTIONS);
        let (permit, _) = small.take().await;
        permit.give_back(first);

        Ok(Self {
            context: context.clone(),
            owner,
            fences,
            streams,
            small,
            bulk: Pool::new(streams),
        })
    }

    /// One of a job's workers.
    async fn work(self: Arc<Self>, job: Arc<Job>) {
        let mut bundle = Vec::new();

        while job.next_bundle(&mut bundle) {
            let executing = self.execute(&job, &bundle);
            if let Some(Err(error)) = job.stop.run_until_cancelled(executing).await {
                for piece in &bundle {
                    job.record(piece, Err(error.clone()));
                }
                job.abandon(&error);
            }

            if job.has_more() {
                yield_now().await;
            }
        }
    }

    /// Executes a bundle on one connection. If this fails or is dropped, that connection closes.
    async fn execute(&self, job: &Job, bundle: &[Piece]) -> Result<(), TransportError> {
        let pool = if job.weight() <= SMALL_JOB {
            &self.small
        } else {
            &self.bulk
        };
        let (permit, idle) = pool.take().await;
        let mut connection = match idle {
            Some(connection) => connection,
            // Dialling is rare, and boxed to keep this future small.
            None => Box::pin(Connection::dial(&self.context, self.owner)).await?,
        };

        let has_writes = bundle.iter().any(|piece| job.ops[piece.index].write);
        let fence_guard = FenceGuard {
            fences: &self.fences,
            fence: has_writes.then_some(Fence::Connection(Transport::Tcp, connection.id)),
        };

        let exchange = Exchange {
            job,
            bundle,
            is_worth_lending: connection.wire.is_plain() && job.weight() >= WORTH_LENDING,
        };
        if let Err(error) = exchange.run(&mut connection.wire).await {
            pool.clear();
            return Err(TransportError::broken(error));
        }

        fence_guard.disarm();
        permit.give_back(connection);
        Ok(())
    }
}

/// Leaves its fence when it is dropped, since the owner may yet read what was sent.
struct FenceGuard<'a> {
    fences: &'a Fences,
    fence: Option<Fence>,
}

impl FenceGuard<'_> {
    /// The owner has answered, so no write is still on its way.
    fn disarm(mut self) {
        self.fence = None;
    }
}

impl Drop for FenceGuard<'_> {
    fn drop(&mut self) {
        if let Some(fence) = self.fence {
            self.fences.add(fence);
        }
    }
}

/// The requests for one bundle, and their answers.
struct Exchange<'a> {
    job: &'a Job,
    bundle: &'a [Piece],
    is_worth_lending: bool,
}

impl Exchange<'_> {
    /// Records the outcome of every piece, or else of none.
    async fn run(&self, wire: &mut Wire) -> io::Result<()> {
        self.send_requests(wire).await?;

        let mut statuses = SmallVec::<[Status; 1]>::new();
        for _ in self.bundle {
            statuses.push(decode_status(wire.receive_array().await?)?);
        }
        self.receive_reads(wire, &statuses).await?;

        // An accepted read's second status is the one that counts.
        for (piece, status) in self.bundle.iter().zip(&mut statuses) {
            if status.is_ok() && !self.op(piece).write {
                *status = decode_status(wire.receive_array().await?)?;
            }
        }

        for (piece, status) in self.bundle.iter().zip(statuses) {
            self.job.record(piece, status.map_err(TransportError::from));
        }
        Ok(())
    }

    /// Sends the requests, and then the bytes of the writes.
    async fn send_requests(&self, wire: &mut Wire) -> io::Result<()> {
        let count = self.bundle.len() as u16;
        wire.queue(&count.to_le_bytes());
        for piece in self.bundle {
            wire.queue(&self.request(piece).encode());
        }

        for piece in self.bundle {
            let op = self.op(piece);
            if op.write {
                let Ok(()) = wire.send(piece.len, &piece.local(op)).await?;
            }
        }
        wire.flush().await
    }

    /// Receives the bytes of the accepted reads, and sends the receipt if the owner waits for one.
    async fn receive_reads(&self, wire: &mut Wire, statuses: &[Status]) -> io::Result<()> {
        let mut owes_receipt = false;
        for (piece, status) in self.bundle.iter().zip(statuses) {
            let op = self.op(piece);
            if status.is_ok() && !op.write {
                let Ok(()) = wire.receive(piece.len, &piece.local(op)).await?;
                owes_receipt |= self.allows_lending(piece);
            }
        }

        if owes_receipt {
            wire.queue(&RECEIPT);
            wire.flush().await?;
        }
        Ok(())
    }

    fn request(&self, piece: &Piece) -> Request {
        let op = self.op(piece);
        Request {
            write: op.write,
            lend: self.allows_lending(piece),
            slot: op.remote.slot,
            key: op.remote.key,
            offset: piece.remote_offset(op),
            len: piece.len,
            demand: op.demand,
        }
    }

    /// Lending takes system calls for each piece, so a small one is cheaper to copy.
    fn allows_lending(&self, piece: &Piece) -> bool {
        self.is_worth_lending && !self.op(piece).write && piece.len >= DIRECT_RECEIVE
    }

    fn op(&self, piece: &Piece) -> &Op {
        &self.job.ops[piece.index]
    }
}
