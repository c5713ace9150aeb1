//! What the engine asks of a transport, and what a transport may answer.
//!
//! A transport is two types. Its [`Backend`] exists once in each proc, serves that proc's memory to
//! peers, and connects to other owners. Each such connection is a [`Channel`], which executes ops.
//! Only [`Backend::connect`] and [`Channel::run`] must be written. The other methods have defaults
//! that mean "this transport has no such thing".
//!
//! ```text
//! the proc starts       start(context)   -> Backend
//! first op to an owner  Backend::connect -> Channel
//! every op              Channel::run_now if it is small, and otherwise Channel::run
//! a write was given up  the writer leaves a Fence, and the owner's Backend::fence confirms it
//! memory is revoked     Backend::holds, and if any transport does, Backend::release
//! ```
//!
//! The engine keeps the deadlines, tries again, and falls back to other transports. A transport
//! does none of that: it tries once, and tells what happened with a [`TransportError`].
//!
//! # What a transport must guarantee
//!
//! - It checks each op against the exposure itself: its key, its rights and its range. A handle may
//!   be outdated or damaged.
//! - A read succeeds only if all its bytes are of one version, and the exposure was not revoked
//!   before the last of them was read.
//! - A write succeeds only once its bytes are in the owner's memory.
//! - When [`Channel::run`] has ended, nothing touches the ops' local memory.
//! - When [`Backend::release`] has ended, no peer can change the exposure's memory, and no read of
//!   it succeeds.

use std::sync::Arc;

use actix_mesh::{Proc, ProcId, Rejection, SettingError};
use futures_util::future::BoxFuture;
use tokio_util::sync::CancellationToken;

use super::{fences::Fences, path::Path};
use crate::{
    ErrorKind, Handle, Region,
    memory::{Atomic, End, Span},
    settings::Settings,
    table::{Entry, Refusal, Table},
};

/// Up to this many bytes are copied on the caller's thread, since handing them to another thread
/// would take as long.
pub(crate) const INLINE_LIMIT: usize = 1 << 20;

/// One read or write.
///
/// Both ends have the same length, which may be zero. The rights to the local end have been
/// checked, but nothing that the handle claims has.
#[derive(Debug, Clone)]
pub(crate) struct Op {
    /// The range of the owner's memory.
    pub remote: Handle,
    /// A read's destination, or a write's source.
    pub local: Region,
    /// Whether the bytes go from `local` to `remote`.
    pub write: bool,
    /// The only version that a read accepts. The engine checks the outcome against it, so a
    /// transport need look only to spare itself a useless copy.
    pub demand: Option<u64>,
}

/// What spans and metrics call an op that writes, or one that doesn't.
pub(crate) fn direction(write: bool) -> &'static str {
    if write { "write" } else { "read" }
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

/// Ops on the memory of one owner. They may be executed in any order, or side by side.
pub(crate) type Ops = Arc<Vec<Op>>;

/// How an op went. On success, this is the one version that all of its bytes had. That number means
/// nothing for a writable exposure.
pub(crate) type Outcome = Result<u64, TransportError>;

/// Why a transport didn't execute an op. The variant decides what the engine does next.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum TransportError {
    /// The exposure turned the op down. The op fails, since any transport would get that answer.
    Refused(Refusal),
    /// This transport can't do it, for this reason, and has touched nothing. The engine goes on to
    /// the next transport.
    Unsupported(Arc<str>),
    /// It failed for this reason, but may work later. The engine goes on to the next transport,
    /// and comes back if no other does the op.
    Broken(Arc<str>),
    /// It failed in a way that no transport can mend, such as in a GPU's driver. The op fails.
    Failed(Arc<ErrorKind>),
    /// The stop signal came first. The engine knows why it gave that, and fails the op accordingly.
    Stopped,
}

impl TransportError {
    pub fn unsupported(reason: impl ToString) -> Self {
        Self::Unsupported(reason.to_string().into())
    }

    pub fn broken(reason: impl ToString) -> Self {
        Self::Broken(reason.to_string().into())
    }

    pub fn failed(kind: ErrorKind) -> Self {
        Self::Failed(Arc::new(kind))
    }

    /// The error for a stream to the owner that did not open.
    pub fn from_open_stream(error: actix_mesh::Error) -> Self {
        match error {
            // A proc serves only the transports that its settings allow.
            actix_mesh::Error::Rejected {
                reason: Rejection::NoService(_),
                ..
            } => Self::unsupported("the owner doesn't allow it"),
            other => Self::broken(other),
        }
    }

    /// Whether trying the same transport again may help.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Broken(_))
    }

    /// What to tell the user if no other transport does the op either.
    pub fn reason(&self) -> &str {
        match self {
            Self::Unsupported(reason) | Self::Broken(reason) => reason,
            Self::Refused(_) | Self::Failed(_) | Self::Stopped => "it gave up",
        }
    }
}

impl From<Refusal> for TransportError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// What a transport is started with.
#[derive(Clone)]
pub(crate) struct Context {
    /// The proc that it runs in. Through this it serves and opens streams, or starts an actor.
    pub proc: Proc,
    /// This proc's exposures, which the transport serves to peers.
    pub table: Arc<Table>,
    pub settings: Settings,
    /// The engine's threads. The futures of [`Backend`] and [`Channel`] are polled in this
    /// runtime's context, though perhaps on a caller's thread.
    pub runtime: tokio::runtime::Handle,
}

/// What a transport's `start` function gives.
pub(crate) type Started = Result<Arc<dyn Backend>, StartError>;

/// Why a transport did not start.
pub(crate) enum StartError {
    /// This machine lacks it, for this reason. The proc goes on with its other transports.
    Absent(String),
    /// A setting makes no sense, so the proc fails to start.
    Setting(SettingError),
}

