//! Turns a remote address into a plain actix `Recipient`, by way of a local proxy actor.

use std::{any::TypeId, marker::PhantomData, sync::Arc};

use actix::{
    Actor, ActorContext, Addr, AsyncContext, Context, Handler, Recipient, WrapFuture,
    dev::{MessageResponse, OneshotSender, channel},
    fut::ActorFutureExt,
};
use actix_mesh_runtime::spawn_system;
use tokio::sync::mpsc;

use super::{Accepts, RemoteAddr, RemoteMessage};
use crate::{Error, node::Node};

/// Starts a proc's proxies on one thread, so that callers need no actix system of their own.
struct ProxyThread(mpsc::UnboundedSender<Box<dyn FnOnce() + Send>>);

impl ProxyThread {
    fn of(node: &Node) -> Result<Arc<Self>, Error> {
        let mut extensions = node.extensions.lock();
        if let Some(Ok(thread)) = extensions
            .get(&TypeId::of::<Self>())
            .cloned()
            .map(Arc::downcast)
        {
            return Ok(thread);
        }
        let (sender, mut starts) = mpsc::unbounded_channel::<Box<dyn FnOnce() + Send>>();
        let stopped = node.stopped.clone();
        spawn_system("mesh-proxies", move || async move {
            while let Some(Some(start)) = stopped.run_until_cancelled(starts.recv()).await {
                start();
            }
        })
        .map_err(Error::io("start a thread for recipients"))?;
        let thread = Arc::new(Self(sender));
        extensions.insert(TypeId::of::<Self>(), thread.clone());
        Ok(thread)
    }
}

struct Proxy<A, M>(RemoteAddr<A>, PhantomData<fn(M)>);

impl<A: Accepts<M>, M: RemoteMessage> Actor for Proxy<A, M> {
    type Context = Context<Self>;
}

impl<A: Accepts<M>, M: RemoteMessage> Handler<M> for Proxy<A, M> {
    type Result = Forward<A, M>;

    fn handle(&mut self, message: M, _: &mut Context<Self>) -> Forward<A, M> {
        Forward(self.0.clone(), message)
    }
}

/// Only a response learns whether the sender awaits a reply, so the sending is done there.
struct Forward<A, M>(RemoteAddr<A>, M);

impl<A: Accepts<M>, M: RemoteMessage> MessageResponse<Proxy<A, M>, M> for Forward<A, M> {
    fn handle(self, ctx: &mut Context<Proxy<A, M>>, reply: Option<OneshotSender<M::Result>>) {
        let Self(addr, message) = self;
        let Some(mut reply) = reply else {
            return addr.do_send(message);
        };
        let request = addr.send(message);
        let relay = async move {
            let result = tokio::select! {
                result = request => result,
                () = reply.closed() => return None,
            };
            result.map(|value| reply.send(value)).err()
        };
        let proxy = Proxy(addr, PhantomData);
        ctx.spawn(relay.into_actor(&proxy).map(|error, _, ctx| {
            if let Some(error) = error {
                tracing::warn!(%error, "a call through a Recipient failed");
                if matches!(error.fault(), crate::Fault::Ended(_)) && error.is_undelivered() {
                    ctx.stop();
                }
            }
        }));
    }
}

impl<A> RemoteAddr<A> {
    /// A plain actix [`Recipient`], for code that knows nothing of the mesh.
    ///
    /// Its calls fail with `MailboxError::Closed`, and the real cause is logged. Its messages keep their order among
    /// themselves, but not with those sent through this address.
    pub fn recipient<M: RemoteMessage>(&self) -> Result<Recipient<M>, Error>
    where
        A: Accepts<M>,
    {
        let (sender, mailbox) = channel::channel(16);
        let proxy = Proxy::<A, M>(self.clone(), PhantomData);
        // If the proc has stopped, the mailbox is dropped, and the recipient is closed.
        let _ = ProxyThread::of(&self.target.node)?.0.send(Box::new(|| {
            drop(Context::with_receiver(mailbox).run(proxy))
        }));
        Ok(Addr::new(sender).recipient())
    }
}
