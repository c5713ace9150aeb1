//! The reading side of relays: subscribers with the same layout pass a version on.
//!
//! For each stripe of the chunks, the hub gives a pull a few earlier pulls of the same version, its
//! *upstreams* (`tree.rs`). The pull reads each chunk from the first of them as soon as it has
//! landed there, and then offers it to later pulls (`relay.rs`). So the trainer sends the model
//! once, however many subscribers there are.
//!
//! Invariants:
//!
//! - A chunk from a relay counts only if it has the checksum that it had when it landed there.
//! - An upstream that fails, stalls or gives a wrong chunk is dropped for the rest of the pull.
//!   When none is left, the chunks come from the trainer. So while there is a trainer, no relay can
//!   make a pull fail.
//! - Stripes don't wait for each other.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use actix_mesh::RemoteAddr;
use actix_mesh_runtime::Deadline;
use actix_rdma::Handle;
use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::{
    protocol::{RelayedPull, Upstreams},
    relay::{AwaitChunk, Relay, RelayHandle},
    route::Target,
};
use crate::{
    error::{Error, Result},
    transfer::{Reader, Traffic},
    worker::Worker,
};

/// How many chunks of a lone stripe are under way at once. More would keep a fast link fuller, but
/// each delays the next subscriber.
const WINDOW: usize = 3;
/// The same for one of several stripes, which fill each other's gaps.
const STRIPE_WINDOW: usize = 1;
/// A relay that answers but has nothing new gets this many times the patience, since it may be
/// routing around another.
const IDLE_PATIENCE: u32 = 4;

/// With no trainer to turn to, a slow upstream is better than none, so a chunk may take this many
/// times the patience.
const LAST_RESORT_PATIENCE: u32 = 10;

/// An earlier pull, and what is known of it so far.
struct Upstream {
    pull: RelayedPull,
    /// Set by the first question.
    relay: Option<RemoteAddr<Relay>>,
    /// By index, those of the chunks that have landed there.
    checksums: HashMap<usize, u32>,
    /// To its tensors.
    handles: Option<Arc<[Handle]>>,
}

/// A stripe's upstreams that are still of use, best first. The chunks under way share them.
type Candidates = Mutex<VecDeque<Upstream>>;

/// A chunk that an upstream has.
struct Offer {
    pull_id: u64,
    checksum: u32,
    handles: Arc<[Handle]>,
}

impl Upstream {
    fn new(pull: RelayedPull) -> Self {
        Self {
            pull,
            relay: None,
            checksums: HashMap::new(),
            handles: None,
        }
    }

    fn offer(&self, chunk: usize) -> Option<Offer> {
        Some(Offer {
            pull_id: self.pull.pull_id,
            checksum: *self.checksums.get(&chunk)?,
            handles: self.handles.clone()?,
        })
    }

    fn log_dropped(&self, reason: &str) {
        tracing::info!(relay = %self.pull.relay, reason, "routing around a relay");
    }
}

/// A chunk that is in the destination.
struct Chunk {
    index: usize,
    checksum: u32,
    traffic: Traffic,
    is_relayed: bool,
}

/// What a whole pull has read.
pub(super) struct Totals {
    pub traffic: Traffic,
    /// How much of it came from relays.
    pub relayed_bytes: usize,
    /// By chunk.
    pub checksums: Vec<u32>,
}

/// What vouches for a version.
#[derive(Clone, Copy)]
pub(super) enum Origin<'a> {
    /// The trainer, which has these handles, and confirms the version afterwards.
    Trainer(&'a [Handle]),
    /// A holder's checksums, by chunk. An upstream's own could be those of a torn read.
    Holder { version: u64, checksums: &'a [u32] },
}

/// The read of one pull that has upstreams, or may become one.
pub(super) struct RelayedRead<'a> {
    pub worker: &'a Arc<Worker>,
    /// This subscriber's own, on which it offers what has landed.
    pub relay: &'a RelayHandle,
    pub target: &'a Target,
    pub origin: Origin<'a>,
    pub deadline: Deadline,
    /// How long an upstream may be silent, or take over one chunk.
    pub patience: Duration,
    /// Cancelled with the pull, and also when one chunk has failed.
    pub cancel: CancellationToken,
}

