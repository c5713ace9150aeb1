//! Borrows memory through DLPack. The capsule is left unconsumed, so that its own destructor ends the loan.
#![allow(unsafe_code)]

use std::{ffi::c_void, slice};

use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
    types::{IntoPyDict, PyCapsule},
};

use super::{Found, Layout, dtype_name};
use crate::callback::call;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Versioned {
    major: u32,
    minor: u32,
    manager: *mut c_void,
    deleter: *mut c_void,
    flags: u64,
    tensor: Tensor,
}

pub(super) fn export(object: &Bound<'_, PyAny>) -> PyResult<(Found, Py<PyAny>)> {
    let py = object.py();
    let (method, versioned) = (
        object.getattr("__dlpack__")?,
        [("max_version", (1, 0))].into_py_dict(py)?,
    );
    let versioned = py
        .import("functools")?
        .call_method("partial", (&method,), Some(&versioned))?;
    let invoke = py.import("operator")?.getattr("call")?;
    let capsule = match call(&invoke, (versioned,)) {
        Err(old) if old.is_instance_of::<PyTypeError>(py) => call(&invoke, (method,))?,
        capsule => capsule?,
    };
    let capsule = capsule.cast_into::<PyCapsule>()?;
    let (tensor, flags) = match capsule.pointer_checked(Some(c"dltensor_versioned")) {
        Ok(pointer) => {
            // SAFETY: a capsule of this name holds this struct, which lives as long as it. Only version 1 was asked for.
            let versioned = unsafe { pointer.cast::<Versioned>().as_ref() };
            if versioned.major != 1 {
                return Err(PyValueError::new_err(format!(
                    "DLPack {} is not supported; 1 is",
                    versioned.major
                )));
            }
            (&versioned.tensor, Some(versioned.flags))
        }
        // SAFETY: a capsule of this name holds a struct that starts with the tensor.
        Err(_) => (
            unsafe {
                capsule
                    .pointer_checked(Some(c"dltensor"))?
                    .cast::<Tensor>()
                    .as_ref()
            },
            None,
        ),
    };
    let on_gpu = match tensor.device_type {
        CPU | CUDA_HOST => false,
        CUDA | CUDA_MANAGED => true,
        other => {
            return Err(PyValueError::new_err(format!(
                "DLPack device type {other} is not supported; copy it to the CPU"
            )));
        }
    };
    let bits = usize::from(tensor.bits) * usize::from(tensor.lanes);
    if bits % 8 != 0 {
        return Err(PyValueError::new_err(format!(
            "{bits}-bit elements are not supported; view them as bytes"
        )));
    }
    let item_size = bits / 8;
    let array = |start: *const i64| {
        // SAFETY: where they aren't null, the two arrays have `ndim` items.
        (!start.is_null()).then(|| unsafe { slice::from_raw_parts(start, tensor.ndim as usize) })
    };
    let shape = array(tensor.shape)
        .unwrap_or_default()
        .iter()
        .map(|size| *size as usize)
        .collect();
    let strides = array(tensor.strides).map(|strides| {
        strides
            .iter()
            .map(|items| *items as isize * item_size as isize)
            .collect()
    });
    let dtype = match (tensor.code, tensor.lanes) {
        (4, 1) => "bfloat16",
        (code, 1) => dtype_name(
            *b"iufVVcb".get(usize::from(code)).unwrap_or(&b'V'),
            item_size,
        ),
        _ => "void",
    };
    let found = Found {
        first_element: tensor.data as usize + tensor.byte_offset as usize,
        // What is written to a copy would be lost.
        writable: flags.map(|flags| flags & (READ_ONLY | IS_COPIED) == 0),
        layout: Layout::new(dtype.into(), item_size, shape, strides),
        on_gpu,
        // Asked for no stream, the exporter has ordered its work before the default one's.
        stream: 0,
    };
    Ok((found, capsule.into_any().unbind()))
}
