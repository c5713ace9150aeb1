//! Picks one live actor of a mesh, and another if that turns out to be gone.
//!
//! A proc learns of a death only from a link, so it may pick an actor whose proc it has never
//! reached. A call moves on only if it is known not to have been delivered, and never goes to one
//! actor twice. So it is handled at most once, and it ends.

use std::{
    hash::{BuildHasher, RandomState},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use actix_mesh_runtime::Deadline;

use crate::{Accepts, Cause, Fault, RemoteAddr, RemoteMessage, Request, SendError};

/// The index of a random actor whose proc is not known to be gone, or of any if all are.
pub(super) fn pick<A>(actors: &[RemoteAddr<A>]) -> usize {
    let first = random_below(actors.len());
    if !actors[first].target.is_known_gone() {
        return first;
    }

    // The next in line would get the dead one's share as well as its own.
    let live = (0..actors.len()).filter(|&index| !actors[index].target.is_known_gone());
    match &live.collect::<Vec<_>>()[..] {
        [] => first,
        live => live[random_below(live.len())],
    }
}

fn random_below(bound: usize) -> usize {
    // Each `RandomState` has new keys, which is random enough for spreading load.
    RandomState::new().hash_one(()) as usize % bound
}

/// A call to any one actor of a mesh. The message is on its way already; any executor can await
/// this.
///
/// # Cancel safety
///
/// As for [`Request`].
#[must_use = "dropping a call withdraws its message"]
pub struct AnyCall<A, M: RemoteMessage> {
    untried: Vec<RemoteAddr<A>>,
    message: M,
    request: Request<M::Result>,
    deadline: Option<Deadline>,
}

// The message is never pinned.
impl<A, M: RemoteMessage> Unpin for AnyCall<A, M> {}

impl<A: Accepts<M>, M: RemoteMessage + Clone> AnyCall<A, M> {
    pub(super) fn new(actors: &[RemoteAddr<A>], message: M) -> Self {
        let mut untried = actors.to_vec();
        let first = untried.swap_remove(pick(actors));

        Self {
            untried,
            request: first.send(message.clone()),
            message,
            deadline: None,
        }
    }

    /// Gives up after `limit` from now, however many actors have been tried.
    pub fn timeout(self, limit: Duration) -> Self {
        Self {
            request: self.request.timeout(limit),
            deadline: Some(Deadline::after(limit)),
            ..self
        }
    }
}

impl<A: Accepts<M>, M: RemoteMessage + Clone> Future for AnyCall<A, M> {
    type Output = Result<M::Result, SendError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();

        loop {
            match ready!(Pin::new(&mut this.request).poll(cx)) {
                Err(error) if may_go_elsewhere(&error) && !this.untried.is_empty() => {}
                outcome => return Poll::Ready(outcome),
            }

            let next = this.untried.swap_remove(pick(&this.untried));
            let request = next.send(this.message.clone());
            this.request = match this.deadline {
                Some(deadline) => request.timeout(deadline.left()),
                None => request,
            };
        }
    }
}

fn may_go_elsewhere(error: &SendError) -> bool {
    match error.fault() {
        Fault::Ended(Cause::LocalStop | Cause::Forked) => false,
        Fault::Ended(_) => error.is_undelivered(),
        _ => false,
    }
}
