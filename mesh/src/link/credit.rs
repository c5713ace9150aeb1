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

struct Window<T> {
    in_flight: usize,
    waiting: VecDeque<(usize, T)>,
    backlog: usize,
}

pub(crate) enum Admission {
    /// The credit is taken: send now.
    Now,
    Later,
    /// So much is held already that only a sender that waits may add to it.
    Full,
}

/// A window exists only while its actor has mail in flight.
pub(crate) struct SendWindows<T>(FxHashMap<Arc<str>, Window<T>>);

impl<T> Default for SendWindows<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T> SendWindows<T> {
    /// A window with any credit admits a message of any size.
    pub fn ask(&mut self, actor: &Arc<str>, cost: usize) -> Admission {
        match self.0.get_mut(actor) {
            Some(window) if window.backlog >= BACKLOG => return Admission::Full,
            Some(window) if window.in_flight >= WINDOW => return Admission::Later,
            Some(window) => window.in_flight += cost,
            None => drop(self.0.insert(
                actor.clone(),
                Window {
                    in_flight: cost,
                    waiting: VecDeque::new(),
                    backlog: 0,
                },
            )),
        }
        Admission::Now
    }

    /// Holds a message that [`Self::ask`] did not admit.
    pub fn hold(&mut self, actor: &str, cost: usize, message: T) {
        if let Some(window) = self.0.get_mut(actor) {
            window.backlog += cost;
            window.waiting.push_back((cost, message));
        }
    }

    /// Returns credit, and gives the messages that it admits.
    pub fn credit(&mut self, actor: &str, bytes: usize) -> Option<(Arc<str>, Vec<T>)> {
        let (name, mut window) = self.0.remove_entry(actor)?;
        window.in_flight = window.in_flight.saturating_sub(bytes);
        let mut admitted = Vec::new();
        while let Some((cost, message)) = window.waiting.pop_front_if(|_| window.in_flight < WINDOW)
        {
            window.in_flight += cost;
            window.backlog -= cost;
            admitted.push(message);
        }
        if window.in_flight > 0 {
            self.0.insert(name.clone(), window);
        }
        Some((name, admitted))
    }

    pub fn withdraw(&mut self, actor: &str, is_it: impl Fn(&T) -> bool) -> Option<T> {
        let window = self.0.get_mut(actor)?;
        let (cost, message) = window.waiting.remove(
            window
                .waiting
                .iter()
                .position(|(_, message)| is_it(message))?,
        )?;
        window.backlog -= cost;
        Some(message)
    }

    pub fn holds_any(&self) -> bool {
        self.0.values().any(|window| !window.waiting.is_empty())
    }

    pub fn into_held(self) -> impl Iterator<Item = (Arc<str>, T)> {
        self.0.into_iter().flat_map(|(name, window)| {
            window
                .waiting
                .into_iter()
                .map(move |(_, held)| (name.clone(), held))
        })
    }
}
