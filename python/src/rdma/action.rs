//! `RDMAAction`.

use std::sync::Arc;

use actix_rdma::{Batch, BatchFailed, BatchInFlight, BatchRun, Error, Report};
use futures_util::FutureExt;
use pyo3::prelude::*;

use super::{buffer::RdmaBuffer, client, exposures::Exposed};
use crate::{
    error::{OrRaise, forked},
    future::{Future, cancellable, seconds},
    memory::Staged,
};

#[derive(Clone, Default)]
struct Plan {
    batch: Batch,
    /// Strided sources.
    gathers: Vec<Arc<Staged>>,
    /// Strided destinations, each with the index of its op.
    scatters: Vec<(usize, Arc<Staged>)>,
    /// Exposures of this process, which may never have been sent.
    exposed: Vec<Arc<Exposed>>,
}

impl Plan {
    fn scatter(
        &self,
        ended: Result<Report, BatchFailed>,
    ) -> Result<Result<(), Error>, BatchFailed> {
        let report = ended.as_ref().unwrap_or_else(|failed| &failed.report);
        let succeeded: Vec<_> = report.outcomes().map(|outcome| outcome.is_ok()).collect();
        let arrived = self.scatters.iter().filter(|(index, _)| succeeded[*index]);
        let scattered = arrived
            .map(|(_, staged)| staged.scatter())
            .fold(Ok(()), Result::and);
        ended.map(|_| scattered)
    }
}

/// Reads and writes that run side by side, in no order, with one result. It can be submitted again and again.
///
/// It holds its local memory for as long as it lives.
#[pyclass(frozen, name = "RDMAAction", module = "actix_mesh.rdma")]
pub(super) struct Action {
    plan: parking_lot::Mutex<Arc<Plan>>,
    fork_guard: actix_mesh_runtime::ForkGuard,
}

impl Action {
    fn change<T>(&self, buffer: &RdmaBuffer, change: impl FnOnce(&mut Plan) -> T) -> T {
        let mut plan = self.plan.lock();
        let plan = Arc::make_mut(&mut plan);
        plan.exposed.extend(buffer.exposed.clone());
        change(plan)
    }
}

#[pymethods]
impl Action {
    #[new]
    fn new() -> Self {
        Self {
            plan: Default::default(),
            fork_guard: actix_mesh_runtime::ForkGuard::new(),
        }
    }

    /// Adds a read of the buffer `src` into the start of `dst`.
    fn read_remote<'py>(
        this: Bound<'py, Self>,
        dst: &Bound<'py, PyAny>,
        src: &RdmaBuffer,
    ) -> PyResult<Bound<'py, Self>> {
        let (region, staged) = src.rdma(this.py()).and_then(|_| src.destination(dst))?;
        let staged = staged.map(Arc::new);
        let added = this.get().change(src, |plan| {
            let index = plan.batch.read(&src.handle, &region);
            index.map(|index| {
                plan.scatters
                    .extend(staged.iter().map(|staged| (index, staged.clone())))
            })
        });
        added.or_raise(this.py()).map(|()| this)
    }

    /// Adds a write of `src`, as it is at each submit, to the start of the buffer `dst`.
    fn write_remote<'py>(
        this: Bound<'py, Self>,
        dst: &RdmaBuffer,
        src: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, Self>> {
        let (region, staged) = dst
            .rdma(this.py())
            .and_then(|_| dst.source(src))?
            .dense(this.py(), usize::MAX)?;
        let staged = staged.map(Arc::new);
        let added = this.get().change(dst, |plan| {
            plan.batch
                .write(&dst.handle, &region)
                .map(|_| plan.gathers.extend(staged.clone()))
        });
        added.or_raise(this.py()).map(|()| this)
    }

    /// Starts them all. If some fail, the others still run, and the first one's error has a list `failed_ops`.
    #[pyo3(signature = (timeout=None))]
    fn submit(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Future> {
        if self.fork_guard.is_forked() {
            return Err(forked(py));
        }
        let (plan, limit) = (self.plan.lock().clone(), seconds(timeout)?);
        if !plan.gathers.is_empty() {
            py.detach(|| plan.gathers.iter().try_for_each(|staged| staged.gather()))
                .or_raise(py)?;
        }
        let run = limit
            .into_iter()
            .fold(client(py)?.run(&plan.batch), BatchRun::timeout)
            .start();
        let (run, cancel) = cancellable(run, BatchInFlight::cancel);
        let scattering = (!plan.scatters.is_empty()).then(|| plan.clone());
        let finish = move |py: Python<'_>, scattered: Result<(), Error>| {
            scattered.or_raise(py).map(|()| (py.None(), plan).0)
        };
        let future = match scattering {
            Some(plan) => Future::spawn(py, run.map(move |ended| plan.scatter(ended)), finish),
            None => Future::watch(run.map(|ended| ended.map(|_| Ok(()))), finish),
        };
        Ok(future.on_cancel(cancel))
    }

    fn __repr__(&self) -> String {
        let plan = self.plan.lock();
        format!(
            "RDMAAction({} ops, {} bytes)",
            plan.batch.len(),
            plan.batch.bytes()
        )
    }
}
