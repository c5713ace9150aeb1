//! One run of ops: the data, between two looks at the control slots of read-only exposures.

use std::{sync::atomic::AtomicU64, time::Instant};

use rustc_hash::FxHashMap;
use tokio_util::sync::CancellationToken;

use super::{
    carry::Carrier,
    layouts::Layouts,
    peer::Peer,
    plan::{Job, Plan},
    protocol::{PAGE_SLOTS, SLOT_BYTES, Target},
    window::Span,
};
use crate::{
    Region,
    table::{Refusal, Slot},
    transport::{Op, Ops, Outcome},
};

/// A slot's key and version word.
const HEAD_BYTES: usize = 16;

/// The lanes and the working space of one run at a time.
#[derive(Default)]
pub struct Crew {
    /// Declared first, so that lanes are dropped before the memory that they fill.
    plan: Plan,
    probes: Probes,
    layouts: Layouts,
}

impl Crew {
    pub fn has_a_lane(&self) -> bool {
        self.plan.strands.iter().any(|strand| strand.lane.is_some())
    }

    pub async fn run(
        &mut self,
        peer: &Peer,
        ops: &Ops,
        stop: &CancellationToken,
        began: Instant,
    ) -> Vec<Outcome> {
        let (mut carrier, probes) = (
            Carrier {
                peer,
                stop,
                began,
                plan: &mut self.plan,
            },
            &mut self.probes,
        );
        let mut outcomes = vec![Ok(0); ops.len()];
        if probes.aim(ops) {
            probes.look(&mut carrier).await;
            for &(index, probe) in &probes.watched {
                let op = &ops[index];
                outcomes[index] = probes
                    .version(op, probe)
                    .and_then(|version| stale_unless(op.demand, version));
            }
        }

        let job = |index: usize| {
            let Op {
                remote,
                local,
                write,
                ..
            } = &ops[index];
            Job {
                target: remote.into(),
                remote_offset: remote.offset,
                local,
                local_offset: 0,
                write: *write,
            }
        };
        let (plan, is_whole_batch) = (
            &mut *carrier.plan,
            ops.len() > 1 && outcomes.iter().all(Result::is_ok),
        );
        if !(is_whole_batch && self.layouts.restore(ops, peer.revision(), plan)) {
            let moving = ops
                .iter()
                .enumerate()
                .filter(|(job, op)| !op.local.is_empty() && outcomes[*job].is_ok());
            plan.todo.extend(moving.map(|(job, op)| Span {
                job,
                offset: 0,
                len: op.local.len(),
            }));
            plan.has_detour = false;
            plan.lay_out(peer, &job, &mut outcomes, began);
            if is_whole_batch
                && plan.todo.is_empty()
                && !plan.has_detour
                && outcomes.iter().all(Result::is_ok)
            {
                self.layouts.keep(ops, plan);
            }
        }
        carrier.carry(job, &mut outcomes).await;

        probes
            .watched
            .retain(|&(index, _)| outcomes[index].is_ok() && !ops[index].local.is_empty());
        if !probes.watched.is_empty() {
            probes.look(&mut carrier).await;
            for &(index, probe) in &probes.watched {
                let before = outcomes[index].as_ref().ok().copied();
                outcomes[index] = probes
                    .version(&ops[index], probe)
                    .and_then(|after| stale_unless(before, after));
            }
        }
        outcomes
    }
}

#[inline]
fn stale_unless(expected: Option<u64>, version: u64) -> Outcome {
    if expected.is_none_or(|expected| expected == version) {
        Ok(version)
    } else {
        Err(Refusal::Stale.into())
    }
}

/// One read of the slots from `first` to `last`, which share a page, to `at` in the scratch memory.
struct Probe {
    first: u32,
    last: u32,
    at: usize,
}

impl Probe {
    fn len(&self) -> usize {
        (self.last - self.first) as usize * SLOT_BYTES + HEAD_BYTES
    }
}

struct Probes {
    probes: Vec<Probe>,
    outcomes: Vec<Outcome>,
    by_page: FxHashMap<u32, usize>,
    /// The ops whose slots are read, each with its probe.
    watched: Vec<(usize, usize)>,
    scratch: Region,
    /// A copy of what the last look put there.
    seen: Vec<[u8; 8]>,
}

impl Default for Probes {
    fn default() -> Self {
        let scratch = Vec::new().into();
        Self {
            probes: Vec::new(),
            outcomes: Vec::new(),
            by_page: FxHashMap::default(),
            watched: Vec::new(),
            scratch,
            seen: Vec::new(),
        }
    }
}

impl Probes {
    /// Plans the reads, if any op needs one. An empty op does, since nothing else would check its handle.
    fn aim(&mut self, ops: &[Op]) -> bool {
        self.probes.clear();
        self.by_page.clear();
        self.watched.clear();
        for (index, op) in ops
            .iter()
            .enumerate()
            .filter(|(_, op)| !op.remote.writable || op.local.is_empty())
        {
            let slot = op.remote.slot;
            let number = match self.watched.last() {
                Some(&(_, last)) if self.probes[last].first / PAGE_SLOTS == slot / PAGE_SLOTS => {
                    last
                }
                _ => *self.by_page.entry(slot / PAGE_SLOTS).or_insert_with(|| {
                    self.probes.push(Probe {
                        first: slot,
                        last: slot,
                        at: 0,
                    });
                    self.probes.len() - 1
                }),
            };
            let probe = &mut self.probes[number];
            (probe.first, probe.last) = (probe.first.min(slot), probe.last.max(slot));
            self.watched.push((index, number));
        }
        let mut len = 0;
        for probe in &mut self.probes {
            probe.at = len;
            len += probe.len();
        }
        if self.scratch.len() < len {
            self.scratch = vec![0; len.next_power_of_two().max(1024)].into();
        }
        self.seen.resize(len / 8, [0; 8]);
        len > 0
    }

    async fn look(&mut self, carrier: &mut Carrier<'_>) {
        let Self {
            probes,
            outcomes,
            scratch,
            seen,
            ..
        } = self;
        outcomes.clear();
        outcomes.resize(probes.len(), Ok(0));
        carrier
            .plan
            .todo
            .extend(probes.iter().enumerate().map(|(job, probe)| Span {
                job,
                offset: 0,
                len: probe.len(),
            }));
        let job = |index: usize| {
            let Probe { first, at, .. } = probes[index];
            let (target, remote_offset) = (
                Target::ControlPage(first / PAGE_SLOTS),
                (first % PAGE_SLOTS) as usize * SLOT_BYTES,
            );
            Job {
                target,
                remote_offset,
                local: scratch,
                local_offset: at,
                write: false,
            }
        };
        carrier.carry(job, outcomes).await;
        let seen = seen.as_flattened_mut();
        let found = scratch.span().slice(0, seen.len());
        crate::memory::Span::from(seen).copy_from(found);
    }

    /// What the last look found in an op's slot.
    #[inline]
    fn version(&self, op: &Op, probe: usize) -> Outcome {
        self.outcomes[probe].as_ref().map_err(Clone::clone)?;
        let Probe { first, at, .. } = self.probes[probe];
        let word = (at + (op.remote.slot - first) as usize * SLOT_BYTES) / 8;
        let head = [self.seen[word], self.seen[word + 1]];
        Ok(Slot::<AtomicU64>::judge(
            head.map(u64::from_ne_bytes),
            op.remote.key,
        )?)
    }
}
