//! Turns a remote address into a plain actix `Recipient`, by way of a local proxy actor.
//!
//! A proc's proxies all run on one thread, so that callers need no actix system of their own.

use std::marker::PhantomData;

use actix::{
    Actor, ActorContext, Addr, AsyncContext, Context, Handler, Recipient,
    dev::{MessageResponse, OneshotSender, channel},
    fut::{ActorFutureExt, wrap_future},
};

use super::{
    addr::RemoteAddr,
    remote::{Accepts, RemoteMessage},
    request::Request,
};
use crate::{Error, Fault, SendError, node::Node};

/// The same as that of actix's own mailboxes.
const MAILBOX_CAPACITY: usize = 16;

/// Where a proxy sends its messages.
pub(crate) trait Destination<M: RemoteMessage>: Clone + Send + Unpin + 'static {
    /// Whether an actor that is gone may be reached again.
    const MAY_COME_BACK: bool;
    type Request: Future<Output = Result<M::Result, SendError>>;

    fn call(&self, message: M) -> Self::Request;
    fn tell(&self, message: M);
}

impl<A: Accepts<M>, M: RemoteMessage> Destination<M> for RemoteAddr<A> {
    const MAY_COME_BACK: bool = false;
    type Request = Request<M::Result>;

    fn call(&self, message: M) -> Self::Request {
        self.send(message)
    }

    fn tell(&self, message: M) {
        self.do_send(message);
    }
}

/// A local actor that passes each `M` on.
struct Proxy<D, M> {
    to: D,
    message: PhantomData<fn(M)>,
}

impl<D: Destination<M>, M: RemoteMessage> Actor for Proxy<D, M> {
    type Context = Context<Self>;
}

impl<D: Destination<M>, M: RemoteMessage> Handler<M> for Proxy<D, M> {
    type Result = Forward<D, M>;

    fn handle(&mut self, message: M, _: &mut Context<Self>) -> Forward<D, M> {
        Forward {
            to: self.to.clone(),
            message,
        }
    }
}

/// Only a response learns whether the sender awaits a reply, so the sending is done there.
struct Forward<D, M> {
    to: D,
    message: M,
}

impl<D: Destination<M>, M: RemoteMessage> MessageResponse<Proxy<D, M>, M> for Forward<D, M> {
    fn handle(self, ctx: &mut Context<Proxy<D, M>>, caller: Option<OneshotSender<M::Result>>) {
        let Some(caller) = caller else {
            self.to.tell(self.message);
            return;
        };

        let relayed = relay::<M>(self.to.call(self.message), caller);
        ctx.spawn(
            wrap_future(relayed).map(|relayed, _, ctx: &mut Context<_>| {
                let Err(error) = relayed else { return };
                tracing::warn!(%error, "a call through a Recipient failed");

                // The actor is gone, so the recipient closes, as that of a local actor would.
                let is_gone = matches!(error.fault(), Fault::Ended(_)) && error.is_undelivered();
                if is_gone && !D::MAY_COME_BACK {
                    ctx.stop();
                }
            }),
        );
    }
}

/// Passes the reply on. If the caller stops waiting, the request is dropped, which withdraws it.
async fn relay<M: RemoteMessage>(
    request: impl Future<Output = Result<M::Result, SendError>>,
    mut caller: OneshotSender<M::Result>,
) -> Result<(), SendError> {
    let reply = tokio::select! {
        reply = request => reply?,
        () = caller.closed() => return Ok(()),
    };

    let _ = caller.send(reply);
    Ok(())
}

/// A recipient whose messages go on to `to`.
pub(crate) fn start_proxy<D: Destination<M>, M: RemoteMessage>(
    node: &Node,
    to: D,
) -> Result<Recipient<M>, Error> {
    let (sender, mailbox) = channel::channel(MAILBOX_CAPACITY);
    let proxy = Proxy::<D, M> {
        to,
        message: PhantomData,
    };

    // If the proc has stopped, the thread ends with this handle, and the recipient is closed.
    let thread = node.proxy_thread()?;
    thread.run(|| {
        Context::with_receiver(mailbox).run(proxy);
    })?;

    Ok(Addr::new(sender).recipient())
}

impl<A> RemoteAddr<A> {
    /// A plain actix [`Recipient`], for code that knows nothing of the mesh.
    ///
    /// Its calls fail with `MailboxError::Closed`, and the real cause is logged. Its messages keep
    /// their order among themselves, but not with those sent through this address.
    pub fn recipient<M: RemoteMessage>(&self) -> Result<Recipient<M>, Error>
    where
        A: Accepts<M>,
    {
        start_proxy(&self.target.node, self.clone())
    }
}
