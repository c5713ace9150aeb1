//! What the engine knows of one owner.

use std::sync::{Arc, OnceLock, atomic::AtomicBool};

use actix_mesh::{ActorId, Cause, Fault, Proc, ProcId, RemoteAddr, SendError};
use tokio::sync::{OnceCell, SetOnce};

use super::{SERVICE, Service, service::Confirm, staging::Lanes};
use crate::{
    ErrorKind,
    transport::{Channel, Fences, Started, Trouble},
};

/// One transport's way to the owner.
#[derive(Default)]
pub(super) struct Route {
    /// Unset until the first try has given a lasting answer: a channel, or why there can be none.
    pub channel: OnceCell<Result<Arc<dyn Channel>, Arc<str>>>,
    pub fallback_logged: AtomicBool,
}

pub(super) struct Peer {
    pub id: ProcId,
    this_proc: ProcId,
    pub service: RemoteAddr<Service>,
    /// One for each of the engine's transports.
    pub routes: Vec<Route>,
    pub fences: Arc<Fences>,
    pub lanes: Lanes,
    gone: SetOnce<ErrorKind>,
    /// The preferred route that exists, once all before it are known not to.
    first: OnceLock<(usize, Arc<dyn Channel>)>,
}

fn gone(cause: Cause) -> ErrorKind {
    match cause {
        Cause::LocalStop | Cause::Forked => ErrorKind::NotRunning(cause),
        cause => ErrorKind::OwnerGone(cause),
    }
}

/// Judges a failed message to the owner's engine.
pub(super) fn unanswered(error: &SendError) -> ErrorKind {
    match error.fault() {
        Fault::Ended(cause) => gone(cause.clone()),
        _ => ErrorKind::NoTransport(format!("the owner's manager doesn't answer: {error}")),
    }
}

impl Peer {
    pub fn new(proc: &Proc, id: ProcId, transports: usize) -> Self {
        Self {
            id,
            this_proc: proc.id(),
            service: proc.addr(ActorId::new(id, SERVICE)),
            routes: std::iter::repeat_with(Route::default)
                .take(transports)
                .collect(),
            fences: Arc::default(),
            lanes: Lanes::default(),
            gone: SetOnce::new(),
            first: OnceLock::new(),
        }
    }

    pub fn declare_gone(&self, cause: Cause) {
        let _ = self.gone.set(gone(cause));
    }

    pub async fn gone(&self) -> ErrorKind {
        self.gone.wait().await.clone()
    }

    pub async fn channel(
        &self,
        index: usize,
        backend: &Started,
    ) -> Result<Arc<dyn Channel>, Trouble> {
        let connect = || async {
            match backend {
                Err(absence) => Ok(Err(absence.as_str().into())),
                Ok(backend) => match backend.connect(self.id, self.fences.clone()).await {
                    Err(Trouble::Unsupported(reason)) => Ok(Err(reason)),
                    connected => connected.map(Ok),
                },
            }
        };
        self.routes[index]
            .channel
            .get_or_try_init(connect)
            .await?
            .clone()
            .map_err(Trouble::Unsupported)
    }

    #[inline]
    pub fn first_channel(&self) -> Option<&(usize, Arc<dyn Channel>)> {
        self.first.get().or_else(|| {
            let index = self
                .routes
                .iter()
                .position(|route| !matches!(route.channel.get(), Some(Err(_))))?;
            let channel = self.routes[index].channel.get()?.as_ref().ok()?;
            Some(self.first.get_or_init(|| (index, channel.clone())))
        })
    }

    /// Fails if the owner's engine doesn't answer.
    pub async fn ping(&self) -> Result<(), ErrorKind> {
        self.service
            .send(Confirm {
                writer: self.this_proc,
                fences: Vec::new(),
            })
            .await
            .map_err(|error| unanswered(&error))
    }

    /// Waits until no earlier, failed write of this proc can land.
    pub async fn clear_fences(&self) -> Result<(), ErrorKind> {
        if self.fences.is_clear() {
            return Ok(());
        }
        let fences = self.fences.unconfirmed().await;
        if !fences.is_empty() {
            let confirm = Confirm {
                writer: self.this_proc,
                fences: fences.clone(),
            };
            self.service
                .send(confirm)
                .await
                .map_err(|error| unanswered(&error))?;
            self.fences.confirm(&fences);
        }
        Ok(())
    }
}
