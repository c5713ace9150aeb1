//! Send and receive between two ranks.

use actix_rdma::{Location, Region};

use crate::{
    Error, Source,
    limit::Limit,
    member::{Arrival, Lane, Member},
    payload::{Intake, Offer},
    wire::{Body, INLINE_LIMIT, Parcel, Payload},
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
    limit: &Limit,
) -> Result<(), Error> {
    member.check_rank(to)?;
    member.check_memory(data)?;
    // Exposing pinned memory waits for its stream, and a later send could overtake this one meanwhile.
    let copy = (data.location() == Location::Pinned).then(|| data.to_vec().map(Region::from));
    let copy = copy.transpose().map_err(Error::transfer(member.rank))?;
    let data = copy.as_ref().unwrap_or(data);
    let inline = data.len() <= INLINE_LIMIT && member.reserve(to, data.len());
    let offer = Offer::new(member, data, inline).await?;
    let (ticket, receipt) = member.expect_receipt(to)?;
    member.post(
        to,
        Body::Tagged {
            tag,
            parcel: Parcel {
                ticket,
                payload: offer.payload.clone(),
            },
        },
    );
    let result = member.await_receipt(to, (ticket, receipt), limit).await;
    if result.is_err() && !inline {
        member.post(to, Body::Withdraw { tag, ticket });
    }
    result.and(offer.close(member).await)
}

pub(crate) async fn receive(
    member: &Member,
    source: Source,
    tag: u64,
    into: &Region,
    limit: &Limit,
) -> Result<Received, Error> {
    match source.ranks() {
        Some([]) => return Err(member.invalid("a receive needs at least one rank to receive from")),
        ranks => ranks
            .unwrap_or_default()
            .iter()
            .try_for_each(|rank| member.check_rank(*rank))?,
    }
    member.check_memory(into)?;
    if !into.is_writable() {
        return Err(member.invalid("the buffer to receive into is read-only"));
    }
    let Arrival {
        from,
        parcel: Parcel { ticket, payload },
    } = member.arrival(Lane::Tagged, tag, source, limit).await?;
    member.repay(from, &payload);
    let result = match (payload.len(), into.len()) {
        (sent, room) if sent > room => Err(Error::TooSmall {
            from,
            to: member.rank,
            sent,
            room,
        }),
        // The message is spent, so giving up now would lose it.
        _ => {
            Intake {
                member,
                from,
                limit: &limit.committed(),
            }
            .copy(&payload, into)
            .await
        }
    };
    if let Payload::Exposed(_) = payload {
        member.post(
            from,
            Body::Done {
                ticket,
                result: result.clone(),
            },
        );
    }
    result.map(|()| Received {
        rank: from,
        len: payload.len(),
    })
}
