//! Calls Python code from Rust in a way that is safe while the interpreter exits.
//!
//! Before 3.14, CPython ends a daemon thread that wants the GIL at exit with `pthread_exit`. If
//! that unwinds through Rust's frames, the process aborts. So the thread is held here instead, as
//! 3.14 itself does.
#![allow(unsafe_code)]

use pyo3::{ffi, prelude::*, types::PyTuple};

type Call =
    unsafe extern "C-unwind" fn(*mut ffi::PyObject, *mut ffi::PyObject) -> *mut ffi::PyObject;
type Release = unsafe extern "C-unwind" fn(*mut ffi::PyObject);

/// Never lets go of a thread that unwinds past it. It is forgotten after a normal return.
struct HoldThread;

impl Drop for HoldThread {
    fn drop(&mut self) {
        loop {
            std::thread::park();
        }
    }
}

/// `function(*args)`. Use it for any function that is written in Python, or may call one that is.
pub(crate) fn call<'py>(
    function: &Bound<'py, PyAny>,
    args: impl IntoPyObject<'py, Output = Bound<'py, PyTuple>, Error: Into<PyErr>>,
) -> PyResult<Bound<'py, PyAny>> {
    let args = args.into_pyobject(function.py()).map_err(Into::into)?;

    // The compiler must not see which function it is, since that is declared never to unwind.
    let address = std::hint::black_box(ffi::PyObject_CallObject as *const ());
    let if_unwound = HoldThread;

    // SAFETY: the type differs from the function's only in allowing an unwind. Both objects are
    // live, the GIL is held, and the result is a new reference, or null with an exception set.
    unsafe {
        let call_object = std::mem::transmute::<*const (), Call>(address);
        let result = call_object(function.as_ptr(), args.as_ptr());
        std::mem::forget(if_unwound);
        Bound::from_owned_ptr_or_err(function.py(), result)
    }
}

/// Keeps an object whose release may run Python code, and releases it as safely as [`call`] calls.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(crate) struct Kept(Option<Py<PyAny>>);

impl Kept {
    pub fn wrap(py: Python<'_>, object: Py<PyAny>) -> PyResult<Py<PyAny>> {
        Ok(Self::new(py, object)?.into_any())
    }

    pub fn new(py: Python<'_>, object: Py<PyAny>) -> PyResult<Py<Self>> {
        Py::new(py, Self(Some(object)))
    }

    pub fn object(&self) -> &Py<PyAny> {
        self.0.as_ref().expect("only drop takes it")
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        let Some(object) = self.0.take() else { return };

        let address = std::hint::black_box(ffi::Py_DecRef as *const ());
        let if_unwound = HoldThread;
        // SAFETY: the type differs from the function's only in allowing an unwind. The reference is
        // owned, and this is dropped only by `new` or by Python, both with the GIL.
        unsafe { std::mem::transmute::<*const (), Release>(address)(object.into_ptr()) };
        std::mem::forget(if_unwound);
    }
}
