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
//!
//! Chunks are read a *stretch* at a time, which is as many as the path calls for (`pace.rs`).

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use actix_mesh::{RemoteAddr, plugin::ProcExt};
use actix_mesh_runtime::{Deadline, in_parallel};
use actix_rdma::Handle;
use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use tokio::sync::Mutex;
use tokio_util::sync::CancellationToken;

use super::{
    pace::Pace,
    protocol::{RelayedPull, Upstreams},
    relay::{AwaitChunk, Landed, Relay, RelayHandle},
    route::Target,
};
use crate::{
    error::{Error, Result},
    progress::Tracker,
    transfer::{Move, Reader, Spilled, Traffic},
    worker::Worker,
};

/// How many stretches of a lone stripe are under way at once. More would keep a fast link fuller,
/// but each delays the next subscriber.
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

/// What the stretches of one stripe share.
struct Stripe {
    /// Its upstreams that are still of use, best first.
    candidates: Mutex<VecDeque<Upstream>>,
    /// To the source of its last read.
    round_trip: parking_lot::Mutex<Duration>,
    /// How many of its reads are under way at once.
    window: usize,
}

/// A stretch that an upstream has.
struct Offer {
    pull_id: u64,
    /// By the stretch's chunks.
    checksums: Vec<u32>,
    handles: Arc<[Handle]>,
    round_trip: Duration,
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

    fn log_dropped(&self, reason: &str) {
        tracing::info!(relay = %self.pull.relay, reason, "routing around a relay");
    }
}

/// A stretch that is in the destination.
struct Stretch {
    chunks: Vec<Landed>,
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
    Trainer {
        handles: &'a [Handle],
        spilled: &'a Spilled,
        round_trip: Duration,
    },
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
    pub pace: &'a Pace,
    /// It counts chunks as they are found good, so one that is read twice counts once.
    pub progress: &'a Tracker,
    /// Cancelled with the pull, and also when one chunk has failed.
    pub cancel: CancellationToken,
}

