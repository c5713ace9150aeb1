//! One actor's queue.
//!
//! Invariants:
//!
//! - Mail leaves the queue in the order in which it came.
//! - However a message leaves, its credit goes back to its link. The consumer sees to that for
//!   what it takes, and the mailbox for what is withdrawn, refused or failed.
//! - Once the mailbox has ended, its queue is empty and all mail fails with the cause.
//!
//! Mail from other procs is bounded by their links' credit. Mail from this proc is bounded here, by
//! the length of the queue.

use std::{
    collections::VecDeque,
    mem,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
};

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::{
    interface::{DESCRIBE, Interface, LOOKUP, STOP_ROUTE, WATCH},
    origin::Origin,
    reports::Reports,
};
use crate::{
    ActorId, Cause, Fault,
    codec::Form,
    error::Failure,
    limits::{BACKLOG, LOCAL_BACKLOG, LOCAL_WINDOW, MAX_RUNNING, MAX_RUNNING_BYTES, WINDOW},
    link::{Body, Link, Mode, Outcome, Pending, Sent},
};

/// Each mailbox numbers its tickets in a range of its own, of this many bits.
const TICKET_BITS: u32 = 40;

/// A message in a mailbox.
pub(crate) struct Mail {
    /// An index into the mailbox's message names. The mailbox sets it.
    pub route: usize,
    pub body: Body,
    pub origin: Origin,
    /// The credit that it holds on its link.
    pub cost: usize,
    /// The span to handle it in.
    pub span: Option<Box<Span>>,
}

/// What a consumer is to do next.
pub(crate) enum Next {
    Mail(Mail),
    /// Somebody asked the actor to stop.
    Stop,
    /// The mailbox has ended, or its proc is stopping and all work is done.
    Done,
}

/// How much work an actor has.
pub(crate) struct Load {
    pub waiting: usize,
    /// Its async handlers that have begun and not ended.
    pub running: usize,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Mail>,
    consumer: Option<Waker>,
    /// Senders that wait to hear how the mailbox ends.
    watchers: Vec<Origin>,
    last_ticket: u64,
    /// The async handlers that have begun and not ended, and the cost of their messages.
    running: usize,
    running_bytes: usize,
    /// The proc is stopping, so the consumer is done once no work is left.
    is_draining: bool,
    ended: Option<Cause>,
}

impl State {
    /// Applies the limits on this proc's own mail to a message of `cost` bytes.
    #[inline]
    fn admit_local(
        &mut self,
        mode: Mode,
        cost: usize,
    ) -> Result<(Origin, Option<Pending>), Failure> {
        // The queued messages are taken to be of the same size.
        let queued = self.queue.len();
        let is_beyond = |count, bytes| queued >= count || queued * cost >= bytes;

        let must_wait = match mode {
            Mode::Try if is_beyond(LOCAL_BACKLOG, BACKLOG) => {
                return Err(Failure::undelivered(Fault::Full));
            }
            Mode::Try => false,
            Mode::Post => is_beyond(LOCAL_WINDOW, WINDOW),
            Mode::Call => true,
        };
        if !must_wait {
            return Ok((Origin::LocalOneWay, None));
        }

        self.last_ticket += 1;
        let ticket = self.last_ticket;
        let (outcome, receiver) = oneshot::channel();
        let origin = match mode {
            Mode::Call => Origin::LocalCall { ticket, outcome },
            Mode::Post | Mode::Try => Origin::LocalPost { ticket, outcome },
        };
        Ok((
            origin,
            Some(Pending {
                ticket,
                outcome: receiver,
            }),
        ))
    }
}

/// Called once, with the mailbox locked, when it ends.
type OnEnd = Box<dyn Fn(&ActorId, &Cause) + Send + Sync>;

pub(crate) struct Inbox {
    pub id: ActorId,
    pub(super) interface: Interface,
    reports: Arc<Reports>,
    on_end: OnEnd,
    state: Mutex<State>,
    /// Cancelled once it has ended, and has failed all that it held.
    pub closed: CancellationToken,
}

