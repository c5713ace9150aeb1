//! Runs a proc's gets and pulls away from their callers, so that any executor can await them.
//!
//! The work runs on the thread that the proc's plugins share. Nothing may block there, or compute
//! for long: copies, checksums and other long steps go through [`Worker::compute`], and long loops
//! yield. Work that writes to a caller's memory has further rules, which are in `write.rs`.

mod write;

use std::{panic::resume_unwind, sync::Arc};

use actix_mesh::{
    Accepts, ActorId, Cause, Proc, ProcId, RemoteAddr, RemoteMessage, plugin::ProcExt,
};
use actix_mesh_runtime::{Deadline, ForkGuarded, SharedThread};
use actix_rdma::{Rdma, RdmaClient};
use tokio::{
    runtime::Handle,
    task::{JoinError, JoinHandle},
};
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tracing::Instrument;

use crate::{
    error::{Error, Result},
    home::CONNECT_TIMEOUT,
};

/// Work in the background, which ends when this is dropped.
pub(crate) type Task = ForkGuarded<AbortOnDropHandle<()>>;

/// What all the stores, publishers and subscribers of one proc share.
pub(crate) struct Worker {
    /// It doesn't keep the proc running.
    pub proc: Proc,
    pub rdma: RdmaClient,
    /// This keeps the thread running after the proc has stopped, so that calls which are made then
    /// still get as far as their error.
    thread: SharedThread,
    /// All work that writes to a caller's memory. It is closed, so that it can be waited for.
    writing: TaskTracker,
}

impl Worker {
    /// The proc's one worker, which the first call makes.
    pub fn of(proc: &Proc) -> Result<Arc<Self>> {
        if let Some(worker) = proc.extension() {
            return Ok(worker);
        }

        let worker = Self {
            proc: proc.downgrade(),
            rdma: Rdma::of(proc)?,
            thread: proc.shared_thread()?,
            writing: TaskTracker::new(),
        };
        worker.writing.close();
        Ok(proc.insert_extension(Arc::new(worker)))
    }

    fn runtime(&self) -> Result<&Handle> {
        self.thread.handle().map_err(Error::forked)
    }

    pub fn check_not_forked(&self) -> Result<()> {
        self.runtime().map(drop)
    }

    /// Drops a value that may take long to free, where that holds up nobody.
    pub fn drop_elsewhere(&self, value: impl Send + 'static) {
        if let Ok(runtime) = self.runtime() {
            runtime.spawn_blocking(move || drop(value));
        }
    }

    /// Has the shared thread call `job` within its actix system, and doesn't wait for that.
    pub fn run_in_system(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        self.thread.run(job).map_err(Error::forked)
    }

    /// Runs `work` to its end, whatever becomes of the caller.
    pub fn detach<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<JoinHandle<T>> {
        Ok(self.runtime()?.spawn(work))
    }

    /// Runs `work` until the result is dropped.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) -> Result<Task> {
        Ok(ForkGuarded::new(AbortOnDropHandle::new(self.detach(work)?)))
    }

    /// Runs work that writes nothing, and so can be aborted if its caller is dropped.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let task = AbortOnDropHandle::new(self.detach(work.in_current_span())?);
        join(task).await
    }

    /// Runs work that blocks or takes long on a thread that is meant for that.
    pub async fn compute<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let task = self.runtime()?.spawn_blocking(work);
        join(task).await
    }

    /// Polls `future` in the caller's task, on any executor. `None` if the deadline passes first.
    pub async fn within<F: Future>(
        &self,
        deadline: Deadline,
        future: F,
    ) -> Result<Option<F::Output>> {
        Ok(deadline.run_with(self.runtime()?, future).await)
    }

    /// An id by which this proc reaches `peer` now, even if either has declared the other dead. If
    /// there is none, it is `peer`, whose use then fails with the cause.
    pub async fn revive(&self, peer: ProcId) -> ProcId {
        let limit = Deadline::after(CONNECT_TIMEOUT);
        match self
            .within(limit, Box::pin(self.proc.reconnect(peer)))
            .await
        {
            Ok(Some(Ok(revived))) => revived,
            _ => peer,
        }
    }

    /// The same for the address of one of its actors.
    pub async fn revive_actor<A>(&self, actor: &ActorId) -> RemoteAddr<A> {
        let proc = self.revive(actor.proc()).await;
        self.proc.addr(ActorId::new(proc, actor.name()))
    }

    /// Sends a one-way message from where nothing can wait, such as a destructor. If the actor is
    /// behind, the message goes once there is room.
    pub fn tell<A: Accepts<M>, M: RemoteMessage>(
        &self,
        addr: &RemoteAddr<A>,
        message: impl Fn() -> M,
    ) {
        if addr.try_send(message()).is_err() {
            let _ = self.detach(addr.post(message()));
        }
    }
}

/// Waits for a task's result. If the task panicked, so does this.
pub(crate) async fn join<T>(task: impl Future<Output = Result<Result<T>, JoinError>>) -> Result<T> {
    match task.await {
        Ok(result) => result,
        Err(error) if error.is_panic() => resume_unwind(error.into_panic()),
        // The task was dropped with its runtime.
        Err(_) => Err(Error::NotRunning(Cause::LocalStop)),
    }
}
