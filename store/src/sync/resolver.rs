//! The first half of a pull, which writes nothing: it finds the publishers, and pins one version
//! at all of them.
//!
//! The publishers are remembered from pull to pull, so the hub is asked only at first and after
//! one of them has gone.

use std::{sync::Arc, time::Duration};

use actix_mesh_runtime::Deadline;
use parking_lot::Mutex;

use super::{
    feed::Feed,
    hub::ListPublishers,
    pins::{Pinned, Servers},
    request::VersionSelector,
    snapshot_store::VersionReq,
};
use crate::{
    deadline::DeadlineExt,
    error::{Error, Result},
    worker::Worker,
};

/// How long the hub has, beyond a deadline, to say which ranks are missing.
const GRACE: Duration = Duration::from_secs(1);
/// The longest that one question waits at the hub, where it outlasts a pull that is dropped.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// A publisher for every rank. If any is replaced, they count as a new set.
#[derive(Clone)]
struct Publishers {
    servers: Servers,
    /// The last version that was pulled from this set.
    last_pulled: Option<u64>,
}

impl Publishers {
    fn version_req(&self, selector: VersionSelector) -> VersionReq {
        match (selector, self.last_pulled) {
            (VersionSelector::Version(version), _) => VersionReq::Exactly(version),
            (VersionSelector::Next, Some(last)) => VersionReq::AtLeast(last + 1),
            (VersionSelector::Next, None) | (VersionSelector::Latest, _) => VersionReq::AtLeast(0),
        }
    }
}

/// Turns one subscriber's version selectors into pinned versions.
pub(super) struct Resolver {
    pub feed: Feed,
    worker: Arc<Worker>,
    known: Mutex<Option<Publishers>>,
}

impl Resolver {
    pub fn new(feed: Feed, worker: Arc<Worker>) -> Self {
        Self {
            feed,
            worker,
            known: Mutex::default(),
        }
    }

    /// Waits until a version that `selector` accepts is pinned at every rank.
    pub async fn pin(&self, selector: VersionSelector, deadline: Deadline) -> Result<Pinned> {
        let known = self.known.lock().clone();
        let mut publishers = match known {
            Some(publishers) => publishers,
            None => self.look_up(deadline).await?,
        };

        loop {
            let servers = publishers.servers.clone();
            let wanted = publishers.version_req(selector);
            let gone = match Pinned::acquire(servers, wanted, self.worker.clone(), deadline).await {
                Err(gone @ Error::PublisherGone { .. }) => gone,
                result => return result,
            };

            // Go on only if another publisher has taken that one's place.
            publishers = match self.look_up(deadline).await {
                Ok(successors) if successors.servers != publishers.servers => successors,
                Err(missing @ Error::Timeout { .. }) => return Err(missing),
                _ => return Err(gone),
            };
        }
    }

    /// Waits until the hub has a publisher for every rank, and remembers them.
    async fn look_up(&self, deadline: Deadline) -> Result<Publishers> {
        let proc = &self.worker.proc;

        let ids = loop {
            let wait = deadline.left().min(LONGEST_WAIT);
            let question = |topic| ListPublishers { topic, wait };
            let limit = Deadline::after(deadline.left() + GRACE);

            match self.feed.ask(proc, question, limit).await? {
                Ok(ids) => break ids,
                Err(missing) if deadline.has_passed() => return Err(deadline.missed(missing)),
                Err(_) => continue,
            }
        };
        let servers: Servers = ids.into_iter().map(|id| proc.addr(id)).collect();

        // If they are the same as before, what was pulled from them still counts.
        let mut known = self.known.lock();
        known.take_if(|old| old.servers != servers);
        let publishers = known.get_or_insert(Publishers {
            servers,
            last_pulled: None,
        });
        Ok(publishers.clone())
    }

    /// The next version is counted from this one, for as long as the publishers stay the same.
    pub fn note_pulled(&self, servers: &Servers, version: u64) {
        if let Some(known) = &mut *self.known.lock()
            && known.servers == *servers
        {
            known.last_pulled = Some(version);
        }
    }
}
