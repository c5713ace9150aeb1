//! Feeds a mailbox to an unmodified actix actor.
//!
//! The pump is a future in the actor's own context. It calls handlers directly, which keeps their
//! order, and lets it catch their panics and return credit as each starts.
//!
//! A context drops its futures when its actor ends. So the pump's destructor is what learns of the
//! end, however that came about, and it calls `on_end` exactly once. If a `Supervisor` is only
//! restarting the actor, the destructor attaches a new pump in its place.

use std::{
    mem,
    pin::Pin,
    sync::Arc,
    task::{self, Poll, ready},
    thread,
    time::{Duration, Instant},
};

use actix::{Actor, ActorContext, ActorFuture, AsyncContext, Context, Message, Recipient};
use tokio::{
    task::JoinHandle,
    time::{Sleep, sleep},
};

use super::{binding::Binding, panic};
use crate::{
    Cause, Panic,
    limits::WINDOW,
    link::{Credit, Link},
    mail::{Inbox, Mail, Next, Origin},
    node::Node,
};

/// How long a pump runs before other actors on its thread get to.
const TIME_SLICE: Duration = Duration::from_micros(200);
/// The most credit that a pump gathers before it hands that to the link.
const MAX_CREDIT_BATCH: usize = WINDOW / 16;

/// Handles one type of message. It fails if the handler panicked.
pub(super) type Dispatch<A> = fn(&mut A, &mut Context<A>, Mail, &Arc<Inbox>) -> Result<(), Panic>;

pub(super) type OnEnd = Box<dyn FnOnce(Cause) + Send>;

/// How the actor came to the mesh, which decides what the proc's stop does to it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ownership {
    /// The proc started it or was given it, and so stops it too.
    Owned,
    /// The program started it. It is only let go.
    Exported,
}

pub(super) struct Pump<A: Actor<Context = Context<A>>> {
    node: Arc<Node>,
    inbox: Arc<Inbox>,
    /// It keeps the actor running, too.
    actor: Recipient<Attach<A>>,
    /// By route.
    handlers: Vec<Dispatch<A>>,
    ownership: Ownership,
    /// False while the pump is still on its way to the actor.
    is_attached: bool,
    time_slice: TimeSlice,
    /// The actor was asked to stop, and its async handlers have until this.
    stop_deadline: Option<Pin<Box<Sleep>>>,
    /// Set once the actor is meant to end, or has panicked.
    cause: Option<Cause>,
    on_end: Option<OnEnd>,
}

impl<A: Actor<Context = Context<A>>> Pump<A> {
    /// Sends a new pump to the actor.
    pub fn attach(
        node: &Arc<Node>,
        inbox: &Arc<Inbox>,
        actor: &Recipient<Attach<A>>,
        handlers: Vec<Dispatch<A>>,
        ownership: Ownership,
        on_end: OnEnd,
    ) {
        panic::install_hook();

        actor.do_send(Attach(Self {
            node: node.clone(),
            inbox: inbox.clone(),
            actor: actor.clone(),
            handlers,
            ownership,
            is_attached: false,
            time_slice: TimeSlice::default(),
            stop_deadline: None,
            cause: None,
            on_end: Some(on_end),
        }));
    }
}

