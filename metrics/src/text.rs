//! A snapshot in Prometheus's text format, which `prometheus-client` writes.

use std::{fmt, mem::discriminant};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, prometheus_text},
    metrics::MetricType,
    registry::Registry,
};

use crate::{Snapshot, instruments::BOUNDS, samples::Value};

/// The `Content-Type` of [`Snapshot::to_text`].
pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

impl Snapshot {
    /// In Prometheus's text format. Another exporter's text in that format can go before or after.
    pub fn to_text(self) -> String {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(self));

        let mut text = String::new();
        prometheus_text::encode(&mut text, &registry).expect("a string takes any text");
        text
    }
}

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for (name, family) in &self.0.families {
            let Some((_, first)) = family.series.first() else {
                continue;
            };
            let kind = match first {
                Value::Counter(_) => MetricType::Counter,
                Value::Gauge(_) => MetricType::Gauge,
                Value::Histogram { .. } => MetricType::Histogram,
            };

            let mut metric = encoder.encode_descriptor(name, &family.help, None, kind)?;
            for (labels, value) in &family.series {
                // Two programs may use one name for metrics of different kinds.
                if discriminant(value) == discriminant(first) {
                    encode_value(metric.encode_family(labels)?, value)?;
                }
            }
        }
        Ok(())
    }
}

fn encode_value(mut encoder: MetricEncoder<'_>, value: &Value) -> fmt::Result {
    match value {
        Value::Counter(value) => encoder.encode_counter::<NoLabelSet, _, u64>(value, None),
        Value::Gauge(value) => encoder.encode_gauge(&i64::try_from(*value).unwrap_or(i64::MAX)),
        Value::Histogram { counts, seconds } => {
            let bounds = BOUNDS.into_iter().chain([f64::INFINITY]);
            let buckets = Vec::from_iter(bounds.zip(counts.iter().copied()));
            encoder.encode_histogram::<NoLabelSet>(*seconds, counts.iter().sum(), &buckets, None)
        }
    }
}
