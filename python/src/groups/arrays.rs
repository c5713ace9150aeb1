//! The arguments of a collective, from tensors that Python has made contiguous.

use actix_collectives::{Array, Dtype, Reduction};
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::{error::OrRaise, memory::Local};

/// Some arrays, as Python's `Parts` gives them.
#[derive(FromPyObject)]
pub(super) struct Parts<'py> {
    /// One for each array, or one for all of them.
    #[pyo3(item(0))]
    pub tensors: Vec<Bound<'py, PyAny>>,
    /// If one tensor holds all the arrays, the number of elements in each.
    #[pyo3(item(1))]
    counts: Option<Vec<usize>>,
}

impl Parts<'_> {
    pub fn arrays(&self) -> PyResult<Vec<Array>> {
        let mut arrays = Vec::new();

        for tensor in &self.tensors {
            let py = tensor.py();
            let local = Local::of(tensor)?;
            if !local.layout.is_contiguous() {
                return Err(PyValueError::new_err(
                    "a group takes only contiguous memory",
                ));
            }

            let (dtype, per_element) = array_dtype(&local.layout.dtype, local.layout.item_size);
            let whole = Array::new(local.span, dtype).or_raise(py)?;
            let Some(counts) = &self.counts else {
                arrays.push(whole);
                continue;
            };

            let mut start = 0usize;
            for count in counts {
                let end = start.saturating_add(count.saturating_mul(per_element));
                arrays.push(whole.slice(start..end).or_raise(py)?);
                start = end;
            }
        }
        Ok(arrays)
    }
}

/// The dtype of the array for one of torch's, and how many of its elements make one of torch's. A
/// complex number is two floats, and types with no arithmetic here move as bytes.
fn array_dtype(name: &str, item_size: usize) -> (Dtype, usize) {
    match name {
        "float16" => (Dtype::F16, 1),
        "bfloat16" => (Dtype::BF16, 1),
        "float32" => (Dtype::F32, 1),
        "float64" => (Dtype::F64, 1),
        "complex32" => (Dtype::F16, 2),
        "complex64" => (Dtype::F32, 2),
        "complex128" => (Dtype::F64, 2),
        "int8" => (Dtype::I8, 1),
        "int16" => (Dtype::I16, 1),
        "int32" => (Dtype::I32, 1),
        "int64" => (Dtype::I64, 1),
        "uint16" => (Dtype::U16, 1),
        "uint32" => (Dtype::U32, 1),
        "uint64" => (Dtype::U64, 1),
        _ => (Dtype::U8, item_size),
    }
}

/// The reduction for the name of a `ReduceOp`.
pub(super) fn reduction(name: &str) -> PyResult<Reduction> {
    match name {
        "SUM" => Ok(Reduction::Sum),
        "PRODUCT" => Ok(Reduction::Product),
        "MIN" => Ok(Reduction::Min),
        "MAX" => Ok(Reduction::Max),
        "AVG" => Ok(Reduction::Average),
        "BAND" => Ok(Reduction::BitAnd),
        "BOR" => Ok(Reduction::BitOr),
        "BXOR" => Ok(Reduction::BitXor),
        _ => Err(PyValueError::new_err(format!(
            "ReduceOp.{name} is not supported; \
             there are SUM, PRODUCT, MIN, MAX, AVG, BAND, BOR and BXOR"
        ))),
    }
}
