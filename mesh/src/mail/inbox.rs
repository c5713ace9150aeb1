//! One actor's queue.

use std::{
    collections::VecDeque,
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

use super::{Interface, Origin, Reports};
use crate::{
    ActorId, Cause, Fault,
    codec::Form,
    error::Failure,
    limits::{BACKLOG, LOCAL_BACKLOG, LOCAL_WINDOW, MAX_RUNNING, MAX_RUNNING_BYTES, WINDOW},
    link::{Body, Link, Mode, Pending},
    names::is_same_name,
};

/// Every mailbox takes these. The first is answered at once, with the actor's type. The others only ever fail, with the
/// cause of its end.
pub(crate) const LOOKUP: &str = "$lookup";
pub(crate) const WATCH: &str = "$watch";
pub(crate) const STOP: &str = "$stop";

const STOP_ROUTE: usize = usize::MAX;

pub(crate) struct Mail {
    /// An index into the mailbox's message names.
    pub route: usize,
    pub body: Body,
    pub origin: Origin,
    /// The credit that it holds on its link.
    pub cost: usize,
    pub span: Option<Box<Span>>,
}

pub(crate) enum Next {
    Mail(Mail),
    /// Somebody asked the actor to stop.
    Stop,
    /// The mailbox has ended, or its proc is stopping and all work is done.
    Done,
}

#[derive(Default)]
struct State {
    queue: VecDeque<Mail>,
    consumer: Option<Waker>,
    watchers: Vec<Origin>,
    last_ticket: u64,
    running: usize,
    running_bytes: usize,
    draining: bool,
    ended: Option<Cause>,
}

type OnEnd = Box<dyn Fn(&Cause) + Send + Sync>;

pub(crate) struct Inbox {
    pub id: ActorId,
    interface: Interface,
    reports: Arc<Reports>,
    on_end: OnEnd,
    state: Mutex<State>,
    pub closed: CancellationToken,
}

fn wake(mut state: MutexGuard<'_, State>) {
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
            last_ticket: INBOXES.fetch_add(1, Relaxed) << 40,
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

    fn route(&self, message: &str) -> Option<usize> {
        let names = &self.interface.messages;
        let position = |is: &dyn Fn(&str) -> bool| names.iter().position(|name| is(name));
        position(&|name| name == message)
            .or_else(|| (message == STOP).then_some(STOP_ROUTE))
            .or_else(|| position(&|name| is_same_name(name, message)))
    }

    pub(super) fn own_name_for(&self, message: &str) -> Option<&'static str> {
        self.interface
            .messages
            .iter()
            .copied()
            .find(|name| *name == message)
    }

    /// Takes messages of one kind from a link.
    pub(super) fn push(&self, message: &str, all: impl IntoIterator<Item = Mail>) {
        let mut state = self.state.lock();
        if let (None, Some(route)) = (&state.ended, self.route(message)) {
            state
                .queue
                .extend(all.into_iter().map(|mail| Mail { route, ..mail }));
            return wake(state);
        }
        drop(state);
        all.into_iter()
            .for_each(|mail| self.enqueue(self.state.lock(), message, mail));
    }

    /// Takes a message from this proc. `None` means that the send has ended well.
    pub fn push_local(
        &self,
        message: &str,
        body: Body,
        mode: Mode,
    ) -> Result<Option<Pending>, Failure> {
        let span = Some(Span::current())
            .filter(|span| !span.is_none())
            .map(Box::new);
        let mut state = self.state.lock();
        if let Some(cause) = &state.ended {
            return Err(Failure::undelivered(Fault::Ended(cause.clone())));
        }
        state.last_ticket += 1;
        // Only a serialized message has a known size. Those before it are taken to be like it.
        let cost = if let Body::Wire(payload) = &body {
            payload.len()
        } else {
            0
        };
        let is_beyond =
            |count, bytes| state.queue.len() >= count || state.queue.len() * cost >= bytes;
        let (origin, pending) = match mode {
            Mode::Try if is_beyond(LOCAL_BACKLOG, BACKLOG) => {
                return Err(Failure::undelivered(Fault::Full));
            }
            Mode::Try => (Origin::LocalOneWay, None),
            Mode::Post if !is_beyond(LOCAL_WINDOW, WINDOW) => (Origin::LocalOneWay, None),
            _ => {
                let (ticket, (outcome, receiver)) = (state.last_ticket, oneshot::channel());
                let origin = match mode {
                    Mode::Call => Origin::LocalCall { ticket, outcome },
                    _ => Origin::LocalPost { ticket, outcome },
                };
                (
                    origin,
                    Some(Pending {
                        ticket,
                        outcome: receiver,
                    }),
                )
            }
        };
        self.enqueue(
            state,
            message,
            Mail {
                route: 0,
                body,
                origin,
                cost,
                span,
            },
        );
        Ok(pending)
    }

    fn enqueue(&self, mut state: MutexGuard<'_, State>, message: &str, mail: Mail) {
        let answer = match (&state.ended, self.route(message)) {
            (None, Some(route)) => {
                state.queue.push_back(Mail { route, ..mail });
                return wake(state);
            }
            (None, None) if message == WATCH => {
                mail.origin.return_credit(self.id.name(), mail.cost);
                state.watchers.retain(
                    |watcher| !matches!(watcher, Origin::Remote { link, .. } if link.has_ended()),
                );
                return state.watchers.push(mail.origin);
            }
            (None, None) if message == LOOKUP => Form::Compact
                .encode(&self.interface.actor)
                .map_err(Failure::undelivered),
            (None, None) => Err(self.interface.no_handler()),
            (Some(cause), _) => Err(Failure::undelivered(Fault::Ended(cause.clone()))),
        };
        drop(state);

        mail.origin.return_credit(self.id.name(), mail.cost);
        match answer {
            Ok(payload) => mail.origin.succeed(Body::Wire(payload)),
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
        mail.map(|mail| mail.origin.return_credit(self.id.name(), mail.cost))
            .is_some()
    }

    /// The consumer must repay the mail's cost.
    pub fn poll_next(&self, cx: &Context<'_>) -> Poll<Next> {
        let mut state = self.state.lock();
        let has_room = state.running < MAX_RUNNING && state.running_bytes < MAX_RUNNING_BYTES;
        match state.queue.pop_front_if(|_| has_room) {
            Some(Mail {
                route: STOP_ROUTE,
                origin,
                cost,
                ..
            }) => {
                origin.return_credit(self.id.name(), cost);
                state.watchers.push(origin);
                Poll::Ready(Next::Stop)
            }
            Some(mut mail) => {
                drop(state);
                mail.origin.release();
                Poll::Ready(Next::Mail(mail))
            }
            None if state.ended.is_some() || (state.draining && state.running == 0) => {
                Poll::Ready(Next::Done)
            }
            None => {
                state.consumer = Some(cx.waker().clone());
                Poll::Pending
            }
        }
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

    pub fn handler_began(&self, cost: usize) {
        let mut state = self.state.lock();
        state.running += 1;
        state.running_bytes += cost;
    }

    pub fn handler_ended(&self, cost: usize) {
        let mut state = self.state.lock();
        state.running -= 1;
        state.running_bytes -= cost;
        if state.running == 0 || !state.queue.is_empty() {
            wake(state);
        }
    }

    pub fn fail(&self, origin: Origin, route: usize, failure: Failure) {
        origin.fail(
            &self.id,
            self.interface.messages.get(route).unwrap_or(&STOP),
            failure,
            &self.reports,
        );
    }

    /// Asks the consumer to finish what is queued and running, and then to end the mailbox.
    pub fn drain(&self) {
        let mut state = self.state.lock();
        state.draining = true;
        wake(state);
    }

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
        let (queue, watchers) = (
            std::mem::take(&mut state.queue),
            std::mem::take(&mut state.watchers),
        );
        // The name is free before anyone can hear of the end.
        (self.on_end)(&cause);
        wake(state);
        let failure = Failure::undelivered(Fault::Ended(cause));
        for mail in queue {
            mail.origin.return_credit(self.id.name(), mail.cost);
            self.fail(mail.origin, mail.route, failure.clone());
        }
        watchers
            .into_iter()
            .for_each(|watcher| watcher.fail(&self.id, WATCH, failure.clone(), &self.reports));
        self.closed.cancel();
    }
}
