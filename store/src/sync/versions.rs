//! The versions that one rank has, and who is reading or waiting for them. No I/O, and no clock of its own.

use std::{
    collections::{HashMap, VecDeque},
    time::Instant,
};

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::manifest::Grant;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) enum Want {
    /// The latest, once that is this or later.
    AtLeast(u64),
    Exactly(u64),
}

impl Want {
    pub fn lowest(self) -> u64 {
        let (Self::AtLeast(version) | Self::Exactly(version)) = self;
        version
    }
}

/// One pull's claim, which lapses at its deadline.
struct Claim {
    until: Instant,
    state: ClaimState,
}

enum ClaimState {
    Waiting(Want, oneshot::Sender<Option<Grant>>),
    Pinned(u64),
}

/// `M` is the memory that a version is in.
pub(super) struct Shelf<M> {
    /// The oldest comes first.
    versions: VecDeque<(Grant, M)>,
    next_version: u64,
    pub last_published: u64,
    claims: HashMap<u64, Claim>,
}

impl<M> Shelf<M> {
    pub fn new(first_version: u64) -> Self {
        Self {
            versions: VecDeque::new(),
            next_version: first_version,
            last_published: first_version,
            claims: HashMap::new(),
        }
    }

    pub fn next_version(&self) -> u64 {
        self.next_version
    }

    pub fn has(&self, version: u64) -> bool {
        self.versions
            .iter()
            .any(|(grant, _)| grant.version == version)
    }

    /// The memory of the version just before the next.
    pub fn base(&self) -> Option<&M> {
        self.versions
            .back()
            .filter(|(grant, _)| grant.version + 1 == self.next_version)
            .map(|(_, memory)| memory)
    }

    /// Replaces the claim of `ticket`. The answer is `None` if the version has come and gone.
    pub fn pin(
        &mut self,
        ticket: u64,
        want: Want,
        until: Instant,
    ) -> oneshot::Receiver<Option<Grant>> {
        let (answer, answered) = oneshot::channel();
        self.claims.insert(
            ticket,
            Claim {
                until,
                state: ClaimState::Waiting(want, answer),
            },
        );
        self.settle(ticket);
        answered
    }

    fn settle(&mut self, ticket: u64) {
        let Some(claim) = self.claims.get_mut(&ticket) else {
            return;
        };
        let ClaimState::Waiting(want, _) = claim.state else {
            return;
        };
        let mut grants = self.versions.iter().map(|(grant, _)| grant);
        let grant = match want {
            Want::AtLeast(lowest) => grants.next_back().filter(|grant| grant.version >= lowest),
            Want::Exactly(version) => grants.find(|grant| grant.version == version),
        };
        let version = match (grant, want) {
            (Some(grant), _) => grant.version,
            (None, Want::Exactly(version)) if version < self.next_version => version,
            (None, _) => return,
        };
        if let ClaimState::Waiting(_, answer) =
            std::mem::replace(&mut claim.state, ClaimState::Pinned(version))
        {
            let _ = answer.send(grant.cloned());
        }
    }

    pub fn release(&mut self, ticket: u64) {
        self.claims.remove(&ticket);
    }

    pub fn expire(&mut self, now: Instant) {
        self.claims.retain(|_, claim| claim.until > now);
    }

    /// Takes off the versions that must go for one more to fit: all but the last `keep`, the new one counted, unless
    /// they are pinned; and then the oldest, until there are fewer than `capacity`.
    pub fn make_room(&mut self, keep: usize, capacity: usize) -> Vec<M> {
        let is_pinned = |version| {
            self.claims
                .values()
                .any(|claim| matches!(claim.state, ClaimState::Pinned(v) if v == version))
        };
        let is_kept =
            |version: u64| self.next_version - version < keep as u64 || is_pinned(version);
        let (mut kept, mut freed): (VecDeque<_>, _) = self
            .versions
            .drain(..)
            .partition(|(grant, _)| is_kept(grant.version));
        freed.extend(kept.drain(..(kept.len() + 1).saturating_sub(capacity)));
        self.versions = kept;
        freed.into_iter().map(|(_, memory)| memory).collect()
    }

    /// Takes off every version.
    pub fn withdraw(&mut self) {
        self.versions.clear();
    }

    /// `grant` is for the next version. Those who wait for it have it pinned before another can displace it.
    pub fn publish(&mut self, grant: Grant, memory: M) {
        self.last_published = grant.version;
        self.versions.push_back((grant, memory));
        self.advance();
    }

    /// Uses up the next version's number.
    pub fn advance(&mut self) {
        self.next_version += 1;
        self.claims
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|ticket| self.settle(ticket));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Keeps two versions, has room for three, and tells which made way.
    fn publish(shelf: &mut Shelf<u64>) -> Vec<u64> {
        let (freed, version) = (shelf.make_room(2, 3), shelf.next_version());
        shelf.publish(
            Grant {
                version,
                snapshot: None,
                deltas: None,
            },
            version,
        );
        freed
    }

    fn pin(shelf: &mut Shelf<u64>, ticket: u64, want: Want, until: Instant) -> Option<u64> {
        shelf
            .pin(ticket, want, until)
            .try_recv()
            .unwrap()
            .map(|grant| grant.version)
    }

    #[test]
    fn a_pin_holds_until_its_deadline_or_the_memory_limit() {
        let (mut shelf, soon) = (Shelf::new(0), Instant::now());
        let later = soon + Duration::from_secs(1);
        publish(&mut shelf);
        assert_eq!(pin(&mut shelf, 1, Want::AtLeast(0), later), Some(0));
        assert_eq!(
            [
                publish(&mut shelf),
                publish(&mut shelf),
                publish(&mut shelf)
            ],
            [vec![], vec![], vec![1]]
        );
        assert_eq!(pin(&mut shelf, 2, Want::Exactly(1), later), None);
        assert_eq!(pin(&mut shelf, 2, Want::Exactly(2), soon), Some(2));
        assert_eq!(
            publish(&mut shelf),
            [0],
            "the oldest pull loses its version"
        );
        shelf.expire(soon);
        assert_eq!(publish(&mut shelf), [2, 3]);
    }

    #[test]
    fn a_waiter_gets_its_version_pinned_at_once() {
        let mut shelf = Shelf::new(5);
        let mut waiting = shelf.pin(1, Want::Exactly(6), Instant::now());
        publish(&mut shelf);
        assert!(waiting.try_recv().is_err());
        (0..10).for_each(|_| drop(publish(&mut shelf)));
        assert_eq!(waiting.try_recv().unwrap().unwrap().version, 6);
        assert!(shelf.has(6) && !shelf.has(7));
    }
}
