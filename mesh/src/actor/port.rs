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
    Accepts, RemoteAddr, RemoteMessage, Request, Target, binding::Binding, current_node, panic,
    request::open,
};
use crate::{
    ActorId, Cause, Fault, SendError,
    codec::{Envelope, Form, Payload},
    error::Failure,
    link::{Body, Mode},
    mail::{ActorType, Inbox, Interface, Next},
    node::Node,
};

const ITEM: &str = "$item";
const END: &str = "$end";

/// The type of every port's mailbox.
struct Mailbox;

fn mailbox_name() -> &'static str {
    "port"
}

fn envelope<T: 'static>() -> Envelope {
    Envelope::value::<T>(mailbox_name)
}

fn open_item<T: DeserializeOwned + 'static>(body: Body) -> Result<T, Fault> {
    open::<Mailbox, T>(body, envelope::<T>()).map(|(item, _)| item)
}

/// The sending end of [`RemoteAddr::stream`]. It travels in one message, and can't be passed on to a third proc.
///
/// ```
/// # use actix::prelude::*;
/// # use actix_mesh::{Port, Proc, remote};
/// use futures_util::TryStreamExt;
///
/// #[derive(Message, serde::Serialize, serde::Deserialize)]
/// #[rtype(result = "()")]
/// struct CountTo(u32, Port<u32>);
///
/// # struct Counter;
/// # impl Actor for Counter { type Context = Context<Self>; }
/// # remote!(Counter: CountTo);
/// impl Handler<CountTo> for Counter {
///     type Result = ResponseFuture<()>;
///     fn handle(&mut self, CountTo(last, port): CountTo, _: &mut Context<Self>) -> Self::Result {
///         Box::pin(async move {
///             for number in 1..=last {
///                 let Ok(()) = port.send(number).await else { return };
///             }
///             port.close();
///         })
///     }
/// }
///
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = Proc::builder().start().await?;
/// let counter = proc.export("counter", Counter.start())?;
/// let numbers: Vec<u32> = counter.stream(|port| CountTo(3, port)).try_collect().await?;
/// assert_eq!(numbers, [1, 2, 3]);
/// # Ok(()) }
/// ```
pub struct Port<T> {
    target: Arc<Target>,
    /// False once it has been closed, or serialized: then the copy is the one that ends the stream.
    is_open: AtomicBool,
    closed: OnceLock<Shared<BoxFuture<'static, Cause>>>,
    item: PhantomData<fn(T)>,
}

impl<T> Port<T> {
    fn new(node: Arc<Node>, id: ActorId) -> Self {
        Self {
            target: Target::new(node, id),
            is_open: true.into(),
            closed: OnceLock::new(),
            item: PhantomData,
        }
    }

    /// Ends the stream well. A port that is only dropped ends it with an error, so that a cut stream can't pass for whole.
    pub fn close(self) {
        self.end(None);
    }

    fn end(&self, fault: Option<Fault>) {
        if self.is_open.swap(false, Relaxed) && !self.target.node.fork_guard.is_forked() {
            let envelope = envelope::<Option<Fault>>();
            let sent = self
                .target
                .send::<Mailbox, _>(END, envelope, fault, Mode::Call);
            let end = Request::<()>::new(&self.target, END, Form::Compact, sent);
            self.target.node.spawn(end.map(drop));
        }
    }
}

impl<T: Serialize + Send + 'static> Port<T> {
    /// Sends an item, and waits for room if the receiver is behind. Soon after the receiver is dropped, it fails.
    pub fn send(&self, item: T) -> Request<()> {
        let closed = self
            .closed
            .get_or_init(|| self.target.ended().boxed().shared());
        let sent = match closed.clone().now_or_never() {
            Some(cause) => Err(Failure::undelivered(Fault::Ended(cause))),
            None => self
                .target
                .send::<Mailbox, T>(ITEM, envelope::<T>(), item, Mode::Post),
        };
        Request::new(&self.target, ITEM, Form::Compact, sent)
    }
}

impl<T> Drop for Port<T> {
    fn drop(&mut self) {
        self.end(Some(
            panic::in_progress().map_or(Fault::NoReply, Fault::Panicked),
        ));
    }
}

impl<T> fmt::Debug for Port<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Port({})", self.target.id)
    }
}

