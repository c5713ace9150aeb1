//! Carries out moves, in batches of bounded size.

use std::sync::Arc;

use actix_rdma::{Batch, Handle, Region, Transport};
use tokio_util::sync::CancellationToken;

use super::Move;
use crate::{
    Tensor,
    error::Result,
    geometry::{Step, Walk},
    worker::{Deadline, Worker, cancelled, in_parallel},
};

const OPS_A_BATCH: usize = 1 << 16;
const STAGING_BYTES: usize = 16 << 20;

/// What was read.
#[derive(Debug, Clone, Default)]
pub(crate) struct Traffic {
    pub bytes: usize,
    pub transports: Vec<Transport>,
}

impl Traffic {
    pub fn add(&mut self, bytes: usize, transports: impl IntoIterator<Item = Transport>) {
        self.bytes += bytes;
        for transport in transports {
            if !self.transports.contains(&transport) {
                self.transports.push(transport);
            }
        }
    }
}

type Finish = Box<dyn Fn(&[u8]) -> Result<()> + Send + Sync>;

/// Bytes that are fetched to the host, and then handed to `finish`.
pub(crate) struct Staged {
    pub source: Handle,
    pub fetch: Walk,
    pub width: usize,
    pub finish: Finish,
}

impl Staged {
    fn len(&self) -> usize {
        self.fetch.len() * self.width
    }
}

/// Whenever one of its methods returns, with an error too, nothing more will land.
pub(crate) struct Reader {
    worker: Arc<Worker>,
    deadline: Deadline,
    cancel: CancellationToken,
    batch: Batch,
    /// The version that every source must be at.
    pub demand: Option<u64>,
    pub traffic: Traffic,
}

impl Reader {
    /// Once `cancel` is set, its reads end soon, with an error.
    pub fn new(worker: &Arc<Worker>, deadline: Deadline, cancel: CancellationToken) -> Self {
        Self {
            worker: worker.clone(),
            deadline,
            cancel,
            batch: Batch::new(),
            demand: None,
            traffic: Traffic::default(),
        }
    }

    pub async fn read(
        &mut self,
        moves: &[Move],
        sources: &[Handle],
        dests: &Arc<[Tensor]>,
    ) -> Result<()> {
        let mut staged = Vec::new();
        for &Move {
            source,
            dest,
            dtype,
            ref step,
        } in moves
        {
            let (source, width) = (&sources[source], dtype.bitsize().div_ceil(8));
            match step {
                Step::Direct(walk) => {
                    self.queue(source, walk, width, dests[dest].region())
                        .await?
                }
                Step::Staged { fetch, unpack } => {
                    let (dests, unpack) = (dests.clone(), unpack.clone());
                    let finish =
                        Box::new(move |bytes: &[u8]| dests[dest].unpack(&unpack, bytes, dtype));
                    staged.push(Staged {
                        source: source.clone(),
                        fetch: fetch.clone(),
                        width,
                        finish,
                    });
                }
            }
        }
        self.flush().await?;
        self.stage(staged).await
    }

    pub async fn stage(&mut self, jobs: Vec<Staged>) -> Result<()> {
        if jobs.is_empty() {
            return Ok(());
        }
        let capacity = jobs
            .iter()
            .map(Staged::len)
            .sum::<usize>()
            .min(STAGING_BYTES);
        let staging = Region::from(self.worker.rdma.alloc(capacity)?);
        let mut jobs = jobs.into_iter().peekable();
        while let Some(first) = jobs.next() {
            let (mut wave, mut used, mut next) = (Vec::new(), 0, Some(first));
            while let Some(job) = next {
                let place = staging.slice(used..used + job.len())?;
                self.queue(&job.source, &job.fetch, job.width, &place)
                    .await?;
                used += job.len();
                wave.push((job.finish, place));
                next = jobs.next_if(|job| used + job.len() <= capacity);
            }
            self.flush().await?;
            let finish = |(finish, place): &(Finish, Region)| finish(&place.to_vec()?);
            self.worker
                .compute(move || in_parallel(&wave, used, finish))
                .await?;
        }
        Ok(())
    }

    async fn queue(
        &mut self,
        source: &Handle,
        walk: &Walk,
        width: usize,
        dest: &Region,
    ) -> Result<()> {
        let len = walk.run * width;
        for (from, to) in walk.runs() {
            let (from, to) = (from * width, to * width);
            let op = self
                .batch
                .read(&source.slice(from..from + len)?, dest.slice(to..to + len)?)?;
            if self.demand.is_some() {
                self.batch.version(op, self.demand)?;
            }
            if self.batch.len() == OPS_A_BATCH {
                self.flush().await?;
            }
        }
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        let batch = std::mem::take(&mut self.batch);
        if batch.is_empty() {
            return Ok(());
        }
        if self.cancel.is_cancelled() {
            return Err(cancelled());
        }
        let mut running = self
            .worker
            .rdma
            .run(&batch)
            .timeout(self.deadline.left())
            .start();
        let ended = match self.cancel.run_until_cancelled(&mut running).await {
            Some(ended) => ended,
            None => {
                running.cancel();
                running.await
            }
        };
        self.traffic.add(
            batch.bytes(),
            ended.map_err(|failed| failed.error)?.transports(),
        );
        Ok(())
    }
}
