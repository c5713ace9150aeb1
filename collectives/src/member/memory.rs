//! What a member knows of memory: which of it is costly to expose, and how to reach a GPU's.
//!
//! The pools' buffers are freed only on blocking threads. Freeing GPU memory waits for all of the
//! device's work, such as an NCCL kernel that waits for a rank that waits for this one's ops.

use actix_mesh::ProcId;
use actix_rdma::{Buffer, Error, Region, Transport};

use super::Member;
use crate::pool::{Class, Place, Pool};

impl Member {
    /// Whether `rank` is likely to read this one's memory through a NIC. A wrong guess costs only
    /// speed.
    pub fn is_behind_nic(&self, rank: usize) -> bool {
        self.peers[rank].is_behind_nic
    }

    /// Lends `copy` pinned memory of `len` bytes, through which to reach the GPU of `device`.
    pub fn through_pinned<T>(
        &self,
        device: &Region,
        len: usize,
        copy: impl FnOnce(&Region) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let class = Class::of(Place::host_for(device), len);
        let idle = self.bounce_buffers.take(class);
        let buffer = idle.map_or_else(|| class.alloc(&self.rdma), Ok)?;

        let copied = copy(&buffer.slice(..len)?);
        self.keep(&self.bounce_buffers, [(class, buffer)]);
        copied
    }

    /// Puts buffers into one of this member's pools, and frees those that it doesn't keep.
    pub fn keep<T: Send + 'static>(
        &self,
        pool: &Pool<T>,
        buffers: impl IntoIterator<Item = (Class, T)>,
    ) {
        self.free(pool.put(buffers));

        let displaced = self.dispatcher.idle_memory.note_keeper(self.id);
        if let Some(other) = displaced.and_then(|id| self.dispatcher.member(id)) {
            other.empty_pools();
        }
    }

    /// A buffer for a reduction to read into. All callers ask for the same length.
    pub fn take_scratch(&self, len: usize) -> Result<Buffer, Error> {
        let idle = self.dispatcher.idle_memory.take_scratch();
        idle.map_or_else(|| self.rdma.alloc(len), Ok)
    }

    pub fn keep_scratch(&self, buffer: Buffer) {
        self.dispatcher.idle_memory.put_scratch(buffer);
    }

    /// Frees what is kept for later ops, which then fill the pools again.
    pub(super) fn free_pooled(&self) {
        self.free(self.outboxes.take_all());
        self.free(self.temporaries.take_all());
        self.free(self.bounce_buffers.take_all());
    }

    /// Frees what is kept for later ops, and what running ops give back.
    pub(super) fn close_pools(&self) {
        self.free(self.outboxes.close());
        self.free(self.temporaries.close());
        self.free(self.bounce_buffers.close());
        self.dispatcher.idle_memory.forget(self.id);
    }

    /// Drops `buffers` on a blocking thread, and doesn't wait for that.
    pub fn free<T: Send + 'static>(&self, buffers: Vec<T>) {
        if !buffers.is_empty()
            && let Ok(runtime) = self.runtime()
        {
            runtime.spawn_blocking(move || drop(buffers));
        }
    }
}

/// Whether verbs is the first of `transports` that can reach from one proc to the other.
pub(super) fn is_behind_nic(transports: &[Transport], own: ProcId, peer: ProcId) -> bool {
    let can_reach = |transport: &&Transport| match transport {
        Transport::Loopback => own.is_same_proc(peer),
        Transport::Shm => own.address().ip() == peer.address().ip(),
        _ => true,
    };
    transports.iter().find(can_reach) == Some(&Transport::Verbs)
}
