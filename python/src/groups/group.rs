//! One rank's part in a group.

use std::{borrow::Cow, sync::Arc, time::Duration};

use actix_collectives::{Dtype, Source};
use actix_mesh::Proc;
use actix_rdma::{Location, Rdma, Region, Transport};
use parking_lot::Mutex;
use pyo3::{exceptions::PyValueError, prelude::*, pybacked::PyBackedStr};

use super::{
    arrays::{Parts, reduction},
    work::{Op, Work},
};
use crate::{
    convert::seconds,
    error::OrRaise,
    future::Future,
    memory::{Local, note_transports},
};

/// How long closing waits for the peers to hear of the leave.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

/// The rest of a collective's arguments. `op` and `root` count only for the kinds that have one.
#[derive(FromPyObject)]
struct Options {
    #[pyo3(item(0))]
    op: PyBackedStr,
    #[pyo3(item(1))]
    root: usize,
    /// In seconds, if it is not the group's.
    #[pyo3(item(2))]
    timeout: Option<f64>,
    /// What the ranks must agree on that the arrays don't show, such as that floats are complex.
    #[pyo3(item(3))]
    label: Option<PyBackedStr>,
}

#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct Group {
    group: actix_collectives::Group,
    /// This group's share in its proc, until it is closed.
    proc: Mutex<Option<Arc<Proc>>>,
    transports: Vec<Transport>,
}

impl Group {
    pub fn new(py: Python<'_>, group: actix_collectives::Group, proc: Arc<Proc>) -> PyResult<Self> {
        let transports = Rdma::of(&proc).or_raise(py)?.transports();
        note_transports(&transports);

        Ok(Self {
            group,
            proc: Mutex::new(Some(proc)),
            transports,
        })
    }

    fn with_timeout(&self, timeout: Option<f64>) -> PyResult<Cow<'_, actix_collectives::Group>> {
        Ok(match seconds(timeout)? {
            Some(limit) => Cow::Owned(self.group.with_timeout(limit)),
            None => Cow::Borrowed(&self.group),
        })
    }
}

/// Starts an op, which runs on this thread until it first waits. On memory that a GPU uses, that
/// part calls the driver and may block, so it runs without the GIL.
fn start_on<T: Send>(py: Python<'_>, memory: &[Region], start: impl FnOnce() -> T + Send) -> T {
    if memory.iter().all(|one| one.location() == Location::Host) {
        start()
    } else {
        py.detach(start)
    }
}

#[pymethods]
impl Group {
    /// If it raises, nothing has begun.
    fn collective(
        &self,
        py: Python<'_>,
        kind: &str,
        inputs: Parts<'_>,
        outputs: Parts<'_>,
        options: Options,
    ) -> PyResult<Work> {
        let first_tensor = inputs.tensors.first().or(outputs.tensors.first());
        let inputs = inputs.arrays()?;
        let outputs = outputs.arrays()?;

        let mut group = self.with_timeout(options.timeout)?;
        let first_array = inputs.first().or(outputs.first());
        if let Some(label) = &options.label {
            group = Cow::Owned(group.with_label(label));
        } else if let (Some(tensor), Some(array)) = (first_tensor, first_array)
            && array.dtype() == Dtype::U8
        {
            // Bool, float8 and others all move as bytes, so only torch's name tells them apart.
            group = Cow::Owned(group.with_label(&tensor.getattr("dtype")?.to_string()));
        }

        let Options { op, root, .. } = &options;
        let root = *root;
        let start = || {
            Ok(match (kind, &inputs[..], &outputs[..]) {
                ("all_reduce", [], [data]) => group.all_reduce(data, reduction(op)?),
                ("barrier", [], []) => group.barrier(),
                ("broadcast", [], [data]) | ("broadcast", [data], []) => {
                    group.broadcast(data, root)
                }
                ("reduce", [], [data]) | ("reduce", [data], []) => {
                    group.reduce(data, reduction(op)?, root)
                }
                ("all_gather", [input], outputs) => group.all_gather(input, outputs),
                ("reduce_scatter", inputs, [output]) => {
                    group.reduce_scatter(inputs, output, reduction(op)?)
                }
                ("gather", [input], outputs) => group.gather(input, outputs, root),
                ("scatter", inputs, [output]) => group.scatter(inputs, output, root),
                ("all_to_all", inputs, outputs) => group.all_to_all(inputs, outputs),
                _ => {
                    let reason = format!("{kind} takes one tensor from each process");
                    return Err(PyValueError::new_err(reason));
                }
            })
        };

        let memory: Vec<_> = inputs.iter().chain(&outputs).map(Region::from).collect();
        let work = start_on(py, &memory, start)?;
        Ok(Work::new(Op::Plain(work), memory))
    }

    /// Takes the place of a collective that this rank can't make, and fails it on the others.
    fn refuse(&self, reason: &str) {
        self.group.refuse(reason).detach();
    }

    fn send(
        &self,
        to: usize,
        tag: u64,
        tensor: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<Work> {
        let group = self.with_timeout(timeout)?;
        let data = Local::of(tensor)?.gathered(tensor.py())?;

        let memory = vec![data];
        let work = start_on(tensor.py(), &memory, || group.send(to, tag, &memory[0]));
        Ok(Work::new(Op::Plain(work), memory))
    }

    fn recv(
        &self,
        source: Option<usize>,
        tag: u64,
        tensor: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<Work> {
        let group = self.with_timeout(timeout)?;
        let into = Local::writable(tensor)?.span;
        let source = source.map_or(Source::Any, Source::Rank);

        let memory = vec![into];
        let work = start_on(tensor.py(), &memory, || group.recv(source, tag, &memory[0]));
        Ok(Work::new(Op::Receive(work), memory))
    }

    /// The bytes that this rank has read one-sidedly in this group, by transport.
    fn bytes_read(&self) -> Vec<(&'static str, u64)> {
        let count = |&transport: &Transport| (transport.name(), self.group.bytes_read(transport));
        self.transports.iter().map(count).collect()
    }

    /// Leaves the group. The future ends once what was sent is delivered, and the proc has stopped
    /// if nothing else uses it.
    fn close(&self) -> Future {
        let left = self.group.with_timeout(LEAVE_TIMEOUT).leave();
        let share = self.proc.lock().take();

        Future::after(async move {
            // A peer that has heard of it sends nothing more, so no packet finds the proc stopped.
            let _ = left.await;
            if let Some(unused) = share.and_then(Arc::into_inner) {
                unused.stop().await;
            }
        })
    }
}
