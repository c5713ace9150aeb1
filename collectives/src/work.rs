//! An op in progress, as its caller sees it: the runtime's [`Op`], with this crate's errors.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use actix_mesh::Cause;
use actix_mesh_runtime::{Aborted, Cancel, Forked, Op, Start};
use futures_util::TryFutureExt;
use tokio::runtime::Handle;

use crate::{Error, context::AbortSignal, tagged::Received};

/// An op that has begun. It goes on by itself; await it on any executor, block on it, or just look
/// now and then.
///
/// Once it has ended, well or not, neither this proc nor a peer touches its memory any more.
///
/// # Cancel safety
///
/// Dropping it [cancels](Self::cancel) the op, unless it was [detached](Self::detach).
///
/// ```
/// # use actix_collectives::{Array, Error, Group};
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(actix_rdma::Rdma::default()).start().await?;
/// # let group = Group::join(&proc, &[proc.id()], "alone").await?;
/// let receive = group.recv(0, 7, Array::from_slice(&[0u8; 4]));
/// assert!(!receive.is_done());
/// receive.cancel();
/// assert!(matches!(receive.await, Err(Error::Cancelled { .. })));
/// # Ok(()) }
/// ```
#[must_use = "dropping it cancels the op"]
pub struct Work<T> {
    /// An op that is called in a fork never starts.
    op: Result<Op<Outcome, Canceller>, Forked>,
    /// This proc's rank, for errors to name.
    rank: usize,
    /// [`Output::unpack`] of `T`.
    unpack: fn(Option<Received>) -> T,
}

/// How any op ends. This is one type for all of them, so that [`Work`] asks no more of its `T`
/// than `Clone`, while an [`Op`] also needs `Send + 'static`.
type Outcome = Result<Option<Received>, Error>;

/// What an op that succeeds can give, and its form within an [`Outcome`].
pub(crate) trait Output: 'static {
    fn pack(self) -> Option<Received>;
    fn unpack(packed: Option<Received>) -> Self;
}

impl Output for () {
    fn pack(self) -> Option<Received> {
        None
    }

    fn unpack(_: Option<Received>) -> Self {}
}

impl Output for Received {
    fn pack(self) -> Option<Received> {
        Some(self)
    }

    fn unpack(packed: Option<Received>) -> Self {
        packed.expect("a receive packs what it got")
    }
}

/// Aborts an op in the name of this rank.
struct Canceller {
    rank: usize,
    signal: Arc<AbortSignal>,
}

impl Cancel for Canceller {
    fn cancel(&self) -> impl Send + use<> {
        self.signal.abort(Error::Cancelled { rank: self.rank });
    }
}

impl<T> Work<T> {
    /// Runs `future` on this thread until it first waits, and from then on on `runtime`.
    ///
    /// So sends and receives take effect in the order of their calls, and a small op's message
    /// leaves with no thread hop. The future must heed `signal`, and must keep `runtime` running,
    /// which it does by holding its member.
    pub(crate) fn start(
        runtime: &Handle,
        rank: usize,
        signal: Arc<AbortSignal>,
        future: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Self
    where
        T: Output,
    {
        let canceller = Canceller { rank, signal };
        let op = Op::start(runtime, Start::Inline, canceller, future.map_ok(T::pack));

        Self {
            op: Ok(op),
            rank,
            unpack: T::unpack,
        }
    }

    /// Work that has already failed, because it was called in a fork.
    pub(crate) fn forked(rank: usize) -> Self
    where
        T: Output,
    {
        Self {
            op: Err(Forked),
            rank,
            unpack: T::unpack,
        }
    }

    /// True once the op has ended, well or not.
    pub fn is_done(&self) -> bool {
        match &self.op {
            Ok(op) => op.is_done(),
            Err(Forked) => true,
        }
    }

    /// Asks the op to give up. An op that is too far along ends as it would have: wait for it to
    /// learn which.
    ///
    /// A receive that has not matched takes no message. A cancelled collective fails on every rank.
    pub fn cancel(&self) {
        if let Ok(op) = &self.op {
            op.cancel();
        }
    }

    /// Lets the op run to its end with nobody waiting.
    pub fn detach(self) {
        if let Ok(op) = self.op {
            op.detach();
        }
    }

    /// What the caller is told of an op that has ended.
    fn result(&self, ended: Result<Outcome, Aborted>) -> Result<T, Error> {
        let rank = self.rank;
        match ended {
            Ok(outcome) => outcome.map(self.unpack),
            Err(Aborted::Panicked(message)) => Err(Error::Panicked { rank, message }),
            Err(Aborted::Forked(Forked)) => Err(Error::invalid(rank, Cause::Forked)),
        }
    }
}

impl<T: Clone> Work<T> {
    /// Blocks this thread until the op has ended.
    pub fn wait(&self) -> Result<T, Error> {
        let ended = match &self.op {
            Ok(op) => op.wait(),
            Err(Forked) => Err(Forked.into()),
        };
        self.result(ended)
    }

    /// Blocks this thread for at most `patience`. `None` means that the op goes on.
    pub fn wait_for(&self, patience: Duration) -> Option<Result<T, Error>> {
        let ended = match &self.op {
            Ok(op) => op.wait_for(patience)?,
            Err(Forked) => Err(Forked.into()),
        };
        Some(self.result(ended))
    }
}

impl<T: Clone> Future for Work<T> {
    type Output = Result<T, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let ended = match &self.op {
            Ok(op) => std::task::ready!(op.poll_cloned(cx)),
            Err(Forked) => Err(Forked.into()),
        };
        Poll::Ready(self.result(ended))
    }
}

impl<T> fmt::Debug for Work<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Work")
            .field("done", &self.is_done())
            .finish_non_exhaustive()
    }
}
