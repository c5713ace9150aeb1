//! Feeds a mailbox to an unmodified actix actor.
//!
//! The pump is a future in the actor's own context. It calls handlers directly, which keeps their order, lets it
//! catch their panics and return credit as each starts; and it is dropped when the actor ends, which tells how.

use std::{
    pin::Pin,
    sync::Arc,
    task::{self, Poll},
    time::{Duration, Instant},
};

use actix::{
    ActorContext, ActorFuture, Addr, AsyncContext, Context, Handler, Message, dev::MessageResponse,
};
use serde::Serialize;
use tokio::{
    sync::oneshot::{self, error::TryRecvError},
    task::JoinHandle,
    time::{Sleep, sleep},
};

use super::{
    Accepts, RemoteActor, RemoteMessage,
    binding::Binding,
    envelope,
    panic::{self, Mark},
    request::open,
};
use crate::{
    Cause, Error, Fault, Panic,
    codec::Form,
    error::Failure,
    limits::WINDOW,
    link::{Body, Credit, Link},
    mail::{ActorType, Inbox, Interface, Mail, Next, Origin},
    node::Node,
};

/// How long a pump runs before other actors on its thread get a turn.
const TIME_SLICE: Duration = Duration::from_micros(200);

type Route<A> = fn(&mut A, &mut Context<A>, Mail, &Arc<Inbox>) -> Result<(), Panic>;

#[doc(hidden)]
pub struct Routes<A: RemoteActor> {
    names: Vec<&'static str>,
    handlers: Vec<Route<A>>,
}

impl<A: RemoteActor> Default for Routes<A> {
    fn default() -> Self {
        Self {
            names: Vec::new(),
            handlers: Vec::new(),
        }
    }
}

impl<A: RemoteActor> Routes<A> {
    pub fn with<M: RemoteMessage>(mut self) -> Self
    where
        A: Accepts<M>,
    {
        self.names.push(<A as Accepts<M>>::MESSAGE);
        self.handlers.push(dispatch::<A, M>);
        self
    }
}

pub(super) fn interface<A: RemoteActor>() -> Interface {
    Interface {
        actor: ActorType::of::<A>(A::wire_name()),
        messages: A::routes().names,
    }
}

fn dispatch<A: Accepts<M>, M: RemoteMessage>(
    actor: &mut A,
    ctx: &mut Context<A>,
    Mail {
        route,
        body,
        origin,
        cost,
        span,
    }: Mail,
    inbox: &Arc<Inbox>,
) -> Result<(), Panic> {
    let _entered = span.as_ref().map(|span| span.enter());
    let (message, form) = match panic::catch(|| open::<A, M>(body, envelope::<A, M>()))
        .unwrap_or_else(|panic| Err(Fault::Panicked(panic)))
    {
        Ok(opened) => opened,
        Err(fault) => {
            inbox.fail(origin, route, Failure::undelivered(fault));
            return Ok(());
        }
    };
    let (sender, mut result) = oneshot::channel();
    if let Err(panic) =
        panic::catch(|| <A as Handler<M>>::handle(actor, message, ctx).handle(ctx, Some(sender)))
    {
        inbox.fail(
            origin,
            route,
            Failure::unknown(Fault::Panicked(panic.clone())),
        );
        return Err(panic);
    }
    match result.try_recv() {
        Ok(value) => reply(inbox, origin, route, form, value),
        Err(TryRecvError::Closed) if !origin.wants_reply() => {}
        Err(_) => {
            inbox.handler_began(cost);
            let mut running = Running {
                inbox: inbox.clone(),
                origin: Some(origin),
                route,
                cost,
                since: Mark::now(),
            };
            actix::spawn(async move {
                if let Ok(value) = result.await
                    && let Some(origin) = running.origin.take()
                {
                    reply(&running.inbox, origin, route, form, value);
                }
                drop(running);
            });
        }
    }
    Ok(())
}

fn reply<R: Serialize + Send + 'static>(
    inbox: &Inbox,
    origin: Origin,
    route: usize,
    form: Form,
    value: R,
) {
    if !origin.wants_reply() {
        return;
    }
    if !origin.is_remote() {
        return origin.succeed(Body::Value(Box::new(value)));
    }
    match panic::catch(|| form.encode(&value)).unwrap_or_else(|panic| Err(Fault::Panicked(panic))) {
        Ok(payload) => origin.succeed(Body::Wire(payload)),
        Err(fault) => inbox.fail(origin, route, Failure::unknown(fault)),
    }
}

/// An async handler that has yet to give its result. However it is dropped, its caller hears.
struct Running {
    inbox: Arc<Inbox>,
    origin: Option<Origin>,
    route: usize,
    cost: usize,
    since: Mark,
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(origin) = self.origin.take() {
            let fault = self
                .since
                .panic_since()
                .map(Fault::Panicked)
                .or_else(|| self.inbox.cause().map(Fault::Ended));
            self.inbox.fail(
                origin,
                self.route,
                Failure::unknown(fault.unwrap_or(Fault::NoReply)),
            );
        }
        self.inbox.handler_ended(self.cost);
    }
}

/// Credit for messages that have started, gathered so that each doesn't take the link's lock.
struct CreditBatch<'a> {
    actor: &'a str,
    owed: Option<(Arc<Link>, Credit)>,
}

