//! A proc's instruments, by name and labels.
//!
//! The registry's lock is taken to make an instrument and at a scrape, and never to record. A fork
//! takes no lock: it gets instruments that nobody reads.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::{Arc, Weak},
};

use actix_mesh::{Proc, plugin::ProcExt};
use actix_mesh_runtime::{ForkGuarded, PerProcess};
use parking_lot::Mutex;

use crate::{
    Counter, Gauge, Histogram, Labels, Meter, Metric, Samples, Source, gather,
    samples::{OwnedLabels, owned},
};

/// How many of its users' names a proc tells apart.
const MAX_NAMES: usize = 64;
/// Longer names are cut to this many characters.
const MAX_NAME_LEN: usize = 128;
/// What stands for each further name.
const OTHER_NAMES: &str = "(other)";

const INFO: Metric = Metric {
    name: "proc_info",
    help: "Always 1. Its labels tell where the proc runs.",
};

/// Those of all the procs of this process.
static IN_PROCESS: PerProcess<Mutex<Vec<Weak<Metrics>>>> = PerProcess::new();

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    name: String,
    labels: OwnedLabels,
    help: String,
}

impl Key {
    fn new(metric: Metric<'_>, labels: Labels<'_>) -> Self {
        Self {
            name: metric.name.to_owned(),
            labels: owned(labels),
            help: metric.help.to_owned(),
        }
    }

    fn parts(&self) -> (Metric<'_>, Vec<(&str, &str)>) {
        let Self { name, labels, help } = self;
        let labels = labels.iter().map(|(name, value)| (&**name, &**value));
        (Metric { name, help }, labels.collect())
    }
}

#[derive(Default)]
struct Tables {
    counters: BTreeMap<Key, Arc<Counter>>,
    histograms: BTreeMap<Key, Arc<Histogram>>,
    gauges: BTreeMap<Key, Vec<Weak<Gauge>>>,
    sources: Vec<Weak<dyn Source>>,
    names: BTreeSet<String>,
}

/// One proc's metrics. Make each instrument once, and keep it. A scrape adds the label `proc`.
///
/// ```
/// use actix_mesh_metrics::{Metric, Metrics};
///
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// let proc = actix_mesh::Proc::builder().start().await?;
/// let metric = Metric { name: "cache_hits", help: "Lookups that found their key." };
/// let hits = Metrics::of(&proc).counter(metric, &[("cache", "tokens")]);
///
/// hits.add(3);
/// let snapshot = actix_mesh_metrics::gather().await;
/// assert_eq!(snapshot.sum("actix_mesh_cache_hits_total", &[("cache", "tokens")]), Some(3));
/// # Ok(()) }
/// ```
pub struct Metrics {
    /// It doesn't keep the proc running.
    pub(crate) proc: Proc,
    tables: ForkGuarded<Mutex<Tables>>,
}

impl Metrics {
    /// Those of `proc`. From the first call on, it answers the scrapes of its mesh's other procs.
    pub fn of(proc: &Proc) -> Arc<Self> {
        if let Some(metrics) = proc.extension() {
            return metrics;
        }

        let new = Arc::new(Self {
            proc: proc.downgrade(),
            tables: ForkGuarded::new(Mutex::default()),
        });
        let kept = proc.insert_extension(new.clone());

        if Arc::ptr_eq(&kept, &new) {
            gather::answer_scrapes(&new);

            let mut in_process = IN_PROCESS.get_or_init(Mutex::default).lock();
            in_process.retain(|other| other.strong_count() > 0);
            in_process.push(Arc::downgrade(&new));
        }
        kept
    }

    /// Those of this process's running procs.
    pub(crate) fn in_process() -> Vec<Arc<Self>> {
        let Some(listed) = IN_PROCESS.get() else {
            return Vec::new();
        };

        let mut all = Vec::from_iter(listed.lock().iter().filter_map(Weak::upgrade));
        all.retain(|metrics| metrics.proc.extension::<Self>().is_some());
        all
    }

