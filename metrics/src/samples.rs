//! One proc's values at one moment, as they travel to the proc that is scraped.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Histogram;

/// What every metric's name begins with.
const PREFIX: &str = "actix_mesh_";

/// A metric's name and meaning.
#[derive(Debug, Clone, Copy)]
pub struct Metric<'a> {
    /// In snake case, without the prefix `actix_mesh_`, and for a counter without `_total`.
    pub name: &'a str,
    /// One line.
    pub help: &'a str,
}

/// Names and values. A value may be any text.
pub type Labels<'a> = &'a [(&'a str, &'a str)];

pub(crate) type OwnedLabels = Vec<(String, String)>;

pub(crate) fn owned(labels: Labels<'_>) -> OwnedLabels {
    let pairs = labels.iter();
    pairs
        .map(|&(name, value)| (name.into(), value.into()))
        .collect()
}

/// Something that keeps counts of its own, and is asked for them at each scrape.
pub trait Source: Send + Sync + 'static {
    /// Adds its present values. This may run on the proc's I/O thread, so it must not block.
    fn collect(&self, samples: &mut Samples);
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Value {
    Counter(u64),
    Gauge(u64),
    /// The counts are by bucket, and not cumulative.
    Histogram {
        counts: Vec<u64>,
        seconds: f64,
    },
}

/// All the series of one metric.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Family {
    pub help: String,
    pub series: Vec<(OwnedLabels, Value)>,
}

/// What a [`Source`] adds its values to.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Samples {
    /// By their whole names.
    pub(crate) families: BTreeMap<String, Family>,
}

impl Samples {
    /// Adds a counter's value.
    pub fn counter(&mut self, metric: Metric<'_>, labels: Labels<'_>, value: u64) {
        self.add(metric, owned(labels), Value::Counter(value));
    }

    /// Adds a gauge's value, which is below 2^63.
    pub fn gauge(&mut self, metric: Metric<'_>, labels: Labels<'_>, value: u64) {
        self.add(metric, owned(labels), Value::Gauge(value));
    }

    /// Adds a histogram, unless it is empty.
    pub fn histogram(&mut self, metric: Metric<'_>, labels: Labels<'_>, histogram: &Histogram) {
        let (counts, sum) = histogram.read();
        if counts.iter().any(|count| *count > 0) {
            let seconds = sum.as_secs_f64();
            self.add(metric, owned(labels), Value::Histogram { counts, seconds });
        }
    }

    fn add(&mut self, metric: Metric<'_>, labels: OwnedLabels, value: Value) {
        let family = self.family(format!("{PREFIX}{}", metric.name), metric.help);
        family.series.push((labels, value));
    }

    pub(crate) fn family(&mut self, name: String, help: &str) -> &mut Family {
        self.families.entry(name).or_insert_with(|| Family {
            help: help.to_owned(),
            series: Vec::new(),
        })
    }
}