/// Releases the lock, and then wakes the consumer.
fn unlock_and_wake(mut state: MutexGuard<'_, State>) {
    let consumer = state.consumer.take();
    drop(state);

    if let Some(consumer) = consumer {
        consumer.wake();
    }
}

impl Inbox {
    pub(super) fn new(
        id: ActorId,
        interface: Interface,
        reports: Arc<Reports>,
        on_end: OnEnd,
    ) -> Self {
        // A request that outlives its actor must not match a ticket of the next one with that name.
        static INBOXES: AtomicU64 = AtomicU64::new(0);
        let state = State {
            last_ticket: INBOXES.fetch_add(1, Relaxed) << TICKET_BITS,
            ..State::default()
        };

        Self {
            id,
            interface,
            reports,
            on_end,
            state: Mutex::new(state),
            closed: CancellationToken::new(),
        }
    }

    /// Takes messages of one kind from a link.
    pub(super) fn push_remote(&self, message: &str, all: impl IntoIterator<Item = Mail>) {
        let mut state = self.state.lock();
        if state.ended.is_none()
            && let Some(route) = self.interface.route(message)
        {
            let routed = all.into_iter().map(|mail| Mail { route, ..mail });
            state.queue.extend(routed);
            unlock_and_wake(state);
            return;
        }
        drop(state);

        for mail in all {
            self.push(self.state.lock(), message, mail);
        }
    }

    /// Takes a message from this proc.
    pub fn push_local(&self, message: &str, body: Body, mode: Mode) -> Sent {
        let span = Span::current();
        let span = (!span.is_none()).then(|| Box::new(span));
        // Only a serialized message has a known size.
        let cost = match &body {
            Body::Wire(payload) => payload.len(),
            Body::Value(_) => 0,
        };

        let mut state = self.state.lock();
        if let Some(cause) = &state.ended {
            return Err(Failure::ended(cause.clone()));
        }
        let (origin, pending) = state.admit_local(mode, cost)?;

        let mail = Mail {
            route: 0,
            body,
            origin,
            cost,
            span,
        };
        self.push(state, message, mail);
        Ok(pending)
    }

    /// Queues a message, or deals with it here if it is not for the consumer.
    fn push(&self, mut state: MutexGuard<'_, State>, message: &str, mail: Mail) {
        if let Some(cause) = state.ended.clone() {
            drop(state);
            self.answer(message, mail, Err(Failure::ended(cause)));
        } else if let Some(route) = self.interface.route(message) {
            state.queue.push_back(Mail { route, ..mail });
            unlock_and_wake(state);
        } else if message == WATCH {
            mail.origin.return_credit(self.id.name(), mail.cost);
            state.watchers.retain(|watcher| !watcher.is_disconnected());
            state.watchers.push(mail.origin);
        } else if message == LOOKUP {
            drop(state);
            let actor_type = Form::Compact.encode(&self.interface.actor);
            let outcome = actor_type.map(Body::Wire).map_err(Failure::undelivered);
            self.answer(message, mail, outcome);
        } else if message == DESCRIBE {
            drop(state);
            let description = Form::Compact.encode(&self.interface.describe());
            let outcome = description.map(Body::Wire).map_err(Failure::undelivered);
            self.answer(message, mail, outcome);
        } else {
            drop(state);
            self.answer(message, mail, Err(self.interface.no_handler()));
        }
    }

    /// Ends a message that the consumer never sees.
    fn answer(&self, message: &str, mail: Mail, outcome: Outcome) {
        mail.origin.return_credit(self.id.name(), mail.cost);

        match outcome {
            Ok(body) => mail.origin.succeed(body),
            Err(failure) => mail.origin.fail(&self.id, message, failure, &self.reports),
        }
    }

