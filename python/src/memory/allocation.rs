//! `alloc`: the engine's own memory, lent to Python and recognised again under any view.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    ffi::{c_int, c_void},
    ptr::null_mut,
};

use actix_mesh_runtime::PerProcess;
use actix_rdma::Region;
use parking_lot::Mutex;
use pyo3::{
    exceptions::PyValueError,
    ffi,
    prelude::*,
    sync::PyOnceLock,
    types::{PyMemoryView, PyTuple},
};

use super::buffer_abi as abi;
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

/// What all of Python's views of one region hold, through their [`exporter`].
#[pyclass(frozen, module = "actix_mesh._native")]
struct Allocation(Region);

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Some(live) = LIVE.get() {
            live.lock().remove(&self.0.as_ptr().addr());
        }
    }
}

/// An object that exports the allocation's bytes: a tuple of just that, of a class with the buffer
/// protocol. For Python 3.10's stable ABI, pyo3 can't give the protocol to [`Allocation`] itself.
fn exporter(py: Python<'_>, allocation: Allocation) -> PyResult<Bound<'_, PyAny>> {
    static CLASS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

    let class = CLASS.get_or_try_init(py, || {
        let get_buffer = ffi::PyType_Slot {
            slot: abi::GET_BUFFER_SLOT,
            pfunc: get_buffer as *mut c_void,
        };
        let mut slots = [get_buffer, ffi::PyType_Slot::default()];
        let mut spec = ffi::PyType_Spec {
            name: c"actix_mesh._native.Exporter".as_ptr(),
            basicsize: 0,
            itemsize: 0,
            flags: ffi::Py_TPFLAGS_IMMUTABLETYPE as _,
            slots: slots.as_mut_ptr(),
        };
        let base = py.get_type::<PyTuple>();

        // SAFETY: the slots end with an empty one, the name is static, and sizes of 0 take the
        // base's. The call gives a new reference, or null.
        unsafe {
            let class = ffi::PyType_FromSpecWithBases(&mut spec, base.as_ptr());
            Bound::from_owned_ptr_or_err(py, class).map(Bound::unbind)
        }
    })?;
    class.bind(py).call1(((allocation,),))
}

unsafe extern "C" fn get_buffer(
    exporter: *mut ffi::PyObject,
    view: *mut abi::View,
    flags: c_int,
) -> c_int {
    const WRITABLE: c_int = 0;

    let fill = |py: Python<'_>| {
        // SAFETY: Python passes a live object.
        let tuple = unsafe { Borrowed::from_ptr(py, exporter) };
        let allocation = match tuple.extract::<(Bound<'_, Allocation>,)>() {
            Ok((allocation,)) => allocation,
            Err(error) => {
                error.restore(py);
                // SAFETY: Python gives a view to fill, in which a failure leaves no object.
                unsafe { (*view).obj = null_mut() };
                return -1;
            }
        };

        let region = &allocation.get().0;
        let start = region.as_ptr().cast();
        let len = region.len() as isize;
        // SAFETY: Python gives a view to fill. The view holds the tuple, and so the region.
        unsafe { abi::PyBuffer_FillInfo(view, exporter, start, len, WRITABLE, flags) }
    };

    // SAFETY: Python calls a slot with the GIL. `attach` would panic in a finalizer at exit.
    unsafe { Python::attach_unchecked(fill) }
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

    PyMemoryView::from(&exporter(py, Allocation(region))?)
}
