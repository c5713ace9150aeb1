//! The sends and receives of one collective on one rank.
//!
//! Whatever fails here fails the round on every rank at once, which ends all of the round's other
//! waits. So parts that run concurrently can always be joined, and none is ever dropped while it
//! has memory exposed or a read in flight.

use std::collections::VecDeque;

use actix_rdma::Region;
use futures_util::future::join_all;
use parking_lot::Mutex;

use crate::{
    Dtype, Error,
    context::OpContext,
    member::{Arrival, Member, PendingAck, TagSpace},
    outgoing::{Outgoing, SEGMENT, SEGMENTS_IN_FLIGHT, Way},
    payload::Reader,
    pool::Class,
    reduce::Kernel,
    wire::{Body, Envelope, INLINE_LIMIT, Payload, SendId, Signature},
};

/// A step that nobody sends.
const UNSENT_STEP: u32 = u32::MAX;
/// The id on an envelope that is not acknowledged.
const NO_ACK: SendId = 0;

/// A collective that is running on this rank.
pub(super) struct Execution<'a> {
    pub member: &'a Member,
    pub round: u64,
    pub signature: Signature,
    pub ctx: &'a OpContext,
    /// What it has taken from its member's pool.
    pub temporaries: Mutex<Vec<(Class, Region)>>,
}

/// Exposed data that has been posted to its receivers.
struct Posted {
    outgoing: Outgoing,
    acks: Vec<Result<PendingAck, Error>>,
}

