//! Handles one message: opens it, calls its handler, and gets the result back to its sender.
//!
//! A caller always hears of its message. It gets the reply, or else a failure that says whether the
//! handler ran: also if that panics, or is async and is dropped before its end.

use std::sync::Arc;

use actix::{Actor, Context, Handler, Message, dev::MessageResponse};
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::oneshot::{self, error::TryRecvError};

use super::{
    body::open,
    panic::{self, Mark},
};
use crate::{
    Fault, Panic,
    codec::{Envelope, Form},
    error::Failure,
    link::Body,
    mail::{Inbox, Mail, Origin},
};

/// Fails only if the handler panicked, after which the actor's state can't be trusted.
#[inline]
pub(super) fn dispatch<A, M>(
    actor: &mut A,
    ctx: &mut Context<A>,
    mail: Mail,
    inbox: &Arc<Inbox>,
    envelope: Envelope,
) -> Result<(), Panic>
where
    A: Actor<Context = Context<A>> + Handler<M>,
    M: Message<Result: Serialize + Send> + DeserializeOwned + 'static,
{
    let Mail {
        route,
        body,
        origin,
        cost,
        span,
    } = mail;
    let _entered = span.as_ref().map(|span| span.enter());

    let (message, form) = match catch_as_fault(|| open::<A, M>(body, envelope)) {
        Ok(opened) => opened,
        Err(fault) => {
            inbox.fail(origin, route, Failure::undelivered(fault));
            return Ok(());
        }
    };

    let (sender, mut result) = oneshot::channel();
    let handled = panic::catch(|| {
        let response = <A as Handler<M>>::handle(actor, message, ctx);
        response.handle(ctx, Some(sender));
    });
    if let Err(panic) = handled {
        let fault = Fault::Panicked(panic.clone());
        inbox.fail(origin, route, Failure::unknown(fault));
        return Err(panic);
    }

    match result.try_recv() {
        Ok(value) => reply(inbox, origin, route, form, value),
        Err(TryRecvError::Closed) if !origin.wants_reply() => {}
        Err(_) => {
            // The handler is async, and goes on while the actor takes further mail.
            let running = Running::begin(inbox, origin, route, cost);
            actix::spawn(running.finish(result, form));
        }
    }
    Ok(())
}

/// Runs a user's serde code, whose panic fails only the one message.
#[inline]
fn catch_as_fault<T>(run: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
    panic::catch(run).unwrap_or_else(|panic| Err(Fault::Panicked(panic)))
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
        origin.succeed(Body::Value(Box::new(value)));
        return;
    }

    match catch_as_fault(|| form.encode(&value)) {
        Ok(payload) => origin.succeed(Body::Wire(payload)),
        Err(fault) => inbox.fail(origin, route, Failure::unknown(fault)),
    }
}

/// An async handler that has yet to give its result. However it is dropped, its caller hears.
struct Running {
    inbox: Arc<Inbox>,
    /// `None` once the caller has its reply.
    origin: Option<Origin>,
    route: usize,
    cost: usize,
    since: Mark,
}

impl Running {
    fn begin(inbox: &Arc<Inbox>, origin: Origin, route: usize, cost: usize) -> Self {
        inbox.handler_began(cost);
        Self {
            inbox: inbox.clone(),
            origin: Some(origin),
            route,
            cost,
            since: Mark::now(),
        }
    }

    async fn finish<R: Serialize + Send + 'static>(
        mut self,
        result: oneshot::Receiver<R>,
        form: Form,
    ) {
        if let Ok(value) = result.await
            && let Some(origin) = self.origin.take()
        {
            reply(&self.inbox, origin, self.route, form, value);
        }
    }

    /// The likeliest reason that the handler was dropped.
    fn why_dropped(&self) -> Fault {
        if let Some(panic) = self.since.panic_since() {
            Fault::Panicked(panic)
        } else if let Some(cause) = self.inbox.cause() {
            Fault::Ended(cause)
        } else {
            Fault::NoReply
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(origin) = self.origin.take() {
            let failure = Failure::unknown(self.why_dropped());
            self.inbox.fail(origin, self.route, failure);
        }

        self.inbox.handler_ended(self.cost);
    }
}
