//! Many ops with one completion.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use actix_mesh::ProcId;
use rustc_hash::FxHashMap;

use crate::{
    Completion, Error, ErrorKind, Handle, Region, Transport,
    engine::{Engine, Group, Outcomes, Running},
    transfer::{demand, plan},
};

const MAX_OPS: usize = 1 << 24;

/// Reads and writes, on any owners, that run side by side and in no order. It can be run again and again.
///
/// All reads of one read-only exposure get the same version of it, or fail as [`Stale`](ErrorKind::Stale).
///
/// ```
/// # use actix_rdma::{Batch, Rdma, Region};
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(Rdma::default()).start().await?;
/// # let rdma = Rdma::of(&proc)?;
/// let text = rdma.expose(Region::from(b"meshactix".to_vec())).await?;
/// let local = Region::from(vec![b'-'; 10]);
/// let mut batch = Batch::new();
/// batch.read(&text.handle().slice(4..)?, local.slice(..5)?)?;
/// batch.read(&text.handle().slice(..4)?, local.slice(6..)?)?;
/// rdma.run(&batch).await?;
/// assert_eq!(local.to_vec()?, b"actix-mesh");
/// # Ok(()) }
/// ```
///
/// It outlives its runs, so it takes regions, and never a buffer that could be borrowed during one:
///
/// ```compile_fail,E0277
/// # fn plan(handle: actix_rdma::Handle, buffer: actix_rdma::Buffer) {
/// actix_rdma::Batch::new().read(&handle, &buffer);
/// # }
/// ```
#[derive(Clone, Default)]
pub struct Batch {
    groups: Vec<Group>,
    group_of: FxHashMap<ProcId, usize>,
    /// For each op: its group, and its index there.
    places: Arc<Vec<(u32, u32)>>,
    /// For each group and read-only exposure, the first op that reads it.
    first_reads: FxHashMap<(usize, u64), usize>,
}

impl Batch {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a read of all of `remote` into the start of `local`, and returns its index.
    pub fn read(&mut self, remote: &Handle, local: impl AsRef<Region>) -> Result<usize, Error> {
        self.add(remote, local.as_ref().clone(), false)
    }

    /// Adds a write of all of `local` to the start of `remote`, and returns its index.
    pub fn write(&mut self, remote: &Handle, local: impl AsRef<Region>) -> Result<usize, Error> {
        self.add(remote, local.as_ref().clone(), true)
    }

    fn add(&mut self, remote: &Handle, local: Region, write: bool) -> Result<usize, Error> {
        if self.len() == MAX_OPS {
            return Err(
                ErrorKind::Exhausted(format!("a batch can have {MAX_OPS} ops; split it")).into(),
            );
        }
        let op = plan(remote, local, write)?;
        let number = *self
            .group_of
            .entry(remote.owner)
            .or_insert(self.groups.len());
        if number == self.groups.len() {
            self.groups.push(Group::new(remote.owner));
        }
        let group = &mut self.groups[number];
        let index = group.ops.len();
        let mut first_read = None;
        if !remote.writable {
            let first = *self
                .first_reads
                .entry((number, remote.key))
                .or_insert(index);
            first_read = (first != index).then_some(first);
        }
        group.push(op, first_read);
        Arc::make_mut(&mut self.places).push((number as u32, index as u32));
        Ok(self.len() - 1)
    }

    /// Makes the read at `index` demand a version in later runs, or with `None` take any.
    ///
    /// ```
    /// # use actix_rdma::{Batch, ErrorKind, Rdma, Region};
    /// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
    /// # let proc = actix_mesh::Proc::builder().plugin(Rdma::default()).start().await?;
    /// # let rdma = Rdma::of(&proc)?;
    /// let mut weights = rdma.expose(rdma.alloc(4)?).await?;
    /// let mut batch = Batch::new();
    /// let read = batch.read(&weights.handle(), Region::from(vec![0; 4]))?;
    /// batch.version(read, Some(1))?;
    /// assert_eq!(rdma.run(&batch).await.unwrap_err().error.kind(), &ErrorKind::Stale);
    /// weights.update().await.commit();
    /// rdma.run(&batch).await?;
    /// # Ok(()) }
    /// ```
    pub fn version(&mut self, index: usize, version: Option<u64>) -> Result<(), Error> {
        let missing = || {
            ErrorKind::Invalid(format!(
                "there is no op {index} in a batch of {}",
                self.places.len()
            ))
        };
        let (group, index) = *self.places.get(index).ok_or_else(missing)?;
        demand(
            &mut Arc::make_mut(&mut self.groups[group as usize].ops)[index as usize],
            version,
        )
    }

