//! The spans, closing events and metrics of sends, receives and collectives.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use actix_mesh::Proc;
use actix_mesh_metrics::{Counter, Histogram, Metric, Metrics};
use actix_rdma::Transport;
use tracing::{Level, Span, field::Empty};

use crate::{Error, wire::Kind};

const TARGET: &str = "actix_collectives";

const SENT: Metric = Metric {
    name: "collective_sent_bytes",
    help: "The bytes that a rank's collectives and sends gave to other ranks.",
};
const RECEIVED: Metric = Metric {
    name: "collective_received_bytes",
    help: "The bytes that a rank's collectives and receives took from other ranks.",
};
const SECONDS: Metric = Metric {
    name: "collective_seconds",
    help: "The times of a rank's collectives, sends and receives, with their waits.",
};
const FAILURES: Metric = Metric {
    name: "collective_failures",
    help: "The failures of a rank's collectives, sends and receives.",
};

/// The values of the label `op`. A call that this rank finds invalid has no kind.
const OPS: [&str; 12] = [
    "send",
    "recv",
    "invalid",
    "barrier",
    "broadcast",
    "reduce",
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "gather",
    "scatter",
    "all_to_all",
];

/// The name of the op that a call of this kind is.
pub(crate) fn op_of(kind: Option<Kind>) -> &'static str {
    match kind {
        None => "invalid",
        Some(Kind::Barrier) => "barrier",
        Some(Kind::Broadcast) => "broadcast",
        Some(Kind::Reduce) => "reduce",
        Some(Kind::AllReduce | Kind::RingAllReduce) => "all_reduce",
        Some(Kind::AllGather) => "all_gather",
        Some(Kind::ReduceScatter) => "reduce_scatter",
        Some(Kind::Gather) => "gather",
        Some(Kind::Scatter) => "scatter",
        Some(Kind::AllToAll) => "all_to_all",
    }
}

/// What one op has moved so far.
#[derive(Default)]
pub(crate) struct Moved {
    sent: AtomicUsize,
    received: AtomicUsize,
    /// A bit for each transport that has carried a read, by its place in [`Transport::ALL`].
    transports: AtomicU32,
}

/// The bit for data that went inside a message.
const INLINE: u32 = 1 << 31;

impl Moved {
    pub fn add_sent(&self, bytes: usize, is_inline: bool) {
        self.sent.fetch_add(bytes, Relaxed);
        if is_inline {
            self.transports.fetch_or(INLINE, Relaxed);
        }
    }

    /// With no transport, they came inline.
    pub fn add_received(&self, bytes: usize, transport: Option<Transport>) {
        let bit = transport.map_or(INLINE, |transport| 1 << transport as u32);
        self.received.fetch_add(bytes, Relaxed);
        self.transports.fetch_or(bit, Relaxed);
    }

    /// As in `shm+message`.
    fn transports(&self) -> Option<String> {
        let bits = self.transports.load(Relaxed);

        let used = Transport::ALL
            .iter()
            .filter(|one| bits & 1 << **one as u32 != 0);
        let mut names = Vec::from_iter(used.map(|transport| transport.name()));
        if bits & INLINE != 0 {
            names.push("message");
        }
        (!names.is_empty()).then(|| names.join("+"))
    }
}

struct OpMeter {
    sent: Arc<Counter>,
    received: Arc<Counter>,
    seconds: Arc<Histogram>,
    failures: Arc<Counter>,
}

/// The metrics that all of a proc's groups share. Each op gets its own when it is first called.
pub(crate) struct Meters {
    metrics: Arc<Metrics>,
    by_op: [OnceLock<OpMeter>; OPS.len()],
}

impl Meters {
    pub fn new(proc: &Proc) -> Self {
        Self {
            metrics: Metrics::of(proc),
            by_op: Default::default(),
        }
    }

    fn of(&self, op: &str) -> &OpMeter {
        let index = OPS.iter().position(|known| *known == op);

        self.by_op[index.expect("every op is listed")].get_or_init(|| {
            let labels = &[("op", op)];
            OpMeter {
                sent: self.metrics.counter(SENT, labels),
                received: self.metrics.counter(RECEIVED, labels),
                seconds: self.metrics.histogram(SECONDS, labels),
                failures: self.metrics.counter(FAILURES, labels),
            }
        })
    }
}

/// An op that is under way. Its future is never dropped midway, so it is sure to end this.
pub(crate) struct Observed<'a> {
    /// The op runs in this, so that its transfers nest there.
    pub span: Span,
    op: &'static str,
    group: &'a str,
    rank: usize,
    meter: &'a OpMeter,
    began: Instant,
}

impl<'a> Observed<'a> {
    /// An op's first step runs on its caller's thread, so the span's parent is the caller's.
    pub fn begin(meters: &'a Meters, op: &'static str, group: &'a str, rank: usize) -> Self {
        let span = tracing::debug_span!(
            target: TARGET,
            "collective",
            op,
            group,
            rank,
            bytes = Empty,
            transport = Empty,
            seconds = Empty,
        );

        Self {
            span,
            op,
            group,
            rank,
            meter: meters.of(op),
            began: Instant::now(),
        }
    }

    pub fn end(self, moved: &Moved, error: Option<&Error>) {
        let time = self.began.elapsed();
        let sent = moved.sent.load(Relaxed);
        let received = moved.received.load(Relaxed);

        if error.is_some() {
            self.meter.failures.add(1);
        } else {
            self.meter.sent.add(sent as u64);
            self.meter.received.add(received as u64);
            self.meter.seconds.observe(time);
        }

        if self.span.is_disabled() && !tracing::event_enabled!(target: TARGET, Level::DEBUG) {
            return;
        }
        let bytes = sent + received;
        let transport = moved.transports();
        let seconds = time.as_secs_f64();
        self.span.record("bytes", bytes);
        self.span.record("transport", &transport);
        self.span.record("seconds", seconds);

        tracing::debug!(
            target: TARGET,
            parent: &self.span,
            op = self.op,
            group = self.group,
            rank = self.rank,
            bytes,
            sent,
            received,
            transport,
            seconds,
            error = error.map(tracing::field::display),
            "collective ended",
        );
    }
}
