//! A recipient's message on its way.

use std::{
    marker::PhantomData,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use serde::de::DeserializeOwned;
use tokio::time::{Sleep, sleep};

use super::outbox::{Outbox, Progress};
use crate::{
    Fault, SendError,
    actor::{Binding, open_reply},
    codec::Form,
    error::Failure,
    limits::SERVER_WAIT,
    link::{Mode, Outcome},
};

/// The outcome of a send through a [`RemoteRecipient`](crate::RemoteRecipient). The message is on
/// its way already; any executor can await this.
///
/// # Cancel safety
///
/// As for [`Request`](crate::Request).
#[must_use = "dropping a request withdraws its message; \
              do_send is for messages that nobody waits for"]
pub struct RecipientRequest<R> {
    outbox: Arc<Outbox>,
    message: &'static str,
    mode: Mode,
    /// Its number in the outbox, or why it has none. `None` once it has given its result.
    sent: Option<Result<u64, Failure>>,
    /// The caller's timeout. With none, the timer bounds only the wait for an absent actor.
    limit: Option<Duration>,
    timer: Option<Pin<Box<Sleep>>>,
    result: PhantomData<fn() -> R>,
}

impl<R> RecipientRequest<R> {
    pub(super) fn new(
        outbox: Arc<Outbox>,
        message: &'static str,
        mode: Mode,
        sent: Result<u64, Failure>,
    ) -> Self {
        Self {
            outbox,
            message,
            mode,
            sent: Some(sent),
            limit: None,
            timer: None,
            result: PhantomData,
        }
    }

    /// Gives up after `limit` from now. With none, a request waits 30 s for an actor that is gone
    /// to come back, and for as long as it takes for one that is there to answer.
    pub fn timeout(mut self, limit: Duration) -> Self {
        if self.outbox.node.check_not_forked().is_ok() {
            self.limit = Some(limit);
            self.start_timer(limit);
        }
        self
    }

    fn start_timer(&mut self, limit: Duration) {
        let _timers = self.outbox.node.io.enter();
        self.timer = Some(Box::pin(sleep(limit)));
    }

    fn poll_outcome(&mut self, number: u64, cx: &mut Context<'_>) -> Poll<Outcome> {
        if let Err(forked) = self.outbox.node.check_not_forked() {
            return Poll::Ready(Err(Failure::unknown(Fault::Ended(forked.into()))));
        }

        match self.outbox.poll(number, cx) {
            Progress::Ended(outcome) => return Poll::Ready(outcome),
            Progress::Sent if self.limit.is_none() => return Poll::Pending,
            Progress::Held if self.timer.is_none() => self.start_timer(SERVER_WAIT),
            Progress::Sent | Progress::Held => {}
        }

        let timer = self.timer.as_mut().expect("it was started by now");
        ready!(timer.as_mut().poll(cx));

        let fault = Fault::Timeout(self.limit.unwrap_or(SERVER_WAIT));
        Poll::Ready(self.outbox.withdraw(number, fault))
    }
}

impl<R: DeserializeOwned + 'static> Future for RecipientRequest<R> {
    type Output = Result<R, SendError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();

        let outcome = match this.sent.clone() {
            Some(Ok(number)) => ready!(this.poll_outcome(number, cx)),
            Some(Err(failure)) => Err(failure),
            None => panic!("a RecipientRequest was polled after it ended"),
        };
        this.sent = None;

        // A one-way send ends with the mesh's own empty answer.
        let form = match this.mode {
            Mode::Call => Form::Described,
            Mode::Post | Mode::Try => Form::Compact,
        };
        let _binding = Binding::to(&this.outbox.node);
        let reply = outcome.and_then(|body| open_reply(body, form).map_err(Failure::unknown));

        let failed = |failure| SendError::new(this.outbox.actor(), this.message, failure);
        Poll::Ready(reply.map_err(failed))
    }
}

impl<R> Drop for RecipientRequest<R> {
    fn drop(&mut self) {
        if let Some(Ok(number)) = self.sent
            && self.outbox.node.check_not_forked().is_ok()
        {
            let _unwanted = self.outbox.withdraw(number, Fault::NoReply);
        }
    }
}
