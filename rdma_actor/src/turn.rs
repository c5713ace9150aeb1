//! Letting other work run.

use std::{future::poll_fn, task::Poll};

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
