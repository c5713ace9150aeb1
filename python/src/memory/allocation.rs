//! `alloc`: the engine's own memory, lent to Python and recognised again under any view.
#![allow(unsafe_code)]

use std::{collections::BTreeMap, ffi::c_int};

use actix_mesh_runtime::PerProcess;
use actix_rdma::Region;
use parking_lot::Mutex;
use pyo3::{exceptions::PyValueError, ffi, prelude::*, types::PyMemoryView};

use crate::{error::OrRaise, process::rdma_client};

/// The regions that Python has views of, by address. An op on a slice of one shares its
/// registrations. The map is ordered, since a view may start anywhere within its region.
static LIVE: PerProcess<Mutex<BTreeMap<usize, Region>>> = PerProcess::new();

/// These bytes as a slice of one of those regions, if they lie within one.
pub(super) fn find(start: usize, len: usize) -> Option<Region> {
    let live = LIVE.get()?.lock();
    let (base, region) = live.range(..=start).next_back()?;

    let offset = start - base;
    let end = offset.checked_add(len)?;
    if end > region.len() {
        return None;
    }
    region.slice(offset..end).ok()
}

/// The object that all of Python's views of one region hold.
#[pyclass(frozen, module = "actix_mesh._native")]
struct Allocation(Region);

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(live) = LIVE.get() {
            live.lock().remove(&self.0.as_ptr().addr());
        }
    }
}

#[pymethods]
impl Allocation {
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        const WRITABLE: c_int = 0;
        let region = &this.get().0;
        let start = region.as_ptr().cast();
        let len = region.len() as isize;

        // SAFETY: Python gives a view to fill. The view holds this object, and so the region.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, WRITABLE, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

/// Zeroed, writable memory that procs on this host can map, which is the fastest path.
///
/// View it with `numpy.frombuffer` or `torch.frombuffer`. It is freed with its last view and
/// exposure. A forked process shares it with its parent, and gets no copy.
#[pyfunction]
pub(super) fn alloc(py: Python<'_>, nbytes: isize) -> PyResult<Bound<'_, PyMemoryView>> {
    let len = usize::try_from(nbytes)
        .map_err(|_| PyValueError::new_err(format!("can't allocate {nbytes} bytes")))?;
    let rdma = rdma_client(py)?;

    let buffer = py.detach(|| rdma.alloc(len)).or_raise(py)?;
    lend(py, buffer.into())
}

/// Gives Python a view of writable host memory.
pub(crate) fn lend(py: Python<'_>, region: Region) -> PyResult<Bound<'_, PyMemoryView>> {
    assert!(region.is_writable() && !region.is_on_device());

    let live = LIVE.get_or_init(Mutex::default);
    live.lock().insert(region.as_ptr().addr(), region.clone());

    let allocation = Bound::new(py, Allocation(region))?;
    PyMemoryView::from(allocation.as_any())
}
