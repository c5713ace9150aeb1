//! `alloc`: the engine's own memory, lent to Python and recognised again under any view.
#![allow(unsafe_code)]

use std::{collections::BTreeMap, ffi::c_int};

use actix_rdma::Region;
use parking_lot::Mutex;
use pyo3::{exceptions::PyValueError, ffi, prelude::*, types::PyMemoryView};

use crate::{error::OrRaise, process::PerProcess, rdma::client};

/// By address. An op on a slice of one of these regions shares its registrations.
static LIVE: PerProcess<Mutex<BTreeMap<usize, Region>>> = PerProcess::new();

pub(super) fn find(start: usize, len: usize) -> Option<Region> {
    let live = LIVE.get()?.lock();
    let (base, region) = live.range(..=start).next_back()?;
    let offset = start - base;
    (offset.checked_add(len)? <= region.len()).then(|| region.slice(offset..offset + len).ok())?
}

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
        let region = &this.get().0;
        // SAFETY: Python gives a view to fill. The view holds this object, and so the region.
        match unsafe {
            ffi::PyBuffer_FillInfo(
                view,
                this.as_ptr(),
                region.as_ptr().cast(),
                region.len() as isize,
                0,
                flags,
            )
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

/// Zeroed, writable memory that procs on this host can map, which is the fastest path.
///
/// View it with `numpy.frombuffer` or `torch.frombuffer`. It is freed with its last view and exposure.
/// A forked process shares it with its parent, and gets no copy.
#[pyfunction]
pub(super) fn alloc(py: Python<'_>, nbytes: isize) -> PyResult<Bound<'_, PyMemoryView>> {
    let len = usize::try_from(nbytes)
        .map_err(|_| PyValueError::new_err(format!("can't allocate {nbytes} bytes")))?;
    let rdma = client(py)?;
    lend(py, py.detach(|| rdma.alloc(len)).or_raise(py)?.into())
}

/// Gives Python a view of writable host memory.
pub(crate) fn lend(py: Python<'_>, region: Region) -> PyResult<Bound<'_, PyMemoryView>> {
    assert!(region.is_writable() && !region.is_on_device());
    LIVE.get_or_init(py, Mutex::default)
        .lock()
        .insert(region.as_ptr().addr(), region.clone());
    PyMemoryView::from(Bound::new(py, Allocation(region))?.as_any())
}