    /// Takes back the send `id` of a link, or of this proc. True if it had not been started.
    pub fn withdraw(&self, from: Option<&Arc<Link>>, id: u64) -> bool {
        let mut state = self.state.lock();
        state.watchers.retain(|watcher| !watcher.is(from, id));
        let position = state.queue.iter().position(|mail| mail.origin.is(from, id));
        let mail = position.and_then(|position| state.queue.remove(position));
        drop(state);

        let Some(mail) = mail else {
            return false;
        };
        mail.origin.return_credit(self.id.name(), mail.cost);
        true
    }

    /// The consumer's next task. It must return the credit of the mail that it gets.
    pub fn poll_next(&self, cx: &Context<'_>) -> Poll<Next> {
        let mut state = self.state.lock();
        let has_room = state.running < MAX_RUNNING && state.running_bytes < MAX_RUNNING_BYTES;

        let Some(mut mail) = state.queue.pop_front_if(|_| has_room) else {
            let is_drained = state.is_draining && state.running == 0;
            if is_drained || state.ended.is_some() {
                return Poll::Ready(Next::Done);
            }
            state.consumer = Some(cx.waker().clone());
            return Poll::Pending;
        };

        if mail.route == STOP_ROUTE {
            mail.origin.return_credit(self.id.name(), mail.cost);
            state.watchers.push(mail.origin);
            return Poll::Ready(Next::Stop);
        }

        drop(state);
        mail.origin.release();
        Poll::Ready(Next::Mail(mail))
    }

    /// Ready once no async handler runs.
    pub fn poll_idle(&self, cx: &Context<'_>) -> Poll<()> {
        let mut state = self.state.lock();
        state.consumer = Some(cx.waker().clone());

        if state.running == 0 {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    /// Counts an async handler against the limits, until [`Self::handler_ended`].
    pub fn handler_began(&self, cost: usize) {
        let mut state = self.state.lock();
        state.running += 1;
        state.running_bytes += cost;
    }

    pub fn handler_ended(&self, cost: usize) {
        let mut state = self.state.lock();
        state.running -= 1;
        state.running_bytes -= cost;

        // The consumer may be waiting for all handlers to end, or for room to start another.
        if state.running == 0 || !state.queue.is_empty() {
            unlock_and_wake(state);
        }
    }

    /// Fails a message that the consumer has taken.
    pub fn fail(&self, origin: Origin, route: usize, failure: Failure) {
        let message = self.interface.name_of(route);
        origin.fail(&self.id, message, failure, &self.reports);
    }

    /// Asks the consumer to finish what is queued and running, and then to end the mailbox.
    pub fn drain(&self) {
        let mut state = self.state.lock();
        state.is_draining = true;
        unlock_and_wake(state);
    }

    /// The wire name of its actor's type.
    pub fn kind(&self) -> &str {
        &self.interface.actor.name
    }

    pub fn load(&self) -> Load {
        let state = self.state.lock();
        Load {
            waiting: state.queue.len(),
            running: state.running,
        }
    }

    /// Why it has ended, if it has.
    pub fn cause(&self) -> Option<Cause> {
        self.state.lock().ended.clone()
    }

    /// Fails all that is queued, and all that comes later.
    pub fn end(&self, cause: Cause) {
        let mut state = self.state.lock();
        if state.ended.is_some() {
            return;
        }
        state.ended = Some(cause.clone());
        let queue = mem::take(&mut state.queue);
        let watchers = mem::take(&mut state.watchers);

        // The name is free before anyone can hear of the end.
        (self.on_end)(&self.id, &cause);
        unlock_and_wake(state);

        let failure = Failure::ended(cause);
        for mail in queue {
            let message = self.interface.name_of(mail.route);
            self.answer(message, mail, Err(failure.clone()));
        }
        for watcher in watchers {
            watcher.fail(&self.id, WATCH, failure.clone(), &self.reports);
        }
        self.closed.cancel();
    }
}
