//! Carries ops: picks the transport, falls back, retries, and stops at the deadline.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use actix_mesh::ProcId;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tokio_util::sync::CancellationToken;

use super::{Engine, Running, landing::Landing, peer::Peer, task::Start};
use crate::{
    Error, ErrorKind, Transport,
    memory::cuda::{CudaError, Pending},
    table::Refusal,
    transport::{INLINE_LIMIT, Op, Ops, Trouble},
};

/// Rounds through all transports before an op that keeps breaking gives up. They take about five seconds.
const ROUNDS: u32 = 10;
const SPIN_LIMIT: usize = 64 << 10;

/// How an op's bytes got to or from a GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Path {
    /// They didn't: both ends are host memory.
    Host,
    /// By a copy that the driver made within one proc.
    DeviceCopy,
    /// By a copy between GPUs, with the owner's memory mapped through CUDA IPC.
    Ipc,
    /// By the NIC itself, through a dmabuf or peer memory.
    GpuDirect,
    /// Through pinned host memory.
    Staged,
}

impl Path {
    /// That of a transport which reached the device itself.
    pub(super) fn direct(transport: Transport) -> Self {
        match transport {
            Transport::Loopback => Self::DeviceCopy,
            Transport::Shm => Self::Ipc,
            Transport::Verbs => Self::GpuDirect,
            Transport::Tcp => Self::Staged,
        }
    }

    /// Its name in reports: `host`, `device-copy`, `ipc`, `gpu-direct` or `staged`.
    pub fn name(self) -> &'static str {
        ["host", "device-copy", "ipc", "gpu-direct", "staged"][self as usize]
    }
}

/// How a read or write went.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Completion {
    transport: Transport,
    path: Path,
    version: Option<u64>,
}

impl Completion {
    /// The transport that carried it.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// How it reached device memory.
    pub fn path(&self) -> Path {
        self.path
    }

    /// The version that was read, if the exposure is read-only.
    pub fn version(&self) -> Option<u64> {
        self.version
    }
}

/// One for each op of a group.
pub(crate) type Outcomes = Vec<Result<Completion, Error>>;

/// A batch's ops on one owner.
#[derive(Debug, Clone)]
pub(crate) struct Group {
    pub owner: ProcId,
    pub ops: Ops,
    /// Pairs of an op and the first op that reads the same read-only exposure.
    pub twins: Arc<Vec<(usize, usize)>>,
    pub bytes: usize,
    pub writes: bool,
    pub uses_cuda: bool,
}

impl Group {
    pub fn of(op: Op) -> Self {
        Self {
            owner: op.remote.owner,
            bytes: op.local.len(),
            writes: op.write,
            uses_cuda: op.uses_cuda(),
            ops: Arc::new(vec![op]),
            twins: Arc::default(),
        }
    }

    fn pending(&self) -> Result<Pending, CudaError> {
        Pending::on(
            self.ops
                .iter()
                .take_while(|_| self.uses_cuda)
                .map(|op| &op.local),
        )
    }
}

impl From<Refusal> for ErrorKind {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Revoked => Self::Revoked,
            Refusal::Stale => Self::Stale,
            Refusal::ReadOnly => Self::ReadOnly,
            Refusal::OutOfRange => Self::Range("the handle reaches beyond its exposure".into()),
            Refusal::Unaligned => {
                Self::Invalid("an atomic needs a word whose address is a multiple of 8".into())
            }
        }
    }
}

#[inline]
fn conclude(
    op: &Op,
    transport: Transport,
    outcome: Result<u64, Refusal>,
) -> Result<Completion, Error> {
    match outcome.and_then(|version| {
        if op.demand.is_some_and(|demand| demand != version) {
            Err(Refusal::Stale)
        } else {
            Ok(version)
        }
    }) {
        Ok(version) => Ok(Completion {
            transport,
            path: Path::Host,
            version: (!op.remote.writable).then_some(version),
        }),
        Err(refusal) => Err(Error::with(
            refusal.into(),
            op.remote.owner,
            Some(transport),
        )),
    }
}

