//! What a requester knows about some memory, its own or an owner's, on each rail.
//!
//! A rail may refuse to register memory, and that is remembered for a while. A run judges refusals
//! by the time at which it `began`, so none runs out under it, and it never asks the same rail
//! twice.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use smallvec::SmallVec;

use super::{routes::Preference, topology::RailSet};

/// How long a refusal is remembered. That spares each op a failing registration, yet lets a raised
/// limit take effect.
const REFUSAL_KEPT: Duration = Duration::from_secs(5);

/// The rails that have lately refused the memory.
struct Refusals {
    rails: RailSet,
    /// The reason that the last one gave.
    reason: Arc<str>,
    until: Instant,
}

/// The keys of some memory, of type `K`, on each rail that has it registered.
pub struct RailKeys<K> {
    near: RailSet,
    keys: SmallVec<[(u8, K); 1]>,
    refusals: Option<Box<Refusals>>,
}

impl<K> RailKeys<K> {
    /// For memory that is nearest to the rails in `near`.
    pub fn new(near: RailSet) -> Self {
        Self {
            near,
            keys: SmallVec::new(),
            refusals: None,
        }
    }

    /// The rails that suit the memory, for a run that began at `began`.
    #[inline]
    pub fn preference(&self, began: Instant) -> Preference {
        Preference {
            near: self.near,
            allowed: !self.refusing_rails(began),
        }
    }

    #[inline]
    pub fn refusing_rails(&self, began: Instant) -> RailSet {
        self.refusals_at(began).map_or(0, |refusals| refusals.rails)
    }

    /// Why a rail refused the memory, if one has.
    pub fn refusal(&self, began: Instant) -> Option<&Arc<str>> {
        self.refusals_at(began).map(|refusals| &refusals.reason)
    }

    #[inline]
    fn refusals_at(&self, time: Instant) -> Option<&Refusals> {
        let refusals = self.refusals.as_deref()?;
        (time < refusals.until).then_some(refusals)
    }

    #[inline]
    pub fn get(&self, rail: u8) -> Option<&K> {
        let (_, keys) = self.keys.iter().find(|(known, _)| *known == rail)?;
        Some(keys)
    }

    /// Notes a rail's answer to a run that began at `began`: the keys, or why it refuses.
    pub fn record(&mut self, rail: u8, answer: Result<K, String>, began: Instant) {
        match answer {
            Ok(keys) => {
                self.remove(rail);
                self.keys.push((rail, keys));
            }
            Err(reason) => {
                self.refusals = Some(Box::new(Refusals {
                    rails: self.refusing_rails(began) | 1 << rail,
                    reason: reason.into(),
                    until: Instant::now() + REFUSAL_KEPT,
                }));
            }
        }
    }

    pub fn remove(&mut self, rail: u8) -> Option<K> {
        let index = self.keys.iter().position(|(known, _)| *known == rail)?;
        let (_, keys) = self.keys.swap_remove(index);
        Some(keys)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_bars_its_rail_alone_and_only_for_a_while() {
        let mut keys = RailKeys::new(0b111);
        let began = Instant::now();
        keys.record(0, Ok("key"), began);
        keys.record(1, Err("no".into()), began);
        keys.record(2, Err("never".into()), began);

        assert_eq!(keys.get(0), Some(&"key"));
        assert_eq!(keys.get(1), None);
        assert_eq!(keys.preference(began).allowed, !0b110);
        assert_eq!(keys.refusal(began).map(|reason| &**reason), Some("never"));

        let later = Instant::now() + REFUSAL_KEPT;
        assert_eq!(keys.preference(later).allowed, RailSet::MAX);
    }
}
