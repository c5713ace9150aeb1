//! Receives that wait for parcels, and parcels that wait for receives.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::{Member, State};
use crate::{
    Error, Source,
    limit::{Limit, Stop},
    matching::Matcher,
    wire::Parcel,
};

pub(crate) struct Arrival {
    pub from: usize,
    pub parcel: Parcel,
}

struct Waiter {
    ticket: u64,
    stop: Arc<Stop>,
    matched: oneshot::Sender<Result<Arrival, Error>>,
}

#[derive(Default)]
pub(super) struct Inbox(Matcher<Arrival, Waiter>);

impl Inbox {
    pub fn arrive(&mut self, tag: u64, mut arrival: Arrival) {
        while let Some((matched, waiter)) = self.0.arrive(tag, arrival.from, arrival) {
            // A cancelled receive takes nothing, even if it has not got round to withdrawing.
            let Err(error) = waiter.stop.check() else {
                return drop(waiter.matched.send(Ok(matched)));
            };
            let _ = waiter.matched.send(Err(error));
            arrival = matched;
        }
    }

    pub fn withdraw(&mut self, tag: u64, sender: usize, ticket: u64) {
        self.0.take_message(tag, |from, arrival| {
            from == sender && arrival.parcel.ticket == ticket
        });
    }

    pub fn fail(&mut self, is_hopeless: impl Fn(&Source) -> bool, error: &Error) {
        for waiter in self.0.take_receives(is_hopeless) {
            let _ = waiter.matched.send(Err(error.clone()));
        }
    }
}

/// Each collective has tags of its own, apart from those of sends.
#[derive(Clone, Copy)]
pub(crate) enum Lane {
    Tagged,
    Round(u64),
}

impl State {
    fn inbox(&mut self, lane: Lane) -> &mut Matcher<Arrival, Waiter> {
        match lane {
            Lane::Tagged => &mut self.tagged.0,
            Lane::Round(round) => &mut self.rounds.inbox(round).0,
        }
    }
}

impl Member {
    /// Waits for a parcel. The receive takes its place in line when this is first polled.
    pub async fn arrival(
        &self,
        lane: Lane,
        tag: u64,
        source: Source,
        limit: &Limit,
    ) -> Result<Arrival, Error> {
        let (ticket, mut matched) = {
            let mut state = self.state.lock();
            if let Some(arrival) = state
                .inbox(lane)
                .take_message(tag, |from, _| source.includes(from))
            {
                return Ok(arrival);
            }
            self.exhausted(&state.peers, &source).map_or(Ok(()), Err)?;
            let (ticket, (sender, matched)) = (state.ticket(), oneshot::channel());
            state.inbox(lane).post(
                tag,
                source.clone(),
                Waiter {
                    ticket,
                    stop: limit.stop.clone(),
                    matched: sender,
                },
            );
            (ticket, matched)
        };
        let others = || {
            (0..self.size())
                .filter(|rank| *rank != self.rank || self.size() == 1)
                .collect()
        };
        match limit
            .wait(&mut matched, || {
                source.ranks().map_or_else(others, <[usize]>::to_vec)
            })
            .await
        {
            Ok(result) => result.expect("a receive is settled before it is dropped"),
            Err(error) => {
                self.state
                    .lock()
                    .inbox(lane)
                    .take_receive(tag, |waiter| waiter.ticket == ticket);
                // A parcel that matched at the last moment must not be lost.
                matched.try_recv().unwrap_or(Err(error))
            }
        }
    }
}
