//! Send and receive between two ranks.
//!
//! A send posts one envelope, and ends when that is acknowledged. An inline one is acknowledged on
//! arrival. An exposed one is acknowledged by the receive that has read it.
//!
//! Messages match in the order of the calls, because a send posts its envelope, and a receive takes
//! its place in line, without waiting for anything first.

use actix_rdma::{Location, PendingWork, Region};

use crate::{
    Error, Source,
    context::OpContext,
    member::{Arrival, Member, TagSpace},
    outgoing::{Outgoing, SEGMENT, Way},
    payload::Reader,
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

    // This blocks, since a later send could overtake one that awaited its stream.
    data.synchronize().map_err(Error::transfer(member.rank))?;
    let data = &data.settled();

    let is_inline = data.len() <= INLINE_LIMIT && member.reserve_window(to, data.len());
    let way = match data.location() {
        _ if is_inline => Way::Inline,
        // A message is not split, and the caller's thread would take long to copy this one.
        Location::Host if data.len() > SEGMENT => Way::InPlace,
        Location::Host => Way::exposed(member, &[to], data),
        _ => Way::Outbox,
    };
    let outgoing = Outgoing::new(member, data, way).await?;

    let ack = match member.expect_ack(to) {
        Ok(ack) => ack,
        Err(gone) => {
            // That the peer is gone says more than a failure of this.
            let _ = outgoing.close(member, false).await;
            return Err(gone);
        }
    };
    let send_id = ack.send_id;
    let envelope = outgoing.envelope(send_id, 0);
    ctx.moved.add_sent(data.len(), is_inline);
    member.post(to, Body::Tagged { tag, envelope });

    let acked = member.await_ack(ack, ctx).await;
    if acked.is_err() && !is_inline {
        member.post(to, Body::CancelSend { tag, send_id });
    }

    let closed = outgoing.close(member, acked.is_ok()).await;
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
    if !into.is_writable() {
        return Err(member.invalid("the buffer to receive into is read-only"));
    }

    let pending = PendingWork::on([into]);
    let pending = pending.map_err(Error::transfer(member.rank))?;
    let into = &into.settled();

    let Arrival { from, envelope } = member.receive(TagSpace::User, tag, source, ctx).await?;
    let Envelope {
        send_id, payload, ..
    } = envelope;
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
        match ctx.wait_for_streams(pending).await {
            Ok(()) => reader.copy(&payload, into).await,
            Err(error) => Err(error),
        }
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
