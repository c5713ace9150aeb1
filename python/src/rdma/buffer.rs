//! `RDMABuffer`: a range of an exposure, and the single ops on it.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use actix_mesh_runtime::ForkGuard;
use actix_rdma::{AtomicOp, Error, ErrorKind, Handle, InFlight, RdmaClient, Region, Transfer};
use futures_util::FutureExt;
use pyo3::{
    IntoPyObjectExt,
    exceptions::{PyOverflowError, PyTypeError, PyValueError},
    prelude::*,
    types::{PyBytes, PyMemoryView, PySlice, PyType},
};

use super::exposures::{Exposed, Update};
use crate::{
    background::background,
    convert::{none, seconds},
    error::{OrRaise, Raise, exception},
    future::{Future, cancellable},
    memory::{Local, Staged},
    process::{proc, rdma_client},
};

/// Memory that other procs read and write without its owner's help. Send it in messages.
///
/// Peers may write unless `readonly` is true or the memory is read-only. Where the memory can't
/// tell, as with DLPack before version 1, they may only if `readonly` is false.
#[pyclass(frozen, weakref, name = "RDMABuffer", module = "actix_mesh.rdma")]
pub(crate) struct RdmaBuffer {
    pub(super) handle: Handle,
    /// The whole exposure, by which its owner knows a buffer that comes back. For a buffer from
    /// bytes, it is the range that they had.
    whole: Handle,
    /// Where in that `handle` starts.
    offset: usize,
    /// Only in the owner's process.
    pub(super) exposed: Option<Arc<Exposed>>,
    fork_guard: ForkGuard,
    rdma: &'static RdmaClient,
}

impl RdmaBuffer {
    fn whole(py: Python<'_>, handle: Handle, exposed: Option<Arc<Exposed>>) -> PyResult<Self> {
        Ok(Self {
            whole: handle.clone(),
            offset: 0,
            handle,
            exposed,
            fork_guard: ForkGuard::new(),
            rdma: rdma_client(py)?,
        })
    }

    fn part(&self, py: Python<'_>, start: usize, len: usize) -> PyResult<Self> {
        let range = start..start.saturating_add(len);
        Ok(Self {
            handle: self.handle.slice(range).or_raise(py)?,
            whole: self.whole.clone(),
            offset: self.offset + start,
            exposed: self.exposed.clone(),
            ..*self
        })
    }

    pub(super) fn check_not_forked(&self, py: Python<'_>) -> PyResult<()> {
        self.fork_guard.check().or_raise(py)
    }

    fn rdma(&self, py: Python<'_>) -> PyResult<&'static RdmaClient> {
        self.check_not_forked(py)?;
        Ok(self.rdma)
    }

    /// The exposure, for what only its owner may do.
    fn owned(&self, py: Python<'_>) -> PyResult<&Arc<Exposed>> {
        self.check_not_forked(py)?;
        if let Some(exposed) = &self.exposed {
            return Ok(exposed);
        }

        // A buffer that comes back to its owner after a `drop` finds no exposure.
        if proc(py)?.id().is_same_proc(self.handle.owner()) {
            return Err(Error::from(ErrorKind::Revoked).raise(py));
        }
        let reason = "only the proc that exposed the buffer has its versions";
        Err(exception(py, "AccessError", reason))
    }

    /// The memory that a read fills.
    pub(super) fn destination(&self, dst: &Bound<'_, PyAny>) -> PyResult<Local> {
        let local = Local::writable(dst)?;

        let room = local.layout.nbytes();
        let len = self.handle.len();
        if room < len {
            return Err(PyValueError::new_err(format!(
                "dst has {room} bytes, but the buffer has {len}; \
                 give a larger dst, or read buffer[:{room}]"
            )));
        }
        Ok(local)
    }

    /// The memory that a write takes its bytes from.
    pub(super) fn source(&self, src: &Bound<'_, PyAny>) -> PyResult<Local> {
        let local = Local::of(src)?;

        let len = local.layout.nbytes();
        let room = self.handle.len();
        if len > room {
            return Err(PyValueError::new_err(format!(
                "src has {len} bytes, but the buffer has only {room}; \
                 write part of src, or expose more"
            )));
        }
        Ok(local)
    }

    /// Runs a read or a write that needs no copy afterwards.
    fn start(&self, py: Python<'_>, mut op: InFlight<Region>) -> Future {
        // A small op on mapped memory has ended within the call.
        if let Some(ended) = (&mut op).now_or_never() {
            return Future::ready(py, ended.map(|_| py.None()).or_raise(py));
        }

        // An exposure that was never sent must outlast the op.
        let exposed = self.exposed.clone();
        let finish = move |py: Python<'_>, _| {
            drop(exposed);
            Ok(py.None())
        };

        let (op, cancel) = cancellable(op, InFlight::cancel);
        Future::watch(op, finish).on_cancel(cancel)
    }

