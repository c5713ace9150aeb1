//! The counters, gauges and latency histograms of a mesh, for Prometheus.
//!
//! Each proc keeps its own, in memory. A scrape [gathers](gather) those of this process, and of
//! every proc that a chain of links leads to. So one address covers a whole job, and spawned procs
//! need no ports and no settings. Nothing listens for HTTP until `serve` is called.
//!
//! ```
//! # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
//! let proc = actix_mesh::Proc::builder().plugin(actix_rdma::Rdma::default()).start().await?;
//!
//! let server = actix_mesh_metrics::serve("127.0.0.1:0")?; // until it is dropped
//! println!("scrape http://{}/metrics", server.address());
//!
//! // The same, for an endpoint of the program's own.
//! let text = actix_mesh_metrics::gather().await.to_text();
//! assert!(text.contains(&format!("actix_mesh_proc_up{{proc=\"{}\"}} 1", proc.id().address())));
//! # Ok(()) }
//! ```
//!
//! A plugin adds its own through [`Metrics`]. The manual's page "Metrics, spans and progress"
//! (`docs/metrics.md`) lists those that there are.

mod gather;
mod instruments;
mod registry;
mod samples;
#[cfg(feature = "prometheus")]
mod server;
mod snapshot;
#[cfg(feature = "prometheus")]
mod text;

/// The version of `prometheus-client` whose `Collector` a [`Snapshot`] is.
#[cfg(feature = "prometheus")]
pub use prometheus_client;

pub use self::{
    gather::{Scope, gather, gather_within},
    instruments::{Counter, Gauge, Histogram, Meter, is_scraped},
    registry::Metrics,
    samples::{Labels, Metric, Samples, Source},
    snapshot::Snapshot,
};
#[cfg(feature = "prometheus")]
pub use self::{
    server::{Server, serve},
    text::CONTENT_TYPE,
};
