//! The messages of one collective on one rank.
//!
//! Whatever fails here fails the round on every rank, which ends all of its other waits. So concurrent parts are
//! always joined and never dropped.

use actix_rdma::Region;
use futures_util::future::join_all;

use crate::{
    Error,
    limit::Limit,
    member::{Arrival, Lane, Member},
    payload::{Intake, Offer},
    reduce::Kernel,
    wire::{Body, INLINE_LIMIT, Parcel, Payload, Signature},
};

/// A step that nobody sends.
const NEVER: u32 = u32::MAX;

pub(crate) struct Run<'a> {
    pub member: &'a Member,
    pub round: u64,
    pub signature: Signature,
    pub limit: &'a Limit,
}

impl Run<'_> {
    pub fn spread<T>(&self, result: Result<T, Error>) -> Result<T, Error> {
        result.inspect_err(|error| self.member.fail_round(self.round, error))
    }

    pub fn local<T>(&self, result: Result<T, actix_rdma::Error>) -> Result<T, Error> {
        self.spread(result.map_err(Error::transfer(self.member.rank)))
    }

    fn post(&self, to: usize, step: u32, parcel: Parcel) {
        self.member.post(
            to,
            Body::Part {
                round: self.round,
                signature: self.signature.clone(),
                step,
                parcel,
            },
        );
    }

    /// Data that goes inline is copied at the first poll.
    pub async fn send(&self, to: &[usize], step: u32, data: &Region) -> Result<(), Error> {
        if to.is_empty() {
            return Ok(());
        }
        // Inline parts need no window or receipt: a rank gets ahead only by rounds that fail, whose parts are dropped.
        let offer = self.spread(Offer::new(self.member, data, data.len() <= INLINE_LIMIT).await)?;
        if let Payload::Inline(_) = offer.payload {
            to.iter().for_each(|&rank| {
                self.post(
                    rank,
                    step,
                    Parcel {
                        ticket: 0,
                        payload: offer.payload.clone(),
                    },
                )
            });
            return Ok(());
        }
        let lend = async |rank: usize| {
            let (ticket, receipt) = self.spread(self.member.expect_receipt(rank))?;
            self.post(
                rank,
                step,
                Parcel {
                    ticket,
                    payload: offer.payload.clone(),
                },
            );
            self.spread(
                self.member
                    .await_receipt(rank, (ticket, receipt), self.limit)
                    .await,
            )
        };
        let lent: Result<(), Error> = join_all(to.iter().copied().map(lend))
            .await
            .into_iter()
            .collect();
        lent.and(self.spread(offer.close(self.member).await))
    }

    /// Replaces `into`, or with a kernel combines with it.
    pub async fn receive(
        &self,
        from: usize,
        step: u32,
        into: &Region,
        kernel: Option<Kernel>,
    ) -> Result<(), Error> {
        let Parcel { ticket, payload } = self.spread(self.arrival(from, step).await)?.parcel;
        let intake = Intake {
            member: self.member,
            from,
            limit: self.limit,
        };
        let result = match kernel {
            _ if payload.len() != into.len() => {
                Err(self.wrong_length(from, payload.len(), into.len(), kernel))
            }
            Some(kernel) => intake.combine(&payload, into, kernel).await,
            None => intake.copy(&payload, into).await,
        };
        match (result, payload) {
            (Ok(()), Payload::Inline(_)) => Ok(()),
            (Ok(()), Payload::Exposed(_)) => {
                self.member.post(
                    from,
                    Body::Done {
                        ticket,
                        result: Ok(()),
                    },
                );
                Ok(())
            }
            // The peer's memory went because of a failure that it has announced, and that says more.
            (Err(Error::Cancelled { .. } | Error::Gone { .. }), _) => {
                self.await_failure(from).await
            }
            (Err(error), _) => self.spread(Err(error)),
        }
    }

    async fn arrival(&self, from: usize, step: u32) -> Result<Arrival, Error> {
        self.member
            .arrival(
                Lane::Round(self.round),
                step.into(),
                from.into(),
                self.limit,
            )
            .await
    }

    /// Waits for a failure that is on its way, or for the end of `peer`.
    pub async fn await_failure(&self, peer: usize) -> Result<(), Error> {
        self.spread(
            self.arrival(peer, NEVER)
                .await
                .and(Err(Error::Cancelled { rank: peer })),
        )
    }

    fn wrong_length(
        &self,
        from: usize,
        sent: usize,
        expected: usize,
        kernel: Option<Kernel>,
    ) -> Error {
        let width = kernel
            .map(|kernel| kernel.width)
            .or(self.signature.dtype.map(|dtype| dtype.size()))
            .unwrap_or(1);
        let (sent, expected, to) = (sent / width, expected / width, self.member.rank);
        let reason = format!(
            "in {}, rank {from} sends {sent} elements where rank {to} expects {expected}",
            self.signature
        );
        Error::Mismatch {
            ranks: [from, to],
            reason,
        }
    }
}
