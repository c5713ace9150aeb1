//! The way back to a message's sender.

use std::{mem, sync::Arc};

use tokio::sync::oneshot;

use super::reports::Reports;
use crate::{
    ActorId, SendError,
    error::Failure,
    link::{Body, Credit, Link, Outcome},
};

/// Who sent a message, and what they wait for.
pub(crate) enum Origin {
    /// Another proc. `call` is zero for a one-way message.
    Remote { link: Arc<Link>, call: u64 },
    /// A sender in this proc that waits for the reply.
    LocalCall {
        ticket: u64,
        outcome: oneshot::Sender<Outcome>,
    },
    /// A sender in this proc that waits until its one-way message is taken from the mailbox.
    LocalPost {
        ticket: u64,
        outcome: oneshot::Sender<Outcome>,
    },
    /// A sender in this proc that waits for nothing.
    LocalOneWay,
}

impl Origin {
    pub fn wants_reply(&self) -> bool {
        matches!(
            self,
            Self::LocalCall { .. } | Self::Remote { call: 1.., .. }
        )
    }

    pub fn is_remote(&self) -> bool {
        matches!(self, Self::Remote { .. })
    }

    /// Whether the sender is a proc whose link has ended.
    pub(super) fn is_disconnected(&self) -> bool {
        matches!(self, Self::Remote { link, .. } if link.has_ended())
    }

    /// Whether this is the send `id` of the link `from`, or with no link, of this proc.
    pub(super) fn is(&self, from: Option<&Arc<Link>>, id: u64) -> bool {
        match (self, from) {
            (Self::Remote { link, call }, Some(from)) => *call == id && Arc::ptr_eq(link, from),
            (Self::LocalCall { ticket, .. } | Self::LocalPost { ticket, .. }, None) => {
                *ticket == id
            }
            _ => false,
        }
    }

    /// Gives back the credit of a message that has left the mailbox of `actor`.
    pub fn return_credit(&self, actor: &str, cost: usize) {
        if let Self::Remote { link, call } = self {
            link.return_credit(actor, Credit::of_message(cost, *call));
        }
    }

    /// Gives the sender its reply, if it waits for one. Another proc's must be serialized.
    pub fn succeed(self, body: Body) {
        match self {
            Self::Remote { call: 0, .. } | Self::LocalOneWay => {}
            Self::Remote { link, call } => {
                if let Body::Wire(payload) = body {
                    link.reply(call, Ok(payload));
                }
            }
            Self::LocalCall { outcome, .. } | Self::LocalPost { outcome, .. } => {
                let _ = outcome.send(Ok(body));
            }
        }
    }

    /// Lets a sender that only waits for room go on.
    pub(super) fn release(&mut self) {
        if matches!(self, Self::LocalPost { .. }) {
            let post = mem::replace(self, Self::LocalOneWay);
            post.succeed(Body::empty());
        }
    }

    /// Tells the sender, or else its proc's reports, that the message has failed.
    pub fn fail(self, actor: &ActorId, message: &str, failure: Failure, reports: &Reports) {
        match self {
            Self::Remote { link, call: 0 } => link.bounce(actor.name(), message, failure),
            Self::Remote { link, call } => link.reply(call, Err(failure)),
            Self::LocalCall { outcome, .. } | Self::LocalPost { outcome, .. } => {
                let _ = outcome.send(Err(failure));
            }
            Self::LocalOneWay => {
                let error = SendError::new(actor.clone(), message.to_owned(), failure);
                reports.report(error, 1);
            }
        }
    }
}
