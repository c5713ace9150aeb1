//! One thread that several users share.

use std::{io, sync::Arc};

use tokio::{runtime::Handle, sync::mpsc};

use super::single::spawn_system_with_handle;
use crate::{ForkGuarded, Forked};

type Job = Box<dyn FnOnce() + Send>;

/// A thread that runs tasks and actix actors for whoever holds a clone of this.
///
/// It ends when the last clone is dropped, and takes its tasks and actors with it. Since it is
/// shared, nothing that runs on it may block, or compute for long without yielding.
#[derive(Debug, Clone)]
pub struct SharedThread(Arc<ForkGuarded<Inner>>);

#[derive(Debug)]
struct Inner {
    handle: Handle,
    jobs: mpsc::UnboundedSender<Job>,
}

impl SharedThread {
    /// Starts a thread called `name`.
    pub fn start(name: &str) -> io::Result<Self> {
        let (jobs, mut queue) = mpsc::unbounded_channel::<Job>();

        let handle = spawn_system_with_handle(name, move || async move {
            while let Some(job) = queue.recv().await {
                // As a task of its own, so that a panic in it doesn't end the thread.
                actix::spawn(async { job() });
            }
        })?;

        Ok(Self(Arc::new(ForkGuarded::new(Inner { handle, jobs }))))
    }

    /// Where to spawn tasks. A fork doesn't have the thread, so there this fails.
    #[inline]
    pub fn handle(&self) -> Result<&Handle, Forked> {
        Ok(&self.0.get()?.handle)
    }

    /// Has the thread call `job` within its actix system, where it can start actors and spawn
    /// futures that are not `Send`. This doesn't wait for the call.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) -> Result<(), Forked> {
        // The queue is read for as long as there is a sender.
        let _ = self.0.get()?.jobs.send(Box::new(job));
        Ok(())
    }
}
