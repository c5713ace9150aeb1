//! Python's tensors as the store's, and back.

use std::collections::BTreeMap;

use actix_tensor_store::{Dtype, StateDict, Tensor, TensorInfo, Value, copy_for_put, copy_of};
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
    process::{proc, rdma_client},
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
    match DTYPES.iter().find(|(known, _)| *known == name) {
        Some((_, dtype)) => Ok(*dtype),
        None => Err(PyTypeError::new_err(format!(
            "safetensors has no dtype {name}; convert it, or view it as another"
        ))),
    }
}

fn name_of(dtype: Dtype) -> Option<&'static str> {
    let (name, _) = DTYPES.iter().find(|(_, known)| *known == dtype)?;
    Some(name)
}

/// Torch counts pairs of 4-bit elements in the last dimension, where safetensors counts each.
fn unpaired(dtype: Dtype, sizes: &[usize]) -> Vec<usize> {
    let mut sizes = sizes.to_vec();
    if dtype == Dtype::F4
        && let Some(last) = sizes.last_mut()
    {
        *last = last.saturating_mul(2);
    }
    sizes
}

/// The reverse of [`unpaired`]. An odd number of 4-bit elements has no such shape.
fn paired(dtype: Dtype, sizes: &[usize]) -> Option<Vec<usize>> {
    let mut sizes = sizes.to_vec();
    if dtype == Dtype::F4
        && let Some(last) = sizes.last_mut()
    {
        if !last.is_multiple_of(2) {
            return None;
        }
        *last /= 2;
    }
    Some(sizes)
}

/// A published tensor's names, and its dtype and shape as torch has them.
pub(super) fn described(tensor: TensorInfo) -> PyResult<(Vec<String>, &'static str, Vec<usize>)> {
    let TensorInfo {
        names,
        dtype,
        shape,
        ..
    } = tensor;

    match (name_of(dtype), paired(dtype, &shape)) {
        (Some(dtype), Some(shape)) => Ok((names, dtype, shape)),
        _ => Err(PyValueError::new_err(format!(
            "torch has no tensor of {dtype:?} with the shape {shape:?}, as {:?} is",
            names[0]
        ))),
    }
}

/// The strides in elements, unless one is negative or would split an element.
fn element_strides(local: &Local) -> Option<Vec<usize>> {
    let layout = &local.layout;
    if local.first != 0 {
        return None;
    }

    let mut strides = Vec::with_capacity(layout.shape.len());
    for (&size, &stride) in layout.shape.iter().zip(&layout.strides) {
        // The stride of a dimension with one element is never used, and may be anything.
        let bytes = if size == 1 {
            0
        } else {
            usize::try_from(stride).ok()?
        };
        if !bytes.is_multiple_of(layout.item_size) {
            return None;
        }
        strides.push(bytes / layout.item_size);
    }
    Some(strides)
}

/// A tensor's or an array's own memory, with no copy.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct View(pub Tensor);

#[pymethods]
impl View {
    /// `place` is the whole tensor's shape, and this shard's offset in it. `tag` is stored with the
    /// tensor, and tells Python what type to give it back as.
    #[new]
    fn new(
        data: &Bound<'_, PyAny>,
        place: Option<(Vec<usize>, Vec<usize>)>,
        tag: u8,
    ) -> PyResult<Self> {
        let py = data.py();
        let local = Local::of(data)?;
        let dtype = dtype_named(&local.layout.dtype)?;
        let shape = &local.layout.shape;

        let tensor = if local.layout.is_contiguous() {
            Tensor::new(local.span, dtype, &unpaired(dtype, shape))
        } else if dtype != Dtype::F4
            && let Some(strides) = element_strides(&local)
        {
            Tensor::strided(local.span, dtype, shape, &strides)
        } else {
            return Err(PyValueError::new_err(
                "its strides are negative or split elements; make it contiguous",
            ));
        };
        let mut tensor = tensor.or_raise(py)?;

        if let Some((whole, offset)) = place {
            let shard = tensor.shard_of(&unpaired(dtype, &whole), &unpaired(dtype, &offset));
            tensor = shard.or_raise(py)?;
        }
        Ok(Self(tensor.with_tag(tag)))
    }
}

pub(super) type Views<'py> = BTreeMap<String, Bound<'py, View>>;

pub(super) fn state_dict(views: Views<'_>) -> StateDict {
    views
        .into_iter()
        .map(|(name, view)| (name, view.get().0.clone()))
        .collect()
}

/// Copies of the views, made now.
#[pyfunction]
pub(super) fn copy_views(
    py: Python<'_>,
    views: Views<'_>,
    is_for_put: bool,
) -> PyResult<BTreeMap<String, View>> {
    let proc = proc(py)?;
    let rdma = rdma_client(py)?;
    let tensors = state_dict(views);
    check_settled(&tensors)?;

    let copies = if is_for_put {
        py.detach(|| copy_for_put(proc, &tensors))
    } else {
        py.detach(|| copy_of(rdma, &tensors))
    };
    Ok(copies
        .or_raise(py)?
        .into_iter()
        .map(|(name, copy)| (name, View(copy)))
        .collect())
}

/// A tensor, bytes, or a pickle with its value's digest.
#[derive(FromPyObject)]
pub(super) enum Given<'py> {
    Tensor(Bound<'py, View>),
    Bytes(PyBackedBytes),
    Pickle(PyBackedBytes, u64),
}

impl From<Given<'_>> for Value {
    fn from(given: Given<'_>) -> Self {
        match given {
            Given::Tensor(view) => Self::Tensor(view.get().0.clone()),
            Given::Bytes(bytes) => Self::Bytes(bytes.to_vec()),
            Given::Pickle(bytes, digest) => Self::Encoded {
                bytes: bytes.to_vec(),
                digest,
            },
        }
    }
}

/// Bytes as they are, a pickle in a tuple of one, and a tensor that the store allocated as its
/// memory, dtype, shape and tag.
pub(super) fn fetched(py: Python<'_>, value: Value) -> PyResult<Py<PyAny>> {
    let tensor = match value {
        Value::Tensor(tensor) => tensor,
        Value::Encoded { bytes, .. } => return (bytes,).into_py_any(py),
        other => return other.into_bytes().into_py_any(py),
    };

    let dtype = tensor.dtype();
    let (Some(name), Some(shape)) = (name_of(dtype), paired(dtype, tensor.shape())) else {
        let reason = format!(
            "torch has no dtype for {dtype} of shape {:?}",
            tensor.shape()
        );
        return Err(PyTypeError::new_err(reason));
    };

    let memory = lend(py, tensor.region().clone())?;
    (memory, name, shape, tensor.tag()).into_py_any(py)
}

pub(super) fn all_fetched(
    py: Python<'_>,
    values: impl IntoIterator<Item = (String, impl Into<Value>)>,
) -> PyResult<BTreeMap<String, Py<PyAny>>> {
    let mut objects = BTreeMap::new();
    for (name, value) in values {
        objects.insert(name, fetched(py, value.into())?);
    }
    Ok(objects)
}
