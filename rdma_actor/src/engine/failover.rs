//! Takes one group of ops to its end: offers them to each transport in turn, and tries again.
//!
//! A *round* goes through the transports in order of preference, and gives each the ops that have
//! no result yet. An op gets its result when a transport completes it, when the exposure refuses
//! it, or when it fails in a way that no transport could mend. If ops are left after a round, and
//! some transport's failure may pass, another round follows after a growing pause.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio_util::sync::CancellationToken;

use super::{
    base::Base,
    group::{Completion, Group, Outcomes, conclude},
    peer::Peer,
    stage::StagePool,
    staging::Staging,
    stats::Counters,
};
use crate::{
    Error, ErrorKind, Path, Reason, ReasonKind, Region, Transport,
    memory::PendingWork,
    transport::{Channel, Ops, Outcome, TransportError},
};

/// The rounds before an op that keeps breaking gives up. They take about five seconds.
const ROUNDS: u32 = 10;
/// The pause after the second round. There is none after the first, and later ones grow.
const FIRST_PAUSE: Duration = Duration::from_millis(5);

/// Why the engine's transport at `index` left some ops without a result.
struct PassedOver {
    index: usize,
    error: TransportError,
}

/// What a group is run with.
pub(super) struct Failover<'a> {
    pub base: &'a Base,
    pub stages: &'a StagePool,
    pub counters: &'a Counters,
    pub peer: &'a Arc<Peer>,
    pub group: &'a Group,
    /// Tells transports to give up. It is this group's own, since another's owner may live on.
    pub stop: CancellationToken,
}

/// How far a group has come.
struct Progress {
    results: Vec<Option<Result<Completion, Error>>>,
    /// The transport being tried, which an error then names.
    transport: Option<Transport>,
}

