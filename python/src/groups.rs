//! Groups for the `torch.distributed` backend, on tensors that Python has made contiguous.

use std::time::{Duration, Instant};

use actix_collectives::{Array, Dtype, Error, Received, Reduction, Source};
use actix_mesh::Proc;
use actix_rdma::{Rdma, Region};
use parking_lot::Mutex;
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::{
    convert::seconds,
    error::{OrRaise, Raise, exception},
    future::{Future, SIGNAL_CHECK, block_on},
    logging::start_logging,
    memory::Local,
};

/// How long closing waits for the peers to hear of the leave, before it stops the proc anyway.
const FAREWELL: Duration = Duration::from_secs(2);

impl Raise for Error {
    fn raise(&self, py: Python<'_>) -> PyErr {
        let class = match self {
            Self::Timeout { .. } => "GroupDeadlineError",
            Self::Gone { .. } => "RankGoneError",
            _ => "GroupError",
        };
        exception(py, class, self)
    }
}

/// A rank's proc before it has joined. Each group has its own, since the process's may have another secret.
#[pyclass(frozen, module = "actix_mesh._native")]
struct Candidate(Proc);

#[pymethods]
impl Candidate {
    #[new]
    fn new(py: Python<'_>, bind: &str, secret: &str, parent: Option<u32>) -> PyResult<Self> {
        start_logging()?;
        let builder = Proc::builder()
            .plugin(Rdma::default())
            .bind(bind)
            .secret(secret)
            .launcher_pid(parent);
        py.detach(|| block_on(builder.start()))
            .map(Self)
            .or_raise(py)
    }

    fn id(&self) -> String {
        self.0.id().to_string()
    }

    fn join(&self, py: Python<'_>, ids: Vec<String>, name: &str, timeout: f64) -> PyResult<Future> {
        let procs: Result<Vec<_>, actix_mesh::ParseProcIdError> =
            ids.iter().map(|id| id.parse()).collect();
        let procs = procs.map_err(|error| PyValueError::new_err(error.to_string()))?;
        let (proc, join) = (
            self.0.clone(),
            actix_collectives::Group::join(&self.0, &procs, name),
        );
        let join = join.timeout(seconds(Some(timeout))?.unwrap_or_default());
        Future::spawn(py, join.into_future(), |_, group| Ok(Group { group, proc }))
    }
}

/// Arrays, as one tensor for each, or as one tensor and the number of elements in each.
#[derive(FromPyObject)]
struct Parts<'py>(Vec<Bound<'py, PyAny>>, Option<Vec<usize>>);

impl Parts<'_> {
    fn arrays(&self) -> PyResult<Vec<Array>> {
        let mut arrays = Vec::new();
        for tensor in &self.0 {
            let (py, local) = (tensor.py(), Local::of(tensor)?);
            if !local.layout.is_contiguous() {
                return Err(PyValueError::new_err(
                    "a group takes only contiguous memory",
                ));
            }
            let whole = Array::new(local.span, dtype(&local.layout.dtype)).or_raise(py)?;
            let Some(counts) = &self.1 else {
                arrays.push(whole);
                continue;
            };
            let (scale, mut start) = (local.layout.item_size / whole.dtype().size(), 0usize);
            for count in counts {
                let end = start.saturating_add(count.saturating_mul(scale));
                arrays.push(
                    whole
                        .slice(std::mem::replace(&mut start, end)..end)
                        .or_raise(py)?,
                );
            }
        }
        Ok(arrays)
    }
}

/// A complex number is two floats. Types with no arithmetic here move as bytes.
fn dtype(name: &str) -> Dtype {
    match name {
        "float32" | "complex64" => Dtype::F32,
        "float64" | "complex128" => Dtype::F64,
        "float16" | "complex32" => Dtype::F16,
        "bfloat16" => Dtype::BF16,
        "int8" => Dtype::I8,
        "int16" => Dtype::I16,
        "int32" => Dtype::I32,
        "int64" => Dtype::I64,
        "uint16" => Dtype::U16,
        "uint32" => Dtype::U32,
        "uint64" => Dtype::U64,
        _ => Dtype::U8,
    }
}

fn reduction(name: &str) -> PyResult<Reduction> {
    Ok(match name {
        "SUM" => Reduction::Sum,
        "PRODUCT" => Reduction::Product,
        "MIN" => Reduction::Min,
        "MAX" => Reduction::Max,
        "AVG" => Reduction::Average,
        "BAND" => Reduction::BitAnd,
        "BOR" => Reduction::BitOr,
        "BXOR" => Reduction::BitXor,
        _ => {
            let good = "SUM, PRODUCT, MIN, MAX, AVG, BAND, BOR and BXOR";
            return Err(PyValueError::new_err(format!(
                "ReduceOp.{name} is not supported; there are {good}"
            )));
        }
    })
}

#[pyclass(frozen, module = "actix_mesh._native")]
struct Group {
    group: actix_collectives::Group,
    proc: Proc,
}

