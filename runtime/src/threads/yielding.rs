//! Letting other tasks run.

use std::{future::poll_fn, task::Poll};

/// Yields once, and asks to be polled again at once.
///
/// Within an [`Op`](crate::Op) that began on its caller's thread, this moves the rest of it to the
/// runtime's threads. Tokio's own `yield_now` would not do: it waits for the current thread's
/// scheduler, which may be that of a caller who has started the op and then blocks.
pub async fn yield_now() {
    let mut has_yielded = false;
    poll_fn(|cx| {
        if has_yielded {
            return Poll::Ready(());
        }
        has_yielded = true;
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