impl RelayedRead<'_> {
    /// Reads every chunk, from the `upstreams` where it can.
    pub async fn run(&self, upstreams: Upstreams) -> Result<Totals> {
        let stripes = upstreams.len();
        let first_error = parking_lot::Mutex::new(None);

        let chunks = &self.target.route.chunks;
        self.progress
            .begin(|| chunks.iter().map(|chunk| chunk.byte_len).sum());

        let read = |(stripe, pulls)| self.read_stripe(stripe, stripes, pulls, &first_error);
        let landed = join_all(upstreams.into_iter().enumerate().map(read)).await;
        if let Some(error) = first_error.into_inner() {
            return Err(error);
        }

        let mut totals = Totals {
            traffic: Traffic::default(),
            relayed_bytes: 0,
            checksums: vec![0; chunks.len()],
        };
        for mut stretch in landed.into_iter().flatten() {
            if stretch.is_relayed {
                totals.relayed_bytes += stretch.traffic.bytes;
                // A relay may be in a publisher's proc, which must not take these for its own.
                stretch.traffic.owners.clear();
            }
            totals.traffic.merge(stretch.traffic);
            for (index, checksum) in stretch.chunks {
                totals.checksums[index] = checksum;
            }
        }
        Ok(totals)
    }

    /// Reads the chunks of one stripe. An error stops all stripes, which still run to their ends,
    /// since only that shows that nothing more will land.
    async fn read_stripe(
        &self,
        first_chunk: usize,
        stripes: usize,
        pulls: Vec<RelayedPull>,
        first_error: &parking_lot::Mutex<Option<Error>>,
    ) -> Vec<Stretch> {
        let round_trip = match (pulls.first(), self.origin) {
            (Some(upstream), _) => self.round_trip_to(upstream),
            (None, Origin::Trainer { round_trip, .. }) => round_trip,
            (None, Origin::Holder { .. }) => Duration::ZERO,
        };
        let stripe = Stripe {
            candidates: Mutex::new(pulls.into_iter().map(Upstream::new).collect()),
            round_trip: round_trip.into(),
            window: if stripes == 1 { WINDOW } else { STRIPE_WINDOW },
        };

        let chunks = &self.target.route.chunks;
        let chunk_len = chunks.iter().map(|chunk| chunk.byte_len).max().unwrap_or(0);
        let mut unstarted = (first_chunk..chunks.len()).step_by(stripes);
        let mut running = FuturesUnordered::new();
        let mut landed = Vec::new();
        loop {
            while running.len() < stripe.window
                && first_error.lock().is_none()
                && unstarted.len() > 0
            {
                // Later subscribers must see news well within their patience.
                let len = self
                    .pace
                    .read_len(*stripe.round_trip.lock(), self.patience / 4);
                let count = (len / chunk_len.max(1)).max(1);
                running.push(self.read_stretch(unstarted.by_ref().take(count).collect(), &stripe));
            }

            match running.next().await {
                None => return landed,
                Some(Ok(stretch)) => {
                    self.relay.chunks_landed(&stretch.chunks);
                    let lens = stretch
                        .chunks
                        .iter()
                        .map(|(index, _)| chunks[*index].byte_len);
                    self.progress.advance(lens.sum());
                    landed.push(stretch);
                }
                Some(Err(error)) => {
                    first_error.lock().get_or_insert(error);
                    self.cancel.cancel();
                }
            }
        }
    }

    /// Reads some chunks from the first upstream that gives them whole, or else from the trainer.
    async fn read_stretch(&self, indices: Vec<usize>, stripe: &Stripe) -> Result<Stretch> {
        let chunks = Vec::from_iter(
            indices
                .iter()
                .map(|index| &self.target.route.chunks[*index]),
        );
        let landed = |checksums: Vec<u32>, traffic, is_relayed| Stretch {
            chunks: indices.iter().copied().zip(checksums).collect(),
            traffic,
            is_relayed,
        };

        let mut limit = self.patience;
        if matches!(self.origin, Origin::Holder { .. }) {
            limit = limit.saturating_mul(LAST_RESORT_PATIENCE);
        }
        if indices.len() > 1 {
            limit = limit.saturating_mul(IDLE_PATIENCE);
        }

        while let Some(offer) = self.next_offer(&indices, stripe).await {
            *stripe.round_trip.lock() = offer.round_trip;
            let moves = Vec::from_iter(chunks.iter().flat_map(|chunk| &chunk.from_relay));
            let deadline = Deadline::after(limit.min(self.deadline.left()));

            let sources = (&*offer.handles, Spilled::default());
            let reason = match self.read(moves, sources, deadline, stripe).await {
                Ok(traffic) if self.is_intact(&indices, &offer).await? => {
                    return Ok(landed(offer.checksums, traffic, true));
                }
                Ok(_) => "its tensors have changed".to_owned(),
                Err(error) => error.to_string(),
            };

            // Another stretch may have dropped this upstream already.
            let mut candidates = stripe.candidates.lock().await;
            let is_it = |first: &mut Upstream| first.pull.pull_id == offer.pull_id;
            if let Some(failed) = candidates.pop_front_if(is_it) {
                failed.log_dropped(&reason);
            }
        }

        let (sources, round_trip) = match self.origin {
            Origin::Trainer {
                handles,
                spilled,
                round_trip,
            } => ((handles, spilled.clone()), round_trip),
            Origin::Holder { version, .. } => return Err(Error::VersionGone(version)),
        };
        *stripe.round_trip.lock() = round_trip;

        // If the pull was cancelled, this read fails at once.
        let moves = Vec::from_iter(chunks.iter().flat_map(|chunk| &chunk.from_trainer));
        let traffic = self.read(moves, sources, self.deadline, stripe).await?;
        Ok(landed(self.checksums(&indices).await?, traffic, false))
    }

    async fn read(
        &self,
        moves: Vec<&Move>,
        (sources, spilled): (&[Handle], Spilled),
        deadline: Deadline,
        stripe: &Stripe,
    ) -> Result<Traffic> {
        let began = Instant::now();
        let mut reader = Reader::new(self.worker, deadline, self.cancel.clone());
        reader.spilled = spilled;
        reader.read(moves, sources, &self.target.tensors).await?;

        self.pace
            .note(reader.traffic.bytes, began.elapsed(), stripe.window);
        Ok(reader.traffic)
    }

    /// Whether the chunks that were read from an offer are those of the version.
    async fn is_intact(&self, indices: &[usize], offer: &Offer) -> Result<bool> {
        if let Origin::Holder { checksums, .. } = self.origin {
            let vouched = indices.iter().map(|index| checksums.get(*index));
            if !vouched.eq(offer.checksums.iter().map(Some)) {
                return Ok(false);
            }
        }
        Ok(self.checksums(indices).await? == offer.checksums)
    }

    /// Waits until the first upstream that is still of use has the chunks. `None` if there is no
    /// such upstream, or the read is cancelled.
    async fn next_offer(&self, indices: &[usize], stripe: &Stripe) -> Option<Offer> {
        let find = async {
            let mut candidates = stripe.candidates.lock().await;
            while let Some(upstream) = candidates.front_mut() {
                match self.await_chunks(upstream, indices).await {
                    Ok(offer) => return Some(offer),
                    Err(reason) => upstream.log_dropped(&reason),
                }
                candidates.pop_front();
            }
            None
        };
        self.cancel.run_until_cancelled(find).await.flatten()
    }

    /// Asks one upstream until it has the chunks. The error is the reason to give up on it.
    async fn await_chunks(
        &self,
        upstream: &mut Upstream,
        indices: &[usize],
    ) -> Result<Offer, String> {
        let longest_idle = self.patience.saturating_mul(IDLE_PATIENCE);
        let mut last_news = Instant::now();

        loop {
            // The last that it lacks is the likeliest to come last, which saves questions.
            let lacked = indices
                .iter()
                .rfind(|index| !upstream.checksums.contains_key(index));
            if let (None, Some(handles)) = (lacked, &upstream.handles) {
                return Ok(Offer {
                    pull_id: upstream.pull.pull_id,
                    checksums: indices
                        .iter()
                        .map(|index| upstream.checksums[index])
                        .collect(),
                    handles: handles.clone(),
                    round_trip: self.round_trip_to(&upstream.pull),
                });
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
                needed: *lacked.unwrap_or(&indices[0]),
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

    /// It is zero until a message has gone there.
    fn round_trip_to(&self, upstream: &RelayedPull) -> Duration {
        let proc = &self.worker.proc;
        proc.round_trip(upstream.relay.proc()).unwrap_or_default()
    }

    /// The patience, cut short by the pull's deadline.
    fn patience_left(&self) -> Duration {
        self.patience.min(self.deadline.left())
    }

    /// The checksums that these chunks have in the destination now.
    async fn checksums(&self, indices: &[usize]) -> Result<Vec<u32>> {
        let target = self.target.clone();
        let indices = indices.to_vec();

        let checksums = move || {
            let chunks = &target.route.chunks;
            let bytes = indices.iter().map(|index| chunks[*index].byte_len).sum();
            in_parallel(&indices, bytes, |index| target.checksum(&chunks[*index]))
        };
        self.worker.compute(checksums).await
    }
}