#[pymethods]
impl Group {
    /// If it raises, nothing has begun. `op` and `root` count only for the kinds that have one.
    fn collective(
        &self,
        kind: &str,
        inputs: Parts<'_>,
        outputs: Parts<'_>,
        op: &str,
        root: usize,
    ) -> PyResult<Work> {
        let first = inputs.0.first().or(outputs.0.first());
        let (inputs, outputs) = (inputs.arrays()?, outputs.arrays()?);
        // Bool, float8 and others all move as bytes, so only torch's name for them tells them apart.
        let labelled = match (first, inputs.first().or(outputs.first()).map(Array::dtype)) {
            (Some(tensor), Some(Dtype::U8)) => {
                Some(self.group.with_label(&tensor.getattr("dtype")?.to_string()))
            }
            _ => None,
        };
        let group = labelled.as_ref().unwrap_or(&self.group);
        let work = match (kind, &inputs[..], &outputs[..]) {
            ("all_reduce", [], [data]) => group.all_reduce(data, reduction(op)?),
            ("barrier", [], []) => group.barrier(),
            ("broadcast", [], [data]) | ("broadcast", [data], []) => group.broadcast(data, root),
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
                return Err(PyValueError::new_err(format!(
                    "{kind} takes one tensor from each process"
                )));
            }
        };
        Ok(Work::new(
            Op::Plain(work),
            inputs.iter().chain(&outputs).map(Region::from).collect(),
        ))
    }

    fn refuse(&self, reason: &str) {
        self.group.refuse(reason).detach();
    }

    fn send(&self, to: usize, tag: u64, tensor: &Bound<'_, PyAny>) -> PyResult<Work> {
        let data = Local::of(tensor)?.gathered(tensor.py())?;
        Ok(Work::new(
            Op::Plain(self.group.send(to, tag, &data)),
            vec![data],
        ))
    }

    fn recv(&self, source: Option<usize>, tag: u64, tensor: &Bound<'_, PyAny>) -> PyResult<Work> {
        let into = Local::writable(tensor)?.span;
        Ok(Work::new(
            Op::Receive(
                self.group
                    .recv(source.map_or(Source::Any, Source::Rank), tag, &into),
            ),
            vec![into],
        ))
    }

    /// The bytes that this rank has read one-sidedly, by transport.
    fn bytes_read(&self, py: Python<'_>) -> PyResult<Vec<(&'static str, u64)>> {
        let rdma = Rdma::of(&self.proc).or_raise(py)?;
        Ok(rdma
            .transports()
            .into_iter()
            .map(|used| (used.name(), rdma.stats().transport(used).bytes))
            .collect())
    }

    /// Leaves the group. The future ends once what was sent is delivered, and the proc has stopped.
    fn close(&self) -> Future {
        let (left, proc) = (self.group.with_timeout(FAREWELL).leave(), self.proc.clone());
        Future::after(async move {
            // A peer that has heard of it sends nothing more, so none of its packets finds the proc stopped.
            let _ = left.await;
            proc.stop().await
        })
    }
}

enum Op {
    Plain(actix_collectives::Work<()>),
    Receive(actix_collectives::Work<Received>),
}

/// Gives the sender, if the op is a receive.
type Outcome = Result<Option<usize>, Error>;

impl Op {
    fn wait_for(&self, patience: Duration) -> Option<Outcome> {
        match self {
            Self::Plain(work) => Some(work.wait_for(patience)?.map(|()| None)),
            Self::Receive(work) => {
                Some(work.wait_for(patience)?.map(|received| Some(received.rank)))
            }
        }
    }
}

/// As in torch, an op goes on when its work is dropped.
#[pyclass(frozen, module = "actix_mesh._native")]
struct Work {
    op: Option<Op>,
    /// The last hold on the tensors. A wait drops it with the GIL, so that they can be resized at once.
    memory: Mutex<Vec<Region>>,
}

impl Work {
    fn new(op: Op, memory: Vec<Region>) -> Self {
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

    /// Waits for the end, and gives the sender if the op is a receive. After `timeout`, it aborts the op.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<usize>> {
        let (began, limit, mut gave_up) = (
            Instant::now(),
            seconds(timeout)?.unwrap_or(Duration::MAX),
            false,
        );
        let outcome = loop {
            let left = limit.saturating_sub(began.elapsed());
            if left.is_zero() {
                gave_up = true;
                match self.op() {
                    Op::Plain(work) => work.cancel(),
                    Op::Receive(work) => work.cancel(),
                }
            }
            match py.detach(|| {
                self.op().wait_for(if gave_up {
                    SIGNAL_CHECK
                } else {
                    left.min(SIGNAL_CHECK)
                })
            }) {
                Some(outcome) => break outcome,
                None => py.check_signals()?,
            }
        };
        let memory = std::mem::take(&mut *self.memory.lock());
        drop(memory);
        match outcome {
            Err(Error::Cancelled { .. }) if gave_up => Err(exception(
                py,
                "GroupDeadlineError",
                format!("the op did not end within {limit:?}, and was aborted"),
            )),
            outcome => outcome.or_raise(py),
        }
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

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Candidate>()?;
    module.add_class::<Group>()?;
    module.add_class::<Work>()
}
