//! What can go wrong with memory and transfers.

use std::{fmt, sync::Arc, time::Duration};

use actix_mesh::{Cause, ProcId};
use actix_mesh_runtime::Forked;
use serde::{Deserialize, Serialize};

use crate::{Transport, memory::cuda::CudaError};

/// The kinds of [`Error`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The proc has no manager.
    #[error("this proc has no RdmaManagerActor: {0}")]
    NotAttached(String),
    /// The exposure has ended.
    #[error("the handle was revoked; ask its owner for a new one")]
    Revoked,
    /// The memory was being updated, changed during the read, or is not at the version demanded.
    #[error("the memory is being updated, or is at another version; read again")]
    Stale,
    /// The exposure, or the local memory, may not be written.
    #[error(
        "the memory is read-only; writes need a writable exposure, and reads a writable \
         destination"
    )]
    ReadOnly,
    /// A range or a length doesn't fit.
    #[error("{0}")]
    Range(String),
    /// The call makes no sense for this memory or batch.
    #[error("{0}")]
    Invalid(String),
    /// Only the proc that made an exposure can release it.
    #[error("only the proc that exposed the memory can release it")]
    NotOwner,
    /// The owner's proc is gone.
    #[error("the owner is gone: {0}")]
    OwnerGone(Cause),
    /// The local proc has stopped, or this process is a fork of its process.
    #[error("{0}")]
    NotRunning(Cause),
    /// The deadline passed.
    #[error(
        "the deadline of {0:?} passed; the owner is stalled or the link is slow, so check it or \
         allow more time"
    )]
    Timeout(Duration),
    /// The op was cancelled.
    #[error("it was cancelled")]
    Cancelled,
    /// No allowed transport could carry the op. The text has each one's reason, as
    /// [`Error::reasons`] has.
    #[error("no transport can carry it ({0}); fix one, or allow more in ACTIX_RDMA_TRANSPORTS")]
    NoTransport(String),
    /// A revocation reached its deadline before it was certain that no peer uses the memory.
    #[error(
        "a stalled peer may still be using the memory, so it is held until it ends or resumes; \
         use other memory"
    )]
    Quarantined,
    /// Memory, descriptors or exposures ran out.
    #[error("{0}")]
    Exhausted(String),
    /// There is no such GPU, or its driver failed, here or in the owner.
    #[error("{0}")]
    Cuda(CudaError),
}

/// Why one transport was of no use. See [`Error::reasons`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Reason {
    /// The transport.
    pub transport: Transport,
    /// What sort of reason it is.
    pub kind: ReasonKind,
    /// The cause in the transport's own words, with the cure if it knows one.
    pub text: String,
}

/// The kinds of [`Reason`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ReasonKind {
    /// This machine lacks the transport.
    Absent,
    /// It can't reach this owner or this memory, and trying again won't help.
    Unsupported,
    /// It kept failing, but may work later.
    Broken,
}

impl Reason {
    pub(crate) fn new(transport: Transport, kind: ReasonKind, text: &str) -> Self {
        Self {
            transport,
            kind,
            text: text.to_owned(),
        }
    }

    /// All of them in one line.
    fn join(reasons: &[Self]) -> String {
        let texts: Vec<_> = reasons.iter().map(Self::to_string).collect();
        texts.join("; ")
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.transport, self.text)
    }
}

/// What an [`Error`] holds. It is shared, since one error may fail every op of a batch.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    peer: Option<ProcId>,
    transport: Option<Transport>,
    #[serde(default)]
    reasons: Vec<Reason>,
}

/// An error, with the peer and the transport that it concerns.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error(Arc<Details>);

impl Error {
    fn new(kind: ErrorKind, reasons: Vec<Reason>) -> Self {
        Self(Arc::new(Details {
            kind,
            peer: None,
            transport: None,
            reasons,
        }))
    }

    /// An error about the memory of `peer`.
    pub(crate) fn about(kind: ErrorKind, peer: ProcId, transport: Option<Transport>) -> Self {
        Self::from(kind).concerning(peer, transport)
    }

    /// No allowed transport could carry an op.
    pub(crate) fn no_transport(reasons: Vec<Reason>) -> Self {
        Self::new(ErrorKind::NoTransport(Reason::join(&reasons)), reasons)
    }

