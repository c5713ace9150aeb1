//! The values of many procs, put together.

use std::net::SocketAddr;

use crate::{
    Labels, Metric, Samples,
    samples::{OwnedLabels, Value},
};

const UP: Metric = Metric {
    name: "proc_up",
    help: "1 if the proc answered this scrape, and 0 if another knows of it but it did not.",
};

/// What a [`gather`](crate::gather()) has found. Every series has the label `proc`, which is its
/// proc's address.
#[derive(Debug, Clone, Default)]
pub struct Snapshot(pub(crate) Samples);

impl Snapshot {
    /// Adds one proc's samples, or that it gave none.
    pub(crate) fn add(&mut self, proc: SocketAddr, samples: Option<Samples>) {
        let is_up = samples.is_some();
        let mut samples = samples.unwrap_or_default();
        samples.gauge(UP, &[], is_up.into());

        for (name, family) in samples.families {
            let merged = self.0.family(name, &family.help);
            for (mut labels, value) in family.series {
                labels.insert(0, ("proc".to_owned(), proc.to_string()));
                merged.series.push((labels, value));
            }
        }
    }

    /// The sum of the series that have all these labels, or `None` if there are none. `name` is as
    /// Prometheus has it: a gauge's, a counter's with `_total`, or a histogram's with `_count`.
    pub fn sum(&self, name: &str, labels: Labels<'_>) -> Option<u64> {
        let has_labels = |own: &OwnedLabels| {
            let has = |label: &(&str, &str)| own.iter().any(|one| (&*one.0, &*one.1) == *label);
            labels.iter().all(has)
        };

        let mut sum = None;
        for (family_name, family) in &self.0.families {
            let Some(suffix) = name.strip_prefix(family_name) else {
                continue;
            };

            for (_, value) in family.series.iter().filter(|(own, _)| has_labels(own)) {
                *sum.get_or_insert(0) += match (value, suffix) {
                    (Value::Gauge(value), "") | (Value::Counter(value), "_total") => *value,
                    (Value::Histogram { counts, .. }, "_count") => counts.iter().sum(),
                    _ => break,
                };
            }
        }
        sum
    }
}
