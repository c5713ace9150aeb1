//! The order of a group's collectives, and how they fail. It has no I/O.
//!
//! Each rank numbers its collectives in the order of its calls. The calls with one number, on all
//! ranks, are a *round*. Since ranks run at their own pace, a round is in one of four states here:
//!
//! | State | Its number | In `open` |
//! |---|---|---|
//! | unknown | `next` or above | no |
//! | begun by a peer only, whose messages wait in it | `next` or above | yes |
//! | begun by this rank, and queued or running | below `next` | yes |
//! | finished by this rank, so that late news of it is dropped | below `next` | no |
//!
//! Invariants:
//!
//! - Of the rounds that this rank has begun, only the first open one runs. The others are queued.
//! - A round fails by way of its abort signal, so its first error is the one that stands.
//! - Every signature that is seen for a round is compared with the first, and any difference fails
//!   the round. A message is never received by a call that differs from its sender's.
//! - A round that fails before this rank begins it keeps no messages. They would never be read,
//!   and no window bounds them.

use std::{collections::BTreeMap, sync::Arc};

use tokio::sync::oneshot;

use super::inbox::{Arrival, Inbox};
use crate::{Error, context::AbortSignal, wire::Signature};

#[derive(Default)]
pub(super) struct Rounds {
    /// The number of the next collective that this rank calls.
    next: u64,
    open: BTreeMap<u64, Round>,
    /// Set once a rank is gone.
    cutoff: Option<Cutoff>,
}

/// No round from `first_round` on can succeed.
struct Cutoff {
    first_round: u64,
    error: Error,
}

#[derive(Default)]
struct Round {
    /// The first call of it that this rank has heard of, which may be its own.
    first_call: Option<FirstCall>,
    inbox: Inbox,
    signal: Arc<AbortSignal>,
    /// Whether this rank has told the others that it failed.
    is_failure_announced: bool,
    /// While it is queued, what lets it run.
    dequeue: Option<oneshot::Sender<()>>,
}

struct FirstCall {
    rank: usize,
    signature: Signature,
}

/// What a collective gets when this rank calls it.
pub(crate) struct BegunRound {
    pub number: u64,
    /// This may already be aborted.
    pub signal: Arc<AbortSignal>,
    /// Ready once all earlier rounds have ended. `None` if they already have.
    pub dequeued: Option<oneshot::Receiver<()>>,
}

impl Round {
    /// Fails the round if what `rank` called differs from the first call.
    fn check_signature(&mut self, rank: usize, signature: &Signature) {
        let Some(first) = &self.first_call else {
            let signature = signature.clone();
            self.first_call = Some(FirstCall { rank, signature });
            return;
        };

        if first.signature != *signature {
            self.signal.abort(Error::Mismatch {
                ranks: [first.rank, rank],
                reason: format!(
                    "rank {} called {}, but rank {rank} {signature}",
                    first.rank, first.signature
                ),
            });
        }
    }
}

/// What this rank's own collectives do.
impl Rounds {
    /// Begins the next round, with the signature of this rank's call or the error in its arguments.
    pub fn begin(&mut self, own_rank: usize, signature: Result<&Signature, &Error>) -> BegunRound {
        let number = self.next;
        let is_queued = self.first_unfinished() < number;
        self.next += 1;

        // A peer that is ahead has opened it already.
        let round = self.open.entry(number).or_default();

        match signature {
            Ok(signature) => round.check_signature(own_rank, signature),
            Err(error) => round.signal.abort(error.clone()),
        }
        if let Some(cutoff) = &self.cutoff
            && cutoff.first_round <= number
        {
            round.signal.abort(cutoff.error.clone());
        }

        let mut dequeued = None;
        if is_queued {
            let (sender, receiver) = oneshot::channel();
            round.dequeue = Some(sender);
            dequeued = Some(receiver);
        }

        BegunRound {
            number,
            signal: round.signal.clone(),
            dequeued,
        }
    }

    /// The inbox of a round that this rank is running.
    pub fn inbox(&mut self, number: u64) -> &mut Inbox {
        let round = self.unfinished(number);
        &mut round
            .expect("a collective receives only while it runs")
            .inbox
    }

    /// Fails a round that this rank has begun. The first call for a round gives the error that the
    /// caller must announce to the other ranks, which may be an earlier one than `error`.
    pub fn fail_and_announce(&mut self, number: u64, error: &Error) -> Option<Error> {
        let round = self.unfinished(number)?;
        round.signal.abort(error.clone());

        if round.is_failure_announced {
            return None;
        }
        round.is_failure_announced = true;
        round.signal.check().err()
    }

    /// Finishes a round, and lets the first that is left run, unless that one already does.
    pub fn end(&mut self, number: u64) {
        self.open.remove(&number);

        if let Some(first) = self.open.values_mut().next()
            && let Some(dequeue) = first.dequeue.take()
        {
            let _ = dequeue.send(());
        }
    }
}

/// What news from other ranks does.
impl Rounds {
    /// Takes in a peer's message for one step of a round.
    pub fn deliver(&mut self, number: u64, signature: &Signature, step: u32, arrival: Arrival) {
        let Some(round) = self.unfinished(number) else {
            return;
        };

        round.check_signature(arrival.from, signature);
        if round.signal.check().is_ok() {
            round.inbox.deliver(step.into(), arrival);
        } else {
            self.drop_early_messages(number);
        }
    }

    /// Fails one round.
    pub fn fail(&mut self, number: u64, error: Error) {
        if let Some(round) = self.unfinished(number) {
            round.signal.abort(error);
            self.drop_early_messages(number);
        }
    }

    /// Fails every round from `first_round` on, whether it is open now or is called later.
    pub fn fail_from(&mut self, first_round: u64, error: &Error) {
        for (&number, round) in self.open.range_mut(first_round..) {
            round.signal.abort(error.clone());
            if number >= self.next {
                round.inbox = Inbox::default();
            }
        }

        let is_earliest = match &self.cutoff {
            Some(cutoff) => first_round < cutoff.first_round,
            None => true,
        };
        if is_earliest {
            let error = error.clone();
            self.cutoff = Some(Cutoff { first_round, error });
        }
    }

    /// Empties the inbox of a failed round, unless this rank has begun it and may have receives
    /// waiting there.
    fn drop_early_messages(&mut self, number: u64) {
        if number >= self.next
            && let Some(round) = self.open.get_mut(&number)
        {
            round.inbox = Inbox::default();
        }
    }
}

impl Rounds {
    /// The first round that this rank has not begun.
    pub fn first_not_begun(&self) -> u64 {
        self.next
    }

    /// The first round that this rank has not finished, begun or not.
    pub fn first_unfinished(&self) -> u64 {
        match self.open.first_key_value() {
            Some((&first_open, _)) => first_open.min(self.next),
            None => self.next,
        }
    }

    /// The inboxes of all open rounds.
    pub fn inboxes(&mut self) -> impl Iterator<Item = &mut Inbox> {
        self.open.values_mut().map(|round| &mut round.inbox)
    }

    /// A round, which is opened if it was unknown. `None` once this rank has finished it.
    fn unfinished(&mut self, number: u64) -> Option<&mut Round> {
        if number < self.next {
            self.open.get_mut(&number)
        } else {
            Some(self.open.entry(number).or_default())
        }
    }
}
