//! A proc's links, and the peers that it has declared dead.
//!
//! A dead peer has no link, and never gets another. After the proc's goodbye, no peer gets a new
//! one. Both rules span several tables, so all of this is kept behind one lock.

use std::{collections::HashMap, sync::Arc};

use tokio::sync::mpsc;

use crate::{
    Cause, ProcId,
    link::{Connections, Link},
    net::PeerStream,
    recent::Recent,
};

/// Connections that may wait for a link's task to take them.
const WAITING_CONNECTIONS: usize = 2;

/// A link that the peer dialled.
struct Accepted {
    link: Arc<Link>,
    /// Hands its task each connection that the peer makes for it.
    connections: mpsc::Sender<PeerStream>,
}

#[derive(Default)]
pub(super) struct Peers {
    dialled: HashMap<ProcId, Arc<Link>>,
    accepted: HashMap<ProcId, Accepted>,
    dead: Recent<ProcId, Cause>,
    /// The proc is saying its goodbyes.
    pub is_closed: bool,
}

impl Peers {
    /// The link that carries this proc's messages to `peer`. If it is new, `drive` gets it.
    pub fn dial(
        &mut self,
        peer: ProcId,
        drive: impl FnOnce(Arc<Link>, Connections),
    ) -> Result<Arc<Link>, Cause> {
        if let Some(cause) = self.dead.get(&peer) {
            return Err(cause.clone());
        }
        if self.is_closed {
            return Err(Cause::LocalStop);
        }

        let link = self.dialled.entry(peer).or_insert_with(|| {
            let link = Link::new(peer);
            drive(link.clone(), Connections::Dial);
            link
        });
        Ok(link.clone())
    }

    /// Hands a connection to the link that its peer dials. If that link is new, `drive` gets it.
    pub fn accept(&mut self, peer: PeerStream, drive: impl FnOnce(Arc<Link>, Connections)) {
        if self.is_closed || self.is_dead(peer.id) {
            return;
        }

        let accepted = self.accepted.entry(peer.id).or_insert_with(|| {
            let link = Link::new(peer.id);
            let (connections, incoming) = mpsc::channel(WAITING_CONNECTIONS);
            drive(link.clone(), Connections::Accept(incoming));
            Accepted { link, connections }
        });

        // If there is no room, the connection closes and its proc dials again.
        let _ = accepted.connections.try_send(peer);
    }

    pub fn dialled(&self, peer: ProcId) -> Option<&Arc<Link>> {
        self.dialled.get(&peer)
    }

    /// The links with one peer, of which there is at most one each way.
    pub fn links_with(&self, peer: ProcId) -> impl Iterator<Item = &Arc<Link>> {
        let accepted = self.accepted.get(&peer).map(|accepted| &accepted.link);
        self.dialled(peer).into_iter().chain(accepted)
    }

    pub fn links(&self) -> impl Iterator<Item = &Arc<Link>> {
        let accepted = self.accepted.values().map(|accepted| &accepted.link);
        self.dialled.values().chain(accepted)
    }

    pub fn is_dead(&self, peer: ProcId) -> bool {
        self.dead.get(&peer).is_some()
    }

    /// Declares `peer` dead, and gives up its links, which the caller must end. `None` if it was
    /// dead already.
    pub fn mark_dead(&mut self, peer: ProcId, cause: Cause) -> Option<Removed> {
        if self.is_dead(peer) {
            return None;
        }

        self.dead.insert(peer, cause);
        Some(Removed {
            dialled: self.dialled.remove(&peer),
            accepted: self.accepted.remove(&peer),
        })
    }
}

/// A dead peer's links. Keep this until they have ended: an accepted link's task takes the loss of
/// its channel for this proc's stop.
pub(super) struct Removed {
    dialled: Option<Arc<Link>>,
    accepted: Option<Accepted>,
}

impl Removed {
    pub fn links(&self) -> impl Iterator<Item = &Arc<Link>> {
        let accepted = self.accepted.as_ref().map(|accepted| &accepted.link);
        self.dialled.iter().chain(accepted)
    }
}
