//! A send and its outcome, in the terms that links and mailboxes share.

use std::any::Any;

use tokio::sync::oneshot;

use crate::{codec::Payload, error::Failure};

/// A message or a reply: serialized, or as it is when it stays in its proc.
pub(crate) enum Body {
    Wire(Payload),
    Value(Box<dyn Any + Send>),
}

impl Body {
    /// The serialized form of `()`, which is what a one-way send ends with.
    #[inline]
    pub fn empty() -> Self {
        Self::Wire(Payload::default())
    }
}

/// How a send ends.
pub(crate) type Outcome = Result<Body, Failure>;

/// How a send begins. `Ok(None)` means that it has already ended well.
pub(crate) type Sent = Result<Option<Pending>, Failure>;

/// What a sender waits for.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    /// It waits for the reply.
    Call,
    /// The message is one-way, and the sender waits until there is room for it.
    Post,
    /// The message is one-way, and the sender can't wait. It is refused if the actor is far behind.
    Try,
}

/// A send that has not ended yet.
pub(crate) struct Pending {
    /// Names the send to the link or mailbox that has it, so that it can be withdrawn.
    pub ticket: u64,
    pub outcome: oneshot::Receiver<Outcome>,
}

/// A message for an actor in another proc.
pub(crate) struct Outgoing {
    /// Its name in `remote!`.
    pub message: &'static str,
    /// The sender's tracing span, if it was in one.
    pub trace: String,
    pub payload: Payload,
    pub mode: Mode,
}
