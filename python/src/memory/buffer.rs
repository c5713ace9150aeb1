//! Borrows memory through the buffer protocol.
#![allow(unsafe_code)]

use std::{ffi::CStr, slice};

use pyo3::{exceptions::PyTypeError, ffi, prelude::*};

use super::{Found, Layout, dtype_name};

/// An exported buffer, which keeps its object from being freed or resized.
///
/// It is a Python object so that its release, which needs the GIL, waits for a thread that has it.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct Lease(Box<ffi::Py_buffer>);

// SAFETY: the view is only read after the export, and released under the GIL.
unsafe impl Send for Lease {}
// SAFETY: as for Send.
unsafe impl Sync for Lease {}

impl Lease {
    fn new(object: &Bound<'_, PyAny>, flags: i32) -> PyResult<Self> {
        let mut view = Box::new(ffi::Py_buffer::new());
        // SAFETY: the object is live, the GIL is held, and the view stays at one address, as exporters may need.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut *view, flags) } {
            0 => Ok(Self(view)),
            _ => Err(PyErr::fetch(object.py())),
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // SAFETY: it was exported once. A lease is dropped by this module's callers or by Python, both with the GIL.
        unsafe { ffi::PyBuffer_Release(&mut *self.0) };
    }
}

/// `None` if the object lacks the protocol.
pub(super) fn lease(object: &Bound<'_, PyAny>) -> PyResult<Option<(Found, Lease)>> {
    // SAFETY: the object is live, and the GIL is held.
    if unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } == 0 {
        return Ok(None);
    }
    let pointers = || {
        PyTypeError::new_err("the array holds Python objects, not values; convert it with astype")
    };
    // Numpy has dtypes, such as datetime64, that it exports only if no format is asked for.
    let lease = Lease::new(object, ffi::PyBUF_RECORDS_RO).or_else(|error| {
        match object
            .getattr("dtype")
            .and_then(|dtype| dtype.getattr("hasobject")?.is_truthy())
        {
            Ok(false) => Lease::new(object, ffi::PyBUF_STRIDES),
            Ok(true) => Err(pointers()),
            Err(_) => Err(error),
        }
    })?;
    let (view, dimensions) = (&*lease.0, lease.0.ndim as usize);
    // SAFETY: where they aren't null, the format is a C string and the two arrays have `ndim` items, until the release.
    let (format, shape, strides) = unsafe {
        let array = |start: *mut isize| {
            (!start.is_null()).then(|| slice::from_raw_parts(start, dimensions))
        };
        let format = if view.format.is_null() {
            c"x"
        } else {
            CStr::from_ptr(view.format)
        };
        (format.to_bytes(), array(view.shape), array(view.strides))
    };
    // Field names stand between colons.
    if format
        .split(|byte| *byte == b':')
        .step_by(2)
        .any(|types| types.contains(&b'O'))
    {
        return Err(pointers());
    }
    let item_size = view.itemsize as usize;
    let shape = match shape {
        Some(shape) => shape.iter().map(|size| *size as usize).collect(),
        None if dimensions == 0 && view.len == view.itemsize => Default::default(),
        None => smallvec::smallvec![view.len as usize / item_size.max(1)],
    };
    let strides = strides
        .filter(|strides| strides.len() == shape.len())
        .map(Into::into);
    let layout = Layout::new(
        dtype_name(kind(format), item_size).into(),
        item_size,
        shape,
        strides,
    );
    Ok(Some((
        Found {
            first_element: view.buf as usize,
            writable: Some(view.readonly == 0),
            layout,
            on_gpu: false,
            stream: 0,
        },
        lease,
    )))
}

fn kind(format: &[u8]) -> u8 {
    match format {
        [b'@' | b'=' | b'<', rest @ ..] => kind(rest),
        [b'b' | b'h' | b'i' | b'l' | b'q' | b'n'] => b'i',
        [b'B' | b'H' | b'I' | b'L' | b'Q' | b'N' | b'c'] => b'u',
        [b'e' | b'f' | b'd'] => b'f',
        [b'Z', b'f' | b'd'] => b'c',
        [b'?'] => b'b',
        _ => b'V',
    }
}
