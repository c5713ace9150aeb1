//! Which logger an event belongs to, and who wants it. Levels are Python's numbers.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use pyo3::prelude::*;
use tracing::{Level, Metadata, callsite::rebuild_interest_cache, level_filters::LevelFilter};

pub(super) const WARNING: i64 = 30;
/// Above `CRITICAL`.
const OFF: i64 = 60;
/// `ACTIX_MESH_LOG` is not set.
const UNSET: i64 = i64::MAX;

/// Each Python logger, and the crate whose events it gets. The first also gets any other crate's.
pub(super) const LOGGERS: [(&str, &str); 4] = [
    ("actix_mesh.actor", "actix_mesh"),
    ("actix_mesh.rdma", "actix_rdma"),
    ("actix_mesh.store", "actix_tensor_store"),
    ("actix_mesh.collectives", "actix_collectives"),
];

/// The least level that each of those takes.
static FOR_LOGGERS: [AtomicI64; LOGGERS.len()] = [const { AtomicI64::new(WARNING) }; _];
static FOR_STDERR: AtomicI64 = AtomicI64::new(UNSET);

pub(super) fn number(level: Level) -> i64 {
    match level {
        Level::ERROR => 40,
        Level::WARN => WARNING,
        Level::INFO => 20,
        Level::DEBUG => 10,
        Level::TRACE => 5,
    }
}

/// Python's names for the levels work too.
pub(super) fn parse(text: &str) -> Option<i64> {
    let filter = match text.to_lowercase().as_str() {
        "warning" => LevelFilter::WARN,
        "critical" | "fatal" => LevelFilter::ERROR,
        other => other.parse().ok()?,
    };
    Some(filter.into_level().map_or(OFF, number))
}

/// An index into [`LOGGERS`].
pub(super) fn logger_of(event: &Metadata<'_>) -> usize {
    let origin = event.target().split("::").next();
    let found = LOGGERS.iter().position(|(_, name)| origin == Some(name));
    found.unwrap_or(0)
}

pub(super) fn is_for_python(event: &Metadata<'_>) -> bool {
    number(*event.level()) >= FOR_LOGGERS[logger_of(event)].load(Relaxed)
}

pub(super) fn is_for_stderr(event: &Metadata<'_>) -> bool {
    number(*event.level()) >= FOR_STDERR.load(Relaxed)
}

/// The most verbose level that anyone wants.
pub(super) fn most_verbose() -> LevelFilter {
    let all = FOR_LOGGERS.iter().chain([&FOR_STDERR]);
    let least = all.map(|level| level.load(Relaxed)).min().unwrap_or(UNSET);

    let levels = [
        Level::TRACE,
        Level::DEBUG,
        Level::INFO,
        Level::WARN,
        Level::ERROR,
    ];
    levels
        .into_iter()
        .find(|level| number(*level) >= least)
        .into()
}

pub(super) fn set_for_stderr(level: Option<i64>) {
    FOR_STDERR.store(level.unwrap_or(UNSET), Relaxed);
    rebuild_interest_cache();
}

/// The level in `ACTIX_MESH_LOG`, if that was set when it was read.
#[pyfunction]
pub(super) fn stderr_log_level() -> Option<i64> {
    Some(FOR_STDERR.load(Relaxed)).filter(|level| *level != UNSET)
}

/// Takes the least level that each of `LOGGERS` is enabled for.
#[pyfunction]
pub(super) fn set_log_levels(levels: [i64; LOGGERS.len()]) {
    let mut has_changed = false;
    for (kept, level) in FOR_LOGGERS.iter().zip(levels) {
        has_changed |= kept.swap(level, Relaxed) != level;
    }

    if has_changed {
        rebuild_interest_cache();
    }
}
