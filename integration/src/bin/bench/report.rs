//! Timing, and the rows that come of it.

use std::time::{Duration, Instant};

use serde_json::{Map, Value, json};

/// Sides are measured in turn, this many times each, so that a machine's moods hit them alike.
pub const ROUNDS: usize = 5;
const ROUND_BUDGET: Duration = Duration::from_millis(100);

/// The times of one side, in seconds.
#[derive(Default, Clone)]
pub struct Samples {
    first: Option<f64>,
    round_medians: Vec<f64>,
    all: Vec<f64>,
}

fn quantile(times: &[f64], fraction: f64) -> f64 {
    let mut sorted = times.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted
        .get((sorted.len() as f64 * fraction) as usize)
        .copied()
        .unwrap_or(f64::NAN)
}

impl Samples {
    /// Times `op` for one round. The very first call is kept apart, as the cold one.
    pub async fn round(&mut self, op: impl AsyncFnMut()) {
        self.round_of(1, op).await;
    }

    /// For ops as quick as reading the clock: each sample is the mean of `repeats` of them.
    pub async fn round_of(&mut self, repeats: u32, mut op: impl AsyncFnMut()) {
        let mut time = async |repeats: u32| {
            let start = Instant::now();
            for _ in 0..repeats {
                op().await;
            }
            start.elapsed().as_secs_f64() / f64::from(repeats)
        };
        if self.first.is_none() {
            self.first = Some(time(1).await);
        }
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.is_empty() || start.elapsed() < ROUND_BUDGET {
            times.push(time(repeats).await);
        }
        self.round_medians.push(quantile(&times, 0.5));
        self.all.extend(times);
    }

    /// Adds a time that was taken elsewhere, as a round of its own.
    pub fn push(&mut self, time: Duration) {
        self.round_medians.push(time.as_secs_f64());
        self.all.push(time.as_secs_f64());
    }

    /// The time of each of the `count` things that one op did.
    pub fn per(mut self, count: usize) -> Self {
        self.first
            .iter_mut()
            .chain(&mut self.round_medians)
            .chain(&mut self.all)
            .for_each(|time| *time /= count as f64);
        self
    }

    pub fn median(&self) -> f64 {
        quantile(&self.round_medians, 0.5)
    }
}

fn rounded(value: f64) -> Value {
    json!((value * 1000.0).round() / 1000.0)
}

/// One figure.
pub struct Row(Map<String, Value>, Option<f64>);

impl Row {
    pub fn new(case: &str, transport: impl ToString, bytes: usize) -> Self {
        let row = Self(Map::new(), None)
            .with("peer", "actix-mesh")
            .with("transport", transport.to_string());
        row.with("case", case)
            .with("bytes", bytes)
            .with("median_us", Value::Null)
            .with("gb_per_s", Value::Null)
    }

    /// A figure of the machine, with nothing of ours in the way.
    pub fn limit(case: &str, bytes: usize, samples: &Samples) -> Self {
        Self::new(case, "none", bytes)
            .with("peer", "limit")
            .timed(samples)
    }

    pub fn with(mut self, key: &str, value: impl serde::Serialize) -> Self {
        self.0.insert(key.to_owned(), json!(value));
        self
    }

    pub fn timed(mut self, samples: &Samples) -> Self {
        let (median, bytes) = (samples.median(), self.0["bytes"].as_f64().unwrap_or(0.0));
        self.1 = Some(median);
        self.with("median_us", rounded(median * 1e6))
            .with("gb_per_s", rounded(bytes / median / 1e9))
            .with("p99_us", rounded(quantile(&samples.all, 0.99) * 1e6))
            .with("first_us", samples.first.map(|first| rounded(first * 1e6)))
    }

    /// Adds how many times as fast as `other` this is.
    pub fn against(self, name: &str, other: &Samples) -> Self {
        let speed = other.median() / self.1.unwrap_or(f64::NAN);
        self.with("against", name).with("speed", rounded(speed))
    }
}

pub struct Report {
    pub json: bool,
}

impl Report {
    pub fn print(&self, Row(mut row, _): Row) {
        if self.json {
            return println!("{}", Value::Object(row));
        }
        let text = |value: Value| {
            value
                .as_str()
                .map_or_else(|| value.to_string(), str::to_owned)
        };
        let [peer, case, transport, memory, bytes, time, rate] = [
            "peer",
            "case",
            "transport",
            "memory",
            "bytes",
            "median_us",
            "gb_per_s",
        ]
        .map(|key| {
            row.remove(key)
                .filter(|value| !value.is_null())
                .map_or("-".to_owned(), text)
        });
        let rest = row
            .into_iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| format!("{key}={}", text(value)));
        let rest = rest.collect::<Vec<_>>().join(" ");
        println!(
            "{peer:10} {case:16} {transport:8} {memory:9} {bytes:>10} B {time:>12} us {rate:>7} GB/s  {rest}"
        );
    }
}
