//! Credit for each destination actor, so that a slow one holds up only its own mail.

use std::{collections::VecDeque, sync::Arc};

use rustc_hash::FxHashMap;

use crate::limits::{BACKLOG, MESSAGE_OVERHEAD, WINDOW};

/// The credit that a payload takes.
pub(crate) fn cost(payload: &[u8]) -> usize {
    payload.len() + MESSAGE_OVERHEAD
}

/// What a receiver gives back as messages leave a mailbox.
#[derive(Clone, Copy, Default)]
pub(crate) struct Credit {
    pub bytes: usize,
    pub one_way: u64,
}

impl std::ops::AddAssign for Credit {
    fn add_assign(&mut self, more: Self) {
        *self = Self {
            bytes: self.bytes + more.bytes,
            one_way: self.one_way + more.one_way,
        };
    }
}

struct Lane<T> {
    in_flight: usize,
    waiting: VecDeque<(usize, T)>,
    backlog: usize,
}

pub(crate) enum Room {
    /// The credit is taken: send now.
    Now,
    Later,
    /// So much is held already that only a sender that waits may add to it.
    Full,
}

/// A lane exists only while its actor has mail in flight.
pub(crate) struct Lanes<T>(FxHashMap<Arc<str>, Lane<T>>);

impl<T> Default for Lanes<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T> Lanes<T> {
    /// A lane with any credit admits a message of any size.
    pub fn ask(&mut self, actor: &Arc<str>, cost: usize) -> Room {
        match self.0.get_mut(actor) {
            Some(lane) if lane.backlog >= BACKLOG => return Room::Full,
            Some(lane) if lane.in_flight >= WINDOW => return Room::Later,
            Some(lane) => lane.in_flight += cost,
            None => drop(self.0.insert(
                actor.clone(),
                Lane {
                    in_flight: cost,
                    waiting: VecDeque::new(),
                    backlog: 0,
                },
            )),
        }
        Room::Now
    }

    /// Holds a message that [`Self::ask`] did not admit.
    pub fn hold(&mut self, actor: &str, cost: usize, message: T) {
        if let Some(lane) = self.0.get_mut(actor) {
            lane.backlog += cost;
            lane.waiting.push_back((cost, message));
        }
    }

    /// Returns credit, and gives the messages that it admits.
    pub fn credit(&mut self, actor: &str, bytes: usize) -> Option<(Arc<str>, Vec<T>)> {
        let (name, mut lane) = self.0.remove_entry(actor)?;
        lane.in_flight = lane.in_flight.saturating_sub(bytes);
        let mut admitted = Vec::new();
        while let Some((cost, message)) = lane.waiting.pop_front_if(|_| lane.in_flight < WINDOW) {
            lane.in_flight += cost;
            lane.backlog -= cost;
            admitted.push(message);
        }
        if lane.in_flight > 0 {
            self.0.insert(name.clone(), lane);
        }
        Some((name, admitted))
    }

    pub fn withdraw(&mut self, actor: &str, is_it: impl Fn(&T) -> bool) -> Option<T> {
        let lane = self.0.get_mut(actor)?;
        let (cost, message) = lane.waiting.remove(
            lane.waiting
                .iter()
                .position(|(_, message)| is_it(message))?,
        )?;
        lane.backlog -= cost;
        Some(message)
    }

    pub fn holds_any(&self) -> bool {
        self.0.values().any(|lane| !lane.waiting.is_empty())
    }

    pub fn into_held(self) -> impl Iterator<Item = (Arc<str>, T)> {
        self.0.into_iter().flat_map(|(name, lane)| {
            lane.waiting
                .into_iter()
                .map(move |(_, held)| (name.clone(), held))
        })
    }
}