    /// The label value for a name that a user has chosen. It is the name's first 128 characters,
    /// or `(other)` once the proc has 64 others. So users' names can't make series without end.
    pub fn bounded(&self, name: &str) -> String {
        let name: String = name.chars().take(MAX_NAME_LEN).collect();

        self.with_tables(|tables| {
            if tables.names.len() < MAX_NAMES || tables.names.contains(&name) {
                tables.names.insert(name.clone());
                name
            } else {
                OTHER_NAMES.to_owned()
            }
        })
    }

    /// The counter that has this name and these labels. It lasts as long as the proc.
    pub fn counter(&self, metric: Metric<'_>, labels: Labels<'_>) -> Arc<Counter> {
        let key = Key::new(metric, labels);
        self.with_tables(|tables| tables.counters.entry(key).or_default().clone())
    }

    /// The histogram that has this name and these labels. It lasts as long as the proc.
    pub fn histogram(&self, metric: Metric<'_>, labels: Labels<'_>) -> Arc<Histogram> {
        let key = Key::new(metric, labels);
        self.with_tables(|tables| tables.histograms.entry(key).or_default().clone())
    }

    /// A new gauge. Of several that have the same name and labels, the lowest is shown.
    pub fn gauge(&self, metric: Metric<'_>, labels: Labels<'_>) -> Arc<Gauge> {
        let gauge = Arc::default();

        self.with_tables(|tables| {
            let alike = tables.gauges.entry(Key::new(metric, labels)).or_default();
            alike.retain(|other| other.strong_count() > 0);
            alike.push(Arc::downgrade(&gauge));
        });
        gauge
    }

    /// `NAME_bytes_total`, `NAME_seconds` and `NAME_failures_total`, for the ops that `help` names,
    /// as in "pulls of a version".
    pub fn meter(&self, metric: Metric<'_>, labels: Labels<'_>) -> Meter {
        let Metric { name, help: ops } = metric;
        let key = |suffix, help| Key {
            name: format!("{name}_{suffix}"),
            labels: owned(labels),
            help,
        };
        let bytes = key("bytes", format!("The bytes of {ops}."));
        let seconds = key("seconds", format!("The times of {ops}."));
        let failures = key("failures", format!("The failures of {ops}."));

        self.with_tables(|tables| Meter {
            bytes: tables.counters.entry(bytes).or_default().clone(),
            seconds: tables.histograms.entry(seconds).or_default().clone(),
            failures: tables.counters.entry(failures).or_default().clone(),
        })
    }

    /// Has each scrape ask `source` too, for as long as that lives.
    pub fn add_source(&self, source: Weak<impl Source>) {
        self.with_tables(|tables| {
            tables.sources.retain(|other| other.strong_count() > 0);
            tables.sources.push(source);
        });
    }

    fn with_tables<T>(&self, act: impl FnOnce(&mut Tables) -> T) -> T {
        match self.tables.get() {
            Ok(tables) => act(&mut tables.lock()),
            Err(_forked) => act(&mut Tables::default()),
        }
    }

    /// All its values now.
    pub(crate) fn read(&self) -> Samples {
        let mut samples = Samples::default();

        let system = rustix::system::uname();
        let host = system.nodename().to_string_lossy();
        let pid = std::process::id().to_string();
        let coordinates = self.proc.coordinates().to_string();
        let place = [
            ("host", &*host),
            ("pid", &pid),
            ("coordinates", &coordinates),
        ];
        samples.gauge(INFO, &place, 1);

        // Sources are anybody's code, so they are asked with no lock held.
        let sources = self.with_tables(|tables| {
            tables.read(&mut samples);
            tables.sources.clone()
        });
        for source in sources.iter().filter_map(Weak::upgrade) {
            source.collect(&mut samples);
        }
        samples
    }
}

impl Tables {
    fn read(&self, samples: &mut Samples) {
        for (key, counter) in &self.counters {
            let (metric, labels) = key.parts();
            samples.counter(metric, &labels, counter.get());
        }
        for (key, histogram) in &self.histograms {
            let (metric, labels) = key.parts();
            samples.histogram(metric, &labels, histogram);
        }
        for (key, gauges) in &self.gauges {
            let values = gauges.iter().filter_map(|gauge| gauge.upgrade()?.get());
            if let Some(lowest) = values.min() {
                let (metric, labels) = key.parts();
                samples.gauge(metric, &labels, lowest);
            }
        }
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Metrics({})", self.proc.id())
    }
}
