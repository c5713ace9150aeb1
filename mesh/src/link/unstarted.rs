//! The one-way messages that have left, but that the peer has not been heard to start. If it dies,
//! they are reported.
//!
//! An actor starts one link's messages in order, and the credit that comes back counts the one-way
//! ones. So a count says which have started, and a flood of like messages takes a single entry.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use rustc_hash::FxHashMap;

/// Like messages with consecutive frame numbers.
struct Run {
    message: &'static str,
    seqs: Range<u64>,
}

/// What the lost messages that share one report have in common.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Loss {
    pub actor: Arc<str>,
    pub message: &'static str,
    pub may_have_run: bool,
}

/// The runs for each actor, oldest first.
#[derive(Default)]
pub(super) struct Unstarted(FxHashMap<Arc<str>, VecDeque<Run>>);

impl Unstarted {
    /// Notes a message that has been queued as the frame `seq`.
    pub fn add(&mut self, actor: &Arc<str>, message: &'static str, seq: u64) {
        // `entry` alone would clone the name for every message.
        let runs = match self.0.get_mut(actor) {
            Some(runs) => runs,
            None => self.0.entry(actor.clone()).or_default(),
        };

        match runs.back_mut() {
            Some(last) if last.seqs.end == seq && last.message == message => last.seqs.end += 1,
            _ => runs.push_back(Run {
                message,
                seqs: seq..seq + 1,
            }),
        }
    }

    /// Forgets the actor's oldest `count` messages, which have started.
    pub fn retire(&mut self, actor: &str, mut count: u64) {
        let Some(runs) = self.0.get_mut(actor) else {
            return;
        };

        while count > 0
            && let Some(oldest) = runs.front_mut()
        {
            let retired = count.min(oldest.seqs.end - oldest.seqs.start);
            oldest.seqs.start += retired;
            count -= retired;

            if oldest.seqs.is_empty() {
                runs.pop_front();
            }
        }

        if runs.is_empty() {
            self.0.remove(actor);
        }
    }

    /// Counts them all as lost. No frame after `offered` can have arrived, and so none has run.
    pub fn count_as_lost(&self, offered: u64) -> FxHashMap<Loss, u64> {
        let mut counts = FxHashMap::default();

        for (actor, runs) in &self.0 {
            for Run { message, seqs } in runs {
                let loss = |may_have_run| Loss {
                    actor: actor.clone(),
                    message,
                    may_have_run,
                };
                let first_unsent = (offered + 1).clamp(seqs.start, seqs.end);

                *counts.entry(loss(true)).or_default() += first_unsent - seqs.start;
                *counts.entry(loss(false)).or_default() += seqs.end - first_unsent;
            }
        }

        counts.retain(|_, count| *count > 0);
        counts
    }
}
