//! Names of procs and actors.

use std::{fmt, net::SocketAddr, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};

/// One incarnation of one proc: where it listens, a random number that tells it from any other run
/// there, and a count that rises when it [comes back](crate::Proc::reconnect) from being declared
/// dead.
///
/// It prints as `127.0.0.1:4000#00c0ffee00c0ffee`, with that count after a dot unless it is 0, and
/// parses back.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcId {
    address: SocketAddr,
    pub(crate) run: u64,
    pub(crate) generation: u32,
}

impl ProcId {
    pub(crate) fn new(address: SocketAddr, run: u64) -> Self {
        Self {
            address,
            run,
            generation: 0,
        }
    }

    /// The address that the proc announces.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The number that names this incarnation. It is random, but for some bits that tell its build.
    pub fn incarnation(&self) -> u64 {
        self.run.wrapping_add(self.generation.into())
    }

    /// The id that the proc started with. All its incarnations have the same one, so it suits a
    /// table that has one entry for each proc.
    #[must_use]
    pub fn first(self) -> Self {
        Self::new(self.address, self.run)
    }

    /// Whether the two are incarnations of one running proc, with the same actors and memory.
    pub fn is_same_proc(&self, other: Self) -> bool {
        self.run == other.run && self.address == other.address
    }

    /// This incarnation, or the one of `generation` if that is later.
    pub(crate) fn at_least(self, generation: u32) -> Self {
        Self {
            generation: self.generation.max(generation),
            ..self
        }
    }
}

impl fmt::Display for ProcId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}#{:016x}", self.address, self.run)?;
        match self.generation {
            0 => Ok(()),
            generation => write!(f, ".{generation}"),
        }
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
        let (run, generation) = incarnation.split_once('.').unwrap_or((incarnation, "0"));
        Ok(Self {
            address: address.parse().map_err(|_| invalid())?,
            run: u64::from_str_radix(run, 16).map_err(|_| invalid())?,
            generation: generation.parse().map_err(|_| invalid())?,
        })
    }
}

/// An actor's proc and the name that it has there.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ActorId {
    pub(crate) proc: ProcId,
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
