//! `RDMABuffer`.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use actix_mesh_runtime::ForkGuard;
use actix_rdma::{AtomicOp, Error, ErrorKind, Handle, InFlight, RdmaClient, Region, Transfer};
use futures_util::FutureExt;
use pyo3::{
    exceptions::{PyOverflowError, PyTypeError, PyValueError},
    prelude::*,
    types::{PySlice, PyType},
};

use super::{
    client,
    exposures::{Exposed, Update},
};
use crate::{
    error::{OrRaise, Raise, forked},
    future::{Future, cancellable, seconds},
    memory::{Local, Staged},
};

/// Memory that other procs read and write without its owner's help. Send it in messages.
///
/// Peers may write unless `readonly` is true or the memory is read-only. Where the memory can't tell, as with DLPack
/// before version 1, they may only if `readonly` is false.
#[pyclass(frozen, weakref, name = "RDMABuffer", module = "actix_mesh.rdma")]
pub(crate) struct RdmaBuffer {
    pub(super) handle: Handle,
    /// The whole exposure, and where in it `handle` starts.
    origin: (Handle, usize),
    /// Only in the owner's process.
    pub(super) exposed: Option<Arc<Exposed>>,
    fork_guard: ForkGuard,
    rdma: &'static RdmaClient,
}

impl RdmaBuffer {
    fn whole(py: Python<'_>, handle: Handle, exposed: Option<Arc<Exposed>>) -> PyResult<Self> {
        Ok(Self {
            origin: (handle.clone(), 0),
            handle,
            exposed,
            fork_guard: ForkGuard::new(),
            rdma: client(py)?,
        })
    }

    fn part(&self, py: Python<'_>, start: usize, len: usize) -> PyResult<Self> {
        let handle = self
            .handle
            .slice(start..start.saturating_add(len))
            .or_raise(py)?;
        let origin = (self.origin.0.clone(), self.origin.1 + start);
        Ok(Self {
            handle,
            origin,
            exposed: self.exposed.clone(),
            ..*self
        })
    }

