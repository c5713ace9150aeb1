//! One read or write.

use std::{
    ops::RangeBounds,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use crate::{
    Completion, Error, ErrorKind, Failed, Handle, Memory, Region,
    engine::{Engine, Group, Outcomes, Running},
    memory::region_of,
    transport::Op,
};

/// Checks lengths and rights. The shorter side must be the source; it is moved whole, to the start of the other.
#[inline]
pub(crate) fn plan(remote: &Handle, local: Region, write: bool) -> Result<Op, Error> {
    let fail = |kind| Err(Error::with(kind, remote.owner, None));
    let (source, target) = if write {
        (local.len(), remote.len)
    } else {
        (remote.len, local.len())
    };
    if source > target {
        return fail(ErrorKind::Range(format!(
            "{source} bytes don't fit in {target}; slice the source, or use a larger target"
        )));
    }
    if !if write {
        remote.writable
    } else {
        local.is_writable()
    } {
        return fail(ErrorKind::ReadOnly);
    }
    let local = if local.len() == source {
        local
    } else {
        local.slice(..source)?
    };
    Ok(Op {
        remote: Handle {
            len: source,
            ..*remote
        },
        local,
        write,
        demand: None,
    })
}

/// Only a read of a read-only exposure has a version to demand.
pub(crate) fn demand(op: &mut Op, version: Option<u64>) -> Result<(), Error> {
    if version.is_some() && op.remote.writable {
        let unversioned = ErrorKind::Invalid(
            "a writable exposure has no versions to demand; expose it read-only".into(),
        );
        return Err(Error::with(unversioned, op.remote.owner, None));
    }
    // No exposure gets this far, and the largest number is reserved on the wire.
    op.demand = version.map(|version| version.min(u64::MAX - 1));
    Ok(())
}

/// A read or write that has not started. Await it for the memory, or [`start`](Self::start) it.
///
/// ```
/// # use actix_rdma::*;
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(Rdma::default()).start().await?;
/// # let rdma = Rdma::of(&proc)?;
/// let text = rdma.expose(Buffer::from(b"mesh".to_vec())).await?;
/// let (handle, limit) = (text.handle(), std::time::Duration::from_secs(60));
/// let reading = rdma.read(&handle, Buffer::from(vec![b'-'; 6])).local_range(2..).timeout(limit).start();
/// let (local, done) = reading.await?;
/// assert_eq!((&local[..], done.version()), (&b"--mesh"[..], Some(0)));
/// # Ok(()) }
/// ```
#[must_use = "nothing moves until this is awaited or started"]
pub struct Transfer<'a, M> {
    pub(crate) engine: &'a Arc<Engine>,
    pub(crate) remote: &'a Handle,
    pub(crate) memory: M,
    pub(crate) write: bool,
    pub(crate) part: Option<Result<Region, Error>>,
    pub(crate) demand: Option<u64>,
    pub(crate) limit: Option<Duration>,
}

impl<M: Memory> Transfer<'_, M> {
    /// Uses only this range of the local memory. For a range of the remote memory, slice the handle.
    pub fn local_range(self, range: impl RangeBounds<usize>) -> Self {
        Self {
            part: Some(region_of(&self.memory).slice(range)),
            ..self
        }
    }

    /// Fails as [`Stale`](ErrorKind::Stale) unless the memory is at this version.
    pub fn version(self, version: u64) -> Self {
        Self {
            demand: Some(version),
            ..self
        }
    }

    /// Sets the deadline, counted from the start.
    pub fn timeout(self, limit: Duration) -> Self {
        Self {
            limit: Some(limit),
            ..self
        }
    }

    /// Starts it now. It runs whether or not the future is polled, and also tells how it went.
    #[inline]
    pub fn start(self) -> InFlight<M> {
        let Self {
            engine,
            remote,
            memory,
            write,
            part,
            limit,
            ..
        } = self;
        let planned = engine.check_not_forked().and_then(|()| {
            let mut op = plan(
                remote,
                part.unwrap_or_else(|| Ok(region_of(&memory).clone()))?,
                write,
            )?;
            demand(&mut op, self.demand).map(|()| op)
        });
        let stage = match planned {
            Ok(op) => engine.run_now(&op).map_or_else(
                || Stage::Running(engine.run(vec![Group::of(op)], limit)),
                Stage::Ended,
            ),
            Err(error) => Stage::Ended(Err(error)),
        };
        InFlight {
            stage,
            memory: Some(memory),
        }
    }
}

impl<M: Memory> IntoFuture for Transfer<'_, M> {
    type Output = Result<M, Failed<M>>;
    type IntoFuture = MemoryInFlight<M>;

    #[inline]
    fn into_future(self) -> Self::IntoFuture {
        MemoryInFlight(self.start())
    }
}

/// An awaited [`Transfer`]: an [`InFlight`] that gives back only the memory.
#[must_use = "dropping it cancels the op"]
pub struct MemoryInFlight<M>(InFlight<M>);

impl<M: Memory> Future for MemoryInFlight<M> {
    type Output = Result<M, Failed<M>>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx).map_ok(|(memory, _)| memory)
    }
}

enum Stage {
    Ended(Result<Completion, Error>),
    Running(Running<Vec<Outcomes>>),
}

/// A read or write under way. Any executor can await it. Once it has ended, nothing touches its local memory.
///
/// # Cancel safety
///
/// Dropping it cancels the op, and the engine keeps the memory until nothing touches it. To get the memory back,
/// or to know when a [`Region`] is quiet, call [`cancel`](Self::cancel) and await the end.
#[must_use = "dropping it cancels the op"]
pub struct InFlight<M> {
    stage: Stage,
    memory: Option<M>,
}

impl<M> InFlight<M> {
    /// Makes it end soon, as [`Cancelled`](ErrorKind::Cancelled) unless it finishes first.
    pub fn cancel(&self) {
        if let Stage::Running(running) = &self.stage {
            running.cancel();
        }
    }
}

impl<M: Memory> Future for InFlight<M> {
    type Output = Result<(M, Completion), Failed<M>>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let result = match &mut this.stage {
            Stage::Ended(result) => result.clone(),
            Stage::Running(running) => match ready!(Pin::new(running).poll(cx)) {
                Ok(mut groups) => groups.swap_remove(0).swap_remove(0),
                Err(forked) => Err(forked),
            },
        };
        let memory = this.memory.take().expect("an op was polled after it ended");
        Poll::Ready(match result {
            Ok(completion) => Ok((memory, completion)),
            Err(error) => Err(Failed { error, memory }),
        })
    }
}