impl<T> Serialize for Port<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !self.target.is_local() {
            // Its receiver watches only the first holder, and would wait for ever if a later one died.
            return Err(serde::ser::Error::custom(
                "a Port can't be passed on; relay its items",
            ));
        }
        self.is_open.store(false, Relaxed);
        self.target.id.serialize(serializer)
    }
}

impl<'de, T> Deserialize<'de> for Port<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self::new(
            current_node()?,
            ActorId::deserialize(deserializer)?,
        ))
    }
}

/// The receiving end of [`RemoteAddr::stream`]. An error is its last item.
#[must_use = "dropping it closes the port"]
pub struct PortReceiver<T> {
    node: Arc<Node>,
    actor: ActorId,
    inbox: Option<Arc<Inbox>>,
    /// The message that carries the port, until it has been answered.
    call: Option<BoxFuture<'static, Result<(), SendError>>>,
    /// Watches the actor's proc, until the port has ended.
    lost: Option<BoxFuture<'static, Cause>>,
    /// Why the port ended badly. The call's error, which says more, comes before it.
    fault: Option<Fault>,
    item: PhantomData<fn() -> T>,
}

impl<T> PortReceiver<T> {
    fn close(&mut self, fault: Option<Fault>) {
        (self.fault, self.lost) = (fault, None);
        if let Some(inbox) = self.inbox.take() {
            inbox.end(Cause::Stopped);
        }
    }
}

impl<T: DeserializeOwned + 'static> Stream for PortReceiver<T> {
    type Item = Result<T, SendError>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let _binding = Binding::to(&this.node);
        match this
            .inbox
            .as_ref()
            .map(|inbox| (inbox.id.name(), inbox.poll_next(cx)))
        {
            Some((name, Poll::Ready(Next::Mail(mail)))) => {
                mail.origin.return_credit(name, mail.cost);
                if mail.route != 0 {
                    mail.origin.succeed(Body::Wire(Payload::default()));
                    this.close(open_item(mail.body).unwrap_or_else(Some));
                } else {
                    match open_item(mail.body) {
                        Ok(item) => return Poll::Ready(Some(Ok(item))),
                        Err(fault) => this.close(Some(fault)),
                    }
                }
            }
            Some((_, Poll::Ready(_))) => this.close(Some(Fault::Ended(Cause::LocalStop))),
            _ => {}
        }
        if let Some(call) = &mut this.call {
            let answer = std::task::ready!(call.poll_unpin(cx));
            this.call = None;
            if let Err(error) = answer {
                this.close(None);
                return Poll::Ready(Some(Err(error)));
            }
        }
        if let Some(lost) = &mut this.lost {
            let cause = std::task::ready!(lost.poll_unpin(cx));
            this.close(Some(Fault::Ended(cause)));
        }
        Poll::Ready(this.fault.take().map(|fault| {
            Err(SendError::new(
                this.actor.clone(),
                "the stream",
                Failure::unknown(fault),
            ))
        }))
    }
}

impl<T> Drop for PortReceiver<T> {
    fn drop(&mut self) {
        self.close(None);
    }
}

impl<A> RemoteAddr<A> {
    /// Sends the message that `message` builds around a new [`Port`], and streams what is sent to that port.
    ///
    /// The stream ends well once the port is closed and the message answered, and else with an error.
    pub fn stream<T: 'static, M: RemoteMessage>(
        &self,
        message: impl FnOnce(Port<T>) -> M,
    ) -> PortReceiver<T>
    where
        A: Accepts<M>,
    {
        let (node, actor) = (self.target.node.clone(), self.id().clone());
        let id = ActorId::new(
            node.id(),
            &format!("$port-{}", node.mailboxes.fresh_number()),
        );
        let interface = Interface {
            actor: ActorType::of::<Mailbox>(mailbox_name()),
            messages: vec![ITEM, END],
        };
        // Only a stopped proc refuses the name, and then the call below fails too.
        let inbox = node.mailboxes.open(id.name(), interface).ok();
        let call = self
            .send(message(Port::new(node.clone(), id)))
            .map(|answer| answer.map(drop))
            .boxed();
        let (watcher, proc) = (node.clone(), actor.proc());
        let lost = async move { watcher.gone(proc).await }.boxed();
        PortReceiver {
            node,
            actor,
            inbox,
            call: Some(call),
            lost: Some(lost),
            fault: None,
            item: PhantomData,
        }
    }
}
