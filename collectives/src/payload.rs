//! Moves bytes from one rank's memory into a payload, and from a payload into another's.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use actix_rdma::{Buffer, Completion, ErrorKind, Exposure, Handle, Memory, Region, Transport};
use futures_util::future::join_all;

use crate::{Error, limit::Limit, member::Member, reduce::Kernel, task::give_way, wire::Payload};

/// What is combined at a time: it stays in the first-level cache between its copy out and its copy back.
const BLOCK: usize = 8 << 10;
/// What a reduction reads at a time on one host: it stays in the second-level cache until it is combined.
const NEAR_CHUNK: usize = 256 << 10;
/// The same over a network, where each read has a round trip to make up for.
const FAR_CHUNK: usize = 1 << 20;
/// Reads that a reduction keeps in flight, so that the network works while the processor does.
const DEPTH: usize = 3;

type RdmaResult<T> = Result<T, actix_rdma::Error>;

/// A payload, and the exposure that it needs if it is not inline.
pub(crate) struct Offer {
    pub payload: Payload,
    exposure: Option<Exposure<Region>>,
}

impl Offer {
    /// For ordinary host memory it is ready at the first poll, which keeps sends in the order of their calls.
    pub async fn new(member: &Member, region: &Region, inline: bool) -> Result<Self, Error> {
        let failed = Error::transfer(member.rank);
        if inline {
            return Ok(Self {
                payload: Payload::Inline(region.to_vec().map_err(failed)?.into()),
                exposure: None,
            });
        }
        let exposure = member
            .rdma
            .expose_unversioned(region)
            .await
            .map_err(|refused| failed(refused.error))?;
        Ok(Self {
            payload: Payload::Exposed(exposure.handle()),
            exposure: Some(exposure),
        })
    }

    /// Once this returns, no peer gets the memory's later contents.
    pub async fn close(self, member: &Member) -> Result<(), Error> {
        match self.exposure {
            Some(exposure) => exposure
                .revoke()
                .await
                .map(drop)
                .map_err(Error::transfer(member.rank)),
            None => Ok(()),
        }
    }
}

/// Takes a payload of `from` into local memory.
pub(crate) struct Intake<'a> {
    pub member: &'a Member,
    pub from: usize,
    pub limit: &'a Limit,
}

impl Intake<'_> {
    /// Fills the start of `into`.
    pub async fn copy(&self, payload: &Payload, into: &Region) -> Result<(), Error> {
        match payload {
            Payload::Inline(bytes) => into
                .write_at(0, bytes)
                .map_err(Error::transfer(self.member.rank)),
            Payload::Exposed(handle) => self.read(handle, into.clone()).await.map(drop),
        }
    }

    /// Combines it with `into`, which is as long.
    pub async fn combine(
        &self,
        payload: &Payload,
        into: &Region,
        kernel: Kernel,
    ) -> Result<(), Error> {
        let handle = match payload {
            Payload::Inline(bytes) => {
                return fold(into, 0, bytes, kernel).map_err(Error::transfer(self.member.rank));
            }
            Payload::Exposed(handle) => handle,
        };
        let next = AtomicUsize::new(0);
        let lanes = (0..DEPTH).map(|_| self.combine_chunks(handle, into, kernel, &next));
        join_all(lanes).await.into_iter().collect()
    }

    async fn combine_chunks(
        &self,
        handle: &Handle,
        into: &Region,
        kernel: Kernel,
        next: &AtomicUsize,
    ) -> Result<(), Error> {
        let (failed, mut chunk) = (Error::transfer(self.member.rank), NEAR_CHUNK);
        loop {
            let start = next.fetch_add(chunk, Relaxed);
            if start >= handle.len() {
                return Ok(());
            }
            let part = handle
                .slice(start..handle.len().min(start + chunk))
                .map_err(&failed)?;
            let (scratch, completion) = self.read(&part, self.scratch().map_err(&failed)?).await?;
            fold(into, start, &scratch[..part.len()], kernel).map_err(&failed)?;
            self.member.scratch.lock().push(scratch);
            if !matches!(completion.transport(), Transport::Shm | Transport::Loopback) {
                chunk = FAR_CHUNK;
            }
            give_way().await;
        }
    }

    fn scratch(&self) -> RdmaResult<Buffer> {
        let warmest = self.member.scratch.lock().pop();
        warmest.map_or_else(|| self.member.rdma.alloc(FAR_CHUNK), Ok)
    }

    async fn read<M: Memory>(&self, handle: &Handle, into: M) -> Result<(M, Completion), Error> {
        let rank = self.from;
        self.limit.check(rank)?;
        let mut reading = self
            .member
            .rdma
            .read(handle, into)
            .timeout(self.limit.left())
            .start();
        let result = match self.limit.wait(&mut reading, || vec![rank]).await {
            Ok(result) => result,
            Err(error) => {
                reading.cancel();
                return reading.await.map_err(|_| error);
            }
        };
        result.map_err(|failed| match failed.error.kind() {
            ErrorKind::Revoked => Error::Cancelled { rank },
            ErrorKind::OwnerGone(cause) => Error::Gone {
                rank,
                reason: cause.to_string(),
            },
            ErrorKind::Timeout(_) => self.limit.timed_out(vec![rank]),
            _ => Error::transfer(self.member.rank)(failed.error),
        })
    }
}

/// Combines `bytes` into the region at `offset`. A region lends no slice, so it goes through the stack.
fn fold(into: &Region, offset: usize, bytes: &[u8], kernel: Kernel) -> RdmaResult<()> {
    let mut block = [0; BLOCK];
    for (at, theirs) in (offset..).step_by(BLOCK).zip(bytes.chunks(BLOCK)) {
        let ours = &mut block[..theirs.len()];
        into.read_at(at, ours)?;
        (kernel.combine)(ours, theirs);
        into.write_at(at, ours)?;
    }
    Ok(())
}

/// Fills `into` with `convert` of each block of `from`, whose elements have these widths. The two may be the same.
pub(crate) async fn convert(
    (into, into_width): (&Region, usize),
    (from, from_width): (&Region, usize),
    convert: impl Fn(&mut [u8], &[u8]),
) -> RdmaResult<()> {
    let (count, stride) = (from.len() / from_width, BLOCK / from_width.max(into_width));
    let (mut source, mut target) = (vec![0; BLOCK], vec![0; BLOCK]);
    for (index, first) in (0..count).step_by(stride).enumerate() {
        let count = stride.min(count - first);
        let (source, target) = (
            &mut source[..count * from_width],
            &mut target[..count * into_width],
        );
        from.read_at(first * from_width, source)?;
        convert(target, source);
        into.write_at(first * into_width, target)?;
        if (index + 1) % (FAR_CHUNK / BLOCK) == 0 {
            give_way().await;
        }
    }
    Ok(())
}

pub(crate) fn overlap(a: &Region, b: &Region) -> bool {
    let (a_start, b_start) = (a.as_ptr().addr(), b.as_ptr().addr());
    a_start.max(b_start) < (a_start + a.len()).min(b_start + b.len())
}

/// Copies within this proc, without holding up the hub's other work.
pub(crate) async fn copy(into: &Region, from: &Region) -> RdmaResult<()> {
    if into.as_ptr() == from.as_ptr() {
        return Ok(());
    }
    if from.len() <= FAR_CHUNK || overlap(into, from) {
        return into.copy_from(from);
    }
    for start in (0..from.len()).step_by(FAR_CHUNK) {
        give_way().await;
        into.slice(start..)?
            .copy_from(&from.slice(start..from.len().min(start + FAR_CHUNK))?)?;
    }
    Ok(())
}
