//! An op of a group that has started.

use std::time::Duration;

use actix_collectives::{Error, Received};
use actix_mesh_runtime::Deadline;
use actix_rdma::Region;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::{
    convert::seconds,
    error::{OrRaise, exception},
    future::SIGNAL_CHECK,
};

pub(super) enum Op {
    Plain(actix_collectives::Work<()>),
    Receive(actix_collectives::Work<Received>),
}

/// How an op ended. The value is the sender's rank, if the op is a receive.
type Outcome = Result<Option<usize>, Error>;

impl Op {
    /// `None` means that the op goes on.
    fn wait_for(&self, limit: Duration) -> Option<Outcome> {
        let outcome = match self {
            Self::Plain(work) => work.wait_for(limit)?.map(|()| None),
            Self::Receive(work) => work.wait_for(limit)?.map(|received| Some(received.rank)),
        };
        Some(outcome)
    }

    fn cancel(&self) {
        match self {
            Self::Plain(work) => work.cancel(),
            Self::Receive(work) => work.cancel(),
        }
    }
}

/// As in torch, an op goes on when its work is dropped.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct Work {
    /// `None` only while this is being dropped.
    op: Option<Op>,
    /// The last hold on the tensors. A wait drops it with the GIL, so that they can be resized at
    /// once.
    memory: Mutex<Vec<Region>>,
}

impl Work {
    pub fn new(op: Op, memory: Vec<Region>) -> Self {
        Self {
            op: Some(op),
            memory: Mutex::new(memory),
        }
    }

    fn op(&self) -> &Op {
        self.op.as_ref().expect("only drop takes it")
    }
}

#[pymethods]
impl Work {
    fn done(&self) -> bool {
        self.op().wait_for(Duration::ZERO).is_some()
    }

    /// Waits for the end, and gives the sender if the op is a receive. After `timeout`, it aborts
    /// the op, and still waits until that has let go of the tensors.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<usize>> {
        let deadline = Deadline::after(seconds(timeout)?.unwrap_or(Duration::MAX));
        let mut gave_up = false;

        let outcome = loop {
            let mut limit = deadline.left().min(SIGNAL_CHECK);
            if limit.is_zero() {
                self.op().cancel();
                gave_up = true;
                limit = SIGNAL_CHECK;
            }

            match py.detach(|| self.op().wait_for(limit)) {
                Some(outcome) => break outcome,
                None => py.check_signals()?,
            }
        };

        // Releasing a tensor runs Python code, so the lock must be free by then.
        let memory = std::mem::take(&mut *self.memory.lock());
        drop(memory);

        if gave_up && matches!(outcome, Err(Error::Cancelled { .. })) {
            let limit = deadline.limit();
            let reason = format!("the op did not end within {limit:?}, and was aborted");
            return Err(exception(py, "GroupDeadlineError", reason));
        }
        outcome.or_raise(py)
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        match self.op.take() {
            Some(Op::Plain(work)) => work.detach(),
            Some(Op::Receive(work)) => work.detach(),
            None => {}
        }
    }
}
