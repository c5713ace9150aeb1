//! What the engine asks of a transport, and what a transport may answer.

use std::sync::Arc;

use actix_mesh::{Proc, ProcId, Rejection, SettingError};
use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use super::{fences::Fences, path::Path};
use crate::{
    ErrorKind, Handle, Region,
    memory::Atomic,
    settings::Settings,
    table::{Entry, Refusal, Table},
};

/// Up to this many bytes are copied on the caller's thread: handing them to another would take as long.
pub(crate) const INLINE_LIMIT: usize = 1 << 20;

/// One read or write. The handle and the local region have the same length, and local rights have been checked.
#[derive(Debug, Clone)]
pub(crate) struct Op {
    pub remote: Handle,
    pub local: Region,
    pub write: bool,
    /// The only version that a read accepts.
    pub demand: Option<u64>,
}

impl Op {
    /// Whether either end is device memory.
    #[inline]
    pub fn is_on_device(&self) -> bool {
        self.remote.on_device || self.local.is_on_device()
    }

    /// Whether it is on a device, or has a stream to wait for.
    #[inline]
    pub fn uses_device(&self) -> bool {
        self.remote.on_device || self.local.has_stream()
    }
}

/// Ops on the memory of one owner.
pub(crate) type Ops = Arc<Vec<Op>>;

/// Why a transport didn't carry an op.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum TransportError {
    /// The exposure's answer, which is final.
    Refused(Refusal),
    /// This transport can't, for this reason, and trying again won't help. Nothing was touched.
    Unsupported(Arc<str>),
    /// It failed for this reason, but may work if tried again.
    Broken(Arc<str>),
    /// It failed in a way that no transport can mend, such as in a GPU's driver.
    Failed(Arc<ErrorKind>),
    /// The stop signal came first.
    Stopped,
}

impl TransportError {
    pub fn broken(reason: impl ToString) -> Self {
        Self::Broken(reason.to_string().into())
    }

    pub fn failed(kind: ErrorKind) -> Self {
        Self::Failed(Arc::new(kind))
    }

    /// The error for a stream to the owner that did not open.
    pub fn of_stream(error: actix_mesh::Error) -> Self {
        match error {
            actix_mesh::Error::Rejected {
                reason: Rejection::NoService(_),
                ..
            } => Self::unsupported("the owner doesn't allow it"),
            other => Self::broken(other),
        }
    }

    /// Whether trying the same transport again may help.
    pub fn may_pass(&self) -> bool {
        matches!(self, Self::Broken(_))
    }

    /// What to tell the user if no other transport does the op either.
    pub fn reason(&self) -> &str {
        match self {
            Self::Unsupported(reason) | Self::Broken(reason) => reason,
            Self::Refused(_) | Self::Failed(_) | Self::Stopped => "it gave up",
        }
    }

    pub fn unsupported(reason: impl ToString) -> Self {
        Self::Unsupported(reason.to_string().into())
    }
}

impl From<Refusal> for TransportError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// On success, the one version that all of the op's bytes had. It means nothing for a writable exposure.
pub(crate) type Outcome = Result<u64, TransportError>;

/// What a transport is started with.
#[derive(Clone)]
pub(crate) struct Context {
    pub proc: Proc,
    pub table: Arc<Table>,
    pub settings: Settings,
    /// The engine's threads. Every future below is polled in this runtime's context, though perhaps on a caller's thread.
    pub runtime: tokio::runtime::Handle,
}

/// Why a transport did not start.
pub(crate) enum StartError {
    /// This machine lacks it, for this reason. The proc goes on with its other transports.
    Absent(String),
    /// A setting makes no sense, so the proc fails to start.
    Setting(SettingError),
}

/// What a transport's `start` function gives.
pub(crate) type Started = Result<Arc<dyn Backend>, StartError>;

/// What the engine may expect of a transport, beyond reads and writes of host memory.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Capabilities {
    /// Its channels may have an owner's memory mapped here, so [`Channel::apply_now`] is worth
    /// connecting for.
    pub maps_memory: bool,
    /// It is the fast way between hosts. If a peer can't be reached by it, the user is warned.
    pub should_reach_every_peer: bool,
}

/// A transport in one proc: it reaches peers, and serves them.
pub(crate) trait Backend: Send + Sync + 'static {
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    /// Called once for each peer, or again after `Broken`. The future may be dropped.
    fn connect(
        &self,
        owner: ProcId,
        fences: Arc<Fences>,
    ) -> BoxFuture<'_, Result<Arc<dyn Channel>, TransportError>>;

    /// Ends once nothing more can land from the connection that `writer` has abandoned.
    fn fence(&self, _writer: ProcId, _connection: u64) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    /// Whether peers may still reach a revoked exposure through this transport, other than under a pin.
    fn holds(&self, _entry: &Entry) -> bool {
        false
    }

    /// Ends once they can't. It is called if any transport holds the exposure, and may take for ever.
    fn release<'a>(&'a self, _entry: &'a Entry) -> BoxFuture<'a, ()> {
        Box::pin(async {})
    }

    /// Live registrations with a device.
    fn registrations(&self) -> usize {
        0
    }
}

/// A transport's way to one owner.
pub(crate) trait Channel: Send + Sync + 'static {
    /// Carries the ops, and gives an outcome for each. The future is never dropped. Once `stop` is cancelled it must end
    /// soon, whatever the owner does; and when it ends, it must not touch or hold local memory again. If a write
    /// that did not succeed may yet land, it leaves a [`Fence`] first.
    fn run(self: Arc<Self>, ops: Ops, stop: CancellationToken) -> BoxFuture<'static, Vec<Outcome>>;

    /// How `run` would reach this op's device memory, if it can. After `None`, or if `run` answers
    /// `Unsupported`, the engine stages the op, and gives `run` ops on host memory instead.
    fn device_path(&self, _op: &Op) -> Option<Path> {
        None
    }

    /// Carries an op of at most [`INLINE_LIMIT`] bytes of host memory on this thread, if that needs no waiting.
    fn run_now(&self, _op: &Op) -> Option<Outcome> {
        None
    }

    /// Applies an atomic on this thread, if the word is mapped here.
    fn apply_now(&self, _word: &Handle, _op: Atomic) -> Option<Result<u64, Refusal>> {
        None
    }

    /// Does what waiting `apply_now` would need.
    fn prepare<'a>(&'a self, _word: &'a Handle) -> BoxFuture<'a, ()> {
        Box::pin(async {})
    }
}
