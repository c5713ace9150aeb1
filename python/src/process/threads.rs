//! Python 3.12's `threading.setprofile_all_threads`, for 3.10 and 3.11.
//!
//! The functions that it needs are outside the stable ABI, and later versions may lack them. So
//! they are looked up when they are called.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_int, c_void},
    mem::transmute_copy,
    ptr,
};

use pyo3::{exceptions::PyRuntimeError, ffi, prelude::*};

use crate::callback::call;

type Thread = *mut ffi::PyThreadState;
type FirstThread = unsafe extern "C" fn(*mut ffi::PyInterpreterState) -> Thread;
type NextThread = unsafe extern "C" fn(Thread) -> Thread;
type Profiler = unsafe extern "C" fn(*mut ffi::PyObject, *mut c_void, c_int, *mut c_void) -> c_int;
type SetProfiler = unsafe extern "C" fn(Thread, Profiler, *mut ffi::PyObject) -> c_int;

/// Makes `function` the profile function of every other running thread. It gets only `None`.
#[pyfunction]
pub(super) fn profile_other_threads(function: &Bound<'_, PyAny>) -> PyResult<()> {
    // SAFETY: the types are those of CPython 3.10 and 3.11. A thread's state is unlinked and freed
    // only with the GIL, which is held throughout.
    unsafe {
        let first: FirstThread = find(c"PyInterpreterState_ThreadHead")?;
        let next: NextThread = find(c"PyThreadState_Next")?;
        let set_profiler: SetProfiler = find(c"_PyEval_SetProfile")?;

        let own = ffi::PyThreadState_Get();
        let mut thread = first(ffi::PyInterpreterState_Get());
        while !thread.is_null() {
            if !ptr::eq(thread, own) && set_profiler(thread, on_event, function.as_ptr()) != 0 {
                return Err(PyErr::fetch(function.py()));
            }
            thread = next(thread);
        }
    }
    Ok(())
}

unsafe extern "C" fn on_event(
    function: *mut ffi::PyObject,
    _frame: *mut c_void,
    _event: c_int,
    _argument: *mut c_void,
) -> c_int {
    Python::attach(|py| {
        // SAFETY: the thread's state holds a reference. This takes another, since the function may
        // unset itself.
        let function = unsafe { Bound::from_borrowed_ptr(py, function) };
        if let Err(error) = call(&function, (py.None(),)) {
            error.restore(py);
            return -1;
        }
        0
    })
}

/// # Safety
///
/// `F` is the type of the interpreter's function `name`.
unsafe fn find<F: Copy>(name: &CStr) -> PyResult<F> {
    // SAFETY: the name is a C string.
    let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    if address.is_null() {
        let reason = format!("this interpreter lacks {name:?}; use CPython");
        return Err(PyRuntimeError::new_err(reason));
    }

    // SAFETY: the caller's promise.
    Ok(unsafe { transmute_copy(&address) })
}
