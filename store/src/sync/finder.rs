//! The first half of a pull, which writes nothing: it finds the publishers, and pins one version at all of them.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::{
    Feed,
    agree::{Pins, Ranks},
    feed::Roster,
    manifest::Grant,
    versions::Want,
};
use crate::{
    Error,
    error::Result,
    worker::{Deadline, Worker},
};

/// How long the feed has, beyond a deadline, to say which ranks are missing.
const GRACE: Duration = Duration::from_secs(1);
/// The longest that one question waits at the feed, where it outlasts a pull that is dropped.
const ROSTER_WAIT: Duration = Duration::from_secs(1);

/// Which version a pull takes.
#[derive(Debug, Clone, Copy)]
pub(super) enum Selector {
    Latest,
    Next,
    Version(u64),
}

/// One version, pinned at every rank until this is dropped.
pub(super) struct Pinned {
    pub pins: Pins,
    /// By rank.
    pub grants: Vec<Grant>,
}

impl Pinned {
    pub fn version(&self) -> u64 {
        self.grants[0].version
    }
}

#[derive(Clone)]
struct Publishers {
    ranks: Ranks,
    last_pulled: Option<u64>,
}

pub(super) struct Finder {
    pub feed: Feed,
    worker: Arc<Worker>,
    known: Mutex<Option<Publishers>>,
}

impl Finder {
    pub fn new(feed: Feed, worker: Arc<Worker>) -> Self {
        Self {
            feed,
            worker,
            known: Mutex::default(),
        }
    }

    pub async fn pin(&self, selector: Selector, deadline: Deadline) -> Result<Pinned> {
        let known = self.known.lock().clone();
        let mut publishers = match known {
            Some(publishers) => publishers,
            None => self.look_up(deadline).await?,
        };
        loop {
            let want = match (selector, publishers.last_pulled) {
                (Selector::Version(version), _) => Want::Exactly(version),
                (Selector::Next, Some(last)) => Want::AtLeast(last + 1),
                _ => Want::AtLeast(0),
            };
            let pins = Pins::new(publishers.ranks.clone(), self.worker.clone(), deadline);
            let lost = match pins.agree(want).await {
                Ok(grants) => return Ok(Pinned { pins, grants }),
                Err(lost @ Error::PublisherGone { .. }) => lost,
                Err(error) => return Err(error),
            };
            drop(pins);

            publishers = match self.look_up(deadline).await {
                Ok(successors) if successors.ranks != publishers.ranks => successors,
                Err(missing @ Error::Timeout { .. }) => return Err(missing),
                _ => return Err(lost),
            };
        }
    }

    /// Waits until the feed has a publisher for every rank.
    async fn look_up(&self, deadline: Deadline) -> Result<Publishers> {
        let roster = loop {
            let wait = deadline.left().min(ROSTER_WAIT);
            let limit = Deadline::after(deadline.left() + GRACE);
            let question = |topic| Roster { topic, wait };
            match self.feed.ask(&self.worker.proc, question, limit).await? {
                Ok(roster) => break roster,
                Err(missing) if deadline.has_passed() => return Err(deadline.missed(missing)),
                Err(_) => {}
            }
        };

        let ranks: Ranks = roster
            .into_iter()
            .map(|id| self.worker.proc.addr(id))
            .collect();
        let mut known = self.known.lock();
        known.take_if(|old| old.ranks != ranks);
        let publishers = known.get_or_insert(Publishers {
            ranks,
            last_pulled: None,
        });
        Ok(publishers.clone())
    }

    /// The next version is counted from this one, for as long as the publishers stay the same.
    pub fn note_pulled(&self, ranks: &Ranks, version: u64) {
        if let Some(known) = &mut *self.known.lock()
            && known.ranks == *ranks
        {
            known.last_pulled = Some(version);
        }
    }
}