    pub(super) fn rdma(&self, py: Python<'_>) -> PyResult<&'static RdmaClient> {
        if self.fork_guard.is_forked() {
            Err(forked(py))
        } else {
            Ok(self.rdma)
        }
    }

    fn owned(&self, py: Python<'_>) -> PyResult<&Arc<Exposed>> {
        let is_ours = self.rdma(py).and(crate::process::proc(py))?.id() == self.handle.owner();
        let not_ours = || {
            crate::error::exception(
                py,
                "AccessError",
                "only the proc that exposed the buffer has its versions",
            )
        };
        let missing = || {
            if is_ours {
                Error::from(ErrorKind::Revoked).raise(py)
            } else {
                not_ours()
            }
        };
        self.exposed.as_ref().ok_or_else(missing)
    }

    /// The region that a read fills, with a stand-in if `dst` is strided.
    pub(super) fn destination(&self, dst: &Bound<'_, PyAny>) -> PyResult<(Region, Option<Staged>)> {
        let (local, len) = (Local::writable(dst)?, self.handle.len());
        match local.layout.nbytes() {
            room if room < len => Err(PyValueError::new_err(format!(
                "dst has {room} bytes, but the buffer has {len}; give a larger dst, or read buffer[:{room}]"
            ))),
            _ => local.dense(dst.py(), len),
        }
    }

    pub(super) fn source(&self, src: &Bound<'_, PyAny>) -> PyResult<Local> {
        let (local, room) = (Local::of(src)?, self.handle.len());
        match local.layout.nbytes() {
            len if len > room => Err(PyValueError::new_err(format!(
                "src has {len} bytes, but the buffer has only {room}; write part of src, or expose more"
            ))),
            _ => Ok(local),
        }
    }

    fn start(
        &self,
        py: Python<'_>,
        transfer: Transfer<'_, Region>,
        timeout: Option<f64>,
        staged: Option<Staged>,
    ) -> PyResult<Future> {
        let mut op = match seconds(timeout)? {
            Some(limit) => transfer.timeout(limit).start(),
            None => transfer.start(),
        };
        if staged.is_none()
            && let Some(ended) = (&mut op).now_or_never()
        {
            return Ok(Future::ready(py, ended.map(|_| py.None()).or_raise(py)));
        }
        // An exposure that was never sent must outlast the op.
        let exposed = self.exposed.clone();
        let (op, cancel) = cancellable(op, InFlight::cancel);
        let future = match staged {
            Some(staged) => {
                // The waiting thread gets a share too, since it can let go of the destination at once.
                let staged = Arc::new(staged);
                let held = (exposed, staged.clone());
                let op =
                    op.map(move |ended| ended.map_err(Error::from).and_then(|_| staged.scatter()));
                Future::spawn(py, op, move |py, ()| Ok((py.None(), held).0))
            }
            None => Future::watch(op, move |py, _| Ok((py.None(), exposed).0)),
        };
        Ok(future.on_cancel(cancel))
    }

    fn apply(&self, py: Python<'_>, op: AtomicOp, timeout: Option<f64>) -> PyResult<Future> {
        if self.handle.len() < 8 {
            return Err(PyValueError::new_err(format!(
                "an atomic needs 8 bytes, but the buffer has {}",
                self.handle.len()
            )));
        }
        let mut op = seconds(timeout)?.into_iter().fold(op, AtomicOp::timeout);
        let exposed = self.exposed.clone();
        // Its first poll starts it.
        Ok(match (&mut op).now_or_never() {
            Some(before) => Future::ready(
                py,
                before
                    .or_raise(py)
                    .and_then(|before| pyo3::IntoPyObjectExt::into_py_any(before, py)),
            ),
            None => Future::watch(op, move |_, before| Ok((before, exposed).0)),
        })
    }
}

/// A 64-bit word, from a signed or an unsigned number.
fn word(number: i128) -> PyResult<u64> {
    let word = u64::try_from(number).or(i64::try_from(number).map(i64::cast_unsigned));
    word.map_err(|_| PyOverflowError::new_err(format!("{number} doesn't fit in 64 bits")))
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
                "only contiguous memory can be exposed; expose the array that this is a view of, or a copy from \
                 tensor.contiguous() or numpy.ascontiguousarray(array)",
            ));
        }
        let writable = match readonly {
            Some(readonly) => local.writable && !readonly,
            None => local.is_known_writable,
        };
        let exposed = Exposed::new(py, local.span, writable, shared)?;
        Self::whole(py, exposed.handle.clone(), Some(exposed))
    }

    /// Reads the buffer into the start of `dst`, which must be at least as large.
    #[pyo3(signature = (dst, timeout=None))]
    fn read_into(
        &self,
        py: Python<'_>,
        dst: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<Future> {
        let (rdma, (region, staged)) = (self.rdma(py)?, self.destination(dst)?);
        self.start(py, rdma.read(&self.handle, region), timeout, staged)
    }

    /// Writes `src` to the start of the buffer, which must be at least as large.
    #[pyo3(signature = (src, timeout=None))]
    fn write_from(
        &self,
        py: Python<'_>,
        src: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<Future> {
        let (rdma, region) = (self.rdma(py)?, self.source(src)?.gathered(py)?);
        self.start(py, rdma.write(&self.handle, region), timeout, None)
    }

    /// Adds to the buffer's first 64-bit word, wrapping, and gives what it held, unsigned.
    #[pyo3(signature = (amount, timeout=None))]
    fn fetch_add(&self, py: Python<'_>, amount: i128, timeout: Option<f64>) -> PyResult<Future> {
        self.apply(
            py,
            self.rdma(py)?.fetch_add(&self.handle, word(amount)?),
            timeout,
        )
    }

    /// Stores `new` in the buffer's first 64-bit word if it holds `expected`, and gives what it held, unsigned.
    #[pyo3(signature = (expected, new, timeout=None))]
    fn compare_and_swap(
        &self,
        py: Python<'_>,
        expected: i128,
        new: i128,
        timeout: Option<f64>,
    ) -> PyResult<Future> {
        self.apply(
            py,
            self.rdma(py)?
                .compare_and_swap(&self.handle, word(expected)?, word(new)?),
            timeout,
        )
    }

    /// Ends the whole exposure, for all who hold it. Only its proc may. Once it has ended, nothing more lands.
    fn drop(&self, py: Python<'_>) -> PyResult<Future> {
        let (rdma, handle) = (self.rdma(py)?, self.handle.clone());
        Ok(
            match self.exposed.as_ref().and_then(|exposed| exposed.revoke()) {
                Some(revoked) => Future::watch(revoked, |py, _| Ok(py.None())),
                None => Future::watch(async move { rdma.release(&handle).await }, |py, ()| {
                    Ok(py.None())
                }),
            },
        )
    }

    /// `with buffer.update():` around a change to a read-only buffer's memory commits it as the next version.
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

    /// The path from this proc: `loopback`, `shm`, `verbs` or `tcp`. It is found by reading one byte.
    #[getter]
    fn transport(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let (rdma, handle) = (self.rdma(py)?, self.handle.clone());
        Future::watch(
            async move { rdma.transport_to(&handle).await },
            |_, found| Ok(found.name()),
        )
        .get(py, None)
    }

    fn __getitem__(&self, py: Python<'_>, bytes: &Bound<'_, PyAny>) -> PyResult<Self> {
        let not_a_range = |_| {
            PyTypeError::new_err("a buffer is indexed by a range of bytes, such as buffer[16:32]")
        };
        match bytes
            .cast::<PySlice>()
            .map_err(not_a_range)?
            .indices(self.handle.len() as isize)?
        {
            range if range.step == 1 => self.part(py, range.start as usize, range.slicelength),
            _ => Err(PyValueError::new_err(
                "a buffer's range can't have a step; read into a strided dst instead",
            )),
        }
    }

    fn __reduce__<'py>(
        this: &Bound<'py, Self>,
    ) -> PyResult<(Bound<'py, PyAny>, (String, usize, usize))> {
        let Self {
            handle,
            origin: (whole, start),
            exposed,
            ..
        } = this.get();
        this.get().rdma(this.py())?;
        exposed.iter().for_each(Exposed::mark_sent);
        let whole = serde_json::to_string(whole)
            .map_err(|error| PyValueError::new_err(error.to_string()))?;
        Ok((
            this.get_type().getattr("_restore")?,
            (whole, *start, handle.len()),
        ))
    }

    #[classmethod]
    fn _restore(
        class: &Bound<'_, PyType>,
        whole: &str,
        start: usize,
        len: usize,
    ) -> PyResult<Self> {
        let whole = serde_json::from_str(whole)
            .map_err(|error| PyValueError::new_err(error.to_string()))?;
        let exposed = Exposed::find_sent(&whole);
        Self::whole(class.py(), whole, exposed)?.part(class.py(), start, len)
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
