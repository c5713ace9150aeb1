//! What a link has queued, what it awaits, and what it owes. There is no I/O, lock or clock here.
//!
//! A message waits in its actor's backlog until there is credit for it. It then becomes a frame of
//! the session, and from there on the peer may have it.
//!
//! Invariants:
//!
//! - Messages for one actor enter the session in the order of their sends.
//! - No failure goes unheard. A sender that waits has a [`Waiter`] until it gets its outcome, and a
//!   one-way message is in a backlog or in [`Unstarted`] until the peer has started it.
//! - A message counts as undelivered only if its frame was never offered to a socket.

use std::{mem, sync::Arc};

use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

use super::{
    credit::{Admission, Credit, SendWindows, cost},
    frame::{Control, Frame, MailHeader},
    message::{Body, Mode, Outcome, Outgoing, Pending},
    session::Session,
    unstarted::{Loss, Unstarted},
};
use crate::{ActorId, Cause, Fault, ProcId, SendError, error::Failure, limits::WINDOW};

/// So much credit for one actor is returned at once. Less waits for the next acks.
const URGENT_CREDIT: usize = WINDOW / 4;

/// A sender that waits for a reply, or for room.
struct Waiter {
    outcome: oneshot::Sender<Outcome>,
    /// The number of its frame, which is zero while the message is in the backlog.
    seq: u64,
}

/// A message in a backlog.
struct Held {
    ticket: u64,
    outgoing: Outgoing,
}

/// A send that the link has taken on.
pub(super) struct Accepted {
    /// `None` if its sender has nothing to wait for.
    pub pending: Option<Pending>,
    /// Whether it became a frame, rather than going into a backlog.
    pub is_queued: bool,
}

/// What came of an attempt to take a send back.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Withdrawal {
    /// It was still in the backlog, and so will never be handled.
    Removed,
    /// It had left. A frame has been queued that asks the peer to drop it.
    Cancelling,
    /// It had ended already.
    TooLate,
}

#[derive(Default)]
pub(super) struct State {
    pub session: Session,
    windows: SendWindows<Held>,
    /// By ticket. A call's ticket is also its number on the wire.
    waiters: FxHashMap<u64, Waiter>,
    last_ticket: u64,
    unstarted: Unstarted,
    /// Credit for the peer's messages, by actor, that has yet to be sent back.
    owed: FxHashMap<Box<str>, Credit>,
    /// Whether the peer held all that was sent when this proc said goodbye.
    left_flushed: bool,
}

impl State {
    /// Queues a message behind this proc's earlier ones to `actor`.
    #[inline]
    pub fn send(&mut self, actor: &Arc<str>, outgoing: Outgoing) -> Result<Accepted, Failure> {
        let cost = cost(&outgoing.payload);
        let admission = self.windows.admit(actor, cost);

        self.last_ticket += 1;
        let ticket = self.last_ticket;
        let pending = match (outgoing.mode, admission) {
            (Mode::Try, Admission::Full) => return Err(Failure::undelivered(Fault::Full)),
            (Mode::Try, _) | (Mode::Post, Admission::Now) => None,
            (Mode::Call | Mode::Post, _) => Some(self.add_waiter(ticket)),
        };

        let is_queued = admission == Admission::Now;
        if is_queued {
            self.queue_mail(actor, ticket, outgoing);
        } else {
            self.windows.hold(actor, cost, Held { ticket, outgoing });
        }
        Ok(Accepted { pending, is_queued })
    }

    fn add_waiter(&mut self, ticket: u64) -> Pending {
        let (sender, outcome) = oneshot::channel();
        let waiter = Waiter {
            outcome: sender,
            seq: 0,
        };

        self.waiters.insert(ticket, waiter);
        Pending { ticket, outcome }
    }

    /// The way to the sender that waits on `ticket`, if it still does.
    pub fn take_waiter(&mut self, ticket: u64) -> Option<oneshot::Sender<Outcome>> {
        self.waiters.remove(&ticket).map(|waiter| waiter.outcome)
    }

    /// Makes a frame of a message that has its credit.
    fn queue_mail(&mut self, actor: &Arc<str>, ticket: u64, outgoing: Outgoing) {
        let is_call = outgoing.mode == Mode::Call;
        let header = MailHeader {
            call: if is_call { ticket } else { 0 },
            actor,
            message: outgoing.message,
            trace: &outgoing.trace,
        };
        let seq = self.session.send(Frame::Mail(header, outgoing.payload));

        if !is_call {
            self.unstarted.add(actor, outgoing.message, seq);
        } else if let Some(waiter) = self.waiters.get_mut(&ticket) {
            waiter.seq = seq;
        }
    }

