//! The owner's end of transfer connections. Each connection is one task on the engine's threads.

use std::{
    convert::Infallible,
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use actix_mesh::{ProcId, plugin::Connection};
use actix_mesh_runtime::spin::Conversation;
use dashmap::DashMap;
use tokio_util::sync::CancellationToken;

use super::{
    loans::Loans,
    protocol::{RECEIPT, Request, SMALL_JOB, Status, encode_status, malformed},
    served::{Exchange, Served},
    wire::{Revocable, Wire},
};
use crate::{
    memory::Span,
    table::{Entry, Refusal, Table},
    transport::{contract::Context, job::MAX_PIECES},
};

/// The means to end one connection's task.
#[derive(Clone)]
struct ConnectionTask {
    peer: ProcId,
    /// Tells the task to end.
    close: CancellationToken,
    /// Cancelled once it has, and its socket is closed.
    closed: CancellationToken,
}

pub(super) struct Server {
    context: Context,
    next_id: AtomicU64,
    /// The open connections. One is in here before its peer learns its id.
    connections: DashMap<u64, ConnectionTask>,
    pub loans: Loans,
    served: Served,
}

impl Server {
    pub fn new(context: &Context) -> Self {
        Self {
            context: context.clone(),
            next_id: AtomicU64::new(1),
            connections: DashMap::new(),
            loans: Loans::default(),
            served: Served::of(&context.proc),
        }
    }

    /// Serves a new connection until it fails, it is fenced, or the proc stops.
    pub fn accept(self: &Arc<Self>, peer: ProcId, connection: Connection) {
        let id = self.next_id.fetch_add(1, Relaxed);
        let task = ConnectionTask {
            peer,
            close: CancellationToken::new(),
            closed: CancellationToken::new(),
        };
        self.connections.insert(id, task.clone());

        let server = self.clone();
        self.context.runtime.spawn(async move {
            let _closed = task.closed.drop_guard();
            let table = &server.context.table;

            tokio::select! {
                biased;
                Err(error) = serve(connection, id, table, &server.loans, &server.served) => {
                    tracing::trace!(%peer, %error, "a transfer connection ended");
                }
                () = task.close.cancelled() => {}
                () = server.context.proc.stopped() => {}
            }

            server.connections.remove(&id);
        });
    }

    /// Ends once no write can land from a connection that `writer` has abandoned.
    ///
    /// Bytes that TCP has queued stay readable even after a reset, so only the end of the task that
    /// reads them is proof.
    pub async fn fence(&self, writer: ProcId, id: u64) {
        let Some(task) = self.connections.get(&id).map(|task| task.clone()) else {
            return;
        };

        if task.peer.is_same_proc(writer) {
            task.close.cancel();
            task.closed.cancelled().await;
        }
    }

    pub async fn fence_dead_incarnations(&self, writer: ProcId) {
        let is_dead = |peer| self.context.proc.cause_of_death(peer).is_some();

        let mut abandoned = Vec::new();
        for task in &self.connections {
            if task.peer.is_same_proc(writer) && is_dead(task.peer) {
                abandoned.push(*task.key());
            }
        }

        for id in abandoned {
            self.fence(writer, id).await;
        }
    }
}

/// The exposure that a request names, and the version that it had when the request was accepted.
struct Accepted {
    entry: Arc<Entry>,
    version: u64,
}

/// A request that is being served.
struct ActiveRequest {
    request: Request,
    /// A request that was accepted is refused after all if its exposure changes midway.
    state: Result<Accepted, Refusal>,
}

impl ActiveRequest {
    fn new(request: Request, table: &Table) -> Self {
        Self {
            request,
            state: Self::check(&request, table),
        }
    }

    /// Checks a request's key, rights, range and demanded version. It leaves nothing pinned.
    fn check(request: &Request, table: &Table) -> Result<Accepted, Refusal> {
        let entry = table.find(request.slot, request.key)?;
        let version = entry
            .pin(request.write, request.offset, request.len)?
            .version;

        if request.demand.is_some_and(|demand| demand != version) {
            return Err(Refusal::Stale);
        }
        Ok(Accepted { entry, version })
    }

    /// Takes note of how an access to the memory went.
    fn record(&mut self, accessed: Result<(), Refusal>) {
        if let Err(refusal) = accessed {
            self.state = Err(refusal);
        }
    }

    fn status(&self) -> Status {
        match &self.state {
            Ok(accepted) => Ok(accepted.version),
            Err(refusal) => Err(*refusal),
        }
    }
}

impl Revocable for ActiveRequest {
    type Refusal = Refusal;

    /// Pins the requested range, if it is still at the version that was accepted.
    fn with_span<T>(&self, act: impl FnOnce(Span<'_>) -> T) -> Result<T, Refusal> {
        let Accepted { entry, version } = self.state.as_ref().map_err(|refusal| *refusal)?;
        let request = &self.request;

        let pinned = entry.pin(request.write, request.offset, request.len)?;
        if pinned.version != *version {
            return Err(Refusal::Stale);
        }
        Ok(act(pinned.span()))
    }
}

/// Answers one exchange after another, until the connection fails.
pub(super) async fn serve(
    connection: Connection,
    id: u64,
    table: &Table,
    loans: &Loans,
    served: &Served,
) -> io::Result<Infallible> {
    let mut wire = Wire::new(connection)?;
    wire.queue(&id.to_le_bytes());

    // The two lists are empty between exchanges, and kept only for their capacity.
    let mut requests = Vec::new();
    let mut active = Vec::new();
    let mut conversation = Conversation::default();

    wire.flush().await?;

    loop {
        // A peer that always has its next exchange ready must not keep the thread.
        tokio::task::yield_now().await;
        wire.wait_for_input(&conversation).await?;

        receive_requests(&mut wire, &mut requests).await?;
        let lens = requests.iter().map(|request| request.len);
        let is_small = lens.fold(0, usize::saturating_add) <= SMALL_JOB;
        let mut exchange = served.begin();
        for request in requests.drain(..) {
            exchange.add_request(request.write);
            active.push(ActiveRequest::new(request, table));
        }

        answer(&mut wire, &mut active, loans, exchange).await?;
        active.clear();
        wire.flush().await?;
        conversation.took_turn(is_small);
    }
}

async fn receive_requests(wire: &mut Wire, requests: &mut Vec<Request>) -> io::Result<()> {
    let count = usize::from(u16::from_le_bytes(wire.receive_array().await?));
    if count > MAX_PIECES {
        return Err(malformed());
    }

    for _ in 0..count {
        requests.push(Request::decode(&wire.receive_array().await?)?);
    }
    Ok(())
}

/// Does the rest of an exchange whose requests have come. The end of the answer is left queued.
async fn answer(
    wire: &mut Wire,
    active: &mut Vec<ActiveRequest>,
    loans: &Loans,
    mut exchange: Exchange<'_>,
) -> io::Result<()> {
    // The peer doesn't read until it has sent all its writes, so no answer may leave before they
    // are in.
    for write in active.iter_mut().filter(|one| one.request.write) {
        let landed = wire.receive(write.request.len, write).await?;
        write.record(landed);
    }
    queue_statuses(wire, active);
    exchange.settle(true, lens_served(active, true));

    // That was all for the writes, and for the reads that were refused.
    active.retain(|one| !one.request.write && one.state.is_ok());
    let reads = active;

    let lent = exposures_to_lend(reads);
    if lent.is_empty() {
        send_reads(wire, reads).await?;
    } else {
        // After an error the loan stays on the wire, whose drop then resets the connection.
        let loan = wire.loan.insert(loans.begin(lent));
        let recalled = loan.recalled();
        tokio::select! {
            biased;
            sent = lend_reads(wire, reads) => sent?,
            () = recalled => return Err(io::Error::other("a stalled read holds revoked memory")),
        }
    }

    queue_statuses(wire, reads);
    exchange.settle(false, lens_served(reads, false));
    Ok(())
}

/// The lengths of the writes, or of the reads, that have not been refused.
fn lens_served(requests: &[ActiveRequest], write: bool) -> impl Iterator<Item = usize> {
    let is_served = move |one: &&ActiveRequest| one.request.write == write && one.state.is_ok();
    requests.iter().filter(is_served).map(|one| one.request.len)
}

fn queue_statuses(wire: &mut Wire, requests: &[ActiveRequest]) {
    for request in requests {
        wire.queue(&encode_status(request.status()));
    }
}

fn exposures_to_lend(reads: &[ActiveRequest]) -> Vec<Arc<Entry>> {
    let mut entries = Vec::new();
    for read in reads {
        if read.request.lend
            && let Ok(accepted) = &read.state
        {
            entries.push(accepted.entry.clone());
        }
    }
    entries
}

/// Sends the bytes of each read, as pages where it allows that.
async fn send_reads(wire: &mut Wire, reads: &mut [ActiveRequest]) -> io::Result<()> {
    for read in reads {
        let sent = if read.request.lend {
            wire.send_pages(read.request.len, read).await?
        } else {
            wire.send(read.request.len, read).await?
        };
        read.record(sent);
    }
    Ok(())
}

/// Sends reads of which some are lent, and ends the wire's loan once the receipt has come.
async fn lend_reads(wire: &mut Wire, reads: &mut [ActiveRequest]) -> io::Result<()> {
    send_reads(wire, reads).await?;
    wire.flush().await?;

    if wire.receive_array().await? != RECEIPT {
        return Err(malformed());
    }
    wire.loan = None;

    // Lent pages are read as late as the peer takes them, so they had to hold still until now.
    for read in reads.iter_mut().filter(|one| one.request.lend) {
        let held_still = read.with_span(|_| ());
        read.record(held_still);
    }
    Ok(())
}
