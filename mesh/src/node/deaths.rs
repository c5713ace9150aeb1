//! Tells a peer's death from its orderly end, and logs it.
//!
//! A verdict is reached once, so each proc logs a death once. Of the procs that see it, only those
//! with a part in it make that a warning:
//!
//! - The dead proc's owner always does, and not a host that has started it for that owner.
//! - Any other does if it was sending to that proc or watching it. A spawned proc leaves that to
//!   the owners in its job, unless it is the client of another program.

use tracing::field::display;

use super::{child::Child, peers::Links, roster::DeadChild, state::Node};
use crate::{Cause, ProcId, Rejection};

impl Node {
    /// Takes the first verdict on `peer`, before anyone else here learns of it.
    pub(super) fn log_end(&self, peer: ProcId, links: &Links, cause: &Cause) {
        let has_heard = links.iter().any(|link| link.has_heard());

        match (cause, self.child(peer)) {
            (Cause::ShutDown | Cause::LocalStop | Cause::Rejected(Rejection::Expelled), _) => {}
            // Another proc may have stopped it, and its goodbye had no link to come by.
            (Cause::Exited(0), Some(_)) if !has_heard => {}
            (_, Some(child)) => self.log_childs_death(peer, child, cause),
            // One that was never reached may have stopped in good order long ago.
            (_, None) if has_heard => self.log_peers_death(peer, links, cause),
            (_, None) => {}
        }
    }

    fn log_childs_death(&self, id: ProcId, child: Child, cause: &Cause) {
        let Child {
            pid, coordinates, ..
        } = child;
        if child.has_remote_owner {
            tracing::info!(proc = %id, %coordinates, pid, %cause, "a proc has died");
        } else {
            tracing::warn!(proc = %id, %coordinates, pid, %cause, "a proc has died");
        }

        self.roster.lock().add_dead_child(DeadChild {
            id,
            pid,
            coordinates,
            cause: cause.clone(),
        });
    }

    fn log_peers_death(&self, peer: ProcId, links: &Links, cause: &Cause) {
        let roster = self.roster.lock();
        let rank = roster.rank_of(peer);
        let coordinates = rank.map(|rank| display(roster.coordinates_of(rank)));
        drop(roster);

        let is_needed = rank.is_some() || links.has_dialled();
        let leaves_it_to_owners =
            self.settings.spawned_at.is_some() && self.settings.server.is_none();

        if is_needed && !leaves_it_to_owners && !self.stopping.is_cancelled() {
            tracing::warn!(proc = %peer, coordinates, %cause, "a proc has died");
        } else {
            tracing::info!(proc = %peer, coordinates, %cause, "a proc has died");
        }
    }
}