    /// Runs a read into a staging region, and then scatters that on the background thread.
    fn start_staged(
        &self,
        py: Python<'_>,
        op: InFlight<Region>,
        staged: Staged,
    ) -> PyResult<Future> {
        let staged = Arc::new(staged);

        // The waiting thread holds the destination too, since with the GIL it lets go at once.
        let exposed = self.exposed.clone();
        let destination = staged.clone();
        let finish = move |py: Python<'_>, ()| {
            drop(exposed);
            drop(destination);
            Ok(py.None())
        };

        let (op, cancel) = cancellable(op, InFlight::cancel);
        let scattered = op.map(move |ended| match ended {
            Ok(_) => staged.scatter(),
            Err(failed) => Err(Error::from(failed)),
        });
        Ok(Future::spawn(py, scattered, finish)?.on_cancel(cancel))
    }

    fn start_atomic(
        &self,
        py: Python<'_>,
        mut op: AtomicOp,
        timeout: Option<f64>,
    ) -> PyResult<Future> {
        let len = self.handle.len();
        if len < 8 {
            let reason = format!("an atomic needs 8 bytes, but the buffer has {len}");
            return Err(PyValueError::new_err(reason));
        }
        if let Some(limit) = seconds(timeout)? {
            op = op.timeout(limit);
        }

        // Its first poll starts it.
        if let Some(ended) = (&mut op).now_or_never() {
            let before = ended.or_raise(py).and_then(|before| before.into_py_any(py));
            return Ok(Future::ready(py, before));
        }

        let exposed = self.exposed.clone();
        Ok(Future::watch(op, move |_, before| {
            drop(exposed);
            Ok(before)
        }))
    }
}

fn in_flight(transfer: Transfer<'_, Region>, timeout: Option<f64>) -> PyResult<InFlight<Region>> {
    Ok(match seconds(timeout)? {
        Some(limit) => transfer.timeout(limit).start(),
        None => transfer.start(),
    })
}

/// A 64-bit word, from a signed or an unsigned number.
fn word(number: i128) -> PyResult<u64> {
    if let Ok(unsigned) = u64::try_from(number) {
        Ok(unsigned)
    } else if let Ok(signed) = i64::try_from(number) {
        Ok(signed.cast_unsigned())
    } else {
        Err(PyOverflowError::new_err(format!(
            "{number} doesn't fit in 64 bits"
        )))
    }
}

#[pymethods]
impl RdmaBuffer {
    #[new]
    #[pyo3(signature = (data, *, readonly=None, shared=true))]
    fn new(
        py: Python<'_>,
        data: &Bound<'_, PyAny>,
        readonly: Option<bool>,
        shared: bool,
    ) -> PyResult<Self> {
        let local = Local::of(data)?;
        if !local.layout.is_contiguous() {
            return Err(PyValueError::new_err(
                "only contiguous memory can be exposed; expose the array that this is a view of, \
                 or a copy from tensor.contiguous() or numpy.ascontiguousarray(array)",
            ));
        }

        let writable = match readonly {
            Some(readonly) => local.writable && !readonly,
            None => local.is_known_writable,
        };
        let exposed = Exposed::new(py, local, writable, shared)?;

        // The exposure may be older than the proc's latest incarnation.
        let renewed = exposed.handle.renewed(proc(py)?.id());
        Self::whole(py, renewed.unwrap_or(exposed.handle.clone()), Some(exposed))
    }

