//! The threads on which a proc's gets and pulls run, so that any executor can await them and none is blocked.

use std::{
    convert::Infallible,
    hash::{BuildHasher, RandomState},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    time::{Duration, Instant},
};

use actix_mesh::{
    Accepts, Cause, Fault, Proc, RemoteAddr, RemoteMessage, SendError, plugin::ProcExt,
};
use actix_mesh_runtime::ThreadPool;
use actix_rdma::{Exposure, Failed, Rdma, RdmaClient, Region};

use tokio::{
    runtime::Handle,
    task::{JoinError, JoinHandle},
};
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};

use crate::{Error, Tensor, error::Result};

pub(crate) struct Worker {
    pub proc: Proc,
    pub rdma: RdmaClient,
    threads: ThreadPool,
    /// All work that writes to a caller's memory. It is closed, so that it can be waited for.
    writing: TaskTracker,
}

impl Worker {
    pub fn of(proc: &Proc) -> Result<Arc<Self>> {
        if let Some(worker) = proc.extension() {
            return Ok(worker);
        }
        let rdma = Rdma::of(proc)?;
        let threads = ThreadPool::start("tensor-store", 1)
            .map_err(|error| Error::Start(format!("can't start the store's thread: {error}")))?;
        let worker = Self {
            proc: proc.downgrade(),
            rdma,
            threads,
            writing: TaskTracker::new(),
        };
        worker.writing.close();
        Ok(proc.insert_extension(Arc::new(worker)))
    }

    fn runtime(&self) -> Result<&Handle> {
        self.threads
            .handle()
            .map_err(|_| Error::NotRunning(Cause::Forked))
    }

    /// Runs `work` to its end, whatever becomes of the caller.
    pub fn detach<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<JoinHandle<T>> {
        Ok(self.runtime()?.spawn(work))
    }

    /// Sends a one-way message from where nothing can wait. If the actor is behind, it goes once there is room.
    pub fn tell<A: Accepts<M>, M: RemoteMessage>(
        &self,
        addr: &RemoteAddr<A>,
        message: impl Fn() -> M,
    ) {
        if addr.try_send(message()).is_err() {
            let _ = self.detach(addr.post(message()));
        }
    }

    /// Runs work that writes nothing, and so may end with its caller.
    pub async fn wait_for<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        outcome(AbortOnDropHandle::new(self.detach(work)?)).await
    }

    /// Polls `future` here, on any executor. `None` if the deadline passes first.
    pub async fn within<T>(
        &self,
        deadline: Deadline,
        future: impl Future<Output = T>,
    ) -> Result<Option<T>> {
        let limited = {
            let _timers = self.runtime()?.enter();
            tokio::time::timeout(deadline.left(), future)
        };
        Ok(limited.await.ok())
    }

    /// Runs work that writes to the caller's memory. If the caller goes, the work is told, and the caller's thread blocks
    /// until it has stopped. So the work must end soon once it is told, whatever other procs do.
    pub async fn write<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        work: impl FnOnce(CancellationToken) -> F,
    ) -> Result<T> {
        let (running, ended) = mpsc::channel();
        let cancel = CancellationToken::new();
        let work = work(cancel.clone());
        let writing = self.writing.token();
        let task = self.detach(async move {
            let _until_it_ends = (running, writing);
            work.await
        })?;

        let _stop = StopOnDrop {
            worker: self,
            cancel,
            ended,
        };
        outcome(task).await
    }

    /// Waits until no work is writing.
    pub async fn idle(&self) {
        self.writing.wait().await;
    }

    /// Exposes each tensor's memory for reading. A write through any of its regions makes its readers stale.
    pub async fn expose(&self, tensors: &[Tensor]) -> Result<Vec<Exposure<Region>>> {
        expose_each(tensors, |region| self.rdma.expose(region)).await
    }

    /// For tensors that never change, or whose readers check what they get.
    pub async fn expose_unversioned(&self, tensors: &[Tensor]) -> Result<Vec<Exposure<Region>>> {
        expose_each(tensors, |region| self.rdma.expose_unversioned(region)).await
    }

    pub async fn compute<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        outcome(self.runtime()?.spawn_blocking(work)).await
    }
}

