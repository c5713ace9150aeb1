//! The spans, closing events and metrics of the store's ops.
//!
//! Bytes move one-sidedly, so the end that has them sees nothing of a read. It is told instead, by
//! a [`Took`] in a message that the reader sends anyway.

use std::time::{Duration, Instant};

use actix_mesh_metrics::{Meter, Metric};
use serde::{Deserialize, Serialize};
use tracing::{Span, field::Empty};

use crate::{
    error::{Error, Result},
    transfer::Traffic,
};

const TARGET: &str = "actix_tensor_store";

const fn metric(name: &'static str, help: &'static str) -> Metric<'static> {
    Metric { name, help }
}

pub(crate) const COMMIT: Metric = metric("commit", "a publisher's commits");
pub(crate) const PULL: Metric = metric("pull", "a subscriber's pulls and fetches");
pub(crate) const SERVED_PULL: Metric = metric("served_pull", "the pulls from a publisher");
pub(crate) const PUT: Metric = metric("put", "a client's puts");
pub(crate) const SERVED_PUT: Metric = metric("served_put", "the puts that a volume takes in");
pub(crate) const GET: Metric = metric("get", "a client's gets");
pub(crate) const SERVED_GET: Metric = metric("served_get", "the gets from a store");
pub(crate) const RELAYED: Metric = metric(
    "pull_relayed_bytes",
    "The bytes of pulls and fetches that came from other subscribers.",
);
pub(crate) const PUBLISHER_VERSION: Metric = metric(
    "publisher_version",
    "The last version that a publisher has committed.",
);
pub(crate) const SUBSCRIBER_VERSION: Metric = metric(
    "subscriber_version",
    "The version that a subscriber's weights hold.",
);

/// What a reader tells the other end of a read that has succeeded.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Took {
    pub bytes: usize,
    pub time: Duration,
}

/// Counts a read that another proc has told of. `None` means that it failed.
pub(crate) fn count_served(meter: &Meter, took: Option<Took>) {
    match took {
        Some(took) => meter.succeeded(took.bytes, took.time),
        None => meter.failed(),
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Op {
    Commit,
    Pull,
    Fetch,
    Put,
    /// A volume's part of a put.
    Fill,
    Get,
}

impl Op {
    pub fn name(self) -> &'static str {
        match self {
            Self::Commit => "commit",
            Self::Pull => "pull",
            Self::Fetch => "fetch",
            Self::Put => "put",
            Self::Fill => "fill",
            Self::Get => "get",
        }
    }

    /// A span's name must be a constant.
    fn span(self) -> Span {
        macro_rules! span {
            ($name:literal) => {
                tracing::debug_span!(
                    target: TARGET,
                    $name,
                    feed = Empty,
                    key = Empty,
                    version = Empty,
                    bytes = Empty,
                    transport = Empty,
                    path = Empty,
                    seconds = Empty,
                )
            };
        }

        match self {
            Self::Commit => span!("commit"),
            Self::Pull => span!("pull"),
            Self::Fetch => span!("fetch"),
            Self::Put => span!("put"),
            Self::Fill => span!("fill"),
            Self::Get => span!("get"),
        }
    }
}

/// An op that is under way. If it is dropped before its end, it counts as failed.
pub(crate) struct Observed {
    /// The op's work runs in this, so that its transfers nest there.
    pub span: Span,
    op: Op,
    /// `None` once it has ended.
    meter: Option<Meter>,
    began: Instant,
    // These two are copied only if they will be shown.
    feed: Option<String>,
    key: Option<String>,
    version: Option<u64>,
}

impl Observed {
    pub fn begin(op: Op, meter: &Meter) -> Self {
        Self {
            span: op.span(),
            op,
            meter: Some(meter.clone()),
            began: Instant::now(),
            feed: None,
            key: None,
            version: None,
        }
    }

    pub fn on_feed(mut self, feed: &str, version: Option<u64>) -> Self {
        self.span.record("feed", feed).record("version", version);
        self.feed = is_traced().then(|| feed.to_owned());
        self.version = version;
        self
    }

    /// Of a batch, `key` is the first.
    pub fn on_key(mut self, key: Option<&String>) -> Self {
        self.span.record("key", key);
        self.key = key.filter(|_| is_traced()).cloned();
        self
    }

    /// Ends it as `result` says, with the `traffic` of what it gave.
    pub fn end<T>(self, result: &Result<T>, traffic: impl FnOnce(&T) -> &Traffic) -> Option<Took> {
        match result {
            Ok(value) => Some(self.succeed(traffic(value))),
            Err(error) => {
                self.fail(error);
                None
            }
        }
    }

    pub fn succeed(mut self, traffic: &Traffic) -> Took {
        let took = Took {
            bytes: traffic.bytes,
            time: self.began.elapsed(),
        };
        if let Some(meter) = self.meter.take() {
            meter.succeeded(took.bytes, took.time);
        }

        if !self.span.is_disabled() || is_traced() {
            self.trace(took.time, Ok(traffic));
        }
        took
    }

    pub fn fail(mut self, error: &Error) {
        self.note_failure(error);
    }

    fn note_failure(&mut self, error: &Error) {
        if let Some(meter) = self.meter.take() {
            meter.failed();
            self.trace(self.began.elapsed(), Err(error));
        }
    }

    fn trace(&self, time: Duration, outcome: Result<&Traffic, &Error>) {
        let traffic = outcome.ok();
        let bytes = traffic.map(|traffic| traffic.bytes);
        let transport = traffic.and_then(|all| list(all.transports.iter().map(|one| one.name())));
        let path = traffic.and_then(|all| list(all.paths.iter().map(|(path, _)| path.name())));
        let seconds = time.as_secs_f64();

        self.span.record("bytes", bytes);
        self.span.record("transport", &transport);
        self.span.record("path", &path);
        self.span.record("seconds", seconds);

        tracing::debug!(
            target: TARGET,
            parent: &self.span,
            feed = self.feed,
            key = self.key,
            version = self.version,
            bytes,
            transport,
            path,
            seconds,
            error = outcome.err().map(tracing::field::display),
            "{} ended",
            self.op.name(),
        );
    }
}

impl Drop for Observed {
    fn drop(&mut self) {
        if self.meter.is_some() {
            self.note_failure(&Error::cancelled());
        }
    }
}

fn is_traced() -> bool {
    tracing::event_enabled!(target: TARGET, tracing::Level::DEBUG)
}

/// As in `shm+tcp`.
fn list<'a>(names: impl Iterator<Item = &'a str>) -> Option<String> {
    let names = Vec::from_iter(names);
    (!names.is_empty()).then(|| names.join("+"))
}
