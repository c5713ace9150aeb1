//! A process that this proc spawned, as the rest of the proc sees it.

use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::roster::Coordinates;
use crate::Cause;

#[derive(Clone)]
pub(crate) struct Child {
    /// `None` if another host started it, or it has yet to start.
    pub pid: Option<u32>,
    pub coordinates: Coordinates,
    /// Cancelling it makes the child stop.
    pub stop: CancellationToken,
    /// It gets the cause when the process exits, and closes once all has been cleaned up.
    pub exit: watch::Receiver<Option<Cause>>,
    /// This proc is its parent, and didn't have another host start it.
    pub is_local: bool,
    /// This proc has started it for a proc on another host.
    pub has_remote_owner: bool,
}

impl Child {
    pub fn runs_here(&self) -> bool {
        self.is_local && self.exit.borrow().is_none()
    }

    /// Waits until its process has exited.
    pub async fn exited(mut self) -> Cause {
        match self.exit.wait_for(Option::is_some).await.as_deref() {
            Ok(Some(cause)) => cause.clone(),
            _ => Cause::LocalStop,
        }
    }

    /// Waits until it has exited, what it started has too, and its last output has been passed on.
    pub async fn finished(mut self) -> Cause {
        while self.exit.changed().await.is_ok() {}
        self.exited().await
    }
}
