//! Ends exposures.
//!
//! Revoking an exposure makes its handles fail at once. Its memory is released later, when nothing
//! can reach it: no thread of this proc has it pinned, and no transport holds it for a peer. That
//! is usually at once too. If a stalled peer puts it off past the caller's deadline, the memory is
//! *quarantined*: the caller is told so, and the engine keeps the memory for as long as it takes.

use std::{sync::Arc, time::Duration};

use actix_mesh_runtime::Deadline;
use futures_util::future::join_all;

use super::base::Base;
use crate::{Error, ErrorKind, table::Entry};

impl Base {
    /// Revokes an exposure now, and releases its memory as soon as that is safe.
    pub fn retire(self: &Arc<Self>, entry: &Arc<Entry>) {
        // A fork shares the control file with its parent, whose exposure this is.
        if self.check_not_forked().is_err() || !entry.revoke() {
            return;
        }

        let is_in_use = entry.is_pinned() || self.backends().any(|backend| backend.holds(entry));
        if !is_in_use {
            self.release(entry);
            return;
        }

        let base = self.clone();
        let entry = entry.clone();
        self.context.runtime.spawn(async move {
            join_all(base.backends().map(|backend| backend.release(&entry))).await;
            entry.unpinned().await;
            base.release(&entry);
        });
    }

    fn release(&self, entry: &Arc<Entry>) {
        self.context.table.remove(entry);
        entry.release();
    }

    /// Waits until a retired exposure's memory has been released. Any executor can poll this.
    pub async fn released(&self, entry: &Entry, limit: Option<Duration>) -> Result<(), Error> {
        self.check_not_forked()?;
        if entry.released.is_cancelled() {
            return Ok(());
        }

        let limit = limit.unwrap_or(self.context.settings.default_timeout(0));
        Deadline::after(limit)
            .run_with(&self.context.runtime, entry.released.cancelled())
            .await
            .ok_or_else(|| ErrorKind::Quarantined.into())
    }
}
