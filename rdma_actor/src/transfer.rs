//! One read or write.
//!
//! A [`Transfer`] collects its options. Starting it checks them, makes the engine's [`Op`], and
//! gives an [`InFlight`], which holds the caller's memory until that op has ended.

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

/// Checks lengths and rights, and makes an op.
///
/// The source is moved whole, to the start of the destination. That may be longer, and is cut to
/// the source's length.
#[inline]
pub(crate) fn checked_op(remote: &Handle, mut local: Region, write: bool) -> Result<Op, Error> {
    let len = if write { local.len() } else { remote.len };
    let room = if write { remote.len } else { local.len() };
    if len > room {
        let reason =
            format!("{len} bytes don't fit in {room}; slice the source, or use a larger target");
        return Err(Error::about(ErrorKind::Range(reason), remote.owner, None));
    }

    let is_destination_writable = if write {
        remote.writable
    } else {
        local.is_writable()
    };
    if !is_destination_writable {
        return Err(Error::about(ErrorKind::ReadOnly, remote.owner, None));
    }

    if local.len() > len {
        local = local.slice(..len)?;
    }
    Ok(Op {
        remote: Handle { len, ..*remote },
        local,
        write,
        demand: None,
    })
}

/// Makes an op accept only `version`, or with `None` any. Only a read of a read-only exposure has a
/// version to demand.
pub(crate) fn set_demand(op: &mut Op, version: Option<u64>) -> Result<(), Error> {
    if version.is_some() && op.remote.writable {
        let reason = "a writable exposure has no versions to demand; expose it read-only";
        let kind = ErrorKind::Invalid(reason.into());
        return Err(Error::about(kind, op.remote.owner, None));
    }

    // The largest number is reserved on the wire. No exposure gets to the one below it either.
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
/// let handle = text.handle();
///
/// let reading = rdma
///     .read(&handle, Buffer::from(vec![b'-'; 6]))
///     .local_range(2..)
///     .timeout(std::time::Duration::from_secs(60))
///     .start();
///
/// let (local, done) = reading.await?;
/// assert_eq!(&local[..], b"--mesh");
/// assert_eq!(done.version(), Some(0));
/// # Ok(()) }
/// ```
#[must_use = "nothing moves until this is awaited or started"]
pub struct Transfer<'a, M> {
    engine: &'a Arc<Engine>,
    remote: &'a Handle,
    memory: M,
    write: bool,
    /// The range of `memory` to use, if not all. A bad range is reported when the op starts.
    part: Option<Result<Region, Error>>,
    demand: Option<u64>,
    limit: Option<Duration>,
}

impl<'a, M> Transfer<'a, M> {
    pub(crate) fn new(engine: &'a Arc<Engine>, remote: &'a Handle, memory: M, write: bool) -> Self {
        Self {
            engine,
            remote,
            memory,
            write,
            part: None,
            demand: None,
            limit: None,
        }
    }
}

impl<M: Memory> Transfer<'_, M> {
    /// Uses only this range of the local memory. For a range of the remote memory, slice the
    /// handle.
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
    pub fn start(mut self) -> InFlight<M> {
        let state = match self.make_op() {
            Ok(op) => match self.engine.run_now(&op) {
                Some(result) => State::Ended(result),
                None => State::Running(self.engine.run(vec![Group::of(op)], self.limit)),
            },
            Err(error) => State::Ended(Err(error)),
        };

        InFlight {
            state,
            memory: Some(self.memory),
        }
    }

    #[inline]
    fn make_op(&mut self) -> Result<Op, Error> {
        self.engine.check_not_forked()?;

        let local = match self.part.take() {
            Some(part) => part?,
            None => region_of(&self.memory).clone(),
        };
        let mut op = checked_op(self.remote, local, self.write)?;
        set_demand(&mut op, self.demand)?;
        Ok(op)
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

enum State {
    /// It was refused, or done within the call that started it.
    Ended(Result<Completion, Error>),
    /// The engine runs it as one group of one op.
    Running(Running<Vec<Outcomes>>),
}

/// A read or write under way. Any executor can await it. Once it has ended, nothing touches its
/// local memory.
///
/// # Cancel safety
///
/// Dropping it cancels the op, and the engine keeps the memory until nothing touches it. To get the
/// memory back, or to know when a [`Region`] is quiet, call [`cancel`](Self::cancel) and await the
/// end.
#[must_use = "dropping it cancels the op"]
pub struct InFlight<M> {
    state: State,
    /// `None` once it has been given back.
    memory: Option<M>,
}

impl<M> InFlight<M> {
    /// Makes it end soon, as [`Cancelled`](ErrorKind::Cancelled) unless it finishes first.
    pub fn cancel(&self) {
        if let State::Running(running) = &self.state {
            running.cancel();
        }
    }
}

impl<M: Memory> Future for InFlight<M> {
    type Output = Result<(M, Completion), Failed<M>>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let result = match &mut this.state {
            State::Ended(result) => result.clone(),
            State::Running(running) => match ready!(Pin::new(running).poll(cx)) {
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