impl Execution<'_> {
    /// Passes `result` on. If it is an error, the round first fails on every rank.
    pub fn propagate<T>(&self, result: Result<T, Error>) -> Result<T, Error> {
        if let Err(error) = &result {
            self.member.fail_round(self.round, error);
        }
        result
    }

    /// The same for the result of work on this rank's own memory.
    pub fn propagate_local<T>(&self, result: Result<T, actix_rdma::Error>) -> Result<T, Error> {
        self.propagate(result.map_err(Error::transfer(self.member.rank)))
    }

    /// The bytes in one element of the caller's arrays.
    pub fn element_width(&self) -> usize {
        self.signature.dtype.map_or(1, Dtype::size)
    }

    /// Sends `data` to each of the ranks `to`. Data that goes inline is copied at the first poll.
    pub async fn send(&self, to: &[usize], step: u32, data: &Region) -> Result<(), Error> {
        if to.is_empty() {
            return Ok(());
        }

        if data.len() > INLINE_LIMIT {
            return Box::pin(self.send_exposed(to, step, data)).await;
        }

        // Inline parts need no window or acknowledgement. A rank gets ahead of the others only by
        // rounds that fail, and the parts of those are dropped.
        let outgoing = self.propagate(Outgoing::new(self.member, data, Way::Inline).await)?;
        for &rank in to {
            self.post(rank, step, outgoing.envelope(NO_ACK, 0));
        }
        Ok(())
    }

    /// Ends once all of `to` have read the data. What goes by outboxes is split into segments.
    async fn send_exposed(&self, to: &[usize], step: u32, data: &Region) -> Result<(), Error> {
        let way = Way::exposed(self.member, to, data);
        let segment_len = match way {
            Way::Outbox => SEGMENT,
            _ => data.len(),
        };

        let mut in_flight = VecDeque::new();
        let post_all = async {
            for start in (0..data.len()).step_by(segment_len) {
                if in_flight.len() == SEGMENTS_IN_FLIGHT {
                    let oldest = in_flight.pop_front().expect("some are in flight");
                    self.await_readers(oldest).await?;
                }

                let end = data.len().min(start + segment_len);
                let segment = self.propagate_local(data.slice(start..end))?;
                let outgoing = self.propagate(Outgoing::new(self.member, &segment, way).await)?;
                in_flight.push_back(self.post_exposed(to, step, outgoing, data.len() - end));
            }
            Ok(())
        };
        let mut sent = post_all.await;

        for posted in in_flight {
            sent = sent.and(self.await_readers(posted).await);
        }
        sent
    }

    fn post_exposed(&self, to: &[usize], step: u32, outgoing: Outgoing, rest: usize) -> Posted {
        let post = |&rank: &usize| {
            let ack = self.propagate(self.member.expect_ack(rank))?;
            self.post(rank, step, outgoing.envelope(ack.send_id, rest));
            Ok(ack)
        };

        let acks = to.iter().map(post).collect();
        Posted { outgoing, acks }
    }

    async fn await_readers(&self, posted: Posted) -> Result<(), Error> {
        let await_ack = async |ack: Result<PendingAck, Error>| {
            self.propagate(self.member.await_ack(ack?, self.ctx).await)
        };
        let acks = join_all(posted.acks.into_iter().map(await_ack)).await;
        let read: Result<(), Error> = acks.into_iter().collect();

        let closed = posted.outgoing.close(self.member, read.is_ok()).await;
        read.and(self.propagate(closed))
    }

    fn post(&self, to: usize, step: u32, envelope: Envelope) {
        let is_inline = matches!(envelope.payload, Payload::Inline(_));
        self.ctx.moved.add_sent(envelope.payload.len(), is_inline);

        let part = Body::Part {
            round: self.round,
            signature: self.signature.clone(),
            step,
            envelope,
        };
        self.member.post(to, part);
    }

    /// Receives what `from` sends in this step. It replaces `into`, or with a kernel is combined
    /// with it.
    pub async fn receive(
        &self,
        from: usize,
        step: u32,
        into: &Region,
        kernel: Option<Kernel>,
    ) -> Result<(), Error> {
        let mut rest = self.receive_segment(from, step, into, kernel).await?;

        while rest > 0 {
            let unfilled = self.propagate_local(into.slice(into.len() - rest..))?;
            rest = Box::pin(self.receive_segment(from, step, &unfilled, kernel)).await?;
        }
        Ok(())
    }

    /// Receives the next envelope into the start of `into`, and gives the bytes still to come.
    async fn receive_segment(
        &self,
        from: usize,
        step: u32,
        into: &Region,
        kernel: Option<Kernel>,
    ) -> Result<usize, Error> {
        let arrival = self.propagate(self.await_message(from, step).await)?;
        let Envelope {
            send_id,
            payload,
            rest,
        } = arrival.envelope;

        let sent = payload.len().saturating_add(rest);
        if sent != into.len() {
            return self.propagate(Err(self.wrong_length(from, sent, into.len(), kernel)));
        }

        let reader = Reader {
            member: self.member,
            from,
            ctx: self.ctx,
        };
        let result = match kernel {
            Some(kernel) => reader.combine(&payload, into, kernel).await,
            None => reader.copy(&payload, into).await,
        };

        // The peer's memory went because of a failure that it has announced, and that says more.
        if let Err(Error::Cancelled { .. } | Error::Gone { .. }) = result {
            self.await_failure(from).await?;
        }
        self.propagate(result)?;

        if let Payload::Exposed(_) = payload {
            self.member.post(from, Body::success(send_id));
        }
        Ok(rest)
    }

    async fn await_message(&self, from: usize, step: u32) -> Result<Arrival, Error> {
        let space = TagSpace::Round(self.round);
        self.member
            .receive(space, step.into(), from.into(), self.ctx)
            .await
    }

    /// Waits for a failure that is on its way, or for the end of `peer`. It never succeeds.
    pub async fn await_failure(&self, peer: usize) -> Result<(), Error> {
        // Those are just what end a receive that nothing matches.
        let error = match self.await_message(peer, UNSENT_STEP).await {
            Err(error) => error,
            Ok(_) => Error::Cancelled { rank: peer },
        };
        self.propagate(Err(error))
    }

    /// The error for a part whose length is not what its receiver expects.
    fn wrong_length(
        &self,
        from: usize,
        sent_bytes: usize,
        expected_bytes: usize,
        kernel: Option<Kernel>,
    ) -> Error {
        let width = match kernel {
            Some(kernel) => kernel.width,
            None => self.element_width(),
        };
        let sent = sent_bytes / width;
        let expected = expected_bytes / width;
        let to = self.member.rank;

        Error::Mismatch {
            ranks: [from, to],
            reason: format!(
                "in {}, rank {from} sends {sent} elements where rank {to} expects {expected}",
                self.signature
            ),
        }
    }
}
