//! Send and receive between two ranks.
//!
//! A send posts one envelope, and ends when that is acknowledged. An inline one is acknowledged on
//! arrival. An exposed one is acknowledged by the receive that has read it.
//!
//! Messages match in the order of the calls, because a send posts its envelope, and a receive takes
//! its place in line, without waiting for anything first.

use actix_rdma::{Location, Region};

use crate::{
    Error, Source,
    context::OpContext,
    member::{Arrival, Member, TagSpace},
    payload::{Outgoing, Reader},
    wire::{Body, Envelope, INLINE_LIMIT, Payload},
};

/// What a receive got.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The sender.
    pub rank: usize,
    /// The message's length in bytes. It fills the start of the buffer.
    pub len: usize,
}

pub(crate) async fn send(
    member: &Member,
    to: usize,
    tag: u64,
    data: &Region,
    ctx: &OpContext,
) -> Result<(), Error> {
    member.check_rank(to)?;
    member.check_memory(data)?;

    // Exposing pinned memory waits for its stream, and a later send could overtake this one
    // meanwhile. So a copy is sent.
    let copy = if data.location() == Location::Pinned {
        let bytes = data.to_vec().map_err(Error::transfer(member.rank))?;
        Some(Region::from(bytes))
    } else {
        None
    };
    let data = copy.as_ref().unwrap_or(data);

    let is_inline = data.len() <= INLINE_LIMIT && member.reserve_window(to, data.len());
    let outgoing = Outgoing::new(member, data, is_inline).await?;

    let ack = member.expect_ack(to)?;
    let send_id = ack.send_id;
    let envelope = outgoing.envelope(send_id);
    member.post(to, Body::Tagged { tag, envelope });

    let acked = member.await_ack(ack, ctx).await;
    if acked.is_err() && !is_inline {
        member.post(to, Body::CancelSend { tag, send_id });
    }

    let closed = outgoing.close(member).await;
    acked.and(closed)
}

pub(crate) async fn receive(
    member: &Member,
    source: Source,
    tag: u64,
    into: &Region,
    ctx: &OpContext,
) -> Result<Received, Error> {
    check_source(member, &source)?;
    member.check_memory(into)?;
    if !into.is_writable() {
        return Err(member.invalid("the buffer to receive into is read-only"));
    }

    let Arrival { from, envelope } = member.receive(TagSpace::User, tag, source, ctx).await?;
    let Envelope { send_id, payload } = envelope;
    member.release_window(from, &payload);

    let len = payload.len();
    let result = if len > into.len() {
        Err(Error::TooSmall {
            from,
            to: member.rank,
            sent: len,
            room: into.len(),
        })
    } else {
        // The message is spent, so giving up now would lose it.
        let ctx = &ctx.committed();
        let reader = Reader { member, from, ctx };
        reader.copy(&payload, into).await
    };

    if let Payload::Exposed(_) = payload {
        let result = result.clone();
        member.post(from, Body::Ack { send_id, result });
    }

    result.map(|()| Received { rank: from, len })
}

fn check_source(member: &Member, source: &Source) -> Result<(), Error> {
    let Some(ranks) = source.ranks() else {
        return Ok(());
    };

    if ranks.is_empty() {
        return Err(member.invalid("a receive needs at least one rank to receive from"));
    }
    for &rank in ranks {
        member.check_rank(rank)?;
    }
    Ok(())
}
