//! The ways for bytes to travel, behind one pair of traits. None knows of another, or of deadlines and retries.

mod fences;
mod job;
mod loopback;
mod nic;
mod pool;
mod shm;
pub(crate) mod tcp;
mod verbs;

use std::sync::Arc;

use actix_mesh::{Proc, ProcId, SettingError};
use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

pub use self::verbs::{DevicePort, Gid, GidKind, devices, ibverbs_supported};
pub(crate) use self::{
    fences::{Fence, Fences},
    job::{Job, Piece},
    pool::Pool,
};
use crate::{
    ErrorKind, Handle, Region, Transport,
    memory::{Atomic, cuda::CudaError},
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
    pub fn uses_cuda(&self) -> bool {
        self.remote.on_device || self.local.cuda().is_some()
    }
}

/// Ops on the memory of one owner.
pub(crate) type Ops = Arc<Vec<Op>>;

/// Why a transport didn't carry an op.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Trouble {
    /// The exposure's answer, which is final.
    Refused(Refusal),
    /// This transport can't, for this reason, and trying again won't help. Nothing was touched.
    Unsupported(Arc<str>),
    /// It failed for this reason, but may work if tried again.
    Broken(Arc<str>),
    /// It failed in a way that no transport can mend, such as in the CUDA driver.
    Failed(Arc<ErrorKind>),
    /// The stop signal came first.
    Stopped,
}

impl Trouble {
    pub fn broken(reason: impl ToString) -> Self {
        Self::Broken(reason.to_string().into())
    }

    pub fn failed(kind: ErrorKind) -> Self {
        Self::Failed(Arc::new(kind))
    }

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

impl From<Refusal> for Trouble {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<CudaError> for Trouble {
    fn from(error: CudaError) -> Self {
        Self::failed(ErrorKind::Cuda(error))
    }
}

/// On success, the one version that all of the op's bytes had. It means nothing for a writable exposure.
pub(crate) type Outcome = Result<u64, Trouble>;

/// What a transport is started with.
#[derive(Clone)]
pub(crate) struct Context {
    pub proc: Proc,
    pub table: Arc<Table>,
    pub settings: Settings,
    /// The engine's threads. Every future below is polled in this runtime's context, though perhaps on a caller's thread.
    pub runtime: tokio::runtime::Handle,
}

/// A transport in one proc: it reaches peers, and serves them.
pub(crate) trait Backend: Send + Sync + 'static {
    /// Called once for each peer, or again after `Broken`. The future may be dropped.
    fn connect(
        &self,
        owner: ProcId,
        fences: Arc<Fences>,
    ) -> BoxFuture<'_, Result<Arc<dyn Channel>, Trouble>>;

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

    /// Whether `run` may be given this op, which is on device memory. If not, or if it answers `Unsupported`, the engine
    /// stages the op, and gives it ops on host memory instead.
    fn reaches_device(&self, _op: &Op) -> bool {
        false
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

/// A started transport, or why this machine lacks it.
pub(crate) type Started = Result<Arc<dyn Backend>, String>;

pub(crate) async fn start(
    transport: Transport,
    context: &Context,
) -> Result<Started, SettingError> {
    Ok(match transport {
        Transport::Loopback => Ok(loopback::start(context)),
        Transport::Shm => Ok(shm::start(context)),
        Transport::Verbs => verbs::start(context).await?,
        Transport::Tcp => Ok(tcp::start(context)),
    })
}

/// Judges a failure to open a stream to a peer.
fn stream_trouble(error: actix_mesh::Error) -> Trouble {
    match error {
        actix_mesh::Error::Rejected {
            reason: actix_mesh::Rejection::NoService(_),
            ..
        } => Trouble::unsupported("the owner doesn't allow it"),
        other => Trouble::broken(other),
    }
}