/// Ends with the reason why work for `peer` must stop.
pub(super) async fn interruption(
    peer: &Peer,
    limit: Duration,
    cancel: &CancellationToken,
) -> ErrorKind {
    tokio::select! {
        biased;
        () = cancel.cancelled() => ErrorKind::Cancelled,
        gone = peer.gone() => gone,
        () = tokio::time::sleep(limit) => ErrorKind::Timeout(limit),
    }
}

impl Engine {
    /// Carries a small op on this thread, if its owner's preferred transport can do that.
    #[inline]
    pub fn run_now(&self, op: &Op) -> Option<Result<Completion, Error>> {
        if !op.write && op.local.may_have_versions() {
            return None;
        }
        let peer = self
            .peers
            .read()
            .get(&op.remote.owner)
            .cloned()
            .filter(|_| op.local.len() <= INLINE_LIMIT && !op.uses_cuda())?;
        let (index, channel) = peer
            .first_channel()
            .filter(|_| !op.write || peer.fences.is_clear())?;
        let outcome = match channel.run_now(op)? {
            Ok(version) => Ok(version),
            Err(Trouble::Refused(refusal)) => Err(refusal),
            Err(_) => return None,
        };
        let result = conclude(op, self.backends[*index].0, outcome);
        self.count(op, &result);
        Some(result)
    }

    #[inline]
    fn count(&self, op: &Op, result: &Result<Completion, Error>) {
        match result {
            Ok(Completion { transport, .. }) => {
                self.counters[*transport as usize].ops.fetch_add(1, Relaxed);
                self.counters[*transport as usize]
                    .bytes
                    .fetch_add(op.local.len() as u64, Relaxed);
            }
            Err(error) => {
                if let Some(transport) = error.transport() {
                    self.counters[transport as usize]
                        .errors
                        .fetch_add(1, Relaxed);
                }
            }
        }
    }

    /// Starts the groups, side by side.
    pub fn run(
        self: &Arc<Self>,
        groups: Vec<Group>,
        limit: Option<Duration>,
    ) -> Running<Vec<Outcomes>> {
        let bytes = groups.iter().map(|group| group.bytes).sum();
        let start = match groups
            .iter()
            .map(|group| group.ops.len() * 64)
            .fold(bytes, usize::max)
        {
            ..=SPIN_LIMIT => Start::HereAndSpin,
            weight if weight <= INLINE_LIMIT => Start::Here,
            _ => Start::OnEngine,
        };
        let (limit, cancel) = (
            limit.unwrap_or(self.context.settings.default_timeout(bytes)),
            CancellationToken::new(),
        );
        // Streams are marked now, and by this thread, whose own default stream may be meant.
        let prepare = |group: Group| (self.peer(group.owner), group.pending(), group);
        let groups: SmallVec<[_; 1]> = groups.into_iter().map(prepare).collect();
        let writes_to = groups
            .iter()
            .filter(|(.., group)| group.writes)
            .map(|(peer, ..)| peer.fences.clone())
            .collect();
        let (engine, cancelled) = (self.clone(), cancel.clone());
        let all = async move {
            let run =
                |(peer, pending, group)| engine.run_group(peer, group, pending, limit, &cancelled);
            let landing = Landing::begin(groups.iter().map(|(.., group)| group));
            let outcomes = match groups.into_inner() {
                Ok([only]) => vec![run(only).await],
                Err(several) => Box::pin(join_all(several.into_iter().map(run))).await,
            };
            landing.end(&outcomes);
            outcomes
        };
        Running::start(
            &self.context.runtime,
            start,
            cancel,
            writes_to,
            Box::pin(all),
        )
    }

