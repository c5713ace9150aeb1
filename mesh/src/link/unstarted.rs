//! The one-way messages that have left, but that the peer has not been heard to start. If it dies, they are reported.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use rustc_hash::FxHashMap;

/// For each actor, runs of like messages with consecutive frame numbers.
#[derive(Default)]
pub(super) struct Unstarted(FxHashMap<Arc<str>, VecDeque<(&'static str, Range<u64>)>>);

impl Unstarted {
    pub fn add(&mut self, actor: &Arc<str>, message: &'static str, seq: u64) {
        let runs = match self.0.get_mut(actor) {
            Some(runs) => runs,
            None => self.0.entry(actor.clone()).or_default(),
        };
        match runs.back_mut() {
            Some((last, seqs)) if seqs.end == seq && *last == message => seqs.end += 1,
            _ => runs.push_back((message, seq..seq + 1)),
        }
    }

    pub fn retire(&mut self, actor: &str, mut count: u64) {
        let Some(runs) = self.0.get_mut(actor) else {
            return;
        };
        while let Some((_, seqs)) = runs.front_mut().filter(|_| count > 0) {
            let retired = count.min(seqs.end - seqs.start);
            (seqs.start, count) = (seqs.start + retired, count - retired);
            runs.pop_front_if(|(_, seqs)| seqs.is_empty());
        }
        if runs.is_empty() {
            self.0.remove(actor);
        }
    }

    /// Counts them by actor, message, and whether they may have arrived, which no frame after `offered` has.
    pub fn tally(self, offered: u64) -> FxHashMap<(Arc<str>, &'static str, bool), u64> {
        let mut counts = FxHashMap::default();
        for (actor, runs) in self.0 {
            for (message, seqs) in runs {
                let first_unsent = (offered + 1).clamp(seqs.start, seqs.end);
                *counts.entry((actor.clone(), message, true)).or_default() +=
                    first_unsent - seqs.start;
                *counts.entry((actor.clone(), message, false)).or_default() +=
                    seqs.end - first_unsent;
            }
        }
        counts
    }
}
