//! An op of the engine's that is under way.

use std::{
    panic::resume_unwind,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use actix_mesh_runtime::{Aborted, Cancel, Op, Start};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use crate::{Error, transport::Fences};

/// How an op is cancelled.
pub(super) struct Canceller {
    /// What the op's future heeds.
    pub token: CancellationToken,
    /// The fences of the owners that it writes to.
    pub writes_to: Vec<Arc<Fences>>,
}

impl Cancel for Canceller {
    /// A cancelled write leaves its fence only as it ends, and the caller may start the next write
    /// before that. So from now until the op has ended, later writes to its owners wait.
    fn cancel(&self) -> impl Send + use<> {
        let holds: Vec<_> = self.writes_to.iter().map(Fences::hold_writes).collect();
        self.token.cancel();
        holds
    }
}

/// It runs to its end whether or not this is polled. Dropping this cancels it.
pub(crate) struct Running<T>(Op<T, Canceller>);

impl<T: Send + 'static> Running<T> {
    pub(super) fn start(
        runtime: &Handle,
        start: Start,
        canceller: Canceller,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Self {
        Self(Op::start(runtime, start, canceller, future))
    }

    pub fn cancel(&self) {
        self.0.cancel();
    }
}

impl<T: Send + 'static> Future for Running<T> {
    /// It fails only in a fork of the process that started it.
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(match ready!(Pin::new(&mut self.0).poll(cx)) {
            Ok(output) => Ok(output),
            Err(Aborted::Forked(forked)) => Err(forked.into()),
            Err(Aborted::Panicked(message)) => resume_unwind(Box::new(message)),
        })
    }
}