impl CreditBatch<'_> {
    fn add(&mut self, mail: &Mail) {
        let Origin::Remote { link, call } = &mail.origin else {
            return;
        };
        if self
            .owed
            .as_ref()
            .is_some_and(|(creditor, _)| !Arc::ptr_eq(creditor, link))
        {
            self.pay();
        }
        let (_, credit) = self
            .owed
            .get_or_insert_with(|| (link.clone(), Credit::default()));
        *credit += Credit {
            bytes: mail.cost,
            one_way: u64::from(*call == 0),
        };
        if credit.bytes >= WINDOW / 16 {
            self.pay();
        }
    }

    fn pay(&mut self) {
        if let Some((link, credit)) = self.owed.take() {
            link.return_credit(self.actor, credit);
        }
    }
}

impl Drop for CreditBatch<'_> {
    fn drop(&mut self) {
        self.pay();
    }
}

type OnEnd = Box<dyn FnOnce(Cause) + Send>;

pub(super) struct Pump<A: RemoteActor> {
    node: Arc<Node>,
    inbox: Arc<Inbox>,
    addr: Addr<A>,
    handlers: Vec<Route<A>>,
    /// The proc started the actor, and so stops it too. An exported actor is only let go.
    owned: bool,
    attached: bool,
    /// When it last began to work without a pause.
    busy_since: Option<Instant>,
    /// actix may poll the pump again without leaving its task, so a pause lasts until this other task has run.
    pause: Option<JoinHandle<()>>,
    /// The actor was asked to stop, and its async handlers have until this.
    leaving: Option<Pin<Box<Sleep>>>,
    /// Set once the actor is meant to end, or has panicked.
    cause: Option<Cause>,
    on_end: Option<OnEnd>,
}

impl<A: RemoteActor> Pump<A> {
    pub fn attach(
        node: &Arc<Node>,
        inbox: &Arc<Inbox>,
        addr: &Addr<A>,
        owned: bool,
        on_end: OnEnd,
    ) {
        panic::install_hook();
        addr.do_send(Attach(Self {
            node: node.clone(),
            inbox: inbox.clone(),
            addr: addr.clone(),
            handlers: A::routes().handlers,
            owned,
            attached: false,
            busy_since: None,
            pause: None,
            leaving: None,
            cause: None,
            on_end: Some(on_end),
        }));
    }
}

impl<A: RemoteActor> ActorFuture<A> for Pump<A> {
    type Output = ();

    fn poll(
        self: Pin<&mut Self>,
        actor: &mut A,
        ctx: &mut Context<A>,
        cx: &mut task::Context<'_>,
    ) -> Poll<()> {
        let this = self.get_mut();
        let _binding = Binding::to(&this.node);
        let mut debt = CreditBatch {
            actor: this.inbox.id.name(),
            owed: None,
        };
        // While the actor is stopping, or in `ctx.wait`, it takes no messages.
        while !ctx.waiting() {
            if this.cause.is_some() {
                // It was told to stop, and has refused. Its address ends all the same.
                return Poll::Ready(());
            }
            if let Some(pause) = &mut this.pause {
                let _ = task::ready!(Pin::new(pause).poll(cx));
                (this.pause, this.busy_since) = (None, None);
            }
            if let Some(limit) = &mut this.leaving {
                if this.inbox.poll_idle(cx).is_pending() {
                    task::ready!(limit.as_mut().poll(cx));
                }
                this.cause = Some(Cause::Stopped);
                ctx.stop();
                break;
            }
            let busy_since = this.busy_since.take();
            let next = task::ready!(this.inbox.poll_next(cx));
            let busy_since = *this
                .busy_since
                .insert(busy_since.unwrap_or_else(Instant::now));
            match next {
                Next::Mail(mail) => {
                    debt.add(&mail);
                    if let Err(panic) = this.handlers[mail.route](actor, ctx, mail, &this.inbox) {
                        this.cause = Some(Cause::Panicked(panic));
                        ctx.terminate();
                    }
                }
                Next::Stop => this.leaving = Some(Box::pin(sleep(this.node.settings.stop_timeout))),
                Next::Done => {
                    this.cause = Some(Cause::ShutDown);
                    if this.owned {
                        ctx.stop();
                    }
                }
            }
            if busy_since.elapsed() > TIME_SLICE {
                this.pause = Some(actix::spawn(async {}));
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

impl<A: RemoteActor> Drop for Pump<A> {
    fn drop(&mut self) {
        let Some(on_end) = self.on_end.take() else {
            return;
        };
        let cause = panic::in_progress()
            .map(Cause::Panicked)
            .or(self.cause.take());
        // A context drops its mailbox before its futures, so a live address means that a Supervisor is restarting it.
        if self.attached
            && self.addr.connected()
            && matches!(cause, None | Some(Cause::Panicked(_)))
            && !std::thread::panicking()
        {
            Self::attach(&self.node, &self.inbox, &self.addr, self.owned, on_end);
        } else {
            on_end(cause.unwrap_or(Cause::Stopped));
        }
    }
}

/// The one message that gets a pump into an actor's context.
#[doc(hidden)]
pub struct Attach<A: RemoteActor>(Pump<A>);

impl<A: RemoteActor> Message for Attach<A> {
    type Result = ();
}

impl<A: RemoteActor> Attach<A> {
    pub fn run(mut self, ctx: &mut Context<A>) {
        self.0.attached = true;
        ctx.spawn(self.0);
    }
}

pub(crate) fn export<A: RemoteActor>(
    node: &Arc<Node>,
    name: &str,
    addr: &Addr<A>,
) -> Result<(), Error> {
    let inbox = node.mailboxes.open(name, interface::<A>())?;
    Pump::attach(
        node,
        &inbox.clone(),
        addr,
        false,
        Box::new(move |cause| inbox.end(cause)),
    );
    Ok(())
}