    /// Reads the buffer into the start of `dst`, which must be at least as large.
    #[pyo3(signature = (dst, timeout=None))]
    fn read_into(
        &self,
        py: Python<'_>,
        dst: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<Future> {
        let rdma = self.rdma(py)?;
        let (region, staged) = self.destination(dst)?.dense(py, self.handle.len())?;
        let read = rdma.read(&self.handle, region);

        let Some(staged) = staged else {
            return Ok(self.start(py, in_flight(read, timeout)?));
        };
        // If the thread that scatters can't start, the read must not have begun.
        background(py)?;
        self.start_staged(py, in_flight(read, timeout)?, staged)
    }

    /// Writes `src` to the start of the buffer, which must be at least as large.
    #[pyo3(signature = (src, timeout=None))]
    fn write_from(
        &self,
        py: Python<'_>,
        src: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<Future> {
        let rdma = self.rdma(py)?;
        let region = self.source(src)?.gathered(py)?;

        let write = rdma.write(&self.handle, region);
        Ok(self.start(py, in_flight(write, timeout)?))
    }

    /// Adds to the buffer's first 64-bit word, wrapping, and gives what it held, unsigned.
    #[pyo3(signature = (amount, timeout=None))]
    fn fetch_add(&self, py: Python<'_>, amount: i128, timeout: Option<f64>) -> PyResult<Future> {
        let op = self.rdma(py)?.fetch_add(&self.handle, word(amount)?);
        self.start_atomic(py, op, timeout)
    }

    /// Stores `new` in the buffer's first 64-bit word if it holds `expected`, and gives what it
    /// held, unsigned.
    #[pyo3(signature = (expected, new, timeout=None))]
    fn compare_and_swap(
        &self,
        py: Python<'_>,
        expected: i128,
        new: i128,
        timeout: Option<f64>,
    ) -> PyResult<Future> {
        let rdma = self.rdma(py)?;
        let op = rdma.compare_and_swap(&self.handle, word(expected)?, word(new)?);
        self.start_atomic(py, op, timeout)
    }

    /// Ends the whole exposure, for all who hold it. Only its proc may. Once it has ended, nothing
    /// more lands.
    fn drop(&self, py: Python<'_>) -> PyResult<Future> {
        let rdma = self.rdma(py)?;
        if let Some(exposed) = &self.exposed
            && let Some(revoked) = exposed.revoke()
        {
            return Ok(Future::watch(revoked, none));
        }

        // It has been revoked already, or it is another proc's. The engine tells which.
        let handle = self.handle.clone();
        Ok(Future::watch(
            async move { rdma.release(&handle).await },
            none,
        ))
    }

    /// `with buffer.update():` around a change to a read-only buffer's memory commits it as the
    /// next version.
    fn update(&self, py: Python<'_>) -> PyResult<Update> {
        if self.handle.is_writable() {
            return Err(PyValueError::new_err(
                "a writable buffer has no versions; expose it with readonly=True",
            ));
        }
        Ok(Update(self.owned(py)?.clone()))
    }

    /// The number of committed updates. Only its proc can ask.
    #[getter]
    fn version(&self, py: Python<'_>) -> PyResult<u64> {
        self.owned(py)?.version().or_raise(py)
    }

    /// Its size in bytes.
    fn size(&self) -> usize {
        self.handle.len()
    }

    /// Whether writes are refused.
    #[getter]
    fn readonly(&self) -> bool {
        !self.handle.is_writable()
    }

    /// The path from this proc: `loopback`, `shm`, `verbs` or `tcp`. It is found by reading one
    /// byte.
    #[getter]
    fn transport(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let rdma = self.rdma(py)?;
        let handle = self.handle.clone();

        let probe = async move { rdma.transport_to(&handle).await };
        Future::watch(probe, |_, transport| Ok(transport.name())).get(py, None)
    }

    fn __getitem__(&self, py: Python<'_>, bytes: &Bound<'_, PyAny>) -> PyResult<Self> {
        let Ok(slice) = bytes.cast::<PySlice>() else {
            return Err(PyTypeError::new_err(
                "a buffer is indexed by a range of bytes, such as buffer[16:32]",
            ));
        };

        let range = slice.indices(self.handle.len() as isize)?;
        if range.step != 1 {
            return Err(PyValueError::new_err(
                "a buffer's range can't have a step; read into a strided dst instead",
            ));
        }
        self.part(py, range.start as usize, range.slicelength)
    }

    /// Its handle as bytes, which `from_bytes` and Rust's `Handle::from_bytes` read. They hold the
    /// exposure's key. This counts as sending the buffer.
    fn to_bytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        self.check_not_forked(py)?;
        if let Some(exposed) = &self.exposed {
            exposed.mark_sent();
        }
        Ok(PyBytes::new(py, &self.handle.to_bytes()))
    }

    /// The buffer that `to_bytes`, or Rust's `Handle::to_bytes`, gave these bytes for.
    #[staticmethod]
    fn from_bytes(py: Python<'_>, data: &Bound<'_, PyAny>) -> PyResult<Self> {
        let data = PyMemoryView::from(data)?.call_method0("tobytes")?;
        let handle = Handle::from_bytes(data.extract()?)
            .map_err(|error| PyValueError::new_err(error.to_string()))?;

        let exposed = Exposed::find_sent(&handle);
        Self::whole(py, handle, exposed)
    }

    /// Pickling counts as sending: from here on the exposure outlives its buffer objects.
    fn __reduce__<'py>(
        this: &Bound<'py, Self>,
    ) -> PyResult<(Bound<'py, PyAny>, (String, usize, usize))> {
        let buffer = this.get();
        buffer.check_not_forked(this.py())?;
        if let Some(exposed) = &buffer.exposed {
            exposed.mark_sent();
        }

        let whole = serde_json::to_string(&buffer.whole)
            .map_err(|error| PyValueError::new_err(error.to_string()))?;
        let restore = this.get_type().getattr("_restore")?;
        Ok((restore, (whole, buffer.offset, buffer.handle.len())))
    }

    #[classmethod]
    fn _restore(
        class: &Bound<'_, PyType>,
        whole: &str,
        start: usize,
        len: usize,
    ) -> PyResult<Self> {
        let py = class.py();
        let whole = serde_json::from_str(whole)
            .map_err(|error| PyValueError::new_err(error.to_string()))?;

        let exposed = Exposed::find_sent(&whole);
        Self::whole(py, whole, exposed)?.part(py, start, len)
    }

    // A copy is not a send, and must not keep the exposure for ever.
    fn __copy__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __deepcopy__<'py>(this: Bound<'py, Self>, _memo: &Bound<'py, PyAny>) -> Bound<'py, Self> {
        this
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.handle == other.handle
    }

    fn __hash__(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::default().hash_one(&self.handle)
    }

    fn __repr__(&self) -> String {
        let rights = if self.readonly() {
            "read-only"
        } else {
            "writable"
        };
        format!(
            "RDMABuffer({} bytes, {rights}, on {})",
            self.size(),
            self.handle.owner()
        )
    }
}
