//! Receives that wait for messages, and messages that wait for receives.

use std::sync::Arc;

use tokio::sync::oneshot;

use crate::{
    Error, Source,
    context::AbortSignal,
    matching::Matcher,
    wire::{Envelope, SendId},
};

/// A message that has reached this rank.
pub(crate) struct Arrival {
    pub from: usize,
    pub envelope: Envelope,
}

/// A receive that waits for its message.
pub(super) struct PostedReceive {
    /// What its op withdraws it by.
    pub id: u64,
    pub signal: Arc<AbortSignal>,
    pub reply: oneshot::Sender<Result<Arrival, Error>>,
}

#[derive(Default)]
pub(super) struct Inbox(Matcher<Arrival, PostedReceive>);

impl Inbox {
    /// Gives a message to the oldest receive that takes it, or keeps it.
    pub fn deliver(&mut self, tag: u64, mut arrival: Arrival) {
        while let Some((matched, receive)) = self.0.arrive(tag, arrival.from, arrival) {
            match receive.signal.check() {
                Ok(()) => {
                    let _ = receive.reply.send(Ok(matched));
                    return;
                }
                // A cancelled receive takes nothing, even if it has not got round to withdrawing.
                Err(error) => {
                    let _ = receive.reply.send(Err(error));
                    arrival = matched;
                }
            }
        }
    }

    /// Takes the oldest message from `source` that waits.
    pub fn take_message(&mut self, tag: u64, source: &Source) -> Option<Arrival> {
        self.0.take_message(tag, |from, _| source.includes(from))
    }

    /// Drops a message that its sender has given up on, unless a receive already has it.
    pub fn cancel_message(&mut self, tag: u64, sender: usize, send_id: SendId) {
        self.0.take_message(tag, |from, arrival| {
            from == sender && arrival.envelope.send_id == send_id
        });
    }

    /// Keeps a receive for which [`Self::take_message`] found nothing.
    pub fn post_receive(&mut self, tag: u64, source: Source, receive: PostedReceive) {
        self.0.post(tag, source, receive);
    }

    /// Drops a receive whose op has given up, unless it was already answered.
    pub fn cancel_receive(&mut self, tag: u64, id: u64) {
        self.0.take_receive(tag, |receive| receive.id == id);
    }

    /// Answers with `error` every receive whose source will send no more.
    pub fn fail_receives(&mut self, is_gone: impl Fn(&Source) -> bool, error: &Error) {
        for receive in self.0.take_receives(is_gone) {
            let _ = receive.reply.send(Err(error.clone()));
        }
    }
}
