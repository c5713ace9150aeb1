//! Letting other work run.

use std::{cell::Cell, future::poll_fn, task::Poll};

thread_local!(static IS_ENGINE: Cell<bool> = const { Cell::new(false) });

pub(crate) fn mark_engine_thread() {
    IS_ENGINE.set(true);
}

/// Makes a call that may block for long. An engine thread first hands its other work to a new thread.
pub(crate) fn blocking<T>(call: impl FnOnce() -> T) -> T {
    if IS_ENGINE.get() {
        tokio::task::block_in_place(call)
    } else {
        call()
    }
}

/// Yields once. Tokio's own yield waits for the current thread's scheduler, which may be that of a caller who has
/// started an op and then blocks.
pub(crate) async fn give_way() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
