//! The mesh's logs. They go straight to stderr, since Python's `logging` would need the GIL.

use actix_mesh::plugin::setting;
use pyo3::{exceptions::PyValueError, prelude::*};
use tracing::level_filters::LevelFilter;

/// Reads `ACTIX_MESH_LOG`. Only the first call that succeeds has any effect.
pub(crate) fn start_logging() -> PyResult<()> {
    let expected = "off, error, warn, info, debug or trace";
    let level = setting("ACTIX_MESH_LOG", expected, parse_level)
        .map_err(|error| PyValueError::new_err(error.to_string()))?;

    let _already_set = tracing_subscriber::fmt()
        .with_max_level(level.unwrap_or(LevelFilter::WARN))
        .with_ansi(false)
        .with_writer(std::io::stderr)
        .try_init();
    Ok(())
}

/// Python's names for the levels work too.
fn parse_level(text: &str) -> Option<LevelFilter> {
    match text.to_lowercase().as_str() {
        "warning" => Some(LevelFilter::WARN),
        "critical" | "fatal" => Some(LevelFilter::ERROR),
        other => other.parse().ok(),
    }
}
