//! Starts reads and writes: within the call if that is possible, and otherwise as a running op.

use std::{
    slice,
    sync::Arc,
    time::{Duration, Instant},
};

use actix_mesh_runtime::Start;
use futures_util::future::join_all;
use smallvec::SmallVec;
use tokio_util::sync::CancellationToken;

use super::{
    destinations::DestinationChanges,
    failover::Failover,
    group::{Completion, Group, Outcomes, conclude},
    peer::Peer,
    running::{Canceller, Running},
    state::Engine,
    timing::{Timing, now_if_watched},
};
use crate::{
    Error, ErrorKind, Path, Transport,
    memory::PendingWork,
    transport::{INLINE_LIMIT, Op, TransportError},
};

/// A run of up to this many bytes takes about one round trip, so its caller polls for the end.
const SPIN_LIMIT: usize = 64 << 10;
/// An op costs about as much as moving this many bytes, however small it is.
const OP_WEIGHT: usize = 64;

/// A group with what its caller's thread has looked up for it.
struct Prepared {
    group: Group,
    peer: Arc<Peer>,
    /// Marked within the call, so that work which the caller queues later is not waited for.
    pending: Result<PendingWork, ErrorKind>,
    /// Boxed, since as a rule there is none, and every op moves this.
    timing: Option<Box<Timing>>,
}

impl Engine {
    /// Does a small op on this thread, if its owner's preferred transport can do that without
    /// waiting. After `None`, nothing has been touched for good, and the op must be [`run`].
    ///
    /// [`run`]: Self::run
    #[inline]
    pub fn run_now(&self, op: &Op) -> Option<Result<Completion, Error>> {
        let changes_an_exposure = !op.write && op.local.may_have_versions();
        if changes_an_exposure || op.local.len() > INLINE_LIMIT || op.uses_device() {
            return None;
        }

        let peer = self.known_peer(op.remote.owner)?;
        let preferred = peer.preferred(&self.base)?;
        if op.write && !peer.fences.is_clear() {
            return None;
        }

        let began = now_if_watched();
        let answer = match preferred.channel.run_now(op)? {
            Ok(version) => Ok(version),
            Err(TransportError::Refused(refusal)) => Err(refusal),
            Err(_) => return None,
        };
        let result = conclude(op, preferred.transport, Path::Host, answer);
        self.counters.count(op, &result);

        if let Some(began) = began {
            self.note_time(op, began, &result);
        }
        Some(result)
    }

    /// Only its end shows that an op is done within the call, so its span is made afterwards.
    #[cold]
    #[inline(never)]
    fn note_time(&self, op: &Op, began: Instant, result: &Result<Completion, Error>) {
        let timing = Timing::new(began, op.remote.owner, op.write, op.local.len());
        timing.end(&self.counters, slice::from_ref(result));
    }

    /// Starts the groups, side by side.
    pub fn run(
        self: &Arc<Self>,
        groups: Vec<Group>,
        limit: Option<Duration>,
    ) -> Running<Vec<Outcomes>> {
        let bytes = groups.iter().map(|group| group.bytes).sum();
        let limit = limit.unwrap_or(self.context().settings.default_timeout(bytes));
        let start = where_to_start(&groups, bytes);

        let began = now_if_watched();
        let mut prepared = SmallVec::new();
        let mut writes_to = Vec::new();
        for group in groups {
            let peer = self.peer(group.owner);
            if group.has_writes {
                writes_to.push(peer.fences.clone());
            }

            let time = |began| Timing::new(began, group.owner, group.has_writes, group.bytes);
            prepared.push(Prepared {
                timing: began.map(time).map(Box::new),
                pending: group.pending_work(),
                group,
                peer,
            });
        }

        let token = CancellationToken::new();
        let future = self.clone().run_groups(prepared, limit, token.clone());
        let canceller = Canceller { token, writes_to };
        Running::start(&self.context().runtime, start, canceller, future)
    }

    async fn run_groups(
        self: Arc<Self>,
        groups: SmallVec<[Prepared; 1]>,
        limit: Duration,
        cancel: CancellationToken,
    ) -> Vec<Outcomes> {
        let changes = DestinationChanges::begin(groups.iter().map(|one| &one.group));

        let run = |group| self.run_group(group, limit, &cancel);
        let outcomes = match groups.into_inner() {
            Ok([only]) => vec![run(only).await],
            Err(several) => Box::pin(join_all(several.into_iter().map(run))).await,
        };

        changes.end(&outcomes);
        outcomes
    }

    async fn run_group(
        &self,
        prepared: Prepared,
        limit: Duration,
        cancel: &CancellationToken,
    ) -> Outcomes {
        let failover = Failover {
            base: &self.base,
            stages: &self.stages,
            counters: &self.counters,
            peer: &prepared.peer,
            group: &prepared.group,
            stop: CancellationToken::new(),
        };
        let outcomes = failover.run(prepared.pending, limit, cancel).await;

        if let Some(timing) = prepared.timing {
            timing.end(&self.counters, &outcomes);
        }
        outcomes
    }

    /// The transport that a read like `op` takes to its owner. It is found by making the read.
    pub async fn route(self: &Arc<Self>, op: Op) -> Result<Transport, Error> {
        let mut groups = self.run(vec![Group::of(op)], None).await?;

        match groups.swap_remove(0).swap_remove(0) {
            Ok(completion) => Ok(completion.transport()),
            // A read that met an update got there all the same.
            Err(error) if *error.kind() == ErrorKind::Stale => error.transport().ok_or(error),
            Err(error) => Err(error),
        }
    }
}

/// A caller's thread takes the first step only of a run that is short.
fn where_to_start(groups: &[Group], bytes: usize) -> Start {
    let most_ops = groups.iter().map(|group| group.ops.len()).max();
    let weight = bytes.max(most_ops.unwrap_or(0) * OP_WEIGHT);

    if weight <= SPIN_LIMIT {
        Start::InlineAndSpin
    } else if weight <= INLINE_LIMIT {
        Start::Inline
    } else {
        Start::OnRuntime
    }
}
