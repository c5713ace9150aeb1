//! Where a proc reports its failed one-way messages, since their senders don't wait to hear.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use futures_util::{Stream, StreamExt, stream};
use tokio::sync::broadcast::{self, error::RecvError};

use crate::{Fault, SendError, Undelivered};

/// A listener that is further behind than this misses the oldest reports.
const MAX_LAG: usize = 256;
/// So many failures are all logged.
const ALWAYS_LOGGED: u64 = 16;

pub(crate) struct Reports {
    listeners: broadcast::Sender<Undelivered>,
    total: AtomicU64,
}

impl Reports {
    pub(super) fn new() -> Self {
        Self {
            listeners: broadcast::Sender::new(MAX_LAG),
            total: AtomicU64::new(0),
        }
    }

    /// Reports that `count` messages have failed alike.
    pub fn report(&self, error: SendError, count: u64) {
        let before = self.total.fetch_add(count, Relaxed);
        let total = before + count;

        // Logs come ever more rarely, so that a flood of failures is no flood of logs.
        let passed_power_of_two = before.leading_zeros() != total.leading_zeros();
        if is_for_a_missing_plugin(&error) {
            tracing::debug!(%error, count, total, "a plugin's one-way messages failed");
        } else if before < ALWAYS_LOGGED || passed_power_of_two {
            tracing::warn!(%error, count, total, "one-way messages failed");
        }

        let _ = self.listeners.send(Undelivered { error, count });
    }

    /// How many messages have failed so far.
    pub fn total(&self) -> u64 {
        self.total.load(Relaxed)
    }

    /// The reports from now on.
    pub fn subscribe(&self) -> impl Stream<Item = Undelivered> + Send + Unpin + use<> {
        let reports = stream::unfold(self.listeners.subscribe(), |mut listener| async {
            loop {
                match listener.recv().await {
                    Ok(report) => return Some((report, listener)),
                    Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => return None,
                }
            }
        });
        reports.boxed()
    }
}

/// Plugins, whose actors' names start with `$`, find out themselves when a counterpart is missing,
/// and tell the user if it matters. Their last messages to one are lost as a matter of course.
fn is_for_a_missing_plugin(error: &SendError) -> bool {
    error.actor().name().starts_with('$')
        && matches!(error.fault(), Fault::Ended(_) | Fault::NoSuchActor)
}
