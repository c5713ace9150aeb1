//! The channel to one owner, where the engine's runs come in.
//!
//! Each run takes a [`QueuePairSet`] for itself, from one of two bounded pools. Small runs have a
//! pool of their own, so that they never wait behind bulk. Bulk has several flows on each path,
//! because one queue pair may not fill a fast port, and takes only one way through the network.

use std::{sync::Arc, time::Instant};

use actix_mesh::ProcId;
use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use super::{
    peer::Peer,
    probe,
    queue_pair_set::QueuePairSet,
    requester::{IdleConnections, Requester},
};
use crate::{
    memory::revalidate,
    transport::{Channel, Fences, Op, Ops, Outcome, Path, Pool, TransportError},
};

/// A run of up to this many bytes is small.
const SMALL_RUN: usize = 64 << 10;
/// An op counts as at least this many bytes, so that a run of very many tiny ones is not small.
const SMALLEST_OP: usize = 64;
/// How many small runs, and how many large ones, may be under way to one owner.
const POOL_SIZE: usize = 4;

pub struct VerbsChannel {
    peer: Arc<Peer>,
    small: Pool<Box<QueuePairSet>>,
    bulk: Pool<Box<QueuePairSet>>,
}

impl VerbsChannel {
    pub async fn connect(
        requester: &Arc<Requester>,
        owner: ProcId,
        fences: Arc<Fences>,
    ) -> Result<Arc<Self>, TransportError> {
        let peer = Peer::connect(requester, owner, fences).await?;
        let channel = Arc::new(Self {
            peer: Arc::new(peer),
            small: Pool::new(POOL_SIZE),
            bulk: Pool::new(POOL_SIZE),
        });

        requester.add_channel(Arc::downgrade(&channel));
        Ok(channel)
    }

    /// The pool for these ops, and how many flows they may have on each path.
    fn pool_for(&self, ops: &[Op]) -> (&Pool<Box<QueuePairSet>>, u8) {
        let weight: usize = ops.iter().map(|op| op.local.len().max(SMALLEST_OP)).sum();
        if weight <= SMALL_RUN {
            (&self.small, 1)
        } else {
            (&self.bulk, self.peer.requester.flows())
        }
    }
}

impl Channel for VerbsChannel {
    fn run(self: Arc<Self>, ops: Ops, stop: CancellationToken) -> BoxFuture<'static, Vec<Outcome>> {
        Box::pin(async move {
            let (pool, flows) = self.pool_for(&ops);
            let Some((permit, idle)) = stop.run_until_cancelled(pool.take()).await else {
                return vec![Err(TransportError::Stopped); ops.len()];
            };
            let mut set = idle.unwrap_or_default();

            revalidate(ops.iter().map(|op| &op.local));
            let began = Instant::now();
            probe::start(&self.peer, self.peer.begin_run(began));
            let outcomes = set.run(&self.peer, &ops, flows, &stop, began).await;

            // A set with no connection would be taken next, ahead of those that have one.
            if set.has_a_connection() {
                permit.give_back(set);
            }
            outcomes
        })
    }

    /// Only registering the memory tells whether the NIC reaches it, so it is always worth a try.
    /// Refusals are remembered.
    fn device_path(&self, _: &Op) -> Option<Path> {
        Some(Path::GpuDirect)
    }
}

impl IdleConnections for VerbsChannel {
    fn last_used(&self) -> Instant {
        self.peer.state.lock().last_used
    }

    fn close_idle(&self) {
        self.small.clear();
        self.bulk.clear();
    }
}
