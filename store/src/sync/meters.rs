//! The metrics of one publisher, and of one subscriber. Each has its feed's name as a label.

use std::sync::Arc;

use actix_mesh::Proc;
use actix_mesh_metrics::{Counter, Gauge, Meter, Metrics};

use super::{feed::Feed, request::Role};
use crate::observe::{
    COMMIT, Observed, Op, PUBLISHER_VERSION, PULL, RELAYED, SERVED_PULL, SUBSCRIBER_VERSION,
};

pub(super) struct PublisherMeters {
    feed: String,
    commits: Meter,
    pub served_pulls: Meter,
    pub version: Arc<Gauge>,
}

impl PublisherMeters {
    pub fn new(proc: &Proc, feed: &Feed) -> Self {
        let metrics = Metrics::of(proc);
        let labels = &[("feed", &*metrics.bounded(feed.name()))];

        Self {
            feed: feed.name().to_owned(),
            commits: metrics.meter(COMMIT, labels),
            served_pulls: metrics.meter(SERVED_PULL, labels),
            version: metrics.gauge(PUBLISHER_VERSION, labels),
        }
    }

    pub fn begin_commit(&self, version: u64) -> Observed {
        Observed::begin(Op::Commit, &self.commits).on_feed(&self.feed, Some(version))
    }
}

pub(super) struct SubscriberMeters {
    feed: String,
    pulls: Meter,
    pub relayed_bytes: Arc<Counter>,
    pub version: Arc<Gauge>,
}

impl SubscriberMeters {
    pub fn new(proc: &Proc, feed: &Feed) -> Self {
        let metrics = Metrics::of(proc);
        let labels = &[("feed", &*metrics.bounded(feed.name()))];

        Self {
            feed: feed.name().to_owned(),
            pulls: metrics.meter(PULL, labels),
            relayed_bytes: metrics.counter(RELAYED, labels),
            version: metrics.gauge(SUBSCRIBER_VERSION, labels),
        }
    }

    pub fn begin_pull(&self, role: Role, version: Option<u64>) -> Observed {
        let op = match role {
            Role::Staging => Op::Fetch,
            Role::Live | Role::Model => Op::Pull,
        };
        Observed::begin(op, &self.pulls).on_feed(&self.feed, version)
    }
}
