//! What the engine knows of one owner: its routes there, its fences, and whether the owner lives.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use actix_mesh::{ActorId, Cause, Fault, Proc, ProcId, RemoteAddr, SendError, plugin::ProcExt};
use tokio::sync::{OnceCell, SetOnce};
use tokio_util::sync::CancellationToken;

use super::{
    base::{Allowed, Base},
    service::{Confirm, SERVICE, Service},
    stage::STAGING_SLOTS,
};
use crate::{
    ErrorKind, Transport,
    transport::{Channel, Fence, Fences, Pool, TransportError},
};

/// Lets a warning be logged once.
#[derive(Default)]
pub(super) struct LogOnce(AtomicBool);

impl LogOnce {
    /// True for the first caller alone.
    pub fn is_first(&self) -> bool {
        !self.0.load(Relaxed) && !self.0.swap(true, Relaxed)
    }
}

/// One transport's way to the owner.
#[derive(Default)]
pub(super) struct Route {
    /// Unset until a try has given a lasting answer: a channel, or why there can be none.
    channel: OnceCell<Result<Arc<dyn Channel>, Arc<str>>>,
    pub fallback_warning: LogOnce,
    pub staging_warning: LogOnce,
}

impl Route {
    /// The lasting answer, if there is one yet.
    pub fn known(&self) -> Option<Result<Arc<dyn Channel>, TransportError>> {
        let known = self.channel.get()?.clone();
        Some(known.map_err(TransportError::Unsupported))
    }

    /// Whether this transport is known never to reach the owner.
    pub fn is_ruled_out(&self) -> bool {
        matches!(self.channel.get(), Some(Err(_)))
    }
}

/// The most preferred transport that reaches the owner.
pub(super) struct Preferred {
    pub transport: Transport,
    pub channel: Arc<dyn Channel>,
}

pub(super) struct Peer {
    pub id: ProcId,
    proc: Proc,
    pub service: RemoteAddr<Service>,
    /// One for each of the engine's transports, in their order.
    pub routes: Vec<Route>,
    pub fences: Arc<Fences>,
    /// The numbers of the staging slots. They bound the stages that ops on this owner hold, here
    /// and there, so a stalled owner holds up no other's.
    pub staging_slots: Pool<usize>,
    /// How many of those numbers have been given out so far.
    pub staging_slots_made: AtomicUsize,
    gone: SetOnce<ErrorKind>,
    /// The proc's count of verdicts when none of them was on this owner.
    verdicts_survived: AtomicU64,
    preferred: OnceLock<Preferred>,
}

impl Peer {
    pub fn new(base: &Base, id: ProcId) -> Self {
        let proc = &base.context.proc;

        // If the two have come back from a verdict, the fences from before it were lost.
        let fences = Arc::<Fences>::default();
        if id != id.first() && !id.is_same_proc(proc.id()) {
            fences.add(Fence::DeadIncarnations);
        }

        Self {
            id,
            proc: proc.clone(),
            service: proc.addr(ActorId::new(id, SERVICE)),
            routes: base.transports.iter().map(|_| Route::default()).collect(),
            fences,
            staging_slots: Pool::new(STAGING_SLOTS),
            staging_slots_made: AtomicUsize::new(0),
            gone: SetOnce::new(),
            verdicts_survived: AtomicU64::new(0),
            preferred: OnceLock::new(),
        }
    }

    pub fn this_proc(&self) -> ProcId {
        self.proc.id()
    }

    /// Ends all work for this owner.
    pub fn declare_gone(&self, cause: Cause) {
        let _ = self.gone.set(gone(cause));
    }

