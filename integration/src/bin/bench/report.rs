//! Timing, and the rows that come of it.

use std::time::{Duration, Instant};

use serde_json::{Map, Value, json};

/// Sides are measured in turn, this many times each, so that a machine's moods hit them alike.
pub const ROUNDS: usize = 5;
/// A round repeats its op for this long, and at least once.
const ROUND_BUDGET: Duration = Duration::from_millis(100);

/// The times of one side, in seconds.
#[derive(Default, Clone)]
pub struct Samples {
    /// The cold call, which counts for nothing else.
    first: Option<f64>,
    round_medians: Vec<f64>,
    all: Vec<f64>,
}

fn quantile(times: &[f64], fraction: f64) -> f64 {
    let mut sorted = times.to_vec();
    sorted.sort_by(f64::total_cmp);

    let index = (sorted.len() as f64 * fraction) as usize;
    sorted.get(index).copied().unwrap_or(f64::NAN)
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

        let start = Instant::now();
        let mut times = Vec::new();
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
        let warm = self.round_medians.iter_mut().chain(&mut self.all);
        for time in warm.chain(&mut self.first) {
            *time /= count as f64;
        }
        self
    }

    /// The median of the rounds' medians.
    pub fn median(&self) -> f64 {
        quantile(&self.round_medians, 0.5)
    }
}

fn rounded(value: f64) -> Value {
    json!((value * 1000.0).round() / 1000.0)
}

/// One figure.
pub struct Row {
    fields: Map<String, Value>,
    /// The time in seconds before rounding, once the row is timed.
    median: Option<f64>,
}

impl Row {
    pub fn new(case: &str, transport: impl ToString, bytes: usize) -> Self {
        let empty = Self {
            fields: Map::new(),
            median: None,
        };

        empty
            .with("peer", "actix-mesh")
            .with("transport", transport.to_string())
            .with("case", case)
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
        self.fields.insert(key.to_owned(), json!(value));
        self
    }

    /// Adds the times, and the rate that follows from them.
    pub fn timed(mut self, samples: &Samples) -> Self {
        let median = samples.median();
        let bytes = self.fields["bytes"].as_f64().unwrap_or(0.0);
        self.median = Some(median);

        self.with("median_us", rounded(median * 1e6))
            .with("gb_per_s", rounded(bytes / median / 1e9))
            .with("p99_us", rounded(quantile(&samples.all, 0.99) * 1e6))
            .with("first_us", samples.first.map(|first| rounded(first * 1e6)))
    }

    /// Adds how many times as fast as `other` this is.
    pub fn against(self, name: &str, other: &Samples) -> Self {
        let speed = other.median() / self.median.unwrap_or(f64::NAN);
        self.with("against", name).with("speed", rounded(speed))
    }
}

pub struct Report {
    pub json: bool,
}

impl Report {
    /// Those by which another run of this program prints one case alike.
    pub fn arguments_for<'a>(&self, case: &'a str) -> Vec<&'a str> {
        if self.json {
            vec!["--json", case]
        } else {
            vec![case]
        }
    }

    pub fn print(&self, row: Row) {
        if self.json {
            println!("{}", Value::Object(row.fields));
        } else {
            println!("{}", table_line(row.fields));
        }
    }
}

/// The usual fields in columns, and then any others as `key=value`.
fn table_line(mut fields: Map<String, Value>) -> String {
    let text = |value: Value| match value {
        Value::String(text) => text,
        other => other.to_string(),
    };
    let mut column = |key: &str| match fields.remove(key) {
        None | Some(Value::Null) => "-".to_owned(),
        Some(value) => text(value),
    };

    let peer = column("peer");
    let case = column("case");
    let transport = column("transport");
    let memory = column("memory");
    let bytes = column("bytes");
    let time = column("median_us");
    let rate = column("gb_per_s");

    let others: Vec<_> = fields
        .into_iter()
        .filter(|(_, value)| !value.is_null())
        .map(|(key, value)| format!("{key}={}", text(value)))
        .collect();

    format!(
        "{peer:10} {case:16} {transport:8} {memory:9} {bytes:>10} B {time:>12} us \
         {rate:>7} GB/s  {}",
        others.join(" ")
    )
}
