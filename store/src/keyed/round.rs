//! One put of all the ranks, from the first rank's part to the outcome that they all get.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
};

use tokio::sync::watch;

use super::catalog::Items;
use crate::{
    error::{Error, Result},
    rank::describe_missing,
};

pub(super) struct Round {
    /// What errors call the put.
    key: String,
    ranks: usize,
    /// What its ranks count on from, once it has landed.
    pub number: Cell<u64>,
    /// By rank, what is on the volumes so far. The round holds those blobs until it ends.
    parts: RefCell<BTreeMap<usize, Items>>,
    outcome: watch::Sender<Option<Result<()>>>,
}

impl Round {
    pub fn new(key: &str, ranks: usize) -> Rc<Self> {
        Rc::new(Self {
            key: key.to_owned(),
            ranks,
            number: Cell::new(0),
            parts: RefCell::default(),
            outcome: watch::Sender::new(None),
        })
    }

    pub fn has_ended(&self) -> bool {
        self.outcome.borrow().is_some()
    }

    /// Adds one rank's part. The last rank to do so gets all the parts, and must end the round.
    pub fn add_part(&self, rank: usize, part: Items) -> Option<Vec<Items>> {
        if self.has_ended() {
            return None;
        }

        let mut parts = self.parts.borrow_mut();
        parts.insert(rank, part);
        if parts.len() < self.ranks {
            return None;
        }
        Some(parts.values().cloned().collect())
    }

    /// Only the first outcome counts.
    pub fn end(&self, outcome: Result<()>) {
        if !self.has_ended() {
            self.parts.take();
            self.outcome.send_replace(Some(outcome));
        }
    }

    /// Ends it because of one rank. `reason` goes on from the rank's name, as in "is gone".
    pub fn abandon(&self, rank: usize, reason: &str) {
        self.end(Err(Error::PutAbandoned {
            key: self.key.clone(),
            rank,
            reason: reason.to_owned(),
        }));
    }

    /// Waits until it has ended.
    pub async fn outcome(&self) -> Result<()> {
        let mut outcomes = self.outcome.subscribe();
        loop {
            if let Some(outcome) = &*outcomes.borrow_and_update() {
                return outcome.clone();
            }
            let _ = outcomes.changed().await;
        }
    }

    /// What `rank` is waiting for, in the words of an error.
    pub fn awaited_by(&self, rank: usize) -> String {
        let parts = self.parts.borrow();
        if !parts.contains_key(&rank) || parts.len() == self.ranks {
            return "a volume to take the put".to_owned();
        }

        let missing = describe_missing(self.ranks, |rank| parts.contains_key(&rank));
        format!("the same put from {missing}")
    }
}
