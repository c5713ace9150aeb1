//! The pairings of all the puts that several ranks make together.
//!
//! Puts with the same signature share a [`Pairing`], which matches them up by their count. The
//! step is part of the signature, so puts that name one meet only those of the same step.

use std::{collections::HashMap, rc::Rc, time::Instant};

use actix_mesh::ProcId;

use super::{
    pairing::Pairing,
    protocol::{Participant, PutSignature},
    round::Round,
};

type Pairings = HashMap<PutSignature, Pairing<ProcId>>;

#[derive(Default)]
pub(super) struct PairingTable {
    /// By the first key that the puts change. None of the inner maps is empty.
    by_key: HashMap<String, Pairings>,
}

impl PairingTable {
    /// The round of this participant's put. Its proc has been running since `started`.
    pub fn enter(
        &mut self,
        participant: &Participant,
        started: Instant,
        now: Instant,
    ) -> Rc<Round> {
        let signature = &participant.signature;
        let pairings = self.by_key.entry(signature.name().to_owned()).or_default();

        if let Some(failed) = fail_lower_steps(pairings, participant) {
            return failed;
        }

        let pairing = pairings
            .entry(signature.clone())
            .or_insert_with(|| Pairing::new(signature.name(), signature.ranks));
        let Participant {
            rank, proc, number, ..
        } = *participant;
        pairing.enter(rank, proc, number, started, now)
    }

    /// Notes that one rank's put has ended. Puts that name their step need no count, so their
    /// pairing goes once none of them waits.
    pub fn put_ended(&mut self, signature: &PutSignature) {
        if signature.step.is_some() {
            self.forget(signature.name(), |other, pairing| {
                other == signature && pairing.waiting().is_none()
            });
        }
    }

    /// Forgets the counts of the puts of `key`, where all the ranks are at the same count.
    pub fn key_deleted(&mut self, key: &str) {
        self.forget(key, |_, pairing| pairing.is_level());
    }

    /// Fails the puts that wait for `proc`, and forgets the pairings that have no rank left.
    pub fn proc_ended(&mut self, proc: ProcId) {
        for pairings in self.by_key.values_mut() {
            for pairing in pairings.values_mut() {
                pairing.proc_ended(proc);
            }
            pairings.retain(|_, pairing| !pairing.is_over());
        }

        self.by_key.retain(|_, pairings| !pairings.is_empty());
    }

    fn forget(&mut self, key: &str, choose: impl Fn(&PutSignature, &Pairing<ProcId>) -> bool) {
        let Some(pairings) = self.by_key.get_mut(key) else {
            return;
        };

        pairings.retain(|signature, pairing| !choose(signature, pairing));
        if pairings.is_empty() {
            self.by_key.remove(key);
        }
    }
}

/// Of the same put at several steps, fails all but the highest. If the participant's own is one of
/// those, this gives it a round that has failed.
///
/// No rank goes back to a step that it has passed, so only the highest step that waits can land.
/// Failing the others at once lets a rank that is behind catch up.
fn fail_lower_steps(pairings: &Pairings, participant: &Participant) -> Option<Rc<Round>> {
    let own = &participant.signature;
    let own_step = own.step?;

    for (other, pairing) in pairings {
        if !own.is_same_but_for_step(other) {
            continue;
        }
        let Some(other_step) = other.step else {
            continue;
        };
        let Some(waiting) = pairing.waiting() else {
            continue;
        };

        if other_step < own_step {
            let reason = format!("has gone on to step {own_step}");
            waiting.round.abandon(participant.rank, &reason);
        } else if other_step > own_step {
            let reason = format!("has gone on to step {other_step}");
            let failed = Round::new(own.name(), own.ranks);
            failed.abandon(waiting.first_rank, &reason);
            return Some(failed);
        }
    }
    None
}
