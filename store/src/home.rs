//! Finds the proc that has a store or a feed, again and again.
//!
//! A *home* is given by a proc's id or by an address. One that is given by id is that proc, in
//! whichever incarnation, and ends with it. One that is given by address is whichever proc answers
//! there, so it may be absent for a while, and its callers wait.

use std::{fmt, time::Duration};

use actix_mesh::{Proc, ProcId, plugin::ProcExt};
use actix_mesh_runtime::{Deadline, SharedThread};
use futures_util::FutureExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    deadline::DeadlineExt,
    error::{Error, Result},
};

/// How long one handshake may take. TCP's own retries soon grow further apart than this.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// The pause between two tries to reach a party that is away.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Home {
    /// By its first id.
    Proc(ProcId),
    /// As `host:port`. The name is resolved anew for each try.
    Address(String),
}

impl Home {
    pub fn of(proc: ProcId) -> Self {
        Self::Proc(proc.first())
    }

    pub fn is_address(&self) -> bool {
        matches!(self, Self::Address(_))
    }
}

impl fmt::Display for Home {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Proc(proc) => proc.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}

/// Why one try has not found a home.
pub(crate) enum Miss {
    /// A later try may.
    Away(String),
    /// None will until somebody changes a setting.
    Refused(Error),
}

/// Remembers where a home was last found. Any executor can await its methods.
pub(crate) struct Locator {
    pub proc: Proc,
    pub home: Home,
    /// Whether a home that was given by id passes to the next proc at the same address.
    follows_restarts: bool,
    last_found: Mutex<Option<ProcId>>,
    timers: SharedThread,
}

impl Locator {
    pub fn new(proc: &Proc, home: Home, follows_restarts: bool) -> Result<Self> {
        let last_found = match &home {
            Home::Proc(id) => Some(*id),
            Home::Address(_) => None,
        };

        Ok(Self {
            proc: proc.downgrade(),
            home,
            follows_restarts,
            last_found: Mutex::new(last_found),
            timers: proc.shared_thread()?,
        })
    }

    /// Fails if this proc has stopped, after which a wait for a store would be in vain.
    pub fn check_running(&self) -> Result<()> {
        if self.home.is_address()
            && let Some(cause) = self.proc.ended(self.proc.id()).now_or_never()
        {
            return Err(Error::NotRunning(cause));
        }
        Ok(())
    }

    /// Where it was last found, unless that proc is known to be dead.
    pub fn known(&self) -> Option<ProcId> {
        let last_found = *self.last_found.lock();
        last_found.filter(|id| self.proc.cause_of_death(*id).is_none())
    }

    /// Notes that `id` has not answered. Another proc may have the address by now, long before the
    /// liveness limit tells of this one's death.
    pub fn doubt(&self, id: ProcId) {
        if self.home.is_address() {
            self.last_found.lock().take_if(|found| *found == id);
        }
    }

    /// Makes at most one try.
    pub async fn try_find(&self) -> Result<ProcId, Miss> {
        if let Some(id) = self.known() {
            return Ok(id);
        }

        let limit = Deadline::after(CONNECT_TIMEOUT);
        let connected = self.within(limit, Box::pin(self.connect())).await;

        match connected.map_err(Miss::Refused)? {
            Some(Ok(id)) => {
                *self.last_found.lock() = Some(id);
                Ok(id)
            }
            Some(Err(error)) => Err(self.judge(error)),
            None => Err(Miss::Away("it doesn't answer".to_owned())),
        }
    }

    async fn connect(&self) -> Result<ProcId, actix_mesh::Error> {
        match &self.home {
            Home::Address(address) => self.proc.connect(address).await,
            Home::Proc(id) if self.follows_restarts => self.proc.connect(id.address()).await,
            Home::Proc(id) => self.proc.reconnect(*id).await,
        }
    }

    fn judge(&self, error: actix_mesh::Error) -> Miss {
        use actix_mesh::Error::{Io, NotRunning, Rejected};

        match error {
            NotRunning(cause) => Miss::Refused(Error::NotRunning(cause)),
            Io { error, .. } => Miss::Away(error.to_string()),
            Rejected { reason, .. } if reason.is_transient() => Miss::Away(reason.to_string()),
            Rejected { reason, .. } => Miss::Refused(self.unreachable(reason)),
            other => Miss::Refused(self.unreachable(other)),
        }
    }

    pub fn unreachable(&self, reason: impl ToString) -> Error {
        Error::Unreachable {
            address: self.home.to_string(),
            reason: reason.to_string(),
        }
    }

    /// Waits for a home that has an address. For one that has an id, the result may be dead, and a
    /// message to it then fails with the cause.
    pub async fn find(&self, deadline: Deadline) -> Result<ProcId> {
        let mut reason = "it doesn't answer".to_owned();

        loop {
            let tried = self.within(deadline, self.try_find()).await?;
            match (tried, &self.home) {
                (Some(Ok(id)), _) => return Ok(id),
                (_, Home::Proc(id)) => return Ok(*id),
                (Some(Err(Miss::Refused(error))), _) => return Err(error),
                (Some(Err(Miss::Away(latest))), _) => reason = latest,
                (None, _) => {}
            }

            self.pause(deadline, &reason).await?;
        }
    }

    /// Waits before the next try, or fails with the `reason` of the last if no time is left.
    pub async fn pause(&self, deadline: Deadline, reason: &str) -> Result<()> {
        let pause = Deadline::after(RETRY_PAUSE.min(deadline.left()));
        self.within(pause, std::future::pending::<()>()).await?;

        if deadline.has_passed() {
            return Err(deadline.missed(format!(
                "the store at {} ({reason}); check the address, and that it has been started",
                self.home
            )));
        }
        Ok(())
    }

    async fn within<F: Future>(&self, deadline: Deadline, future: F) -> Result<Option<F::Output>> {
        let timers = self.timers.handle().map_err(Error::forked)?;
        Ok(deadline.run_with(timers, future).await)
    }
}
