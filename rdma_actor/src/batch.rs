//! Many ops with one completion.
//!
//! The engine runs ops in groups, one for each owner. A [`Batch`] sorts its ops into those groups
//! as they are added, so that a run only has to clone a few pointers. It remembers where each op
//! went, and a [`Report`] uses that to give the outcomes in the caller's order.

use std::{
    collections::hash_map::Entry,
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
    transfer::{checked_op, set_demand},
};

const MAX_OPS: usize = 1 << 24;

/// Where one op of a batch is among its groups. [`MAX_OPS`] keeps both numbers small.
#[derive(Clone, Copy)]
struct Position {
    group: u32,
    index: u32,
}

/// Tells the exposures of a batch apart.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ExposureId {
    group: usize,
    key: u64,
}

/// Reads and writes, on any owners, that run side by side and in no order. It can be run again and
/// again.
///
/// All reads of one read-only exposure get the same version of it, or fail as
/// [`Stale`](ErrorKind::Stale).
///
/// ```
/// # use actix_rdma::{Batch, Rdma, Region};
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().plugin(Rdma::default()).start().await?;
/// # let rdma = Rdma::of(&proc)?;
/// let text = rdma.expose(Region::from(b"meshactix".to_vec())).await?;
/// let local = Region::from(vec![b'-'; 10]);
///
/// let mut batch = Batch::new();
/// batch.read(&text.handle().slice(4..)?, local.slice(..5)?)?;
/// batch.read(&text.handle().slice(..4)?, local.slice(6..)?)?;
///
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
    /// In the order of their first ops.
    groups: Vec<Group>,
    /// By each owner's first id, since handles of one exposure may name different incarnations.
    group_of: FxHashMap<ProcId, usize>,
    /// One for each op, in the order that they were added. Reports share it.
    positions: Arc<Vec<Position>>,
    /// For each read-only exposure, the index in its group of the first op that reads it.
    first_reads: FxHashMap<ExposureId, usize>,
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
            let reason = format!("a batch can have {MAX_OPS} ops; split it");
            return Err(ErrorKind::Exhausted(reason).into());
        }
        let op = checked_op(remote, local, write)?;

        let group = self.group_for(remote.owner);
        let index = self.groups[group].ops.len();

        // The group checks that all reads of a read-only exposure get the version of the first.
        let mut earlier_read = None;
        if !remote.writable {
            let key = remote.key;
            match self.first_reads.entry(ExposureId { group, key }) {
                Entry::Occupied(first) => earlier_read = Some(*first.get()),
                Entry::Vacant(first) => {
                    first.insert(index);
                }
            }
        }

        self.groups[group].push(op, earlier_read);
        Arc::make_mut(&mut self.positions).push(Position {
            group: group as u32,
            index: index as u32,
        });
        Ok(self.len() - 1)
    }

    /// The number of an owner's group, which is added if there is none.
    fn group_for(&mut self, owner: ProcId) -> usize {
        let index = *self.group_of.entry(owner.first()).or_insert_with(|| {
            self.groups.push(Group::new(owner));
            self.groups.len() - 1
        });

        // The group goes by its earliest incarnation, so that no dead handle works.
        let group = &mut self.groups[index];
        group.owner = group.owner.min(owner);
        index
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
    ///
    /// batch.version(read, Some(1))?;
    /// assert_eq!(rdma.run(&batch).await.unwrap_err().error.kind(), &ErrorKind::Stale);
    ///
    /// weights.update().await.commit();
    /// rdma.run(&batch).await?;
    /// # Ok(()) }
    /// ```
    pub fn version(&mut self, index: usize, version: Option<u64>) -> Result<(), Error> {
        let Some(position) = self.positions.get(index) else {
            let reason = format!("there is no op {index} in a batch of {}", self.len());
            return Err(ErrorKind::Invalid(reason).into());
        };

        // A run that is under way keeps the ops as they were.
        let ops = Arc::make_mut(&mut self.groups[position.group as usize].ops);
        set_demand(&mut ops[position.index as usize], version)
    }

    /// The number of ops.
    pub fn len(&self) -> usize {
        self.positions.len()
    }

    /// Whether it has no ops.
    pub fn is_empty(&self) -> bool {
        self.positions.is_empty()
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
    positions: Arc<Vec<Position>>,
    groups: Vec<Outcomes>,
}

impl Report {
    /// The report of a batch that could not run at all.
    fn all_failed(positions: Arc<Vec<Position>>, error: &Error) -> Self {
        let mut groups: Vec<Outcomes> = Vec::new();
        for position in positions.iter() {
            // Groups are numbered in the order of their first ops.
            let group = position.group as usize;
            if group == groups.len() {
                groups.push(Vec::new());
            }
            groups[group].push(Err(error.clone()));
        }

        Self { positions, groups }
    }

    /// Each op's outcome, in the order that they were added.
    pub fn outcomes(&self) -> impl ExactSizeIterator<Item = Result<Completion, &Error>> {
        self.positions.iter().map(|position| {
            let group = &self.groups[position.group as usize];
            group[position.index as usize].as_ref().copied()
        })
    }

    /// The transports that carried its ops, each once.
    pub fn transports(&self) -> Vec<Transport> {
        let was_used = |transport: &Transport| {
            let mut completions = self.outcomes().filter_map(Result::ok);
            completions.any(|done| done.transport() == *transport)
        };
        Transport::ALL.iter().copied().filter(was_used).collect()
    }
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let succeeded = self.outcomes().filter(Result::is_ok).count();
        let all = self.positions.len();
        write!(f, "Report({succeeded} of {all} ops succeeded)")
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
    engine: &'a Arc<Engine>,
    batch: &'a Batch,
    limit: Option<Duration>,
}

impl<'a> BatchRun<'a> {
    pub(crate) fn new(engine: &'a Arc<Engine>, batch: &'a Batch) -> Self {
        Self {
            engine,
            batch,
            limit: None,
        }
    }

    /// Sets the deadline, counted from the start.
    pub fn timeout(self, limit: Duration) -> Self {
        Self {
            limit: Some(limit),
            ..self
        }
    }

    /// Starts it now. It runs whether or not the future is polled.
    pub fn start(self) -> BatchInFlight {
        let running = match self.engine.check_not_forked() {
            Ok(()) => Ok(self.engine.run(self.batch.groups.clone(), self.limit)),
            Err(forked) => Err(forked),
        };

        BatchInFlight {
            running,
            positions: self.batch.positions.clone(),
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

/// A batch under way. Any executor can await it. Once it has ended, nothing touches its local
/// memory.
///
/// # Cancel safety
///
/// As for [`InFlight`](crate::InFlight).
#[must_use = "dropping it cancels the batch"]
pub struct BatchInFlight {
    /// An error if it could not start.
    running: Result<Running<Vec<Outcomes>>, Error>,
    positions: Arc<Vec<Position>>,
}

impl BatchInFlight {
    /// Makes it end soon. Ops that haven't finished fail as [`Cancelled`](ErrorKind::Cancelled).
    pub fn cancel(&self) {
        if let Ok(running) = &self.running {
            running.cancel();
        }
    }
}

impl Future for BatchInFlight {
    type Output = Result<Report, BatchFailed>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let ended = match &mut self.running {
            Ok(running) => ready!(Pin::new(running).poll(cx)),
            Err(refused) => Err(refused.clone()),
        };

        let positions = self.positions.clone();
        let report = match ended {
            Ok(groups) => Report { positions, groups },
            Err(error) => Report::all_failed(positions, &error),
        };

        let first_error = report.outcomes().find_map(Result::err).cloned();
        Poll::Ready(match first_error {
            Some(error) => Err(BatchFailed { error, report }),
            None => Ok(report),
        })
    }
}

#[cfg(test)]
mod tests {
    use actix_mesh::Proc;

    use super::*;
    use crate::Rdma;

    #[actix::test]
    async fn handles_of_two_incarnations_share_a_version_and_a_verdict() {
        let builder = Proc::builder().secret("shared").plugin(Rdma::default());
        let owner = builder.clone().start().await.unwrap();
        let reader = builder.start().await.unwrap();
        let rdma = Rdma::of(&reader).unwrap();

        let memory = Region::from(vec![7]);
        let exposure = Rdma::of(&owner).unwrap().expose(memory).await.unwrap();
        let first = exposure.handle();
        let later = Handle {
            owner: format!("{}.1", owner.id()).parse().unwrap(),
            ..first.clone()
        };

        let mut batch = Batch::new();
        for handle in [&later, &first] {
            batch.read(handle, Region::from(vec![0])).unwrap();
        }
        assert_eq!(batch.first_reads.len(), 1);
        assert_eq!(batch.groups[0].owner, first.owner);

        rdma.run(&batch).await.unwrap();
        rdma.read(&later, Region::from(vec![0])).await.unwrap();
        owner.stop().await;
        let cause = reader.ended(first.owner).await;
        assert_eq!(reader.cause_of_death(later.owner), Some(cause));
    }
}
