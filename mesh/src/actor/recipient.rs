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
use crate::{Error, Fault, SendError};

/// The same as that of actix's own mailboxes.
const MAILBOX_CAPACITY: usize = 16;

/// A local actor that passes each `M` on.
struct Proxy<A, M> {
    to: RemoteAddr<A>,
    message: PhantomData<fn(M)>,
}

impl<A: Accepts<M>, M: RemoteMessage> Actor for Proxy<A, M> {
    type Context = Context<Self>;
}

impl<A: Accepts<M>, M: RemoteMessage> Handler<M> for Proxy<A, M> {
    type Result = Forward<A, M>;

    fn handle(&mut self, message: M, _: &mut Context<Self>) -> Forward<A, M> {
        Forward {
            to: self.to.clone(),
            message,
        }
    }
}

/// Only a response learns whether the sender awaits a reply, so the sending is done there.
struct Forward<A, M> {
    to: RemoteAddr<A>,
    message: M,
}

impl<A: Accepts<M>, M: RemoteMessage> MessageResponse<Proxy<A, M>, M> for Forward<A, M> {
    fn handle(self, ctx: &mut Context<Proxy<A, M>>, caller: Option<OneshotSender<M::Result>>) {
        let Some(caller) = caller else {
            self.to.do_send(self.message);
            return;
        };

        let relayed = relay::<M>(self.to.send(self.message), caller);
        ctx.spawn(
            wrap_future(relayed).map(|relayed, _, ctx: &mut Context<_>| {
                let Err(error) = relayed else { return };
                tracing::warn!(%error, "a call through a Recipient failed");

                // The actor is gone, so the recipient closes, as that of a local actor would.
                if matches!(error.fault(), Fault::Ended(_)) && error.is_undelivered() {
                    ctx.stop();
                }
            }),
        );
    }
}

/// Passes the reply on. If the caller stops waiting, the request is dropped, which withdraws it.
async fn relay<M: RemoteMessage>(
    request: Request<M::Result>,
    mut caller: OneshotSender<M::Result>,
) -> Result<(), SendError> {
    let reply = tokio::select! {
        reply = request => reply?,
        () = caller.closed() => return Ok(()),
    };

    let _ = caller.send(reply);
    Ok(())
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
        let (sender, mailbox) = channel::channel(MAILBOX_CAPACITY);
        let proxy = Proxy::<A, M> {
            to: self.clone(),
            message: PhantomData,
        };

        // If the proc has stopped, the thread ends with this handle, and the recipient is closed.
        let thread = self.target.node.proxy_thread()?;
        thread.run(|| {
            Context::with_receiver(mailbox).run(proxy);
        })?;

        Ok(Addr::new(sender).recipient())
    }
}