    async fn run_group(
        self: &Arc<Self>,
        peer: Arc<Peer>,
        group: Group,
        pending: Result<Pending, CudaError>,
        limit: Duration,
        cancel: &CancellationToken,
    ) -> Outcomes {
        let (peer, group, stop) = (&peer, &group, CancellationToken::new());
        let mut run = Run {
            engine: self,
            peer,
            group,
            stop: &stop,
            results: vec![None; group.ops.len()],
            transport: None,
        };
        let failure = {
            let mut carrying = pin!(run.carry(pending));
            tokio::select! {
                biased;
                ended = &mut carrying => ended.err(),
                reason = interruption(peer, limit, cancel) => {
                    stop.cancel();
                    // Only its end shows that local memory is quiet.
                    let _ = carrying.await;
                    Some(reason)
                }
            }
        };
        let mut error = None;
        let mut unfinished = || {
            Error::with(
                failure.clone().unwrap_or(ErrorKind::Cancelled),
                peer.id,
                run.transport,
            )
        };
        let finish = |result: Option<_>| {
            result.unwrap_or_else(|| Err(error.get_or_insert_with(&mut unfinished).clone()))
        };
        let mut outcomes: Outcomes = run.results.into_iter().map(finish).collect();
        require_one_version(group, &mut outcomes);
        group
            .ops
            .iter()
            .zip(&outcomes)
            .for_each(|(op, result)| self.count(op, result));
        outcomes
    }

    /// The transport that a read of `op`'s kind takes to its owner.
    pub fn route(
        self: &Arc<Self>,
        op: Op,
    ) -> impl Future<Output = Result<Transport, Error>> + Send + use<> {
        let running = self.run(vec![Group::of(op)], None);
        async {
            match running
                .await
                .into_iter()
                .flatten()
                .next()
                .unwrap_or(Err(ErrorKind::Cancelled.into()))
            {
                Ok(completion) => Ok(completion.transport),
                Err(error) => error
                    .transport()
                    .filter(|_| *error.kind() == ErrorKind::Stale)
                    .ok_or(error),
            }
        }
    }
}

/// Fails the reads of any exposure that they didn't all find at one version.
fn require_one_version(group: &Group, outcomes: &mut Outcomes) {
    let mut seen = rustc_hash::FxHashMap::default();
    let members = || {
        group
            .twins
            .iter()
            .flat_map(|&(op, first)| [(first, first), (op, first)])
    };
    for (op, first) in members() {
        if let Ok(completion) = &outcomes[op] {
            let (version, is_mixed) = seen.entry(first).or_insert((completion.version, false));
            *is_mixed |= *version != completion.version;
        }
    }
    for (op, _) in
        members().filter(|(_, first)| seen.get(first).is_some_and(|(_, is_mixed)| *is_mixed))
    {
        if let Ok(completion) = outcomes[op] {
            outcomes[op] = conclude(&group.ops[op], completion.transport, Err(Refusal::Stale));
        }
    }
}

struct Run<'a> {
    engine: &'a Arc<Engine>,
    peer: &'a Arc<Peer>,
    group: &'a Group,
    stop: &'a CancellationToken,
    results: Vec<Option<Result<Completion, Error>>>,
    /// The one being tried.
    transport: Option<Transport>,
}

