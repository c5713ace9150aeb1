//! Flow control: a window of credit for each actor, so that a slow one holds up only its own mail.
//!
//! A message takes credit when it is sent, and the receiver returns that when the message leaves
//! its mailbox. While an actor's window is used up, its messages wait in the sender's *backlog*.
//!
//! Invariants:
//!
//! - A window with any credit left admits a message of any size, so none is too large to be sent.
//! - A backlog is empty unless its window is used up. So a message that is admitted at once never
//!   overtakes one that waits.

use std::{collections::VecDeque, ops::AddAssign, sync::Arc};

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
    /// How many of the messages were one-way. Their sender hears of them in no other way.
    pub one_way: u64,
}

impl Credit {
    /// The credit of one message, whose `call` is zero if it is one-way.
    #[inline]
    pub fn of_message(cost: usize, call: u64) -> Self {
        Self {
            bytes: cost,
            one_way: u64::from(call == 0),
        }
    }
}

impl AddAssign for Credit {
    fn add_assign(&mut self, more: Self) {
        self.bytes += more.bytes;
        self.one_way += more.one_way;
    }
}

/// When a message may be sent.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Admission {
    /// Its credit has been taken, so it must be sent now.
    Now,
    /// It must wait in the backlog.
    Later,
    /// The backlog is so long that only a sender that waits may add to it.
    Full,
}

/// The flow to one actor.
struct Window<T> {
    /// Credit that has been taken, and not yet returned.
    in_flight: usize,
    backlog: VecDeque<Waiting<T>>,
    /// The sum of the backlog's costs.
    backlog_cost: usize,
}

struct Waiting<T> {
    cost: usize,
    message: T,
}

/// A link's windows, by the name of the actor. One exists only while its actor has mail in flight.
pub(super) struct SendWindows<T>(FxHashMap<Arc<str>, Window<T>>);

impl<T> Default for SendWindows<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T> SendWindows<T> {
    /// Takes credit for a message, if the actor has any left.
    pub fn admit(&mut self, actor: &Arc<str>, cost: usize) -> Admission {
        let Some(window) = self.0.get_mut(actor) else {
            let window = Window {
                in_flight: cost,
                backlog: VecDeque::new(),
                backlog_cost: 0,
            };
            self.0.insert(actor.clone(), window);
            return Admission::Now;
        };

        if window.backlog_cost >= BACKLOG {
            Admission::Full
        } else if window.in_flight >= WINDOW {
            Admission::Later
        } else {
            window.in_flight += cost;
            Admission::Now
        }
    }

    /// Holds a message that [`Self::admit`] did not let through.
    pub fn hold(&mut self, actor: &str, cost: usize, message: T) {
        if let Some(window) = self.0.get_mut(actor) {
            window.backlog_cost += cost;
            window.backlog.push_back(Waiting { cost, message });
        }
    }

    /// Takes credit back. Gives the actor's name, and the held messages that must be sent now.
    pub fn refill(&mut self, actor: &str, bytes: usize) -> Option<(Arc<str>, Vec<T>)> {
        let (name, mut window) = self.0.remove_entry(actor)?;
        window.in_flight = window.in_flight.saturating_sub(bytes);

        let mut admitted = Vec::new();
        while window.in_flight < WINDOW
            && let Some(next) = window.backlog.pop_front()
        {
            window.in_flight += next.cost;
            window.backlog_cost -= next.cost;
            admitted.push(next.message);
        }

        if window.in_flight > 0 {
            self.0.insert(name.clone(), window);
        }
        Some((name, admitted))
    }

    /// Takes the first message that `is_it` picks out of the actor's backlog.
    pub fn withdraw(&mut self, actor: &str, is_it: impl Fn(&T) -> bool) -> Option<T> {
        let window = self.0.get_mut(actor)?;
        let position = window
            .backlog
            .iter()
            .position(|held| is_it(&held.message))?;

        let held = window.backlog.remove(position)?;
        window.backlog_cost -= held.cost;
        Some(held.message)
    }

    pub fn holds_any(&self) -> bool {
        self.0.values().any(|window| !window.backlog.is_empty())
    }

    /// Every held message, with the name of its actor.
    pub fn held(&self) -> impl Iterator<Item = (&Arc<str>, &T)> {
        self.0.iter().flat_map(|(actor, window)| {
            window
                .backlog
                .iter()
                .map(move |held| (actor, &held.message))
        })
    }
}