/// What the engine may expect of a transport, beyond reads and writes of host memory.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Capabilities {
    /// Its channels may have an owner's memory mapped here, so [`Channel::apply_now`] is worth
    /// connecting for.
    pub maps_memory: bool,
    /// It is the fast way between hosts. If a peer can't be reached by it, the user is warned.
    pub should_reach_every_peer: bool,
}

/// A transport in one proc: it reaches other owners, and serves this proc's memory to peers.
pub(crate) trait Backend: Send + Sync + 'static {
    /// What it can do beyond the least. The answer must not change.
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    /// Opens a channel to `owner`, which may be this very proc.
    ///
    /// The engine keeps a channel, or an answer of [`Unsupported`](TransportError::Unsupported),
    /// for as long as the owner lives. After any other error, it calls again. So a channel whose
    /// connection breaks must make a new one by itself.
    ///
    /// `fences` is where the channel leaves a fence for a write that it has given up.
    ///
    /// # Cancel safety
    ///
    /// The future may be dropped at any point.
    fn connect(
        &self,
        owner: ProcId,
        fences: Arc<Fences>,
    ) -> BoxFuture<'_, Result<Arc<dyn Channel>, TransportError>>;

    /// Ends once nothing more can land from a connection that `writer` has abandoned.
    ///
    /// This is the owner's half of a [`Fence::Connection`](super::fences::Fence::Connection), whose
    /// number it gets. That connection may be long gone. A transport that leaves no fences needs
    /// only the default.
    fn fence(&self, _writer: ProcId, _connection: u64) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    /// The same for all connections from those incarnations of `writer` that are dead to this proc.
    fn fence_dead_incarnations(&self, _writer: ProcId) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    /// Whether peers may still reach a revoked exposure through this transport.
    ///
    /// Access under [`Entry::pin`] doesn't count, since the engine waits for pins itself.
    fn holds(&self, _entry: &Entry) -> bool {
        false
    }

    /// Ends once peers can't reach a revoked exposure through this transport. Only then is its
    /// memory given back.
    ///
    /// It is called on every transport if any of them [`holds`](Self::holds) the exposure. It may
    /// take for ever: the memory is then quarantined, which is better than a late write into it.
    fn release<'a>(&'a self, _entry: &'a Entry) -> BoxFuture<'a, ()> {
        Box::pin(async {})
    }

    /// How many ranges of memory it has registered with a device, for [`Stats`](crate::Stats).
    fn registrations(&self) -> usize {
        0
    }
}

/// An exposure that a device may copy from or, if it was opened for a write, to. The owner may be
/// waiting for this to be dropped.
pub(crate) trait OpenExposure {
    /// All of its memory.
    fn memory(&self) -> End<'_>;

    /// To be asked once the copies are over: the version that it has had since it was opened.
    fn confirm(&self) -> Result<u64, Refusal>;
}

/// A transport's way to one owner. Any number of calls may be under way on it at once.
pub(crate) trait Channel: Send + Sync + 'static {
    /// Executes the ops, and gives an outcome for each, in their order.
    ///
    /// The future is never dropped before its end. In return:
    ///
    /// - Once `stop` is cancelled it must end soon, whatever the owner does.
    /// - When it ends, it must not touch or hold local memory again.
    /// - If a write that did not succeed may yet land, it leaves a
    ///   [`Fence`](super::fences::Fence) first.
    ///
    /// A [`Job`](super::job::Job) does the work of splitting the ops among several workers.
    fn run(self: Arc<Self>, ops: Ops, stop: CancellationToken) -> BoxFuture<'static, Vec<Outcome>>;

    /// How [`run`](Self::run) would reach this op's device memory, if it can.
    ///
    /// After `None`, or if `run` then answers `Unsupported`, the engine stages the op, and gives
    /// `run` ops on host memory instead. So with the default, `run` never sees device memory. The
    /// ops of one run either all have an end on a device, or none has.
    fn device_path(&self, _op: &Op) -> Option<Path> {
        None
    }

    /// Opens an op's exposure to copies by a device of this process, if that needs no waiting. It
    /// checks the key and the rights.
    fn open_to_device(&self, _op: &Op) -> Result<Box<dyn OpenExposure + '_>, TransportError> {
        Err(TransportError::unsupported("it maps no device memory"))
    }

    /// Executes an op on the caller's thread, if that needs no waiting. The op has at most
    /// [`INLINE_LIMIT`] bytes, all in host memory.
    ///
    /// After `None`, or any error but a refusal, the engine starts over with [`run`](Self::run).
    fn run_now(&self, _op: &Op) -> Option<Outcome> {
        None
    }

    /// Shows `read` the handle's bytes where they are, if that is host memory which is mapped here.
    /// A refusal may come afterwards, if they have changed meanwhile.
    fn look_now(
        &self,
        _remote: &Handle,
        _read: &mut dyn FnMut(Span<'_>),
    ) -> Option<Result<(), Refusal>> {
        None
    }

    /// Applies an atomic on the caller's thread, if the word is mapped here, and gives what the
    /// word held.
    ///
    /// `None` must mean that nothing was applied, since the engine then has the owner apply it.
    fn apply_now(&self, _word: &Handle, _op: Atomic) -> Option<Result<u64, Refusal>> {
        None
    }

    /// Does the waiting that [`apply_now`](Self::apply_now) can't, such as mapping the word's
    /// memory. If that fails, `apply_now` just answers `None`.
    ///
    /// # Cancel safety
    ///
    /// The future may be dropped at any point.
    fn prepare_atomic<'a>(&'a self, _word: &'a Handle) -> BoxFuture<'a, ()> {
        Box::pin(async {})
    }
}
