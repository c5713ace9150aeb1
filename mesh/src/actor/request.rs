//! A message on its way.

use std::{
    marker::PhantomData,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use serde::de::DeserializeOwned;
use tokio::time::Sleep;

use super::{addr::Target, binding::Binding};
use crate::{
    Cause, Fault, SendError,
    codec::{self, Envelope, Form},
    error::Failure,
    link::{Body, Outcome, Pending},
};

/// A value that stays in its proc, marked with the type of its receiver, `A`.
pub(super) struct Local<A, T>(pub T, pub PhantomData<fn() -> A>);

/// Opens what was sent to an `A`. Gives the form that a serialized reply must take too.
pub(super) fn open<A: 'static, T: DeserializeOwned + 'static>(
    body: Body,
    envelope: Envelope,
) -> Result<(T, Form), Fault> {
    match body {
        Body::Wire(payload) => envelope.open(&payload),
        Body::Value(value) => match value.downcast::<Local<A, T>>() {
            Ok(local) => Ok((local.0, Form::Compact)),
            Err(_) => Err(envelope.wrong_actor(None)),
        },
    }
}

fn open_reply<R: DeserializeOwned + 'static>(body: Body, form: Form) -> Result<R, Fault> {
    match body {
        Body::Wire(payload) => form.decode(&payload),
        Body::Value(value) => value
            .downcast()
            .map(|value| *value)
            .map_err(|_| Fault::NoHandler),
    }
}

enum Stage {
    /// The send went through at once.
    Sent,
    Failed(SendError),
    Waiting(Arc<Target>, Pending),
    Finished,
}

/// The outcome of a send. The message is on its way already; any executor can await this.
///
/// # Cancel safety
///
/// Dropping it withdraws the message if its handler has not started, so it may or may not be handled.
#[must_use = "dropping a request withdraws its message; do_send is for messages that nobody waits for"]
pub struct Request<R> {
    message: &'static str,
    /// The form that the reply will have.
    form: Form,
    stage: Stage,
    deadline: Option<(Pin<Box<Sleep>>, Duration)>,
    result: PhantomData<fn() -> R>,
}

impl<R> Request<R> {
    pub(super) fn new(
        target: &Arc<Target>,
        message: &'static str,
        form: Form,
        sent: Result<Option<Pending>, Failure>,
    ) -> Self {
        let stage = match sent {
            Ok(Some(pending)) => Stage::Waiting(target.clone(), pending),
            Ok(None) => Stage::Sent,
            Err(failure) => Stage::Failed(SendError::new(target.id.clone(), message, failure)),
        };
        Self {
            message,
            form,
            stage,
            deadline: None,
            result: PhantomData,
        }
    }

    /// Gives up after `limit` from now. With none, a request ends with its reply or the end of its actor or proc.
    pub fn timeout(mut self, limit: Duration) -> Self {
        if let Stage::Waiting(target, _) = &self.stage {
            let _timers = target.node.io.enter();
            self.deadline = Some((Box::pin(tokio::time::sleep(limit)), limit));
        }
        self
    }
}

fn poll_outcome(
    target: &Target,
    pending: &mut Pending,
    deadline: &mut Option<(Pin<Box<Sleep>>, Duration)>,
    cx: &mut Context<'_>,
) -> Poll<Outcome> {
    if target.node.fork_guard.is_forked() {
        return Poll::Ready(Err(Failure::unknown(Fault::Ended(Cause::Forked))));
    }
    if let Poll::Ready(outcome) = Pin::new(&mut pending.outcome).poll(cx) {
        return Poll::Ready(outcome.unwrap_or(Err(Failure::unknown(Fault::NoReply))));
    }
    let Some((sleep, limit)) = deadline else {
        return Poll::Pending;
    };
    std::task::ready!(sleep.as_mut().poll(cx));
    let may_have_run = !target.withdraw(pending.ticket);
    Poll::Ready(
        pending
            .outcome
            .try_recv()
            .unwrap_or(Err(Failure::new(Fault::Timeout(*limit), may_have_run))),
    )
}

impl<R: DeserializeOwned + 'static> Future for Request<R> {
    type Output = Result<R, SendError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        if let Stage::Waiting(target, pending) = &mut this.stage {
            let outcome = std::task::ready!(poll_outcome(target, pending, &mut this.deadline, cx));
            let _binding = Binding::to(&target.node);
            let result =
                outcome.and_then(|body| open_reply(body, this.form).map_err(Failure::unknown));
            let result =
                result.map_err(|failure| SendError::new(target.id.clone(), this.message, failure));
            this.stage = Stage::Finished;
            return Poll::Ready(result);
        }
        match std::mem::replace(&mut this.stage, Stage::Finished) {
            Stage::Sent => Poll::Ready(Ok(
                codec::decode(&[]).expect("only one-way sends end at once, and () is empty")
            )),
            Stage::Failed(error) => Poll::Ready(Err(error)),
            _ => panic!("a Request was polled after it ended"),
        }
    }
}

impl<R> Drop for Request<R> {
    fn drop(&mut self) {
        if let Stage::Waiting(target, pending) = &self.stage {
            target.withdraw(pending.ticket);
        }
    }
}
