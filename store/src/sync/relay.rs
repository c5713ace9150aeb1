//! Subscribers with the same layout pass a version down a chain, each serving chunks from its own tensors as they land.
//!
//! A relay gives the checksum that each chunk had when it landed. Its owner may change the tensors at any time: what
//! is read from them afterwards fails the check, and the reader goes elsewhere.

use std::{
    collections::VecDeque,
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{Actor, Context, Handler, Message, ResponseFuture};
use actix_mesh::{ActorId, RemoteAddr, remote};
use actix_rdma::{Exposure, Handle, Region};
use futures_util::{StreamExt, stream::FuturesOrdered};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;

use super::route::Target;
use crate::{
    error::Result,
    transfer::{Reader, Traffic},
    worker::{Deadline, Worker},
};

/// Chunks under way at once. More would keep a fast link fuller, but each delays the next subscriber.
const WINDOW: usize = 3;
/// A relay that answers but has nothing new gets this many times the patience, since it may be routing around another.
const IDLE_PATIENCE: u32 = 4;

#[derive(Default)]
pub(super) struct Board {
    /// The pull that the checksums are from, unless it failed.
    pub ticket: Option<u64>,
    /// Of the chunks that have landed.
    pub sums: Vec<u32>,
    /// One for each tensor, from the first relayed pull on.
    pub exposures: Vec<Exposure<Region>>,
}

pub(super) struct Relay(pub watch::Receiver<Board>);

impl Actor for Relay {
    type Context = Context<Self>;
}

/// Waits a while for chunk `needed`. The answer is `None` if that pull has nothing more to give.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Option<Progress>")]
pub(super) struct Follow {
    ticket: u64,
    /// The asker has the checksums before this one.
    known: usize,
    needed: usize,
    limit: Duration,
    with_handles: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Progress {
    sums: Vec<u32>,
    handles: Option<Vec<Handle>>,
}

impl Handler<Follow> for Relay {
    type Result = ResponseFuture<Option<Progress>>;

    fn handle(&mut self, follow: Follow, _: &mut Context<Self>) -> Self::Result {
        let mut board = self.0.clone();
        Box::pin(async move {
            let is_news = |board: &Board| {
                board.ticket != Some(follow.ticket) || board.sums.len() > follow.needed
            };
            drop(tokio::time::timeout(follow.limit, board.wait_for(is_news)).await);
            board.has_changed().ok()?;
            let board = board.borrow();
            let sums = board
                .sums
                .get(follow.known..)
                .filter(|_| board.ticket == Some(follow.ticket))?
                .to_vec();
            let handles = follow.with_handles && !board.sums.is_empty();
            Some(Progress {
                sums,
                handles: handles.then(|| board.exposures.iter().map(Exposure::handle).collect()),
            })
        })
    }
}

remote!(Relay: Follow);

struct Upstream {
    addr: RemoteAddr<Relay>,
    ticket: u64,
    sums: Vec<u32>,
    handles: Option<Arc<[Handle]>>,
}

/// A chunk that a relay has.
struct Offer {
    ticket: u64,
    sum: u32,
    handles: Arc<[Handle]>,
}

/// One relayed pull.
pub(super) struct Chain<'a> {
    pub worker: &'a Arc<Worker>,
    pub target: &'a Target,
    /// The trainer's.
    pub handles: &'a [Handle],
    pub deadline: Deadline,
    pub patience: Duration,
    pub cancel: CancellationToken,
}

impl Chain<'_> {
    /// Reads every chunk, and posts each on `board`. Gives what was read in all, and how many bytes of it from relays.
    pub async fn read(
        &self,
        ahead: Vec<(ActorId, u64)>,
        board: &watch::Sender<Board>,
    ) -> Result<(Traffic, usize)> {
        let upstream = |(id, ticket)| Upstream {
            addr: self.worker.proc.addr(id),
            ticket,
            sums: Vec::new(),
            handles: None,
        };
        let upstreams = Mutex::new(ahead.into_iter().map(upstream).collect());
        let (mut traffic, mut relayed, mut failure) = (Traffic::default(), 0, None);
        let (mut chunks, mut running) = (0..self.target.route.chunks.len(), FuturesOrdered::new());
        loop {
            while failure.is_none()
                && running.len() < WINDOW
                && let Some(chunk) = chunks.next()
            {
                running.push_back(self.read_chunk(chunk, &upstreams));
            }
            // After a failure the others are still awaited: only their end shows that nothing more will land.
            match running.next().await {
                Some(Ok((sum, read, is_relayed))) if failure.is_none() => {
                    board.send_modify(|board| board.sums.push(sum));
                    relayed += if is_relayed { read.bytes } else { 0 };
                    traffic.add(read.bytes, read.transports);
                }
                Some(Ok(_)) => {}
                Some(Err(error)) => {
                    failure.get_or_insert(error);
                    self.cancel.cancel();
                }
                None => return failure.map_or(Ok((traffic, relayed)), Err),
            }
        }
    }

    async fn read_chunk(
        &self,
        index: usize,
        upstreams: &Mutex<VecDeque<Upstream>>,
    ) -> Result<(u32, Traffic, bool)> {
        let (chunk, tensors) = (&self.target.route.chunks[index], &self.target.tensors);
        while let Some(Some(offer)) = self
            .cancel
            .run_until_cancelled(self.offer(index, upstreams))
            .await
        {
            let mut reader = Reader::new(
                self.worker,
                Deadline::after(self.limit()),
                self.cancel.clone(),
            );
            let reason = match reader
                .read(&chunk.from_relay, &offer.handles, tensors)
                .await
            {
                Ok(()) if self.checksum(index).await? == offer.sum => {
                    return Ok((offer.sum, reader.traffic, true));
                }
                Ok(()) => "its tensors have changed".to_owned(),
                Err(error) => error.to_string(),
            };
            if let Some(failed) = upstreams
                .lock()
                .await
                .pop_front_if(|upstream| upstream.ticket == offer.ticket)
            {
                tracing::info!(relay = %failed.addr.id(), reason, "routing around a relay");
            }
        }
        let mut reader = Reader::new(self.worker, self.deadline, self.cancel.clone());
        reader
            .read(&chunk.from_trainer, self.handles, tensors)
            .await?;
        Ok((self.checksum(index).await?, reader.traffic, false))
    }

    fn limit(&self) -> Duration {
        self.patience.min(self.deadline.left())
    }

    async fn checksum(&self, index: usize) -> Result<u32> {
        let target = self.target.clone();
        let checksum = move || target.checksum(&target.route.chunks[index]);
        self.worker.compute(checksum).await
    }

    /// Waits until the first relay that is still of use has the chunk.
    async fn offer(&self, index: usize, upstreams: &Mutex<VecDeque<Upstream>>) -> Option<Offer> {
        let mut upstreams = upstreams.lock().await;
        loop {
            let upstream = upstreams.front_mut()?;
            match self.follow(upstream, index).await {
                Ok(offer) => return Some(offer),
                Err(reason) => {
                    tracing::info!(relay = %upstream.addr.id(), reason, "routing around a relay")
                }
            }
            upstreams.pop_front();
        }
    }

    async fn follow(&self, upstream: &mut Upstream, needed: usize) -> Result<Offer, String> {
        let (ticket, mut last_news) = (upstream.ticket, Instant::now());
        loop {
            if let (Some(sum), Some(handles)) = (upstream.sums.get(needed), &upstream.handles) {
                return Ok(Offer {
                    ticket,
                    sum: *sum,
                    handles: handles.clone(),
                });
            }
            if last_news.elapsed() > self.patience.saturating_mul(IDLE_PATIENCE)
                || self.deadline.has_passed()
            {
                return Err("it has stalled".to_owned());
            }
            let (known, with_handles) = (upstream.sums.len(), upstream.handles.is_none());
            let follow = Follow {
                ticket,
                known,
                needed,
                limit: self.limit() / 4,
                with_handles,
            };
            let progress = upstream
                .addr
                .send(follow)
                .timeout(self.limit())
                .await
                .map_err(|error| error.to_string())?;
            let Progress { sums, handles } =
                progress.ok_or("its own pull has failed or been replaced")?;
            if !sums.is_empty() {
                last_news = Instant::now();
            }
            upstream.sums.extend(sums);
            upstream.handles = handles.map(Arc::from).or(upstream.handles.take());
        }
    }
}
