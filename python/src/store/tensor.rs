//! Python's tensors as the store's, and back.

use std::collections::BTreeMap;

use actix_tensor_store::{Dtype, StateDict, Tensor, Value, copy_of};
use pyo3::{
    IntoPyObjectExt,
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
    pybacked::PyBackedBytes,
};

use super::filling::check_settled;
use crate::{
    error::OrRaise,
    memory::{Local, lend},
    rdma::client,
};

/// Torch's names, which numpy shares for those that it has.
const DTYPES: [(&str, Dtype); 20] = [
    ("bool", Dtype::BOOL),
    ("uint8", Dtype::U8),
    ("uint16", Dtype::U16),
    ("uint32", Dtype::U32),
    ("uint64", Dtype::U64),
    ("int8", Dtype::I8),
    ("int16", Dtype::I16),
    ("int32", Dtype::I32),
    ("int64", Dtype::I64),
    ("float4_e2m1fn_x2", Dtype::F4),
    ("float8_e4m3fn", Dtype::F8_E4M3),
    ("float8_e4m3fnuz", Dtype::F8_E4M3FNUZ),
    ("float8_e5m2", Dtype::F8_E5M2),
    ("float8_e5m2fnuz", Dtype::F8_E5M2FNUZ),
    ("float8_e8m0fnu", Dtype::F8_E8M0),
    ("float16", Dtype::F16),
    ("bfloat16", Dtype::BF16),
    ("float32", Dtype::F32),
    ("float64", Dtype::F64),
    ("complex64", Dtype::C64),
];

pub(super) fn dtype_named(name: &str) -> PyResult<Dtype> {
    let unknown = || {
        PyTypeError::new_err(format!(
            "safetensors has no dtype {name}; convert it, or view it as another"
        ))
    };
    DTYPES
        .iter()
        .find(|(known, _)| *known == name)
        .map(|(_, dtype)| *dtype)
        .ok_or_else(unknown)
}

/// Torch counts pairs of 4-bit elements in the last dimension, where safetensors counts each.
fn unpaired(dtype: Dtype, sizes: &[usize]) -> Vec<usize> {
    let mut sizes = sizes.to_vec();
    if let Some(last) = sizes.last_mut().filter(|_| dtype == Dtype::F4) {
        *last = last.saturating_mul(2);
    }
    sizes
}

/// A tensor's or an array's own memory, with no copy.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct View(pub Tensor);

#[pymethods]
impl View {
    /// `place` is the whole tensor's shape, and this shard's offset in it.
    #[new]
    fn new(
        data: &Bound<'_, PyAny>,
        place: Option<(Vec<usize>, Vec<usize>)>,
        tag: u8,
    ) -> PyResult<Self> {
        let Local {
            span,
            first,
            layout,
            ..
        } = Local::of(data)?;
        let (dtype, item) = (dtype_named(&layout.dtype)?, layout.item_size);
        let in_elements = |(stride, size): (&isize, &usize)| match *size {
            1 => Some(0),
            _ => usize::try_from(*stride)
                .ok()
                .filter(|stride| stride % item == 0)
                .map(|stride| stride / item),
        };
        let strides: Option<Vec<_>> = layout
            .strides
            .iter()
            .zip(&layout.shape)
            .map(in_elements)
            .collect();
        let tensor = match strides.filter(|_| first == 0) {
            _ if layout.is_contiguous() => {
                Tensor::new(span, dtype, &unpaired(dtype, &layout.shape))
            }
            Some(strides) if dtype != Dtype::F4 => {
                Tensor::strided(span, dtype, &layout.shape, &strides)
            }
            _ => {
                return Err(PyValueError::new_err(
                    "its strides are negative or split elements; make it contiguous",
                ));
            }
        };
        let placed = tensor.and_then(|tensor| match place {
            Some((whole, offset)) => {
                tensor.shard_of(&unpaired(dtype, &whole), &unpaired(dtype, &offset))
            }
            None => Ok(tensor),
        });
        Ok(Self(placed.or_raise(data.py())?.with_tag(tag)))
    }
}

pub(super) type Views<'py> = BTreeMap<String, Bound<'py, View>>;

pub(super) fn state_dict(views: Views<'_>) -> StateDict {
    views
        .into_iter()
        .map(|(name, view)| (name, view.get().0.clone()))
        .collect()
}

/// Private copies of the views, made now.
#[pyfunction]
pub(super) fn copy_views(py: Python<'_>, views: Views<'_>) -> PyResult<BTreeMap<String, View>> {
    let rdma = client(py)?;
    let tensors = state_dict(views);
    check_settled(&tensors)?;
    let copies = py.detach(|| copy_of(rdma, &tensors)).or_raise(py)?;
    Ok(copies
        .into_iter()
        .map(|(name, copy)| (name, View(copy)))
        .collect())
}

/// A tensor, or a pickle with its value's digest.
#[derive(FromPyObject)]
pub(super) enum Given<'py> {
    Tensor(Bound<'py, View>),
    Pickle(PyBackedBytes, u64),
}

impl From<Given<'_>> for Value {
    fn from(given: Given<'_>) -> Self {
        match given {
            Given::Tensor(view) => Self::Tensor(view.get().0.clone()),
            Given::Pickle(bytes, digest) => Self::Encoded {
                bytes: bytes.to_vec(),
                digest,
            },
        }
    }
}

/// Bytes as they are, and a tensor that the store allocated as its memory, dtype, shape and tag.
pub(super) fn fetched(py: Python<'_>, value: Value) -> PyResult<Py<PyAny>> {
    let Value::Tensor(tensor) = value else {
        return value.into_bytes().into_py_any(py);
    };
    let (dtype, mut shape) = (tensor.dtype(), tensor.shape().to_vec());
    let lacking = || {
        PyTypeError::new_err(format!(
            "torch has no dtype for {dtype} of shape {:?}",
            tensor.shape()
        ))
    };
    if let Some(last) = shape.last_mut().filter(|_| dtype == Dtype::F4) {
        *last = last
            .is_multiple_of(2)
            .then_some(*last / 2)
            .ok_or_else(lacking)?;
    }
    let (name, _) = DTYPES
        .iter()
        .find(|(_, known)| *known == dtype)
        .ok_or_else(lacking)?;
    (
        lend(py, tensor.region().clone())?,
        *name,
        shape,
        tensor.tag(),
    )
        .into_py_any(py)
}

pub(super) fn all_fetched(
    py: Python<'_>,
    values: impl IntoIterator<Item = (String, impl Into<Value>)>,
) -> PyResult<BTreeMap<String, Py<PyAny>>> {
    values
        .into_iter()
        .map(|(name, value)| Ok((name, fetched(py, value.into())?)))
        .collect()
}
