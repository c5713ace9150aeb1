//! Runs an op: on the caller's thread until it first waits, and from then on on the hub's.
//!
//! So a small op's message leaves with no thread hop, and the hub goes on with the op as soon as the answer is in.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Wake, Waker},
};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime;

struct Task {
    future: Mutex<Option<BoxFuture<'static, ()>>>,
    queued: AtomicBool,
    runtime: runtime::Handle,
}

impl Task {
    fn poll(self: Arc<Self>) {
        let waker = Waker::from(self.clone());
        let mut future = self.future.lock();
        if future.as_mut().is_some_and(|future| {
            future
                .as_mut()
                .poll(&mut Context::from_waker(&waker))
                .is_ready()
        }) {
            *future = None;
        }
    }
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        if !self.queued.swap(true, SeqCst) {
            self.runtime.clone().spawn(async move {
                self.queued.store(false, SeqCst);
                self.poll();
            });
        }
    }
}

pub(crate) fn start(runtime: &runtime::Handle, future: impl Future<Output = ()> + Send + 'static) {
    // Free of the budget of a tokio task that may be calling, which would put off what must happen in call order.
    let future = Box::pin(tokio::task::unconstrained(future));
    let _timers = runtime.enter();
    Arc::new(Task {
        future: Mutex::new(Some(future)),
        queued: false.into(),
        runtime: runtime.clone(),
    })
    .poll();
}

/// Moves to the hub's thread, or if already there, lets its other work have a turn.
pub(crate) async fn give_way() {
    let mut yielded = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return std::task::Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        std::task::Poll::Pending
    })
    .await;
}
