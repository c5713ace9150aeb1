//! The owner's end of transfer connections.

use std::{collections::HashMap, io, sync::Arc};

use actix_mesh::{
    ProcId,
    plugin::{self},
};
use actix_mesh_runtime::spin::Conversation;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{
    loans::Loans,
    protocol::{Ask, RECEIPT, Verdict, encode_verdict, malformed},
    wire::{Lender, Wire},
};
use crate::{
    memory::Span,
    table::{Entry, Refusal, Table},
    transport::{Context, job::MAX_PIECES},
};

#[derive(Clone)]
struct Connection {
    peer: ProcId,
    close: CancellationToken,
    closed: CancellationToken,
}

pub(super) struct Server {
    context: Context,
    /// The last id given out, and the open connections.
    connections: Mutex<(u64, HashMap<u64, Connection>)>,
    pub loans: Loans,
}

impl Server {
    pub fn new(context: &Context) -> Self {
        Self {
            context: context.clone(),
            connections: Mutex::default(),
            loans: Loans::default(),
        }
    }

    pub fn accept(self: &Arc<Self>, peer: ProcId, stream: plugin::Connection) {
        let connection = Connection {
            peer,
            close: CancellationToken::new(),
            closed: CancellationToken::new(),
        };
        let id = {
            let (last_id, open) = &mut *self.connections.lock();
            *last_id += 1;
            open.insert(*last_id, connection.clone());
            *last_id
        };
        let server = self.clone();
        self.context.runtime.spawn(async move {
            let _closed = connection.closed.drop_guard();
            tokio::select! {
                biased;
                Err(error) = serve(stream, id, &server.context.table, &server.loans) => {
                    tracing::trace!(%peer, %error, "a transfer connection ended");
                }
                () = connection.close.cancelled() => {}
                () = server.context.proc.stopped() => {}
            }
            server.connections.lock().1.remove(&id);
        });
    }

    /// Bytes that TCP has queued stay readable even after a reset, so only the end of the reading task is proof.
    pub async fn fence(&self, writer: ProcId, id: u64) {
        let connection = self
            .connections
            .lock()
            .1
            .get(&id)
            .filter(|connection| connection.peer == writer)
            .cloned();
        if let Some(connection) = connection {
            connection.close.cancel();
            connection.closed.cancelled().await;
        }
    }
}

/// The range that an ask names, at the version that it had when the ask was accepted.
struct Asked(Ask, Result<(Arc<Entry>, u64), Refusal>);

impl Asked {
    fn new(ask: Ask, table: &Table) -> Self {
        let accept = || {
            let entry = table.find(ask.slot, ask.key)?;
            let version = entry.pin(ask.write, ask.offset, ask.len)?.version;
            if ask.demand.is_some_and(|demanded| demanded != version) {
                Err(Refusal::Stale)
            } else {
                Ok((entry, version))
            }
        };
        Self(ask, accept())
    }

    fn entry(&self) -> Option<&Arc<Entry>> {
        self.1.as_ref().ok().map(|(entry, _)| entry)
    }

    fn note(&mut self, moved: Result<(), Refusal>) {
        if let Err(refusal) = moved {
            self.1 = Err(refusal);
        }
    }

    fn verdict(&self) -> Verdict {
        self.1
            .as_ref()
            .map(|(_, version)| *version)
            .map_err(|refusal| *refusal)
    }
}

impl Lender for Asked {
    type Refusal = Refusal;

    fn lend<T>(&self, act: impl FnOnce(Span<'_>) -> T) -> Result<T, Refusal> {
        let (entry, version) = self.1.as_ref().map_err(|refusal| *refusal)?;
        let pinned = entry.pin(self.0.write, self.0.offset, self.0.len)?;
        if pinned.version == *version {
            Ok(act(pinned.span()))
        } else {
            Err(Refusal::Stale)
        }
    }
}

pub(super) async fn serve(
    stream: plugin::Connection,
    id: u64,
    table: &Table,
    loans: &Loans,
) -> io::Result<std::convert::Infallible> {
    let mut wire = Wire::new(stream)?;
    wire.put(&id.to_le_bytes());
    let (mut asks, mut turn, mut conversation) = (Vec::new(), Vec::new(), Conversation::default());
    loop {
        wire.finish().await?;
        // A peer that always has its next turn ready must not keep the thread.
        tokio::task::yield_now().await;
        wire.listen(&mut conversation).await?;
        let count = usize::from(u16::from_le_bytes(wire.take().await?));
        if count > MAX_PIECES {
            return Err(malformed());
        }
        for _ in 0..count {
            asks.push(Ask::decode(&wire.take().await?)?);
        }
        turn.extend(asks.drain(..).map(|ask| Asked::new(ask, table)));
        answer(&mut wire, &mut turn, loans).await?;
        turn.clear();
    }
}

async fn answer(wire: &mut Wire, turn: &mut Vec<Asked>, loans: &Loans) -> io::Result<()> {
    // The peer doesn't read until it has sent all its writes, so no answer may leave before they are in.
    for asked in turn.iter_mut().filter(|asked| asked.0.write) {
        let landed = wire.receive(asked.0.len, asked).await?;
        asked.note(landed);
    }
    turn.iter()
        .for_each(|asked| wire.put(&encode_verdict(asked.verdict())));
    turn.retain(|asked| !asked.0.write && asked.verdict().is_ok());
    let lent = Vec::from_iter(
        turn.iter()
            .filter(|asked| asked.0.lend)
            .filter_map(Asked::entry)
            .cloned(),
    );
    if lent.is_empty() {
        send_reads(wire, turn).await?;
    } else {
        let recalled = wire.loan.insert(loans.begin(lent)).recalled();
        tokio::select! {
            biased;
            sent = lend_reads(wire, turn) => sent?,
            () = recalled => return Err(io::Error::other("a stalled read holds revoked memory")),
        }
    }
    turn.iter()
        .for_each(|asked| wire.put(&encode_verdict(asked.verdict())));
    Ok(())
}

async fn send_reads(wire: &mut Wire, reads: &mut [Asked]) -> io::Result<()> {
    for asked in reads {
        let held_still = match asked.0.lend {
            true => wire.send_pages(asked.0.len, asked).await?,
            false => wire.send(asked.0.len, asked).await?,
        };
        asked.note(held_still);
    }
    Ok(())
}

/// Lent pages are read as late as the peer takes them, so only its receipt shows when they had to hold still.
async fn lend_reads(wire: &mut Wire, reads: &mut [Asked]) -> io::Result<()> {
    send_reads(wire, reads).await?;
    wire.finish().await?;
    if wire.take().await? != RECEIPT {
        return Err(malformed());
    }
    wire.loan = None;
    reads
        .iter_mut()
        .filter(|asked| asked.0.lend)
        .for_each(|asked| asked.note(asked.lend(|_| ())));
    Ok(())
}
