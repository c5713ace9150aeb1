//! What a requester knows of some memory, its own or an owner's, on each rail.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use smallvec::SmallVec;

use super::{routes::Reach, topology::RailSet};

/// How long a refusal is remembered. It spares each op a failing registration, yet lets a raised limit take effect.
const REFUSAL_KEPT: Duration = Duration::from_secs(5);

struct Refused {
    rails: RailSet,
    reason: Arc<str>,
    until: Instant,
}

pub struct Keyring<K> {
    near: RailSet,
    keys: SmallVec<[(u8, K); 1]>,
    refused: Option<Box<Refused>>,
}

impl<K> Keyring<K> {
    pub fn new(near: RailSet) -> Self {
        Self {
            near,
            keys: SmallVec::new(),
            refused: None,
        }
    }

    /// The rails that a run which began at `began` may use.
    #[inline]
    pub fn reach(&self, began: Instant) -> Reach {
        Reach {
            near: self.near,
            allowed: !self.refused(began).map_or(0, |refused| refused.rails),
        }
    }

    #[inline]
    fn refused(&self, at: Instant) -> Option<&Refused> {
        self.refused.as_deref().filter(|refused| at < refused.until)
    }

    pub fn refusal(&self, began: Instant) -> Option<&Arc<str>> {
        self.refused(began).map(|refused| &refused.reason)
    }

    #[inline]
    pub fn get(&self, rail: u8) -> Option<&K> {
        self.keys
            .iter()
            .find(|(known, _)| *known == rail)
            .map(|(_, key)| key)
    }

    /// Notes a rail's answer to a run that began at `began`.
    pub fn record(&mut self, rail: u8, answer: Result<K, String>, began: Instant) {
        match answer {
            Ok(key) => {
                self.remove(rail);
                self.keys.push((rail, key));
            }
            Err(reason) => {
                let rails = !self.reach(began).allowed | 1 << rail;
                let until = Instant::now() + REFUSAL_KEPT;
                self.refused = Some(Box::new(Refused {
                    rails,
                    reason: reason.into(),
                    until,
                }));
            }
        }
    }

    pub fn remove(&mut self, rail: u8) -> Option<K> {
        let index = self.keys.iter().position(|(known, _)| *known == rail)?;
        Some(self.keys.swap_remove(index).1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_bars_its_rail_alone_and_only_for_a_while() {
        let (mut ring, began) = (Keyring::new(0b111), Instant::now());
        ring.record(0, Ok("key"), began);
        ring.record(1, Err("no".into()), began);
        ring.record(2, Err("never".into()), began);
        assert_eq!(
            (ring.get(0), ring.get(1), ring.reach(began).allowed),
            (Some(&"key"), None, !0b110)
        );
        assert_eq!(ring.refusal(began).map(|reason| &**reason), Some("never"));
        assert_eq!(ring.reach(Instant::now() + REFUSAL_KEPT).allowed, !0);
    }
}
