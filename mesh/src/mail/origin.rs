//! The way back to a message's sender.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use tokio::sync::{broadcast, oneshot};

use crate::{
    ActorId, SendError, Undelivered,
    codec::Payload,
    error::Failure,
    link::{Body, Credit, Link, Outcome},
};

/// Where failed one-way messages are reported.
pub(crate) struct Reports {
    pub listeners: broadcast::Sender<Undelivered>,
    pub total: AtomicU64,
}

impl Reports {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            listeners: broadcast::Sender::new(256),
            total: AtomicU64::new(0),
        })
    }

    pub fn report(&self, error: SendError, count: u64) {
        let before = self.total.fetch_add(count, Relaxed);
        // Ever more rarely, so that a flood of failures is no flood of logs.
        if before < 16 || before.leading_zeros() != (before + count).leading_zeros() {
            tracing::warn!(%error, count, total = before + count, "one-way messages failed");
        }
        let _ = self.listeners.send(Undelivered { error, count });
    }
}

pub(crate) enum Origin {
    /// `call` is zero for a one-way message.
    Remote {
        link: Arc<Link>,
        call: u64,
    },
    LocalCall {
        ticket: u64,
        outcome: oneshot::Sender<Outcome>,
    },
    /// A one-way message whose sender waits for it to be taken.
    LocalPost {
        ticket: u64,
        outcome: oneshot::Sender<Outcome>,
    },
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

    /// Whether this is the send `id` of `link`, or with no link, of this proc.
    pub fn is(&self, from: Option<&Arc<Link>>, id: u64) -> bool {
        match (self, from) {
            (Self::Remote { link, call }, Some(from)) => *call == id && Arc::ptr_eq(link, from),
            (Self::LocalCall { ticket, .. } | Self::LocalPost { ticket, .. }, None) => {
                *ticket == id
            }
            _ => false,
        }
    }

    pub fn return_credit(&self, actor: &str, cost: usize) {
        if let Self::Remote { link, call } = self {
            link.return_credit(
                actor,
                Credit {
                    bytes: cost,
                    one_way: u64::from(*call == 0),
                },
            );
        }
    }

    pub fn succeed(self, body: Body) {
        match (self, body) {
            (
                Self::Remote {
                    link,
                    call: call @ 1..,
                },
                Body::Wire(payload),
            ) => link.reply(call, Ok(payload)),
            (Self::LocalCall { outcome, .. } | Self::LocalPost { outcome, .. }, body) => {
                drop(outcome.send(Ok(body)))
            }
            _ => {}
        }
    }

    /// Lets a sender that only waits for room go on.
    pub fn release(&mut self) {
        if matches!(self, Self::LocalPost { .. }) {
            std::mem::replace(self, Self::LocalOneWay).succeed(Body::Wire(Payload::default()));
        }
    }

    pub fn fail(self, actor: &ActorId, message: &str, failure: Failure, reports: &Reports) {
        match self {
            Self::Remote { link, call: 0 } => link.bounce(actor.name(), message, failure),
            Self::Remote { link, call } => link.reply(call, Err(failure)),
            Self::LocalCall { outcome, .. } | Self::LocalPost { outcome, .. } => {
                drop(outcome.send(Err(failure)))
            }
            Self::LocalOneWay => reports.report(
                SendError::new(actor.clone(), message.to_owned(), failure),
                1,
            ),
        }
    }
}
