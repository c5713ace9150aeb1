//! Reply ports: a typed stream from any actor back to a caller.
//!
//! The caller opens a mailbox of its own, and sends its address in a message as a [`Port`]. Items
//! are ordinary one-way messages to that mailbox, so they keep their order and are bounded by
//! credit. A last message says how the stream ended. The receiver also watches the call and the
//! actor's proc, so a stream that was cut never passes for whole.

use std::{
    fmt,
    marker::PhantomData,
    pin::Pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use futures_util::{
    FutureExt, Stream,
    future::{BoxFuture, Shared},
};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::DeserializeOwned};

use super::{
    addr::RemoteAddr,
    binding::{Binding, current_node},
    body::open,
    panic,
    remote::{Accepts, RemoteMessage},
    request::{Request, await_end},
    target::Target,
};
use crate::{
    ActorId, Cause, Fault, SendError,
    codec::{Envelope, Form},
    error::Failure,
    link::{Body, Mode},
    mail::{ActorType, Inbox, Interface, Next, RustTypes, WATCH},
    node::Node,
};

/// It carries one item.
const ITEM: &str = "$item";
/// It carries an `Option<Fault>`, which is `None` if the stream is whole.
const END: &str = "$end";
/// The place of [`ITEM`] among the mailbox's messages.
const ITEM_ROUTE: usize = 0;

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

/// The sending end of [`RemoteAddr::stream`]. It travels in one message, and can't be passed on to
/// a third proc.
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
    /// Watches the receiver's mailbox, from the first send on.
    receiver_ended: OnceLock<Shared<BoxFuture<'static, Cause>>>,
    item: PhantomData<fn(T)>,
}

impl<T> Port<T> {
    fn new(node: Arc<Node>, id: ActorId) -> Self {
        Self {
            target: Target::new(node, id),
            is_open: true.into(),
            receiver_ended: OnceLock::new(),
            item: PhantomData,
        }
    }

    /// Ends the stream well. A port that is only dropped ends it with an error, so that a cut
    /// stream can't pass for whole.
    pub fn close(self) {
        self.end(None);
    }

    /// Sends the last message, unless that has been done or is up to another copy of the port.
    fn end(&self, fault: Option<Fault>) {
        let was_open = self.is_open.swap(false, Relaxed);
        let target = &self.target;
        if !was_open || target.node.check_not_forked().is_err() {
            return;
        }

        // As a call it waits for room, and is not reported as undelivered if the receiver is gone.
        let envelope = envelope::<Option<Fault>>();
        let sent = target.send::<Mailbox, _>(END, envelope, fault, Mode::Call);
        let request = Request::<()>::new(target, END, Form::Compact, sent);
        target.node.spawn(request.map(drop));
    }
}

impl<T: Serialize + Send + 'static> Port<T> {
    /// Sends an item, and waits for room if the receiver is behind. Soon after the receiver is
    /// dropped, it fails.
    pub fn send(&self, item: T) -> Request<()> {
        let target = &self.target;
        let watch = || await_end(target, WATCH).boxed().shared();
        let receiver_ended = self.receiver_ended.get_or_init(watch);

        let sent = match receiver_ended.clone().now_or_never() {
            Some(cause) => Err(Failure::ended(cause)),
            None => target.send::<Mailbox, T>(ITEM, envelope::<T>(), item, Mode::Post),
        };
        Request::new(target, ITEM, Form::Compact, sent)
    }
}

impl<T> Drop for Port<T> {
    fn drop(&mut self) {
        let fault = panic::in_progress().map_or(Fault::NoReply, Fault::Panicked);
        self.end(Some(fault));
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
            // Its receiver watches only the first holder, and would wait for ever if a later one
            // died.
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
        let node = current_node()?;
        let id = ActorId::deserialize(deserializer)?;
        Ok(Self::new(node, id))
    }
}

/// The receiving end of [`RemoteAddr::stream`]. An error is its last item.
#[must_use = "dropping it closes the port"]
pub struct PortReceiver<T> {
    node: Arc<Node>,
    actor: ActorId,
    /// `None` once the port has ended.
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
        self.fault = fault;
        self.lost = None;

        if let Some(inbox) = self.inbox.take() {
            inbox.end(Cause::Stopped);
        }
    }
}

impl<T: DeserializeOwned + 'static> PortReceiver<T> {
    /// The next item, if one is waiting. Anything else that the mailbox gives closes the port.
    fn next_item(&mut self, cx: &Context<'_>) -> Option<T> {
        let inbox = self.inbox.as_ref()?;
        let mail = match inbox.poll_next(cx) {
            Poll::Pending => return None,
            Poll::Ready(Next::Mail(mail)) => mail,
            Poll::Ready(Next::Stop | Next::Done) => {
                self.close(Some(Fault::Ended(Cause::LocalStop)));
                return None;
            }
        };
        mail.origin.return_credit(inbox.id.name(), mail.cost);

        let fault = if mail.route == ITEM_ROUTE {
            match open_item(mail.body) {
                Ok(item) => return Some(item),
                Err(unreadable) => Some(unreadable),
            }
        } else {
            mail.origin.succeed(Body::empty());
            match open_item::<Option<Fault>>(mail.body) {
                Ok(fault) => fault,
                Err(unreadable) => Some(unreadable),
            }
        };

        self.close(fault);
        None
    }
}

impl<T: DeserializeOwned + 'static> Stream for PortReceiver<T> {
    type Item = Result<T, SendError>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let _binding = Binding::to(&this.node);

        if let Some(item) = this.next_item(cx) {
            return Poll::Ready(Some(Ok(item)));
        }

        // The stream doesn't end before the call has, and fails if the call does.
        if let Some(call) = &mut this.call {
            let answer = ready!(call.poll_unpin(cx));
            this.call = None;

            if let Err(error) = answer {
                this.close(None);
                return Poll::Ready(Some(Err(error)));
            }
        }

        // While the port is open, more items may come for as long as the actor's proc lives.
        if let Some(lost) = &mut this.lost {
            let cause = ready!(lost.poll_unpin(cx));
            this.close(Some(Fault::Ended(cause)));
        }

        let Some(fault) = this.fault.take() else {
            return Poll::Ready(None);
        };
        let error = SendError::new(this.actor.clone(), "the stream", Failure::unknown(fault));
        Poll::Ready(Some(Err(error)))
    }
}

impl<T> Drop for PortReceiver<T> {
    fn drop(&mut self) {
        self.close(None);
    }
}

impl<A> RemoteAddr<A> {
    /// Sends the message that `message` builds around a new [`Port`], and streams what is sent to
    /// that port.
    ///
    /// The stream ends well once the port is closed and the message answered, and else with an
    /// error.
    pub fn stream<T: 'static, M: RemoteMessage>(
        &self,
        message: impl FnOnce(Port<T>) -> M,
    ) -> PortReceiver<T>
    where
        A: Accepts<M>,
    {
        let node = self.target.node.clone();
        let actor = self.id().clone();

        let name = format!("$port-{}", node.mailboxes.fresh_number());
        let interface = Interface {
            actor: ActorType::of::<Mailbox>(mailbox_name()),
            rust_types: RustTypes::default(),
            messages: vec![ITEM, END],
        };
        // Only a stopped proc refuses the name, and then the call below fails too.
        let inbox = node.mailboxes.open(&name, interface).ok();

        let port = Port::new(node.clone(), ActorId::new(node.id(), &name));
        let request = self.send(message(port));
        let call = request.map(|answer| answer.map(drop)).boxed();

        let watcher = node.clone();
        let watched = actor.proc();
        let lost = async move { watcher.gone(watched).await }.boxed();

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