    /// Takes back the send that has `ticket`, as far as that is still possible.
    pub fn withdraw(&mut self, actor: &str, ticket: u64) -> Withdrawal {
        let Some(waiter) = self.waiters.remove(&ticket) else {
            return Withdrawal::TooLate;
        };

        if waiter.seq == 0 {
            return match self.windows.withdraw(actor, |held| held.ticket == ticket) {
                Some(_) => Withdrawal::Removed,
                None => Withdrawal::TooLate,
            };
        }

        let cancel = Control::Cancel {
            actor: actor.to_owned(),
            call: ticket,
        };
        self.session.send(Frame::Control(cancel));
        Withdrawal::Cancelling
    }

    /// Takes in credit that the peer has returned, and queues the held messages that it admits.
    pub fn receive_credit(&mut self, actor: &str, credit: Credit) {
        self.unstarted.retire(actor, credit.one_way);
        let Some((actor, admitted)) = self.windows.refill(actor, credit.bytes) else {
            return;
        };

        for Held { ticket, outgoing } in admitted {
            // Room is all that a post waits for.
            if outgoing.mode == Mode::Post
                && let Some(sender) = self.take_waiter(ticket)
            {
                let _ = sender.send(Ok(Body::empty()));
            }
            self.queue_mail(&actor, ticket, outgoing);
        }
    }

    /// Adds to what the peer is owed. True if that has become so much that it was queued.
    #[inline]
    pub fn owe_credit(&mut self, actor: &str, credit: Credit) -> bool {
        // `entry` alone would allocate the name every time.
        let owed = match self.owed.get_mut(actor) {
            Some(owed) => owed,
            None => self.owed.entry(actor.into()).or_default(),
        };
        *owed += credit;
        if owed.bytes < URGENT_CREDIT {
            return false;
        }

        let owed = mem::take(owed);
        self.queue_credit(actor, owed);
        true
    }

    /// Queues all credit that is owed.
    pub fn queue_owed_credit(&mut self) {
        for (actor, owed) in mem::take(&mut self.owed) {
            if owed.bytes > 0 {
                self.queue_credit(&actor, owed);
            }
        }
    }

    fn queue_credit(&mut self, actor: &str, credit: Credit) {
        self.session.send(Frame::Control(Control::Credit {
            actor: actor.to_owned(),
            bytes: credit.bytes as u64,
            one_way: credit.one_way,
        }));
    }

    /// Whether the peer holds all that was sent.
    pub fn is_flushed(&self) -> bool {
        self.session.is_fully_acked() && !self.windows.holds_any()
    }

    /// Notes that this proc is about to say goodbye.
    pub fn begin_leaving(&mut self) {
        self.left_flushed = self.session.is_fully_acked();
    }

    /// Once the link has ended: reports its lost one-way messages, and fails every sender that
    /// still waits.
    pub fn fail_all(&mut self, peer: ProcId, cause: &Cause, report: impl Fn(SendError, u64)) {
        let failure = |may_have_run| Failure::new(Fault::Ended(cause.clone()), may_have_run);

        for (loss, count) in self.lost_one_way(cause) {
            let actor = ActorId::new(peer, &loss.actor);
            let error = SendError::new(actor, loss.message, failure(loss.may_have_run));
            report(error, count);
        }

        let may_have_arrived = 1..=self.session.offered();
        for (_, waiter) in self.waiters.drain() {
            let may_have_run = may_have_arrived.contains(&waiter.seq);
            let _ = waiter.outcome.send(Err(failure(may_have_run)));
        }
    }

    /// Counts the one-way messages whose failure no sender waits to hear.
    fn lost_one_way(&self, cause: &Cause) -> FxHashMap<Loss, u64> {
        let mut lost = self.unstarted.count_as_lost(self.session.offered());

        for (actor, Held { outgoing, .. }) in self.windows.held() {
            if outgoing.mode == Mode::Try {
                let loss = Loss {
                    actor: actor.clone(),
                    message: outgoing.message,
                    may_have_run: false,
                };
                *lost.entry(loss).or_default() += 1;
            }
        }

        // A proc that leaves has flushed its mail, and simply won't be there to hear of it being
        // handled.
        if *cause == Cause::LocalStop && self.left_flushed {
            lost.retain(|loss, _| !loss.may_have_run);
        }
        lost
    }
}