async fn expose_each<F: Future<Output = Result<Exposure<Region>, Failed<Region>>>>(
    tensors: &[Tensor],
    expose: impl Fn(Region) -> F,
) -> Result<Vec<Exposure<Region>>> {
    let mut exposures = Vec::with_capacity(tensors.len());
    for tensor in tensors {
        let exposed = expose(tensor.region().clone()).await;
        exposures.push(exposed.map_err(|failed| failed.error)?);
    }
    Ok(exposures)
}

/// A number that no other process will come up with.
pub(crate) fn fresh_id() -> u64 {
    RandomState::new().hash_one(std::process::id())
}

/// Stops an actor when dropped.
pub(crate) struct Owned<A: 'static> {
    pub addr: RemoteAddr<A>,
    pub worker: Arc<Worker>,
}

impl<A> Drop for Owned<A> {
    fn drop(&mut self) {
        let _ = self.worker.detach(self.addr.stop());
    }
}

/// Dropped with the caller of [`Worker::write`].
struct StopOnDrop<'a> {
    worker: &'a Worker,
    cancel: CancellationToken,
    /// Closed when the work has ended.
    ended: mpsc::Receiver<Infallible>,
}

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        // In a fork, the work is not running.
        if self.worker.threads.handle().is_ok() {
            self.cancel.cancel();
            let _ = self.ended.recv();
        }
    }
}

pub(crate) fn cancelled() -> Error {
    actix_rdma::Error::from(actix_rdma::ErrorKind::Cancelled).into()
}

pub(crate) async fn outcome<T>(
    task: impl Future<Output = Result<Result<T>, JoinError>>,
) -> Result<T> {
    match task.await.map_err(JoinError::try_into_panic) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_)) => Err(Error::NotRunning(Cause::LocalStop)),
    }
}

/// Maps `items`, which are `bytes` of work in all, on as many threads as that is worth.
pub(crate) fn in_parallel<I: Sync, T: Send>(
    items: &[I],
    bytes: usize,
    work: impl Fn(&I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    const BYTES_A_THREAD: usize = 2 << 20;
    const MAX_THREADS: usize = 8;
    let wanted = (bytes / BYTES_A_THREAD).min(MAX_THREADS).min(items.len());
    if wanted < 2 {
        return items.iter().map(work).collect();
    }
    let next = AtomicUsize::new(0);
    let drain = || {
        let claimed = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        claimed
            .map_while(|index| Some((index, work(items.get(index)?))))
            .collect::<Vec<_>>()
    };
    let threads = wanted.min(std::thread::available_parallelism().map_or(1, usize::from));
    let mut done = std::thread::scope(|scope| {
        // A thread that can't start leaves its share to the others.
        let helpers: Vec<_> = (1..threads)
            .flat_map(|_| std::thread::Builder::new().spawn_scoped(scope, drain))
            .collect();
        let mut done = drain();
        for helper in helpers {
            done.extend(
                helper
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            );
        }
        done
    });
    done.sort_unstable_by_key(|(index, _)| *index);
    done.into_iter().map(|(_, result)| result).collect()
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Deadline {
    at: Instant,
    limit: Duration,
}

impl Deadline {
    pub const DEFAULT: Duration = Duration::from_secs(300);
    /// Long enough to mean "never", and short enough to add to a clock.
    const LONGEST: Duration = Duration::from_secs(365 * 24 * 60 * 60);

    pub fn after(limit: Duration) -> Self {
        Self {
            at: Instant::now() + limit.min(Self::LONGEST),
            limit,
        }
    }

    pub fn left(&self) -> Duration {
        self.at.saturating_duration_since(Instant::now())
    }

    pub fn has_passed(&self) -> bool {
        self.left().is_zero()
    }

    pub fn missed(&self, waiting_for: impl Into<String>) -> Error {
        Error::Timeout {
            limit: self.limit,
            waiting_for: waiting_for.into(),
        }
    }

    /// The error for a failed message to an actor whose role is `whom`.
    pub fn unanswered(&self, whom: &str, error: SendError) -> Error {
        match error.fault() {
            Fault::Timeout(_) => self.missed(format!("{whom}, {}", error.actor())),
            _ => error.into(),
        }
    }
}
