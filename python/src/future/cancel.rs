//! Cancels an op from outside the future that owns it.

use std::{future::poll_fn, task::Poll};

use futures_util::FutureExt;
use tokio::sync::oneshot;

/// Gives a future that runs `op` to its end, and a function that has `cancel` called on the op.
/// That function is what `Future::on_cancel` takes.
pub(crate) fn cancellable<F: Future + Unpin>(
    mut op: F,
    cancel: fn(&F),
) -> (impl Future<Output = F::Output>, impl FnOnce() + Send) {
    let (ask, asked) = oneshot::channel();
    let mut asked = asked.fuse();

    let run = poll_fn(move |cx| {
        if let Poll::Ready(Ok(())) = asked.poll_unpin(cx) {
            cancel(&op);
        }
        op.poll_unpin(cx)
    });
    let ask_to_cancel = move || {
        let _has_ended = ask.send(());
    };
    (run, ask_to_cancel)
}
