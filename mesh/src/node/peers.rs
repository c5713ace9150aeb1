//! A proc's links, and the incarnations of peers that it has declared dead.
//!
//! Two procs count *epochs* between them, from 0. An epoch ends when either declares the other
//! dead, and all their links end with it. Each then has a *floor* for the other, just above the
//! generations that it has known that one by. Ids below it are dead. So the two go on only under new
//! ids and in new sessions. Their links with all other procs, to which every one of those ids means
//! the same peer, stay as they are.
//!
//! A handshake carries each end's epoch and floor, its *terms*. The end whose epoch is behind
//! catches up, and each rises to the other's floor.
//!
//! Invariants:
//!
//! - A link belongs to one epoch, and gets only connections of that epoch. So no session is resumed
//!   with an end that has forgotten it.
//! - A floor only rises, so a verdict on an id is final.
//! - After the proc's goodbye, no peer gets a new link.
//!
//! These span several tables, so all of this is kept behind one lock.

use std::{collections::HashMap, sync::Arc};

use tokio::sync::mpsc;

use crate::{
    Cause, ProcId,
    link::{Connections, Link},
    net::{PeerStream, Terms},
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

/// How the last epoch with a peer ended.
#[derive(Clone)]
struct Verdict {
    terms: Terms,
    /// The peer's floor for this proc, as far as that is known.
    own_floor: u32,
    cause: Cause,
}

/// One peer's links in one epoch.
///
/// After that epoch, keep this until they have ended: an accepted link's task takes the loss of its
/// channel for this proc's stop.
#[derive(Default)]
pub(super) struct Links {
    dialled: Option<Arc<Link>>,
    accepted: Option<Accepted>,
    /// The highest generation that this proc has known the peer by.
    generation: u32,
    /// A copy, since old verdicts are forgotten, and a live epoch must not be.
    verdict: Option<Verdict>,
}

impl Links {
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Link>> {
        let accepted = self.accepted.as_ref().map(|accepted| &accepted.link);
        self.dialled.iter().chain(accepted)
    }

    /// Whether this proc has sent to the peer, or watched it.
    pub fn has_dialled(&self) -> bool {
        self.dialled.is_some()
    }
}

/// The tables are by each peer's [first](ProcId::first) id.
#[derive(Default)]
pub(super) struct Peers {
    linked: HashMap<ProcId, Links>,
    verdicts: Recent<ProcId, Verdict>,
    /// The highest generations that peers were known by while they had no link.
    unlinked: Recent<ProcId, u32>,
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
        if let Some(cause) = self.cause_of_death(peer) {
            return Err(cause.clone());
        }
        if self.is_closed {
            return Err(Cause::LocalStop);
        }

        let terms = self.terms_with(peer);
        let link = self.links_for(peer).dialled.get_or_insert_with(|| {
            let link = Link::new(peer, terms);
            drive(link.clone(), Connections::Dial);
            link
        });
        Ok(link.clone())
    }

    /// Hands a connection to the link that its peer dials. If that link is new, `drive` gets it.
    pub fn accept(&mut self, peer: PeerStream, drive: impl FnOnce(Arc<Link>, Connections)) {
        if self.is_closed || peer.terms != self.terms_with(peer.id) {
            return;
        }

        let accepted = self.links_for(peer.id).accepted.get_or_insert_with(|| {
            let link = Link::new(peer.id, peer.terms);
            let (connections, incoming) = mpsc::channel(WAITING_CONNECTIONS);
            drive(link.clone(), Connections::Accept(incoming));
            Accepted { link, connections }
        });

        // If there is no room, the connection closes and its proc dials again.
        let _ = accepted.connections.try_send(peer);
    }

    /// The entry for a live id, to which the caller must add a link.
    fn links_for(&mut self, peer: ProcId) -> &mut Links {
        let key = peer.first();
        let links = self.linked.entry(key).or_insert_with(|| Links {
            verdict: self.verdicts.get(&key).cloned(),
            ..Links::default()
        });

        links.generation = links.generation.max(peer.generation);
        links
    }

    pub fn dialled(&self, peer: ProcId) -> Option<&Arc<Link>> {
        self.links_if_alive(peer)?.dialled.as_ref()
    }

    /// The links with one peer, of which there is at most one each way.
    pub fn links_with(&self, peer: ProcId) -> impl Iterator<Item = &Arc<Link>> {
        self.links_if_alive(peer).into_iter().flat_map(Links::iter)
    }

    fn links_if_alive(&self, peer: ProcId) -> Option<&Links> {
        let links = self.linked.get(&peer.first())?;
        self.cause_of_death(peer).is_none().then_some(links)
    }

    pub fn links(&self) -> impl Iterator<Item = &Arc<Link>> {
        self.linked.values().flat_map(Links::iter)
    }

    fn verdict(&self, peer: ProcId) -> Option<&Verdict> {
        match self.linked.get(&peer.first()) {
            Some(links) => links.verdict.as_ref(),
            None => self.verdicts.get(&peer.first()),
        }
    }

    pub fn terms_with(&self, peer: ProcId) -> Terms {
        self.verdict(peer)
            .map(|verdict| verdict.terms)
            .unwrap_or_default()
    }

    /// The generation that this proc needs in order to be alive to `peer`.
    pub fn own_floor_at(&self, peer: ProcId) -> u32 {
        self.verdict(peer).map_or(0, |verdict| verdict.own_floor)
    }

    /// Notes an id that has been taken for alive, so that the next verdict covers it.
    pub fn note_generation(&mut self, peer: ProcId) {
        let key = peer.first();

        if let Some(links) = self.linked.get_mut(&key) {
            links.generation = links.generation.max(peer.generation);
        } else if self.unlinked.get(&key) < Some(&peer.generation) {
            self.unlinked.insert(key, peer.generation);
        }
    }

    /// `None` unless this incarnation has been declared dead.
    pub fn cause_of_death(&self, peer: ProcId) -> Option<&Cause> {
        let verdict = self.verdict(peer)?;
        (peer.generation < verdict.terms.floor).then_some(&verdict.cause)
    }

    /// Declares `peer` dead to the proc `own`, and gives up its links, which the caller must end.
    /// `None` if it was dead already.
    pub fn mark_dead(&mut self, peer: ProcId, own: ProcId, cause: Cause) -> Option<Links> {
        if self.cause_of_death(peer).is_some() {
            return None;
        }

        // If the peer lives, it will come to the same verdict on this proc.
        let verdict = Verdict {
            terms: Terms {
                epoch: self.terms_with(peer).epoch.saturating_add(1),
                floor: peer.generation.saturating_add(1),
            },
            own_floor: own.generation.saturating_add(1),
            cause,
        };
        Some(self.end_epoch(peer, verdict))
    }

    /// Follows a peer whose epoch is ahead, and gives up the links of the last, which the caller
    /// must end. `None` if this proc was not behind.
    pub fn catch_up(&mut self, peer: ProcId, theirs: Terms, cause: Cause) -> Option<Links> {
        let ours = self.terms_with(peer);
        if ours.epoch >= theirs.epoch {
            return None;
        }

        let verdict = Verdict {
            terms: Terms {
                epoch: theirs.epoch,
                floor: ours.floor,
            },
            own_floor: theirs.floor,
            cause,
        };
        Some(self.end_epoch(peer, verdict))
    }

    fn end_epoch(&mut self, peer: ProcId, mut verdict: Verdict) -> Links {
        let links = self.linked.remove(&peer.first());
        let linked_as = links.as_ref().map(|links| links.generation);
        let unlinked_as = self.unlinked.get(&peer.first()).copied();

        if let Some(highest) = linked_as.max(unlinked_as) {
            let floor = &mut verdict.terms.floor;
            *floor = highest.saturating_add(1).max(*floor);
        }

        self.verdicts.insert(peer.first(), verdict);
        links.unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_covers_a_peer_that_had_only_a_stream() {
        let peer = ProcId::new(([127, 0, 0, 1], 1).into(), 7);
        let mut peers = Peers::default();
        peers.note_generation(peer);

        let theirs = Terms { epoch: 1, floor: 1 };
        peers.catch_up(peer.at_least(1), theirs, Cause::Stopped);
        assert_eq!(peers.cause_of_death(peer), Some(&Cause::Stopped));
        assert_eq!(peers.cause_of_death(peer.at_least(1)), None);
    }
}