impl RelayedRead<'_> {
    /// Reads every chunk, from the `upstreams` where it can.
    pub async fn run(&self, upstreams: Upstreams) -> Result<Totals> {
        let stripes = upstreams.len();
        let first_error = parking_lot::Mutex::new(None);

        let read = |(stripe, pulls)| self.read_stripe(stripe, stripes, pulls, &first_error);
        let landed = join_all(upstreams.into_iter().enumerate().map(read)).await;
        if let Some(error) = first_error.into_inner() {
            return Err(error);
        }

        let mut totals = Totals {
            traffic: Traffic::default(),
            relayed_bytes: 0,
            checksums: vec![0; self.target.route.chunks.len()],
        };
        for chunk in landed.into_iter().flatten() {
            let Traffic { bytes, transports } = chunk.traffic;
            totals.traffic.add(bytes, transports);
            totals.checksums[chunk.index] = chunk.checksum;
            if chunk.is_relayed {
                totals.relayed_bytes += bytes;
            }
        }
        Ok(totals)
    }

    /// Reads the chunks of one stripe. An error stops all stripes, which still run to their ends,
    /// since only that shows that nothing more will land.
    async fn read_stripe(
        &self,
        stripe: usize,
        stripes: usize,
        pulls: Vec<RelayedPull>,
        first_error: &parking_lot::Mutex<Option<Error>>,
    ) -> Vec<Chunk> {
        let window = if stripes == 1 { WINDOW } else { STRIPE_WINDOW };
        let candidates = Candidates::new(pulls.into_iter().map(Upstream::new).collect());

        let mut unstarted = (stripe..self.target.route.chunks.len()).step_by(stripes);
        let mut running = FuturesUnordered::new();
        let mut landed = Vec::new();
        loop {
            while running.len() < window
                && first_error.lock().is_none()
                && let Some(index) = unstarted.next()
            {
                running.push(self.read_chunk(index, &candidates));
            }

            match running.next().await {
                None => return landed,
                Some(Ok(chunk)) => {
                    self.relay.chunk_landed((chunk.index, chunk.checksum));
                    landed.push(chunk);
                }
                Some(Err(error)) => {
                    first_error.lock().get_or_insert(error);
                    self.cancel.cancel();
                }
            }
        }
    }

    /// Reads one chunk from the first upstream that gives it whole, or else from the trainer.
    async fn read_chunk(&self, index: usize, candidates: &Candidates) -> Result<Chunk> {
        let chunk = &self.target.route.chunks[index];
        let tensors = &self.target.tensors;

        let limit = match self.origin {
            Origin::Trainer(_) => self.patience,
            Origin::Holder { .. } => self.patience.saturating_mul(LAST_RESORT_PATIENCE),
        };

        while let Some(offer) = self.next_offer(index, candidates).await {
            let mut reader = self.reader(Deadline::after(limit.min(self.deadline.left())));
            let read = reader.read(&chunk.from_relay, &offer.handles, tensors);

            let is_vouched_for = match self.origin {
                Origin::Trainer(_) => true,
                Origin::Holder { checksums, .. } => checksums.get(index) == Some(&offer.checksum),
            };

            let reason = match read.await {
                Ok(()) if is_vouched_for && self.checksum(index).await? == offer.checksum => {
                    return Ok(Chunk {
                        index,
                        checksum: offer.checksum,
                        traffic: reader.traffic,
                        is_relayed: true,
                    });
                }
                Ok(()) => "its tensors have changed".to_owned(),
                Err(error) => error.to_string(),
            };

            // Another chunk may have dropped this upstream already.
            let mut candidates = candidates.lock().await;
            let is_it = |first: &mut Upstream| first.pull.pull_id == offer.pull_id;
            if let Some(failed) = candidates.pop_front_if(is_it) {
                failed.log_dropped(&reason);
            }
        }

        let handles = match self.origin {
            Origin::Trainer(handles) => handles,
            Origin::Holder { version, .. } => return Err(Error::VersionGone(version)),
        };

        // If the pull was cancelled, this read fails at once.
        let mut reader = self.reader(self.deadline);
        reader.read(&chunk.from_trainer, handles, tensors).await?;
        Ok(Chunk {
            index,
            checksum: self.checksum(index).await?,
            traffic: reader.traffic,
            is_relayed: false,
        })
    }

    /// Waits until the first upstream that is still of use has the chunk. `None` if there is no
    /// such upstream, or the read is cancelled.
    async fn next_offer(&self, index: usize, candidates: &Candidates) -> Option<Offer> {
        let find = async {
            let mut candidates = candidates.lock().await;
            while let Some(upstream) = candidates.front_mut() {
                match self.await_chunk(upstream, index).await {
                    Ok(offer) => return Some(offer),
                    Err(reason) => upstream.log_dropped(&reason),
                }
                candidates.pop_front();
            }
            None
        };
        self.cancel.run_until_cancelled(find).await.flatten()
    }

    /// Asks one upstream until it has the chunk. The error is the reason to give up on it.
    async fn await_chunk(&self, upstream: &mut Upstream, index: usize) -> Result<Offer, String> {
        let longest_idle = self.patience.saturating_mul(IDLE_PATIENCE);
        let mut last_news = Instant::now();

        loop {
            if let Some(offer) = upstream.offer(index) {
                return Ok(offer);
            }
            if last_news.elapsed() > longest_idle || self.deadline.has_passed() {
                return Err("it has stalled".to_owned());
            }

            let relay = match &upstream.relay {
                Some(relay) => relay,
                None => {
                    let relay = self.worker.revive_actor(&upstream.pull.relay).await;
                    upstream.relay.insert(relay)
                }
            };

            // A relay that is alive answers well within the patience, with or without news.
            let patience = self.patience_left();
            let known = upstream.checksums.len();
            let question = AwaitChunk {
                pull_id: upstream.pull.pull_id,
                needed: index,
                limit: patience / 4,
                known,
                wants_handles: upstream.handles.is_none(),
            };
            let progress = match relay.send(question).timeout(patience).await {
                Ok(Some(progress)) => progress,
                Ok(None) => return Err("its own pull has failed or been replaced".to_owned()),
                Err(error) => return Err(error.to_string()),
            };

            upstream.checksums.extend(progress.landed);
            if upstream.checksums.len() > known {
                last_news = Instant::now();
            }
            if let Some(handles) = progress.handles {
                upstream.handles = Some(handles.into());
            }
        }
    }

    fn reader(&self, deadline: Deadline) -> Reader {
        Reader::new(self.worker, deadline, self.cancel.clone())
    }

    /// The patience, cut short by the pull's deadline.
    fn patience_left(&self) -> Duration {
        self.patience.min(self.deadline.left())
    }

    /// The checksum that a chunk has in the destination now.
    async fn checksum(&self, index: usize) -> Result<u32> {
        let target = self.target.clone();
        let checksum = move || target.checksum(&target.route.chunks[index]);
        self.worker.compute(checksum).await
    }
}
