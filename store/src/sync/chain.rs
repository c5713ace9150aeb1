//! The reading side of relays: subscribers with the same layout pass a version down a chain.
//!
//! The hub gives each pull a few earlier pulls of the same version, its *upstreams*. The pull reads
//! each chunk from the first of them as soon as it has landed there, and then offers it to later
//! pulls (`relay.rs`). So the trainer sends the model once, however many subscribers there are.
//!
//! Invariants:
//!
//! - A chunk from a relay counts only if it has the checksum that it had when it landed there.
//! - An upstream that fails, stalls or gives a wrong chunk is dropped for the rest of the pull.
//!   When none is left, the chunks come from the trainer, so no relay can make a pull fail.
//! - Chunks are offered in order, though several are read at once.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use actix_mesh::RemoteAddr;
use actix_mesh_runtime::Deadline;
use actix_rdma::Handle;
use futures_util::{StreamExt, stream::FuturesOrdered};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::{
    hub::RelayedPull,
    relay::{AwaitChunk, Relay, RelayHandle},
    route::Target,
};
use crate::{
    error::Result,
    transfer::{Reader, Traffic},
    worker::Worker,
};

/// How many chunks are under way at once. More would keep a fast link fuller, but each delays the
/// next subscriber.
const WINDOW: usize = 3;
/// A relay that answers but has nothing new gets this many times the patience, since it may be
/// routing around another.
const IDLE_PATIENCE: u32 = 4;

/// An earlier pull, and what is known of it so far.
struct Upstream {
    relay: RemoteAddr<Relay>,
    pull_id: u64,
    /// Of the chunks that have landed there.
    checksums: Vec<u32>,
    /// To its tensors.
    handles: Option<Arc<[Handle]>>,
}

/// The upstreams that are still of use, best first. The chunks that are under way share them.
type Upstreams = Mutex<VecDeque<Upstream>>;

/// A chunk that an upstream has.
struct Offer {
    pull_id: u64,
    checksum: u32,
    handles: Arc<[Handle]>,
}

impl Upstream {
    fn offer(&self, chunk: usize) -> Option<Offer> {
        Some(Offer {
            pull_id: self.pull_id,
            checksum: *self.checksums.get(chunk)?,
            handles: self.handles.clone()?,
        })
    }

    fn log_dropped(&self, reason: &str) {
        tracing::info!(relay = %self.relay.id(), reason, "routing around a relay");
    }
}

/// A chunk that is in the destination.
struct Landed {
    checksum: u32,
    traffic: Traffic,
    is_relayed: bool,
}

/// What a whole pull has read.
#[derive(Default)]
pub(super) struct Totals {
    pub traffic: Traffic,
    /// How much of it came from relays.
    pub relayed_bytes: usize,
}

impl Totals {
    fn add(&mut self, landed: Landed) {
        let Traffic { bytes, transports } = landed.traffic;
        self.traffic.add(bytes, transports);
        if landed.is_relayed {
            self.relayed_bytes += bytes;
        }
    }
}

/// The read of one pull that is part of a chain.
pub(super) struct ChainRead<'a> {
    pub worker: &'a Arc<Worker>,
    /// This subscriber's own, on which it offers what has landed.
    pub relay: &'a RelayHandle,
    pub target: &'a Target,
    pub trainer_handles: &'a [Handle],
    pub deadline: Deadline,
    /// How long an upstream may be silent, or take over one chunk.
    pub patience: Duration,
    /// Cancelled with the pull, and also when one chunk has failed.
    pub cancel: CancellationToken,
}

impl ChainRead<'_> {
    /// Reads every chunk, from the pulls `ahead` where it can.
    pub async fn run(&self, ahead: Vec<RelayedPull>) -> Result<Totals> {
        let upstream = |pull: RelayedPull| Upstream {
            relay: self.worker.proc.addr(pull.relay),
            pull_id: pull.pull_id,
            checksums: Vec::new(),
            handles: None,
        };
        let upstreams = Upstreams::new(ahead.into_iter().map(upstream).collect());

        let mut unstarted = 0..self.target.route.chunks.len();
        let mut running = FuturesOrdered::new();
        let mut totals = Totals::default();
        loop {
            while running.len() < WINDOW
                && let Some(chunk) = unstarted.next()
            {
                running.push_back(self.read_chunk(chunk, &upstreams));
            }

            match running.next().await {
                None => return Ok(totals),
                Some(Ok(landed)) => {
                    self.relay.chunk_landed(landed.checksum);
                    totals.add(landed);
                }
                Some(Err(error)) => {
                    // Only the end of the other chunks shows that nothing more will land.
                    self.cancel.cancel();
                    while running.next().await.is_some() {}
                    return Err(error);
                }
            }
        }
    }

    /// Reads one chunk from the first upstream that gives it whole, or else from the trainer.
    async fn read_chunk(&self, index: usize, upstreams: &Upstreams) -> Result<Landed> {
        let chunk = &self.target.route.chunks[index];
        let tensors = &self.target.tensors;

        while let Some(offer) = self.next_offer(index, upstreams).await {
            let mut reader = self.reader(Deadline::after(self.patience_left()));
            let read = reader.read(&chunk.from_relay, &offer.handles, tensors);

            let reason = match read.await {
                Ok(()) if self.checksum(index).await? == offer.checksum => {
                    return Ok(Landed {
                        checksum: offer.checksum,
                        traffic: reader.traffic,
                        is_relayed: true,
                    });
                }
                Ok(()) => "its tensors have changed".to_owned(),
                Err(error) => error.to_string(),
            };

            // Another chunk may have dropped this upstream already.
            let mut upstreams = upstreams.lock().await;
            if let Some(failed) = upstreams.pop_front_if(|first| first.pull_id == offer.pull_id) {
                failed.log_dropped(&reason);
            }
        }

        // If the pull was cancelled, this read fails at once.
        let mut reader = self.reader(self.deadline);
        reader
            .read(&chunk.from_trainer, self.trainer_handles, tensors)
            .await?;
        Ok(Landed {
            checksum: self.checksum(index).await?,
            traffic: reader.traffic,
            is_relayed: false,
        })
    }

    /// Waits until the first upstream that is still of use has the chunk. `None` if there is no
    /// such upstream, or the read is cancelled.
    async fn next_offer(&self, index: usize, upstreams: &Upstreams) -> Option<Offer> {
        let find = async {
            let mut upstreams = upstreams.lock().await;
            while let Some(upstream) = upstreams.front_mut() {
                match self.await_chunk(upstream, index).await {
                    Ok(offer) => return Some(offer),
                    Err(reason) => upstream.log_dropped(&reason),
                }
                upstreams.pop_front();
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

            // A relay that is alive answers well within the patience, with or without news.
            let patience = self.patience_left();
            let question = AwaitChunk {
                pull_id: upstream.pull_id,
                needed: index,
                limit: patience / 4,
                known: upstream.checksums.len(),
                wants_handles: upstream.handles.is_none(),
            };
            let progress = match upstream.relay.send(question).timeout(patience).await {
                Ok(Some(progress)) => progress,
                Ok(None) => return Err("its own pull has failed or been replaced".to_owned()),
                Err(error) => return Err(error.to_string()),
            };

            if !progress.checksums.is_empty() {
                last_news = Instant::now();
                upstream.checksums.extend(progress.checksums);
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
