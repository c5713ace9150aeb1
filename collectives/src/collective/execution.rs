//! The sends and receives of one collective on one rank.
//!
//! Whatever fails here fails the round on every rank at once, which ends all of the round's other
//! waits. So parts that run concurrently can always be joined, and none is ever dropped while it
//! has memory exposed or a read in flight.

use actix_rdma::Region;
use futures_util::future::join_all;

use crate::{
    Dtype, Error,
    context::OpContext,
    member::{Arrival, Member, TagSpace},
    payload::{Outgoing, Reader},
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
}

impl Execution<'_> {
    /// Passes `result` on. If it is an error, the round first fails on every rank.
    fn propagate<T>(&self, result: Result<T, Error>) -> Result<T, Error> {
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

        let is_inline = data.len() <= INLINE_LIMIT;
        let outgoing = self.propagate(Outgoing::new(self.member, data, is_inline).await)?;

        // Inline parts need no window or acknowledgement. A rank gets ahead of the others only by
        // rounds that fail, and the parts of those are dropped.
        if is_inline {
            for &rank in to {
                self.post(rank, step, outgoing.envelope(NO_ACK));
            }
            return Ok(());
        }

        let sends = to
            .iter()
            .map(|&rank| self.send_exposed(rank, step, &outgoing));
        let sent: Result<(), Error> = join_all(sends).await.into_iter().collect();

        let closed = self.propagate(outgoing.close(self.member).await);
        sent.and(closed)
    }

    /// Ends once `to` has read the data.
    async fn send_exposed(&self, to: usize, step: u32, outgoing: &Outgoing) -> Result<(), Error> {
        let ack = self.propagate(self.member.expect_ack(to))?;
        self.post(to, step, outgoing.envelope(ack.send_id));

        self.propagate(self.member.await_ack(ack, self.ctx).await)
    }

    fn post(&self, to: usize, step: u32, envelope: Envelope) {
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
        let arrival = self.propagate(self.await_message(from, step).await)?;
        let Envelope { send_id, payload } = arrival.envelope;

        if payload.len() != into.len() {
            let error = self.wrong_length(from, payload.len(), into.len(), kernel);
            return self.propagate(Err(error));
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
            return self.await_failure(from).await;
        }
        self.propagate(result)?;

        if let Payload::Exposed(_) = payload {
            self.member.post(from, Body::success(send_id));
        }
        Ok(())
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
