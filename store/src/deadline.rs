//! The errors for deadlines that have passed.

use std::time::Duration;

use actix_mesh::{Fault, SendError};
use actix_mesh_runtime::Deadline;

use crate::error::Error;

/// How long a call may take if its caller has set no limit.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) trait DeadlineExt {
    /// The error that says what didn't happen in time.
    fn missed(&self, waiting_for: impl Into<String>) -> Error;

    /// The error for a failed message to an actor whose role is `whom`.
    fn unanswered(&self, whom: &str, error: SendError) -> Error;
}

impl DeadlineExt for Deadline {
    fn missed(&self, waiting_for: impl Into<String>) -> Error {
        Error::Timeout {
            limit: self.limit(),
            waiting_for: waiting_for.into(),
        }
    }

    fn unanswered(&self, whom: &str, error: SendError) -> Error {
        match error.fault() {
            Fault::Timeout(_) => self.missed(format!("{whom}, {}", error.actor())),
            _ => error.into(),
        }
    }
}
