//! Reply ports: a typed stream from any actor back to a caller.

use std::{
    fmt,
    marker::PhantomData,
    pin::Pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use futures_util::{
    FutureExt, Stream,
    future::{BoxFuture, Shared},
};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};

use super::{
    Accepts, RemoteAddr, RemoteMessage, Request, Target, binding::Binding, current_node, panic, request::open,
};
use crate::{
    ActorId, Cause, Fault, SendError,
    codec::{self, Payload},
    error::Failure,
    link::{Body, Mode},
    mail::{Inbox, Next},
    node::Node,
};

const ITEM: &str = "$item";
const END: &str = "$end";

/// The sending end of [`RemoteAddr::stream`]. It moves in a message, and dropping it ends the stream.
pub struct Port<T> {
    target: Arc<Target>,
    /// Once it has been serialized, the copy is the one that ends the stream.
    moved: AtomicBool,
    closed: OnceLock<Shared<BoxFuture<'static, Cause>>>,
    item: PhantomData<fn(T)>,
}

impl<T> Port<T> {
    fn new(node: Arc<Node>, id: ActorId) -> Self {
        Self { target: Target::new(node, id), moved: false.into(), closed: OnceLock::new(), item: PhantomData }
    }
}

impl<T: Serialize + Send + 'static> Port<T> {
    /// Sends an item, and waits for room if the receiver is behind. Soon after the receiver is dropped, it fails.
    pub fn send(&self, item: T) -> Request<()> {
        let closed = self.closed.get_or_init(|| self.target.ended().boxed().shared());
        let sent = match closed.clone().now_or_never() {
            Some(cause) => Err(Failure::undelivered(Fault::Ended(cause))),
            None => self.target.send(ITEM, item, Mode::Post),
        };
        Request::new(&self.target, ITEM, sent)
    }
}

impl<T> Drop for Port<T> {
    fn drop(&mut self) {
        if !self.moved.load(Relaxed) && !self.target.node.birthplace.is_forked() {
            let end = self.target.request::<()>(END, codec::encode(&panic::in_progress()), Mode::Call);
            self.target.node.spawn(end.map(drop));
        }
    }
}

impl<T> fmt::Debug for Port<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Port({})", self.target.id)
    }
}

impl<T> Serialize for Port<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.moved.store(true, Relaxed);
        self.target.id.serialize(serializer)
    }
}

impl<'de, T> Deserialize<'de> for Port<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::new(current_node()?, ActorId::deserialize(deserializer)?))
    }
}

/// The receiving end of [`RemoteAddr::stream`]. An error is its last item.
#[must_use = "dropping it closes the port"]
pub struct PortReceiver<T> {
    node: Arc<Node>,
    inbox: Option<Arc<Inbox>>,
    /// Ends only if the stream can't end well.
    broken: BoxFuture<'static, SendError>,
    item: PhantomData<fn() -> T>,
}

impl<T> PortReceiver<T> {
    fn close(&mut self) {
        if let Some(inbox) = self.inbox.take() {
            inbox.end(Cause::Stopped);
        }
    }
}

impl<T: DeserializeOwned + 'static> Stream for PortReceiver<T> {
    type Item = Result<T, SendError>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let Some(inbox) = &this.inbox else { return Poll::Ready(None) };
        let fail = |fault| Some(Err(SendError::new(inbox.id.clone(), ITEM, Failure::unknown(fault))));
        let item = match inbox.poll_next(cx) {
            Poll::Ready(Next::Mail(mail)) => {
                mail.origin.repay(inbox.id.name(), mail.cost);
                let _binding = Binding::to(&this.node);
                if mail.route == 0 {
                    open(mail.body).map_or_else(fail, |item| Some(Ok(item)))
                } else {
                    mail.origin.succeed(Body::Wire(Payload::default()));
                    open(mail.body).ok().flatten().map(Fault::Panicked).and_then(fail)
                }
            }
            Poll::Ready(_) => fail(Fault::Ended(Cause::LocalStop)),
            Poll::Pending => Some(Err(std::task::ready!(this.broken.poll_unpin(cx)))),
        };
        if !matches!(item, Some(Ok(_))) {
            this.close();
        }
        Poll::Ready(item)
    }
}

impl<T> Drop for PortReceiver<T> {
    fn drop(&mut self) {
        self.close();
    }
}

impl<A> RemoteAddr<A> {
    /// Sends the message that `message` builds around a new [`Port`], and streams what is sent to that port.
    ///
    /// The stream ends when the port is dropped, or with an error if the message fails or the actor's proc is lost.
    pub fn stream<T: 'static, M: RemoteMessage>(&self, message: impl FnOnce(Port<T>) -> M) -> PortReceiver<T>
    where
        A: Accepts<M>,
    {
        let (node, actor) = (self.target.node.clone(), self.id().clone());
        let id = ActorId::new(node.id(), &format!("$port-{}", node.mailboxes.fresh_number()));
        // Only a stopped proc refuses the name, and then the call below fails too.
        let inbox = node.mailboxes.open(id.name(), vec![ITEM, END]).ok();
        let call = self.send(message(Port::new(node.clone(), id)));
        let watcher = node.clone();
        let broken = async move {
            match call.await {
                Err(error) => error,
                Ok(_) => {
                    let cause = watcher.gone(actor.proc()).await;
                    SendError::new(actor, A::MESSAGE, Failure::unknown(Fault::Ended(cause)))
                }
            }
        };
        PortReceiver { node, inbox, broken: broken.boxed(), item: PhantomData }
    }
}
