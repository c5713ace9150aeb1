//! Moves bytes from a payload into its receiver's memory.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use actix_mesh_runtime::yield_now;
use actix_rdma::{Completion, ErrorKind, Handle, Memory, Region, Transport};
use futures_util::future::join_all;

use crate::{Error, context::OpContext, local, member::Member, reduce::Kernel, wire::Payload};

/// What a reduction reads at a time on one host: it stays in the second-level cache until it is
/// combined.
const SAME_HOST_CHUNK: usize = 256 << 10;
/// The same over a network, where each read has a round trip to make up for.
const NETWORK_CHUNK: usize = 1 << 20;
/// A reduction keeps this many reads going, so that the network works while the processor does.
const READS_IN_FLIGHT: usize = 3;

/// Takes a payload that the rank `from` has sent into local memory.
pub(crate) struct Reader<'a> {
    pub member: &'a Member,
    pub from: usize,
    pub ctx: &'a OpContext,
}

impl Reader<'_> {
    /// Fills the start of `into`.
    pub async fn copy(&self, payload: &Payload, into: &Region) -> Result<(), Error> {
        match payload {
            Payload::Inline(bytes) => {
                self.ctx.moved.add_received(bytes.len(), None);
                self.write(bytes, into)
                    .map_err(Error::transfer(self.member.rank))
            }
            Payload::Exposed(handle) => self.read(handle, into.clone()).await.map(drop),
        }
    }

    fn write(&self, bytes: &[u8], into: &Region) -> Result<(), actix_rdma::Error> {
        if !into.is_on_device() {
            return into.write_at(0, bytes);
        }

        self.member.through_pinned(into, bytes.len(), |pinned| {
            pinned.write_at(0, bytes)?;
            into.copy_from(pinned)
        })
    }

    /// Combines it with the start of `into`, which is host memory.
    pub async fn combine(
        &self,
        payload: &Payload,
        into: &Region,
        kernel: Kernel,
    ) -> Result<(), Error> {
        match payload {
            Payload::Inline(bytes) => {
                self.ctx.moved.add_received(bytes.len(), None);
                local::combine(into, 0, bytes, kernel).map_err(Error::transfer(self.member.rank))
            }
            Payload::Exposed(handle) => {
                let next_offset = AtomicUsize::new(0);
                let workers = (0..READS_IN_FLIGHT)
                    .map(|_| self.combine_chunks(handle, into, kernel, &next_offset));

                join_all(workers).await.into_iter().collect()
            }
        }
    }

    /// Claims the next chunk, reads it and combines it, until no chunk is left.
    async fn combine_chunks(
        &self,
        handle: &Handle,
        into: &Region,
        kernel: Kernel,
        next_offset: &AtomicUsize,
    ) -> Result<(), Error> {
        let failed = Error::transfer(self.member.rank);
        // The first read shows how far away the peer is.
        let mut chunk_len = SAME_HOST_CHUNK;

        loop {
            let start = next_offset.fetch_add(chunk_len, Relaxed);
            if start >= handle.len() {
                return Ok(());
            }
            let end = handle.len().min(start + chunk_len);
            let chunk = handle.slice(start..end).map_err(&failed)?;

            let scratch = self.member.take_scratch(NETWORK_CHUNK).map_err(&failed)?;
            let (scratch, completion) = self.read(&chunk, scratch).await?;
            local::combine(into, start, &scratch[..chunk.len()], kernel).map_err(&failed)?;
            self.member.keep_scratch(scratch);

            if !matches!(completion.transport(), Transport::Shm | Transport::Loopback) {
                chunk_len = NETWORK_CHUNK;
            }
            yield_now().await;
        }
    }

    /// Reads the sender's memory. However it ends, the read no longer touches `into` by then.
    async fn read<M: Memory>(&self, handle: &Handle, into: M) -> Result<(M, Completion), Error> {
        self.ctx.check(self.from)?;

        let read = self.member.rdma.read(handle, into);
        let mut reading = read.timeout(self.ctx.deadline.left()).start();

        let (into, completion) = match self.ctx.wait(&mut reading, || vec![self.from]).await {
            Ok(result) => result.map_err(|failed| self.read_error(failed.error))?,
            Err(gave_up) => {
                reading.cancel();
                reading.await.map_err(|_| gave_up)?
            }
        };

        let transport = completion.transport();
        self.ctx.moved.add_received(handle.len(), Some(transport));

        let mut bytes_read = self.member.bytes_read.lock();
        *bytes_read.entry(transport).or_default() += handle.len() as u64;
        Ok((into, completion))
    }

    /// What a failed read means to the group.
    fn read_error(&self, error: actix_rdma::Error) -> Error {
        let rank = self.from;
        match error.kind() {
            // A sender revokes early only when it gives up.
            ErrorKind::Revoked => Error::Cancelled { rank },
            ErrorKind::OwnerGone(cause) => Error::Gone {
                rank,
                reason: cause.to_string(),
            },
            ErrorKind::Timeout(_) => self.ctx.timed_out(vec![rank]),
            _ => Error::transfer(self.member.rank)(error),
        }
    }
}