    /// The number of ops.
    pub fn len(&self) -> usize {
        self.places.len()
    }

    /// Whether it has no ops.
    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    /// The bytes that one run moves.
    pub fn bytes(&self) -> usize {
        self.groups.iter().map(|group| group.bytes).sum()
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Batch({} ops, {} bytes)", self.len(), self.bytes())
    }
}

/// How each op of a batch went.
#[derive(Clone)]
pub struct Report {
    places: Arc<Vec<(u32, u32)>>,
    groups: Vec<Outcomes>,
}

impl Report {
    fn all_failed(places: Arc<Vec<(u32, u32)>>, error: &Error) -> Self {
        let mut groups: Vec<Outcomes> = Vec::new();
        for &(group, _) in places.iter() {
            // Groups are numbered in the order of their first ops.
            if group as usize == groups.len() {
                groups.push(Vec::new());
            }
            groups[group as usize].push(Err(error.clone()));
        }
        Self { places, groups }
    }

    /// Each op's outcome, in the order that they were added.
    pub fn outcomes(&self) -> impl ExactSizeIterator<Item = Result<Completion, &Error>> {
        self.places.iter().map(|&(group, index)| {
            self.groups[group as usize][index as usize]
                .as_ref()
                .copied()
        })
    }

    /// The transports that carried its ops, each once.
    pub fn transports(&self) -> Vec<Transport> {
        let used = |transport: &Transport| {
            self.outcomes()
                .flatten()
                .any(|done| done.transport() == *transport)
        };
        Transport::ALL.iter().copied().filter(used).collect()
    }
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Report({} of {} ops succeeded)",
            self.outcomes().flatten().count(),
            self.places.len()
        )
    }
}

/// A batch in which some ops failed. The others have run all the same.
#[derive(Debug, Clone, thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct BatchFailed {
    /// The error of the first op that failed.
    pub error: Error,
    /// Every op's outcome.
    pub report: Report,
}

impl From<BatchFailed> for Error {
    fn from(failed: BatchFailed) -> Self {
        failed.error
    }
}

/// A run of a batch that has not started. Await it, or [`start`](Self::start) it.
#[must_use = "nothing moves until this is awaited or started"]
pub struct BatchRun<'a> {
    pub(crate) engine: &'a Arc<Engine>,
    pub(crate) batch: &'a Batch,
    pub(crate) limit: Option<Duration>,
}

impl BatchRun<'_> {
    /// Sets the deadline, counted from the start.
    pub fn timeout(self, limit: Duration) -> Self {
        Self {
            limit: Some(limit),
            ..self
        }
    }

    /// Starts it now. It runs whether or not the future is polled.
    pub fn start(self) -> BatchInFlight {
        let Batch { groups, places, .. } = self.batch;
        let running = self
            .engine
            .check_not_forked()
            .map(|()| self.engine.run(groups.clone(), self.limit));
        BatchInFlight {
            running,
            places: places.clone(),
        }
    }
}

impl IntoFuture for BatchRun<'_> {
    type Output = Result<Report, BatchFailed>;
    type IntoFuture = BatchInFlight;

    fn into_future(self) -> BatchInFlight {
        self.start()
    }
}

/// A batch under way. Any executor can await it. Once it has ended, nothing touches its local memory.
///
/// # Cancel safety
///
/// As for [`InFlight`](crate::InFlight).
#[must_use = "dropping it cancels the batch"]
pub struct BatchInFlight {
    running: Result<Running<Vec<Outcomes>>, Error>,
    places: Arc<Vec<(u32, u32)>>,
}

impl BatchInFlight {
    /// Makes it end soon. Ops that haven't finished fail as [`Cancelled`](ErrorKind::Cancelled).
    pub fn cancel(&self) {
        self.running.iter().for_each(Running::cancel);
    }
}

impl Future for BatchInFlight {
    type Output = Result<Report, BatchFailed>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let ended = match &mut self.running {
            Ok(running) => ready!(Pin::new(running).poll(cx)),
            Err(refused) => Err(refused.clone()),
        };
        let places = self.places.clone();
        let report = match ended {
            Ok(groups) => Report { places, groups },
            Err(error) => Report::all_failed(places, &error),
        };
        let error = report.outcomes().find_map(Result::err).cloned();
        Poll::Ready(match error {
            Some(error) => Err(BatchFailed { error, report }),
            None => Ok(report),
        })
    }
}
