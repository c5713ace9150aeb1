//! A transfer's time, span and closing event.
//!
//! The shortest transfers take less time than two looks at the clock. So none is timed unless the
//! process is scraped or a subscriber takes the span, and finding that out costs two plain loads.

use std::time::Instant;

use actix_mesh::ProcId;
use actix_mesh_metrics::is_scraped;
use tracing::{Level, Span, field::Empty, level_filters::LevelFilter};

use super::{group::Completion, stats::Counters};
use crate::{Error, transport::direction};

const TARGET: &str = "actix_rdma::transfer";

/// The time now, if anybody wants to know how long transfers take.
#[inline]
pub(super) fn now_if_watched() -> Option<Instant> {
    let is_watched = is_scraped() || (LevelFilter::current() >= Level::DEBUG && is_traced());
    is_watched.then(Instant::now)
}

#[cold]
fn is_traced() -> bool {
    tracing::enabled!(target: TARGET, Level::DEBUG)
}

/// One op, or a batch's ops on one owner, while somebody watches.
pub(super) struct Timing {
    span: Span,
    began: Instant,
    owner: ProcId,
    /// Whether any of the ops is a write.
    write: bool,
    bytes: usize,
}

impl Timing {
    /// Its span's parent is the caller's.
    #[cold]
    pub fn new(began: Instant, owner: ProcId, write: bool, bytes: usize) -> Self {
        let span = tracing::debug_span!(
            target: TARGET,
            "transfer",
            op = direction(write),
            %owner,
            bytes,
            transport = Empty,
            path = Empty,
            seconds = Empty,
        );

        Self {
            span,
            began,
            owner,
            write,
            bytes,
        }
    }

    /// If the ops took several ways, that of the last stands for all.
    #[cold]
    pub fn end(self, counters: &Counters, outcomes: &[Result<Completion, Error>]) {
        let time = self.began.elapsed();
        let error = outcomes.iter().find_map(|outcome| outcome.as_ref().err());
        let last = outcomes.iter().flatten().next_back();

        if let (Some(last), None) = (last, error) {
            counters.seconds(last.transport(), self.write).observe(time);
        }

        let transport = error
            .map_or(last.map(Completion::transport), Error::transport)
            .map(|transport| transport.name());
        let path = last.map(|last| last.path().name());
        let seconds = time.as_secs_f64();
        self.span.record("transport", transport);
        self.span.record("path", path);
        self.span.record("seconds", seconds);

        tracing::debug!(
            target: TARGET,
            parent: &self.span,
            op = direction(self.write),
            owner = %self.owner,
            ops = outcomes.len(),
            bytes = self.bytes,
            transport,
            path,
            seconds,
            error = error.map(tracing::field::display),
            "transfer ended",
        );
    }
}