impl<A: Actor<Context = Context<A>>> ActorFuture<A> for Pump<A> {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        actor: &mut A,
        ctx: &mut Context<A>,
        cx: &mut task::Context<'_>,
    ) -> Poll<()> {
        let this = self.get_mut();
        let _binding = Binding::to(&this.node);
        let mut credit = CreditBatch::new(this.inbox.id.name());

        // While the actor is stopping, or in `ctx.wait`, it takes no messages.
        while !ctx.waiting() {
            if this.cause.is_some() {
                // It was told to stop, and has refused. Its address ends all the same.
                return Poll::Ready(());
            }
            ready!(this.time_slice.poll_resume(cx));

            if let Some(deadline) = &mut this.stop_deadline {
                if this.inbox.poll_idle(cx).is_pending() {
                    ready!(deadline.as_mut().poll(cx));
                }
                this.cause = Some(Cause::Stopped);
                ctx.stop();
                break;
            }

            let Poll::Ready(next) = this.inbox.poll_next(cx) else {
                this.time_slice.note_idle();
                return Poll::Pending;
            };
            this.time_slice.note_busy();

            match next {
                Next::Mail(mail) => {
                    credit.add(&mail);

                    let dispatch = this.handlers[mail.route];
                    if let Err(panic) = dispatch(actor, ctx, mail, &this.inbox) {
                        this.cause = Some(Cause::Panicked(panic));
                        ctx.terminate();
                    }
                }
                Next::Stop => {
                    let limit = this.node.settings.stop_timeout;
                    this.stop_deadline = Some(Box::pin(sleep(limit)));
                }
                Next::Done => {
                    this.cause = Some(Cause::ShutDown);
                    if this.ownership == Ownership::Owned {
                        ctx.stop();
                    }
                }
            }

            this.time_slice.pause_if_used_up();
        }

        // Nothing else would wake the pump once the actor takes messages again.
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

impl<A: Actor<Context = Context<A>>> Drop for Pump<A> {
    fn drop(&mut self) {
        let Some(on_end) = self.on_end.take() else {
            return;
        };
        let unwinding = panic::in_progress().map(Cause::Panicked);
        let cause = unwinding.or(self.cause.take());

        // A context drops its mailbox before its futures, so a live address means that a Supervisor
        // is restarting the actor.
        let is_restarting = self.is_attached && self.actor.connected() && !thread::panicking();
        let was_told_to_end = !matches!(cause, None | Some(Cause::Panicked(_)));

        if is_restarting && !was_told_to_end {
            let handlers = mem::take(&mut self.handlers);
            Self::attach(
                &self.node,
                &self.inbox,
                &self.actor,
                handlers,
                self.ownership,
                on_end,
            );
        } else {
            on_end(cause.unwrap_or(Cause::Stopped));
        }
    }
}

/// The one message that gets a pump into an actor's context. `remote!` writes its handler.
pub struct Attach<A: Actor<Context = Context<A>>>(Pump<A>);

impl<A: Actor<Context = Context<A>>> Message for Attach<A> {
    type Result = ();
}

impl<A: Actor<Context = Context<A>>> Attach<A> {
    /// Starts the pump.
    pub fn run(mut self, ctx: &mut Context<A>) {
        self.0.is_attached = true;
        ctx.spawn(self.0);
    }
}

/// Keeps a busy pump from starving the other tasks of its thread.
#[derive(Default)]
struct TimeSlice {
    /// When the pump last began to work without a break.
    busy_since: Option<Instant>,
    /// actix may poll the pump again without leaving its task, so a pause lasts until this other
    /// task has run.
    pause: Option<JoinHandle<()>>,
}

impl TimeSlice {
    /// Ready unless the pump is in a pause.
    #[inline]
    fn poll_resume(&mut self, cx: &mut task::Context<'_>) -> Poll<()> {
        if let Some(pause) = &mut self.pause {
            let _ = ready!(Pin::new(pause).poll(cx));
            *self = Self::default();
        }
        Poll::Ready(())
    }

    #[inline]
    fn note_busy(&mut self) {
        self.busy_since.get_or_insert_with(Instant::now);
    }

    #[inline]
    fn note_idle(&mut self) {
        self.busy_since = None;
    }

    #[inline]
    fn pause_if_used_up(&mut self) {
        if let Some(start) = self.busy_since
            && start.elapsed() > TIME_SLICE
        {
            self.pause = Some(actix::spawn(async {}));
        }
    }
}

/// Credit for messages that have started, gathered so that each doesn't take the link's lock.
/// Dropping it returns what it holds.
struct CreditBatch<'a> {
    actor: &'a str,
    /// The link that is owed, if any.
    link: Option<Arc<Link>>,
    credit: Credit,
}

impl<'a> CreditBatch<'a> {
    #[inline]
    fn new(actor: &'a str) -> Self {
        Self {
            actor,
            link: None,
            credit: Credit::default(),
        }
    }

    fn add(&mut self, mail: &Mail) {
        let Origin::Remote { link, call } = &mail.origin else {
            return;
        };

        let is_same_link = self
            .link
            .as_ref()
            .is_some_and(|owed| Arc::ptr_eq(owed, link));
        if !is_same_link {
            self.flush();
            self.link = Some(link.clone());
        }

        self.credit += Credit::of_message(mail.cost, *call);
        if self.credit.bytes >= MAX_CREDIT_BATCH {
            self.flush();
        }
    }

    fn flush(&mut self) {
        if let Some(link) = self.link.take() {
            link.return_credit(self.actor, mem::take(&mut self.credit));
        }
    }
}

impl Drop for CreditBatch<'_> {
    fn drop(&mut self) {
        self.flush();
    }
}
