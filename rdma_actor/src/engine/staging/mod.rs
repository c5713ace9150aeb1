//! Carries ops on device memory that a transport can't reach, over any transport, as ops on pinned host memory.
//!
//! An op moves in bundles of at most one stage, a few at a time, so that the GPU's copies overlap the transport's.
//! Local device memory passes through a stage here. For remote device memory, the owner lends a stage as an exposure
//! of its own, and copies between the two when it is lent and when it is returned.

mod carrier;
mod lender;
mod stages;

use std::sync::{Arc, atomic::Ordering::Relaxed};

use tokio_util::sync::CancellationToken;

use self::{carrier::Carrier, stages::STAGE};
pub(super) use self::{
    carrier::Lanes,
    lender::{Borrow, Loans, Return},
    stages::Stages,
};
use super::{Engine, Path, peer::Peer};
use crate::{
    Transport,
    transport::{Channel, INLINE_LIMIT, Job, Op, Ops, Outcome, Trouble},
};

/// Bundles under way to one owner: one each for the two GPUs and the wire.
const LANES: usize = 3;

impl Engine {
    /// As [`Channel::run`], for ops of which some are on device memory.
    pub(super) async fn run_on_devices(
        self: &Arc<Self>,
        peer: &Arc<Peer>,
        (transport, channel): (Transport, Arc<dyn Channel>),
        ops: Ops,
        stop: &CancellationToken,
    ) -> (Vec<Outcome>, Vec<Path>) {
        let mut outcomes: Vec<Option<(Outcome, Path)>> = vec![None; ops.len()];
        let choose = |chosen: Vec<usize>| {
            (
                Arc::new(chosen.iter().map(|&index| ops[index].clone()).collect()),
                chosen,
            )
        };
        let is_direct = |op: &Op| !op.is_on_device() || channel.reaches_device(op);

        let (direct, places): (Ops, _) = choose(
            (0..ops.len())
                .filter(|&index| is_direct(&ops[index]))
                .collect(),
        );
        if !direct.is_empty() {
            for (index, outcome) in places
                .into_iter()
                .zip(channel.clone().run(direct, stop.clone()).await)
            {
                match outcome {
                    outcome if !ops[index].is_on_device() => {
                        outcomes[index] = Some((outcome, Path::Host))
                    }
                    Err(Trouble::Unsupported(reason)) => {
                        if !peer.lanes.fallback_logged[transport as usize].swap(true, Relaxed) {
                            tracing::warn!(peer = %peer.id, %transport, reason = &*reason, "staging device memory through the host");
                        }
                    }
                    outcome => outcomes[index] = Some((outcome, Path::direct(transport))),
                }
            }
        }

        let (staged, places): (Ops, _) = choose(
            (0..ops.len())
                .filter(|&index| outcomes[index].is_none())
                .collect(),
        );
        if !staged.is_empty() {
            let mut settings = self.context.settings.clone();
            settings.chunk_size = settings.chunk_size.min(STAGE);
            let carrier = Carrier {
                engine: self.clone(),
                peer: peer.clone(),
                channel,
            };
            let job = Job::new(staged, stop.clone(), &settings, LANES, INLINE_LIMIT);
            for (index, outcome) in places
                .into_iter()
                .zip(job.run(|job| carrier.clone().work(job)).await)
            {
                outcomes[index] = Some((outcome, Path::Staged));
            }
        }
        outcomes.into_iter().flatten().unzip()
    }
}