impl Failover<'_> {
    pub async fn run(
        &self,
        pending: Result<PendingWork, ErrorKind>,
        limit: Duration,
        cancel: &CancellationToken,
    ) -> Outcomes {
        let mut progress = Progress {
            results: vec![None; self.group.ops.len()],
            transport: None,
        };

        let ended = {
            let mut rounds = pin!(self.run_rounds(pending, &mut progress));
            tokio::select! {
                biased;
                ended = &mut rounds => ended,
                reason = self.peer.interruption(limit, cancel) => {
                    self.stop.cancel();
                    // Only the end of the rounds shows that local memory is quiet.
                    let _ = rounds.await;
                    Err(reason.into())
                }
            }
        };

        let failure = ended
            .err()
            .map(|error| error.concerning(self.peer.id, progress.transport));
        let finish = |result: Option<_>| match (result, &failure) {
            (Some(result), _) => result,
            (None, Some(failure)) => Err(failure.clone()),
            (None, None) => unreachable!("the rounds succeed only once every op has a result"),
        };
        let mut outcomes: Outcomes = progress.results.into_iter().map(finish).collect();

        self.group.require_one_version(&mut outcomes);
        for (op, result) in self.group.ops.iter().zip(&outcomes) {
            self.counters.count(op, result);
        }
        outcomes
    }

    /// The error is that of the ops that are left without a result.
    ///
    /// What is seldom awaited is boxed, to keep this future small: every op allocates and moves it.
    async fn run_rounds(
        &self,
        pending: Result<PendingWork, ErrorKind>,
        progress: &mut Progress,
    ) -> Result<(), Error> {
        self.peer.check_not_gone()?;

        if self.group.uses_device {
            let finished = Box::pin(pending?.finished());
            self.unless_stopped(finished).await??;
        }

        let mut passed_over = Vec::new();
        for round in 0..ROUNDS {
            passed_over.clear();
            for index in 0..self.base.transports.len() {
                let Some(error) = self.try_transport(index, progress).await? else {
                    self.log_fallbacks(&passed_over, self.base.transports[index].name);
                    return Ok(());
                };
                passed_over.push(PassedOver { index, error });
            }

            if !passed_over.iter().any(|one| one.error.is_transient()) {
                break;
            }
            let pause = FIRST_PAUSE * ((1 << round) - 1);
            self.unless_stopped(tokio::time::sleep(pause)).await?;
        }

        // A dead owner looks like any other that can't be reached, until it is asked.
        self.unless_stopped(Box::pin(self.peer.ping())).await??;

        let reasons = passed_over.iter().map(|one| self.reason(one)).collect();
        Err(Error::no_transport(reasons))
    }

    /// Gives the unfinished ops to one transport. If some are still unfinished, this says why.
    async fn try_transport(
        &self,
        index: usize,
        progress: &mut Progress,
    ) -> Result<Option<TransportError>, ErrorKind> {
        let allowed = &self.base.transports[index];
        let tried_before = progress.transport.replace(allowed.name);

        let connected = match self.peer.routes[index].known() {
            Some(known) => known,
            None => {
                let connecting = Box::pin(self.peer.connect(index, allowed));
                self.unless_stopped(connecting).await?
            }
        };
        let channel = match connected {
            Ok(channel) => channel,
            Err(error) => {
                // An error names a transport that never connected only if it was the only one.
                if self.base.transports.len() > 1 {
                    progress.transport = tried_before;
                }
                return Ok(Some(error));
            }
        };

        if self.group.has_writes && !self.peer.fences.is_clear() {
            let clearing = Box::pin(self.peer.clear_fences());
            self.unless_stopped(clearing).await??;
        }

        let ops = self.unfinished(progress);
        let error = if self.group.uses_device {
            let outcomes = Box::pin(self.run_with_devices(index, channel, ops)).await;
            self.record(index, outcomes.into_iter(), progress)
        } else {
            let outcomes = channel.run(ops, self.stop.clone()).await;
            let with_paths = outcomes.into_iter().map(|outcome| (outcome, Path::Host));
            self.record(index, with_paths, progress)
        };

        if error.is_some() && self.stop.is_cancelled() {
            return Err(ErrorKind::Cancelled);
        }
        Ok(error)
    }

    /// The ops that have no result yet.
    fn unfinished(&self, progress: &Progress) -> Ops {
        if progress.results.iter().all(Option::is_none) {
            return self.group.ops.clone();
        }

        let mut ops = Vec::new();
        for (op, result) in self.group.ops.iter().zip(&progress.results) {
            if result.is_none() {
                ops.push(op.clone());
            }
        }
        Arc::new(ops)
    }

    /// Takes a transport's outcomes for the unfinished ops. If it passed some on, this says why.
    fn record(
        &self,
        index: usize,
        mut outcomes: impl Iterator<Item = (Outcome, Path)>,
        progress: &mut Progress,
    ) -> Option<TransportError> {
        let transport = self.base.transports[index].name;
        let mut why: Option<TransportError> = None;
        let mut passed_on = 0;

        for (op, result) in self.group.ops.iter().zip(&mut progress.results) {
            if result.is_some() {
                continue;
            }

            let (outcome, path) = outcomes.next().expect("each op has an outcome");
            match outcome {
                Ok(version) => *result = Some(conclude(op, transport, path, Ok(version))),
                Err(TransportError::Refused(refusal)) => {
                    *result = Some(conclude(op, transport, path, Err(refusal)));
                }
                Err(TransportError::Failed(kind)) => {
                    let error = Error::about((*kind).clone(), self.peer.id, Some(transport));
                    *result = Some(Err(error));
                }
                Err(error) => {
                    passed_on += 1;
                    // A failure that may pass is kept, since it earns another round.
                    if !why.as_ref().is_some_and(TransportError::is_transient) {
                        why = Some(error);
                    }
                }
            }
        }

        let has_next = index + 1 < self.base.transports.len();
        if passed_on > 0 && has_next && !self.stop.is_cancelled() {
            self.counters.count_fallbacks(transport, passed_on);
        }
        why
    }

    /// As [`Channel::run`], for ops of which some are on device memory. Those that the channel
    /// can't do directly are staged.
    async fn run_with_devices(
        &self,
        index: usize,
        channel: Arc<dyn Channel>,
        ops: Ops,
    ) -> Vec<(Outcome, Path)> {
        let mut outcomes = vec![None; ops.len()];

        let mut on_host = Vec::new();
        let mut direct = Vec::new();
        let mut last_checked: Option<&Region> = None;
        for (place, op) in ops.iter().enumerate() {
            if !op.is_on_device() {
                on_host.push((place, Path::Host));
                continue;
            }

            // A NIC would go on using the pages that it was first given.
            if !last_checked.is_some_and(|last| last.shares_allocation_with(&op.local)) {
                if let Err(error) = op.local.detach_if_remapped() {
                    let failed = TransportError::failed(error.kind().clone());
                    outcomes[place] = Some((Err(failed), Path::Staged));
                    continue;
                }
                last_checked = Some(&op.local);
            }
            direct.extend(channel.device_path(op).map(|path| (place, path)));
        }

        let run = async |places: Vec<(usize, Path)>| {
            if places.is_empty() {
                return Vec::new();
            }
            let chosen = places.iter().map(|(place, _)| ops[*place].clone());
            let running = channel
                .clone()
                .run(Arc::new(chosen.collect()), self.stop.clone());
            places.into_iter().zip(running.await).collect()
        };
        let (on_host, direct) = tokio::join!(run(on_host), run(direct));

        for ((place, path), outcome) in on_host.into_iter().chain(direct) {
            match outcome {
                Err(TransportError::Unsupported(reason)) if path != Path::Host => {
                    self.log_staging(index, &reason);
                }
                outcome => outcomes[place] = Some((outcome, path)),
            }
        }

        let places: Vec<_> = (0..ops.len())
            .filter(|&place| outcomes[place].is_none())
            .collect();
        if !places.is_empty() {
            let staged = places.iter().map(|&place| ops[place].clone()).collect();
            let staging = Staging {
                stages: self.stages.clone(),
                peer: self.peer.clone(),
                channel,
            };
            let settings = &self.base.context.settings;
            let running = staging.run(Arc::new(staged), self.stop.clone(), settings);
            for (place, outcome) in places.into_iter().zip(running.await) {
                outcomes[place] = Some((outcome, Path::Staged));
            }
        }

        outcomes.into_iter().flatten().collect()
    }

    async fn unless_stopped<T>(&self, future: impl Future<Output = T>) -> Result<T, ErrorKind> {
        let output = self.stop.run_until_cancelled(future).await;
        output.ok_or(ErrorKind::Cancelled)
    }

    fn reason(&self, passed_over: &PassedOver) -> Reason {
        let allowed = &self.base.transports[passed_over.index];
        let kind = if allowed.backend.is_err() {
            ReasonKind::Absent
        } else if passed_over.error.is_transient() {
            ReasonKind::Broken
        } else {
            ReasonKind::Unsupported
        };
        Reason::new(allowed.name, kind, passed_over.error.reason())
    }

    /// Logs, once for each owner and transport, why ops went by a less preferred one.
    fn log_fallbacks(&self, passed_over: &[PassedOver], to: Transport) {
        for PassedOver { index, error } in passed_over {
            let route = &self.peer.routes[*index];
            if !route.fallback_warning.is_first() {
                continue;
            }

            let allowed = &self.base.transports[*index];
            let peer = self.peer.id;
            let from = allowed.name;
            let to = to.name();
            let reason = error.reason();

            // That another host shares no memory with this one, say, is no news.
            if route.is_ruled_out() && !allowed.capabilities().should_reach_every_peer {
                tracing::debug!(%peer, %from, to, reason, "a transport doesn't reach this peer");
            } else {
                tracing::warn!(%peer, %from, to, reason, "falling back to another transport");
            }
        }
    }

    fn log_staging(&self, index: usize, reason: &str) {
        if self.peer.routes[index].staging_warning.is_first() {
            let peer = self.peer.id;
            let transport = self.base.transports[index].name;
            tracing::warn!(%peer, %transport, reason, "staging device memory through the host");
        }
    }
}
