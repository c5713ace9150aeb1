//! `RDMAAction`: a batch of reads and writes.

use std::sync::Arc;

use actix_mesh_runtime::ForkGuard;
use actix_rdma::{Batch, BatchFailed, BatchInFlight, Error, Region, Report};
use futures_util::FutureExt;
use parking_lot::Mutex;
use pyo3::prelude::*;

use super::{buffer::RdmaBuffer, exposures::Exposed};
use crate::{
    background::background,
    convert::seconds,
    error::{OrRaise, Raise},
    future::{Future, cancellable},
    memory::{Producer, Staged, follow_current_streams},
    process::rdma_client,
};

/// The ops of an action, and the copies that strided memory needs before and after them.
#[derive(Clone, Default)]
struct Plan {
    batch: Batch,
    /// Strided sources.
    gathers: Vec<Arc<Staged>>,
    /// Strided destinations, each with the index of its op.
    scatters: Vec<(usize, Arc<Staged>)>,
    /// The local memory that has a CUDA stream, which each submit looks up anew.
    streamed: Vec<(Region, Producer)>,
    /// Exposures of this process. One that was never sent would otherwise end with its buffer.
    exposed: Vec<Arc<Exposed>>,
}

impl Plan {
    fn gather(&self) -> Result<(), Error> {
        self.gathers.iter().try_for_each(|staged| staged.gather())
    }

    /// Fills the strided destinations of the ops that succeeded, even if others failed. The outer
    /// result is the batch's, and the inner one is the first error of those copies.
    fn scatter(
        &self,
        ended: Result<Report, BatchFailed>,
    ) -> Result<Result<(), Error>, BatchFailed> {
        let report = match &ended {
            Ok(report) => report,
            Err(failed) => &failed.report,
        };
        let succeeded: Vec<_> = report.outcomes().map(|outcome| outcome.is_ok()).collect();

        let mut scattered = Ok(());
        for (index, staged) in &self.scatters {
            if succeeded[*index] {
                scattered = scattered.and(staged.scatter());
            }
        }
        ended.map(|_| scattered)
    }
}

/// The first failed op's exception, with the indices of all that failed.
impl Raise for BatchFailed {
    fn raise(&self, py: Python<'_>) -> PyErr {
        let mut failed = Vec::new();
        for (index, outcome) in self.report.outcomes().enumerate() {
            if outcome.is_err() {
                failed.push(index);
            }
        }
        let note = format!(
            "{} of the action's {} ops failed; .failed_ops lists them",
            failed.len(),
            self.report.outcomes().len()
        );

        let error = self.error.raise(py);
        let value = error.value(py);
        // Python 3.10 has no `add_note`.
        let annotated = value
            .setattr("failed_ops", failed)
            .and_then(|()| value.setattr("__notes__", vec![note]));
        match annotated {
            Ok(()) => error,
            Err(failure) => failure,
        }
    }
}

/// Reads and writes that run side by side, in no order, with one result. It can be submitted again
/// and again.
///
/// It holds its local memory for as long as it lives.
#[pyclass(frozen, name = "RDMAAction", module = "actix_mesh.rdma")]
pub(super) struct Action {
    /// Running submits share it, so adding an op meanwhile makes a copy.
    plan: Mutex<Arc<Plan>>,
    fork_guard: ForkGuard,
}

impl Action {
    /// Adds an op on `buffer` to the plan. `add` runs under the lock, so it must drop no memory.
    fn add_op(
        &self,
        buffer: &RdmaBuffer,
        add: impl FnOnce(&mut Plan) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut plan = self.plan.lock();
        let plan = Arc::make_mut(&mut plan);
        plan.exposed.extend(buffer.exposed.clone());
        add(plan)
    }
}

#[pymethods]
impl Action {
    #[new]
    fn new() -> Self {
        Self {
            plan: Mutex::default(),
            fork_guard: ForkGuard::new(),
        }
    }

    /// Adds a read of the buffer `src` into the start of `dst`.
    fn read_remote<'py>(
        this: Bound<'py, Self>,
        dst: &Bound<'py, PyAny>,
        src: &RdmaBuffer,
    ) -> PyResult<Bound<'py, Self>> {
        let py = this.py();
        src.check_not_forked(py)?;
        let local = src.destination(dst)?;
        let streamed = local.streamed();
        let (region, staged) = local.dense(py, src.handle.len())?;
        let staged = staged.map(Arc::new);

        let added = this.get().add_op(src, |plan| {
            let index = plan.batch.read(&src.handle, &region)?;
            plan.streamed.extend(streamed.clone());
            if let Some(staged) = &staged {
                plan.scatters.push((index, staged.clone()));
            }
            Ok(())
        });
        added.or_raise(py)?;
        Ok(this)
    }

    /// Adds a write of `src`, as it is at each submit, to the start of the buffer `dst`.
    fn write_remote<'py>(
        this: Bound<'py, Self>,
        dst: &RdmaBuffer,
        src: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, Self>> {
        let py = this.py();
        dst.check_not_forked(py)?;
        let local = dst.source(src)?;
        let streamed = local.streamed();
        let (region, staged) = local.dense(py, usize::MAX)?;
        let staged = staged.map(Arc::new);

        let added = this.get().add_op(dst, |plan| {
            plan.batch.write(&dst.handle, &region)?;
            plan.streamed.extend(streamed.clone());
            plan.gathers.extend(staged.clone());
            Ok(())
        });
        added.or_raise(py)?;
        Ok(this)
    }

    /// Starts them all. If some fail, the others still run, and the first one's error has a list
    /// `failed_ops`. They wait for the CUDA streams that are current at this call.
    #[pyo3(signature = (timeout=None))]
    fn submit(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Future> {
        self.fork_guard.check().or_raise(py)?;
        let plan = self.plan.lock().clone();
        let limit = seconds(timeout)?;

        follow_current_streams(py, &plan.streamed)?;
        if !plan.gathers.is_empty() {
            py.detach(|| plan.gather()).or_raise(py)?;
        }
        // Scattering is too long for a poll that holds the GIL, so the background thread does it.
        // If that can't start, no op must have begun.
        let scattering = if plan.scatters.is_empty() {
            None
        } else {
            background(py)?;
            Some(plan.clone())
        };

        let mut run = rdma_client(py)?.run(&plan.batch);
        if let Some(limit) = limit {
            run = run.timeout(limit);
        }
        let (run, cancel) = cancellable(run.start(), BatchInFlight::cancel);

        // The waiting thread drops the plan, since with the GIL it lets go of the memory at once.
        let finish = move |py: Python<'_>, scattered: Result<(), Error>| {
            scattered.or_raise(py)?;
            drop(plan);
            Ok(py.None())
        };
        let future = match scattering {
            Some(plan) => Future::spawn(py, run.map(move |ended| plan.scatter(ended)), finish)?,
            None => Future::watch(run.map(|ended| ended.map(|_| Ok(()))), finish),
        };
        Ok(future.on_cancel(cancel))
    }

    fn __repr__(&self) -> String {
        let batch = &self.plan.lock().batch;
        format!("RDMAAction({} ops, {} bytes)", batch.len(), batch.bytes())
    }
}