    /// Fails if the proc has declared this owner dead. [`Self::declare_gone`] follows on another
    /// thread, by when a caller that has heard of the verdict may have started an op.
    #[inline]
    pub fn check_no_verdict(&self) -> Result<(), ErrorKind> {
        let verdicts = self.proc.verdict_count();
        if verdicts == self.verdicts_survived.load(Relaxed) {
            return Ok(());
        }

        if let Some(cause) = self.proc.cause_of_death(self.id) {
            return Err(gone(cause));
        }
        self.verdicts_survived.store(verdicts, Relaxed);
        Ok(())
    }

    /// Fails once the owner is gone, which a transport can't tell: it may live on under a new id.
    pub fn check_not_gone(&self) -> Result<(), ErrorKind> {
        self.gone.get().cloned().map_or(Ok(()), Err)
    }

    /// Ends with the reason why work for this owner must stop.
    pub async fn interruption(&self, limit: Duration, cancel: &CancellationToken) -> ErrorKind {
        tokio::select! {
            biased;
            () = cancel.cancelled() => ErrorKind::Cancelled,
            gone = self.gone.wait() => gone.clone(),
            () = tokio::time::sleep(limit) => ErrorKind::Timeout(limit),
        }
    }

    /// The channel of the engine's transport at `index`, which is connected on first use.
    pub async fn connect(
        &self,
        index: usize,
        transport: &Allowed,
    ) -> Result<Arc<dyn Channel>, TransportError> {
        // The inner result lasts. An outer error leaves the next op to try again.
        let first_try = || async {
            let backend = match &transport.backend {
                Ok(backend) => backend,
                Err(absence) => return Ok(Err(absence.clone())),
            };
            match backend.connect(self.id, self.fences.clone()).await {
                Ok(channel) => Ok(Ok(channel)),
                Err(TransportError::Unsupported(reason)) => Ok(Err(reason)),
                Err(passing) => Err(passing),
            }
        };

        let route = &self.routes[index];
        let lasting = route.channel.get_or_try_init(first_try).await?;
        lasting.clone().map_err(TransportError::Unsupported)
    }

    /// Known once a transport has connected and all before it have been ruled out.
    #[inline]
    pub fn preferred(&self, base: &Base) -> Option<&Preferred> {
        if let Some(preferred) = self.preferred.get() {
            return Some(preferred);
        }

        let index = self.routes.iter().position(|route| !route.is_ruled_out())?;
        let preferred = Preferred {
            transport: base.transports[index].name,
            channel: self.routes[index].known()?.ok()?,
        };
        Some(self.preferred.get_or_init(|| preferred))
    }

    /// Fails if the owner's engine doesn't answer.
    pub async fn ping(&self) -> Result<(), ErrorKind> {
        self.confirm(Vec::new()).await
    }

    /// Waits until no earlier, failed write of this proc can land.
    pub async fn clear_fences(&self) -> Result<(), ErrorKind> {
        if self.fences.is_clear() {
            return Ok(());
        }

        let fences = self.fences.unconfirmed().await;
        if !fences.is_empty() {
            self.confirm(fences.clone()).await?;
            self.fences.confirm(&fences);
        }
        Ok(())
    }

    /// Notes that a request which writes was abandoned, and may yet be handled.
    pub fn fence_request(&self) {
        self.fences.add(Fence::Request(fastrand::u64(..)));
    }

    async fn confirm(&self, fences: Vec<Fence>) -> Result<(), ErrorKind> {
        let writer = self.this_proc();
        let answer = self.service.send(Confirm { writer, fences }).await;
        answer.map_err(|error| unanswered(&error))
    }
}

fn gone(cause: Cause) -> ErrorKind {
    match cause {
        Cause::LocalStop | Cause::Forked => ErrorKind::NotRunning(cause),
        cause => ErrorKind::OwnerGone(cause),
    }
}

/// The error for a failed message to the owner's engine.
pub(super) fn unanswered(error: &SendError) -> ErrorKind {
    match error.fault() {
        Fault::Ended(cause) => gone(cause.clone()),
        _ => ErrorKind::NoTransport(format!("the owner's manager doesn't answer: {error}")),
    }
}
