//! A message on its way.

use std::{
    marker::PhantomData,
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use serde::de::DeserializeOwned;
use tokio::time::{Sleep, sleep};

use super::{binding::Binding, body::open_reply, target::Target};
use crate::{
    Cause, Fault, SendError,
    codec::{self, Form, Payload},
    error::Failure,
    link::{Body, Mode, Outcome, Pending, Sent},
};

enum Stage {
    /// The send went through at once.
    Sent,
    /// It failed at once.
    Failed(SendError),
    Waiting {
        target: Arc<Target>,
        pending: Pending,
    },
    /// The request has given its result.
    Finished,
}

/// A request's deadline. Its timer is the I/O thread's, so any executor can poll it.
struct Timer {
    sleep: Pin<Box<Sleep>>,
    limit: Duration,
}

/// The outcome of a send. The message is on its way already; any executor can await this.
///
/// # Cancel safety
///
/// Dropping it withdraws the message if its handler has not started, so it may or may not be
/// handled.
#[must_use = "dropping a request withdraws its message; \
              do_send is for messages that nobody waits for"]
pub struct Request<R> {
    message: &'static str,
    /// The form that the reply will have.
    form: Form,
    stage: Stage,
    timer: Option<Timer>,
    result: PhantomData<fn() -> R>,
}

impl<R> Request<R> {
    pub(super) fn new(target: &Arc<Target>, message: &'static str, form: Form, sent: Sent) -> Self {
        let stage = match sent {
            Ok(Some(pending)) => Stage::Waiting {
                target: target.clone(),
                pending,
            },
            Ok(None) => Stage::Sent,
            Err(failure) => Stage::Failed(SendError::new(target.id.clone(), message, failure)),
        };

        Self {
            message,
            form,
            stage,
            timer: None,
            result: PhantomData,
        }
    }

    /// Sends what is serialized already, as a cast does.
    pub(crate) fn send_payload(
        target: &Arc<Target>,
        message: &'static str,
        payload: Result<Payload, Fault>,
        mode: Mode,
    ) -> Self {
        let sent = match payload {
            Ok(payload) => target.send_body(message, Body::Wire(payload), mode),
            Err(fault) => Err(Failure::undelivered(fault)),
        };
        Self::new(target, message, target.reply_form(mode), sent)
    }

    /// Sends one of the messages that every mailbox takes.
    pub(crate) fn send_built_in(target: &Arc<Target>, message: &'static str) -> Self {
        let sent = target.send_body(message, Body::empty(), Mode::Call);
        Self::new(target, message, Form::Compact, sent)
    }

    /// Gives up after `limit` from now. With none, a request ends with its reply or the end of its
    /// actor or proc.
    pub fn timeout(mut self, limit: Duration) -> Self {
        if let Stage::Waiting { target, .. } = &self.stage {
            let _timers = target.node.io.enter();
            let sleep = Box::pin(sleep(limit));
            self.timer = Some(Timer { sleep, limit });
        }
        self
    }
}

/// Sends `message`, which is never answered, and waits for its failure to tell how the mailbox
/// ended.
pub(super) fn await_end(
    target: &Arc<Target>,
    message: &'static str,
) -> impl Future<Output = Cause> + Send + use<> {
    let request = Request::<()>::send_built_in(target, message);

    async {
        match request.await.as_ref().map_err(SendError::fault) {
            Err(Fault::Ended(cause)) => cause.clone(),
            _ => Cause::Stopped,
        }
    }
}

fn poll_outcome(
    target: &Target,
    pending: &mut Pending,
    timer: &mut Option<Timer>,
    cx: &mut Context<'_>,
) -> Poll<Outcome> {
    if let Err(forked) = target.node.check_not_forked() {
        return Poll::Ready(Err(Failure::unknown(Fault::Ended(forked.into()))));
    }

    match Pin::new(&mut pending.outcome).poll(cx) {
        Poll::Ready(Ok(outcome)) => return Poll::Ready(outcome),
        Poll::Ready(Err(_)) => return Poll::Ready(Err(Failure::unknown(Fault::NoReply))),
        Poll::Pending => {}
    }

    let Some(timer) = timer else {
        return Poll::Pending;
    };
    ready!(timer.sleep.as_mut().poll(cx));

    // An outcome that came just before the withdrawal still counts.
    let may_have_run = !target.withdraw(pending.ticket);
    Poll::Ready(match pending.outcome.try_recv() {
        Ok(outcome) => outcome,
        Err(_) => Err(Failure::new(Fault::Timeout(timer.limit), may_have_run)),
    })
}

impl<R: DeserializeOwned + 'static> Future for Request<R> {
    type Output = Result<R, SendError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();

        if let Stage::Waiting { target, pending } = &mut this.stage {
            let outcome = ready!(poll_outcome(target, pending, &mut this.timer, cx));

            let _binding = Binding::to(&target.node);
            let reply =
                outcome.and_then(|body| open_reply(body, this.form).map_err(Failure::unknown));
            let result =
                reply.map_err(|failure| SendError::new(target.id.clone(), this.message, failure));

            this.stage = Stage::Finished;
            return Poll::Ready(result);
        }

        match mem::replace(&mut this.stage, Stage::Finished) {
            Stage::Sent => {
                let unit =
                    codec::decode(&[]).expect("only one-way sends end at once, and () is empty");
                Poll::Ready(Ok(unit))
            }
            Stage::Failed(error) => Poll::Ready(Err(error)),
            Stage::Waiting { .. } | Stage::Finished => {
                panic!("a Request was polled after it ended")
            }
        }
    }
}

impl<R> Drop for Request<R> {
    fn drop(&mut self) {
        if let Stage::Waiting { target, pending } = &self.stage {
            target.withdraw(pending.ticket);
        }
    }
}