    /// This machine has none of the allowed transports.
    pub(crate) fn none_present(reasons: Vec<Reason>) -> Self {
        let text = format!(
            "no allowed transport is present ({}); see ACTIX_RDMA_TRANSPORTS",
            Reason::join(&reasons)
        );
        Self::new(ErrorKind::NotAttached(text), reasons)
    }

    /// Names the owner and the transport.
    pub(crate) fn concerning(mut self, peer: ProcId, transport: Option<Transport>) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.peer = Some(peer);
        details.transport = transport;
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> &ErrorKind {
        &self.0.kind
    }

    /// The owner of the remote memory, if there was any.
    pub fn peer(&self) -> Option<ProcId> {
        self.0.peer
    }

    /// The transport that was carrying the op, if one was.
    pub fn transport(&self) -> Option<Transport> {
        self.0.transport
    }

    /// Why each allowed transport was of no use, in order of preference. It is empty unless that is
    /// what a [`NoTransport`](ErrorKind::NoTransport) or [`NotAttached`](ErrorKind::NotAttached)
    /// is about.
    ///
    /// Here the only allowed transport can't reach another proc:
    ///
    /// ```
    /// # use actix_mesh::Proc;
    /// # use actix_rdma::*;
    /// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
    /// let plugin = Rdma::default().transports([Transport::Loopback]);
    /// let builder = Proc::builder().secret("shared").plugin(plugin);
    /// let owner = builder.clone().start().await?;
    /// let reader = builder.start().await?;
    ///
    /// let text = Rdma::of(&owner)?.expose(Buffer::from(b"mesh".to_vec())).await?;
    /// let error = Rdma::of(&reader)?.transport_to(&text.handle()).await.unwrap_err();
    ///
    /// let [reason] = error.reasons() else { panic!("{error}") };
    /// assert_eq!(reason.transport, Transport::Loopback);
    /// assert_eq!(reason.kind, ReasonKind::Unsupported);
    /// # Ok(()) }
    /// ```
    ///
    /// And here the machine may lack it:
    ///
    /// ```
    /// # use actix_mesh::Proc;
    /// # use actix_rdma::*;
    /// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
    /// let plugin = Rdma::default().transports([Transport::Verbs]);
    /// let proc = Proc::builder().plugin(plugin).start().await?;
    ///
    /// if !ibverbs_supported() {
    ///     let error = Rdma::of(&proc).unwrap_err();
    ///     let [reason] = error.reasons() else { panic!("{error}") };
    ///     assert_eq!(reason.transport, Transport::Verbs);
    ///     assert_eq!(reason.kind, ReasonKind::Absent);
    /// }
    /// # Ok(()) }
    /// ```
    pub fn reasons(&self) -> &[Reason] {
        &self.0.reasons
    }
}

impl From<ErrorKind> for Error {
    fn from(kind: ErrorKind) -> Self {
        Self::new(kind, Vec::new())
    }
}

impl From<Forked> for Error {
    fn from(_: Forked) -> Self {
        ErrorKind::NotRunning(Cause::Forked).into()
    }
}

impl From<CudaError> for ErrorKind {
    fn from(error: CudaError) -> Self {
        Self::Cuda(error)
    }
}

impl From<CudaError> for Error {
    fn from(error: CudaError) -> Self {
        ErrorKind::Cuda(error).into()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = self.kind();
        match (self.peer(), self.transport()) {
            (Some(peer), Some(transport)) => {
                write!(f, "memory of {peer}, over {transport}: {kind}")
            }
            (Some(peer), None) => write!(f, "memory of {peer}: {kind}"),
            (None, _) => kind.fmt(f),
        }
    }
}

impl std::error::Error for Error {}

/// An error, and the memory that the failed call had taken. Nothing touches that memory any more.
#[non_exhaustive]
pub struct Failed<M> {
    /// What went wrong.
    pub error: Error,
    /// The memory. A failed read may have changed it.
    pub memory: M,
}

impl<M> From<Failed<M>> for Error {
    fn from(failed: Failed<M>) -> Self {
        failed.error
    }
}

impl<M> fmt::Debug for Failed<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Failed")
            .field("error", &self.error)
            .finish_non_exhaustive()
    }
}

impl<M> fmt::Display for Failed<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<M> std::error::Error for Failed<M> {}