impl Run<'_> {
    async fn unless_stopped<T>(&self, future: impl Future<Output = T>) -> Result<T, ErrorKind> {
        self.stop
            .run_until_cancelled(future)
            .await
            .ok_or(ErrorKind::Cancelled)
    }

    /// The error is that of the ops that have no result.
    async fn carry(&mut self, pending: Result<Pending, CudaError>) -> Result<(), ErrorKind> {
        if self.group.uses_cuda {
            let finished = Box::pin(async { pending?.finished().await });
            self.unless_stopped(finished)
                .await?
                .map_err(ErrorKind::Cuda)?;
        }
        let mut reasons = Vec::new();
        for round in 0..ROUNDS {
            reasons.clear();
            for index in 0..self.engine.backends.len() {
                match self.try_transport(index).await? {
                    Some(trouble) => reasons.push((index, trouble)),
                    None => {
                        self.note_fallbacks(&reasons);
                        return Ok(());
                    }
                }
            }
            if !reasons
                .iter()
                .any(|(_, trouble)| matches!(trouble, Trouble::Broken(_)))
            {
                break;
            }
            self.unless_stopped(tokio::time::sleep(
                Duration::from_millis(5) * ((1 << round) - 1),
            ))
            .await?;
        }
        // A dead owner looks like any other that can't be reached.
        self.unless_stopped(Box::pin(self.peer.ping())).await??;
        let reasons = reasons.iter().map(|(index, trouble)| {
            format!("{}: {}", self.engine.backends[*index].0, trouble.reason())
        });
        Err(ErrorKind::NoTransport(
            reasons.collect::<Vec<_>>().join("; "),
        ))
    }

    /// Gives the unfinished ops to one transport. Returns why, if some are still unfinished.
    async fn try_transport(&mut self, index: usize) -> Result<Option<Trouble>, ErrorKind> {
        let (transport, backend) = &self.engine.backends[index];
        let before = self.transport.replace(*transport);
        let connected = match self.peer.routes[index].channel.get() {
            Some(known) => known.clone().map_err(Trouble::Unsupported),
            None => {
                self.unless_stopped(Box::pin(self.peer.channel(index, backend)))
                    .await?
            }
        };
        let channel = match connected {
            Ok(channel) => channel,
            Err(trouble) => {
                self.transport =
                    before.or(Some(*transport).filter(|_| self.engine.backends.len() == 1));
                return Ok(Some(trouble));
            }
        };
        if self.group.writes && !self.peer.fences.is_clear() {
            self.unless_stopped(Box::pin(self.peer.clear_fences()))
                .await??;
        }
        let all = &self.group.ops;
        let ops = match self.results.iter().all(Option::is_none) {
            true => all.clone(),
            false => Arc::new(
                all.iter()
                    .zip(&self.results)
                    .filter(|(_, result)| result.is_none())
                    .map(|(op, _)| op.clone())
                    .collect(),
            ),
        };
        let (outcomes, paths) = match self.group.uses_cuda {
            false => (channel.run(ops, self.stop.clone()).await, Vec::new()),
            true => {
                Box::pin(self.engine.run_on_devices(
                    self.peer,
                    (*transport, channel),
                    ops,
                    self.stop,
                ))
                .await
            }
        };
        let mut paths = paths.into_iter();
        let (mut worst, mut passed_on) = (None, 0);
        for ((op, result), outcome) in all
            .iter()
            .zip(&mut self.results)
            .filter(|(_, result)| result.is_none())
            .zip(outcomes)
        {
            let path = paths.next().unwrap_or(Path::Host);
            match outcome {
                Ok(version) => {
                    *result = Some(
                        conclude(op, *transport, Ok(version))
                            .map(|done| Completion { path, ..done }),
                    )
                }
                Err(Trouble::Failed(kind)) => {
                    *result = Some(Err(Error::with(
                        (*kind).clone(),
                        self.peer.id,
                        Some(*transport),
                    )))
                }
                Err(Trouble::Refused(refusal)) => {
                    *result = Some(conclude(op, *transport, Err(refusal)))
                }
                Err(trouble) => {
                    passed_on += 1;
                    worst = worst
                        .filter(|worst| matches!(worst, Trouble::Broken(_)))
                        .or(Some(trouble));
                }
            }
        }
        if worst.is_some() && self.stop.is_cancelled() {
            return Err(ErrorKind::Cancelled);
        }
        if passed_on > 0 && index + 1 < self.engine.backends.len() {
            self.engine.counters[*transport as usize]
                .fallbacks
                .fetch_add(passed_on, Relaxed);
        }
        Ok(worst)
    }

    fn note_fallbacks(&self, passed_over: &[(usize, Trouble)]) {
        for (index, trouble) in passed_over {
            let route = &self.peer.routes[*index];
            if route.fallback_logged.load(Relaxed) || route.fallback_logged.swap(true, Relaxed) {
                continue;
            }
            let (peer, from, to) = (
                self.peer.id,
                self.engine.backends[*index].0,
                self.transport.map(Transport::name),
            );
            // That another host has no shared memory with this one is no news.
            match route.channel.get() {
                Some(Err(_))
                    if from != Transport::Verbs || self.engine.backends[*index].1.is_err() =>
                {
                    tracing::debug!(%peer, %from, to, reason = trouble.reason(), "a transport doesn't reach this peer");
                }
                _ => {
                    tracing::warn!(%peer, %from, to, reason = trouble.reason(), "falling back to another transport")
                }
            }
        }
    }
}
