//! The collectives that this rank, or a peer, has begun and this rank has not finished.

use std::{collections::BTreeMap, sync::Arc};

use tokio::sync::oneshot;

use super::{Arrival, Inbox, Member};
use crate::{
    Error,
    limit::Stop,
    wire::{Body, Signature},
};

#[derive(Default)]
struct Round {
    /// The first that was seen, and whose it is.
    signature: Option<(usize, Signature)>,
    inbox: Inbox,
    stop: Arc<Stop>,
    failure_is_told: bool,
    turn: Option<oneshot::Sender<()>>,
}

impl Round {
    fn compare(&mut self, rank: usize, signature: &Signature) {
        let (first_rank, first) = &*self
            .signature
            .get_or_insert_with(|| (rank, signature.clone()));
        if first != signature {
            let reason = format!("rank {first_rank} called {first}, but rank {rank} {signature}");
            self.stop.pull(Error::Mismatch {
                ranks: [*first_rank, rank],
                reason,
            });
        }
    }
}

#[derive(Default)]
pub(super) struct Rounds {
    next: u64,
    open: BTreeMap<u64, Round>,
    doomed: Option<(u64, Error)>,
}

impl Rounds {
    pub fn next(&self) -> u64 {
        self.next
    }

    pub fn first_unfinished(&self) -> u64 {
        self.open
            .keys()
            .next()
            .map_or(self.next, |first| self.next.min(*first))
    }

    /// `None` once this rank has finished it.
    fn unfinished(&mut self, number: u64) -> Option<&mut Round> {
        if number < self.next {
            self.open.get_mut(&number)
        } else {
            Some(self.open.entry(number).or_default())
        }
    }

    pub fn inbox(&mut self, number: u64) -> &mut Inbox {
        &mut self
            .unfinished(number)
            .expect("a collective receives only while it runs")
            .inbox
    }

    pub fn inboxes(&mut self) -> impl Iterator<Item = &mut Inbox> {
        self.open.values_mut().map(|round| &mut round.inbox)
    }

    pub fn arrive(&mut self, number: u64, signature: &Signature, step: u32, arrival: Arrival) {
        let Some(round) = self.unfinished(number) else {
            return;
        };
        round.compare(arrival.from, signature);
        if round.stop.check().is_ok() {
            round.inbox.arrive(step.into(), arrival);
        } else {
            self.drop_parts(number);
        }
    }

    pub fn fail(&mut self, number: u64, error: Error) {
        if let Some(round) = self.unfinished(number) {
            round.stop.pull(error);
            self.drop_parts(number);
        }
    }

    /// A round that fails before this rank begins it never reads its parts, and no window bounds them.
    fn drop_parts(&mut self, number: u64) {
        if let Some(round) = self.open.get_mut(&number).filter(|_| number >= self.next) {
            round.inbox = Inbox::default();
        }
    }

    pub fn doom(&mut self, number: u64, error: &Error) {
        self.open
            .range(number..)
            .for_each(|(_, round)| round.stop.pull(error.clone()));
        self.open
            .range_mut(number.max(self.next)..)
            .for_each(|(_, round)| round.inbox = Inbox::default());
        if self
            .doomed
            .as_ref()
            .is_none_or(|(first, _)| number < *first)
        {
            self.doomed = Some((number, error.clone()));
        }
    }
}

/// A collective's place in the group's order.
pub(crate) struct Begun {
    pub round: u64,
    pub stop: Arc<Stop>,
    /// Ends when the collectives before it have, if any has not.
    pub turn: Option<oneshot::Receiver<()>>,
}

impl Member {
    /// A bad call takes its round too, so that the ranks stay in step and its failure reaches them.
    pub fn begin_round(&self, signature: Result<&Signature, &Error>) -> Begun {
        let rounds = &mut self.state.lock().rounds;
        let (number, is_first) = (rounds.next, rounds.first_unfinished() == rounds.next);
        rounds.next += 1;
        let round = rounds.open.entry(number).or_default();
        match signature {
            Ok(signature) => round.compare(self.rank, signature),
            Err(error) => round.stop.pull(error.clone()),
        }
        if let Some((_, error)) = rounds.doomed.as_ref().filter(|(first, _)| *first <= number) {
            round.stop.pull(error.clone());
        }
        let (sender, turn) = (!is_first).then(oneshot::channel).unzip();
        round.turn = sender;
        Begun {
            round: number,
            stop: round.stop.clone(),
            turn,
        }
    }

    /// Fails a collective on every rank. A failure that a peer told is told again, so that no rank hears of this
    /// one's exit before it hears of the cause.
    pub fn fail_round(&self, number: u64, error: &Error) {
        let mut state = self.state.lock();
        let Some(round) = state.rounds.unfinished(number) else {
            return;
        };
        round.stop.pull(error.clone());
        if !std::mem::replace(&mut round.failure_is_told, true) {
            self.tell_others(|| Body::Fail {
                round: number,
                error: round.stop.check().expect_err("it was pulled"),
            });
        }
    }

    pub fn end_round(&self, number: u64) {
        let rounds = &mut self.state.lock().rounds;
        rounds.open.remove(&number);
        rounds
            .open
            .values_mut()
            .next()
            .and_then(|round| round.turn.take())
            .map(|turn| turn.send(()));
    }
}
