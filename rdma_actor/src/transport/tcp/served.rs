//! The owner's account of what it serves. On no other transport does it see its peers' ops.

use std::time::Instant;

use actix_mesh::Proc;
use actix_mesh_metrics::{Meter, Metric, Metrics, is_scraped};

use crate::transport::direction;

const SERVED: Metric = Metric {
    name: "served",
    help: "other procs' reads and writes of this proc's memory",
};

/// A meter for reads, and one for writes.
#[derive(Default)]
pub(super) struct Served([Meter; 2]);

impl Served {
    pub fn of(proc: &Proc) -> Self {
        let metrics = Metrics::of(proc);
        let meter = |op| metrics.meter(SERVED, &[("op", op), ("transport", "tcp")]);
        Self([false, true].map(direction).map(meter))
    }

    /// Begins the account of an exchange whose requests have come.
    pub fn begin(&self) -> Exchange<'_> {
        Exchange {
            served: self,
            began: is_scraped().then(Instant::now),
            unsettled: [0; 2],
        }
    }
}

/// The requests of one exchange. Those that are not settled when it is dropped have failed.
pub(super) struct Exchange<'a> {
    served: &'a Served,
    began: Option<Instant>,
    /// How many reads, and how many writes.
    unsettled: [usize; 2],
}

impl Exchange<'_> {
    pub fn add_request(&mut self, write: bool) {
        self.unsettled[usize::from(write)] += 1;
    }

    /// Counts the reads, or the writes, that have succeeded. Each is given by its length.
    pub fn settle(&mut self, write: bool, lens: impl Iterator<Item = usize>) {
        let (count, bytes) = lens.fold((0, 0), |(count, bytes), len| (count + 1, bytes + len));
        if count == 0 {
            return;
        }
        self.unsettled[usize::from(write)] -= count;

        let meter = &self.served.0[usize::from(write)];
        meter.bytes.add(bytes as u64);
        if let Some(began) = self.began {
            meter.seconds.observe(began.elapsed());
        }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        for (meter, failed) in self.served.0.iter().zip(self.unsettled) {
            if failed > 0 {
                meter.failures.add(failed as u64);
            }
        }
    }
}
