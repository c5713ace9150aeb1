//! Runs an op: on the caller's thread until it first waits, and from then on on the hub's.
//!
//! So a small op's message leaves with no thread hop, and the hub goes on with the op as soon as the answer is in.

use std::{
    panic::AssertUnwindSafe,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Wake, Waker},
};

use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::runtime;

use crate::Error;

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

/// Makes a panic in `op` its error, since somebody waits for it to end.
pub(crate) async fn catch_panic<T>(
    rank: usize,
    op: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    AssertUnwindSafe(op)
        .catch_unwind()
        .await
        .unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied());
            let message = text.unwrap_or("(no message)").to_owned();
            Err(Error::Panicked { rank, message })
        })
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
