//! Names of procs and actors.

use std::{fmt, net::SocketAddr, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

/// One run of one proc: where it listens, and a random number that tells it from any other run
/// there.
///
/// It prints as `127.0.0.1:4000#00c0ffee00c0ffee` and parses back.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcId {
    address: SocketAddr,
    incarnation: u64,
}

impl ProcId {
    pub(crate) fn new(address: SocketAddr, incarnation: u64) -> Self {
        Self {
            address,
            incarnation,
        }
    }

    /// The address that the proc announces.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The number that names this run. It is random, but for some bits that tell its build.
    pub fn incarnation(&self) -> u64 {
        self.incarnation
    }
}

impl fmt::Display for ProcId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}#{:016x}", self.address, self.incarnation)
    }
}

impl fmt::Debug for ProcId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Text that is not a printed [`ProcId`].
#[derive(Debug, Clone, thiserror::Error)]
#[error("{0:?} is not a proc id; one looks like 127.0.0.1:4000#00c0ffee00c0ffee")]
pub struct ParseProcIdError(String);

impl FromStr for ProcId {
    type Err = ParseProcIdError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let invalid = || ParseProcIdError(text.to_owned());

        let (address, incarnation) = text.trim().split_once('#').ok_or_else(invalid)?;
        let address = address.parse().map_err(|_| invalid())?;
        let incarnation = u64::from_str_radix(incarnation, 16).map_err(|_| invalid())?;
        Ok(Self::new(address, incarnation))
    }
}

/// An actor's proc and the name that it has there.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ActorId {
    proc: ProcId,
    pub(crate) name: Arc<str>,
}

impl ActorId {
    /// The id of whichever actor has `name` on `proc`.
    pub fn new(proc: ProcId, name: &str) -> Self {
        Self {
            proc,
            name: name.into(),
        }
    }

    /// The proc that the actor lives on.
    pub fn proc(&self) -> ProcId {
        self.proc
    }

    /// The name that it was exported under.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl fmt::Display for ActorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} on {}", self.name, self.proc)
    }
}

impl fmt::Debug for ActorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
