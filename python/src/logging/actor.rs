//! Which Python actor a thread is working for.

use std::{cell::RefCell, future::poll_fn, pin::pin, sync::Arc};

use pyo3::prelude::*;

/// An actor's name and rank.
pub(super) type Actor = (String, usize);

thread_local!(static CURRENT: RefCell<Option<Arc<Actor>>> = const { RefCell::new(None) });

/// From now on, this thread's records are that actor's.
#[pyfunction]
pub(crate) fn log_for_actor(name: &str, rank: usize) {
    CURRENT.set(Some(Arc::new((name.to_owned(), rank))));
}

pub(super) fn of_this_thread() -> Option<Arc<Actor>> {
    // A thread's last destructors may log too.
    CURRENT.try_with(|current| current.borrow().clone()).ok()?
}

/// Gives the future's records this thread's actor, on whichever thread it runs.
pub(crate) fn for_this_actor<F: Future>(future: F) -> impl Future<Output = F::Output> {
    let mut actor = of_this_thread();

    async move {
        let mut future = pin!(future);
        let poll = poll_fn(|cx| {
            let before = CURRENT.replace(actor.take());
            let polled = future.as_mut().poll(cx);
            actor = CURRENT.replace(before);
            polled
        });
        poll.await
    }
}
