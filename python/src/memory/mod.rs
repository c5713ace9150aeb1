//! Python objects as local memory, with no copy: the buffer protocol, torch tensors and DLPack.

mod allocation;
mod buffer;
mod dlpack;
mod strided;

use std::borrow::Cow;

use actix_rdma::{Region, cuda::Stream};
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{PyByteArray, PyBytes, PyMemoryView},
};
use smallvec::SmallVec;

pub(crate) use self::{allocation::lend, strided::Staged};
use crate::{
    callback::{Kept, call},
    error::OrRaise,
};

/// How an array's elements lie in memory.
#[derive(Clone)]
pub(crate) struct Layout {
    /// As torch and numpy name it, such as `bfloat16`. It is `void` for any that they don't share.
    pub dtype: Cow<'static, str>,
    pub item_size: usize,
    pub shape: SmallVec<[usize; 4]>,
    /// In bytes.
    pub strides: SmallVec<[isize; 4]>,
}

impl Layout {
    /// `strides` of `None` means row-major, with no gaps.
    fn new(
        dtype: Cow<'static, str>,
        item_size: usize,
        shape: SmallVec<[usize; 4]>,
        strides: Option<SmallVec<[isize; 4]>>,
    ) -> Self {
        let dense = || {
            (1..=shape.len())
                .map(|dim| (shape[dim..].iter().product::<usize>() * item_size) as isize)
                .collect()
        };
        Self {
            dtype,
            item_size,
            strides: strides.unwrap_or_else(dense),
            shape,
        }
    }

    /// The size of the elements together.
    pub fn nbytes(&self) -> usize {
        self.shape.iter().product::<usize>() * self.item_size
    }

    /// The longest run of bytes that is in row-major order, and the number of dimensions that lie outside it.
    fn run(&self) -> (usize, usize) {
        let (mut run, mut outer) = (self.item_size, self.shape.len());
        while outer > 0 && (self.shape[outer - 1] == 1 || self.strides[outer - 1] == run as isize) {
            outer -= 1;
            run *= self.shape[outer];
        }
        (run, outer)
    }

    pub fn is_contiguous(&self) -> bool {
        self.run().1 == 0 || self.nbytes() == 0
    }

    /// Whether it is contiguous in some order of its dimensions.
    fn is_gapless(&self) -> bool {
        let mut dimensions: Vec<_> = self
            .strides
            .iter()
            .map(|stride| stride.unsigned_abs())
            .zip(&self.shape)
            .collect();
        dimensions.retain(|(_, size)| **size > 1);
        dimensions.sort();
        dimensions
            .into_iter()
            .try_fold(self.item_size, |run, (stride, size)| {
                (stride == run).then(|| run * size)
            })
            .is_some()
    }

    /// The bytes before the first element, and all that the elements reach over.
    fn reach(&self) -> (usize, usize) {
        if self.nbytes() == 0 {
            return (0, 0);
        }
        let steps = || {
            self.shape
                .iter()
                .zip(&self.strides)
                .map(|(size, stride)| (*size as isize - 1) * stride)
        };
        let before = steps()
            .filter(|step| *step < 0)
            .map(isize::unsigned_abs)
            .sum();
        (
            before,
            steps().map(isize::unsigned_abs).sum::<usize>() + self.item_size,
        )
    }
}

/// What an object says of its memory.
struct Found {
    first_element: usize,
    /// `None` if it can't say, as with DLPack before version 1.
    writable: Option<bool>,
    layout: Layout,
    on_gpu: bool,
    /// The CUDA stream that its owner works on it with, if not the default one.
    stream: usize,
}

/// An object's memory. It stays valid, and can't be resized, while any clone of its regions lives.
///
/// A region that is dropped without the GIL lets go of the object at Python's next call into this module.
#[derive(Clone)]
pub(crate) struct Local {
    /// All that the elements reach over, with any gaps.
    pub span: Region,
    /// Where in it the first element is.
    pub first: usize,
    /// Whether it may be a destination.
    pub writable: bool,
    /// Whether the object has said so itself.
    pub is_known_writable: bool,
    pub layout: Layout,
}

impl Local {
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = object.py();
        if let Some((found, lease)) = buffer::lease(object)? {
            return Self::new(py, found, || {
                let lease = Py::new(py, lease)?.into_any();
                match pin_under(object)? {
                    Some(pin) => {
                        Kept::wrap(py, (pin, lease).into_pyobject(py)?.into_any().unbind())
                    }
                    None => Ok(lease),
                }
            });
        }
        let (found, keep_alive) = match torch_tensor(object)? {
            Some(tensor) => tensor,
            None if object.hasattr(intern!(py, "__dlpack__"))? => dlpack::export(object)?,
            None => {
                let kind = object.get_type().name()?;
                let good =
                    "a tensor, an array, or anything else with the buffer protocol or DLPack";
                return Err(PyTypeError::new_err(format!(
                    "a {kind} is not memory; give {good}"
                )));
            }
        };
        Self::new(py, found, || Kept::wrap(py, keep_alive))
    }

    fn new(
        py: Python<'_>,
        found: Found,
        keep_alive: impl FnOnce() -> PyResult<Py<PyAny>>,
    ) -> PyResult<Self> {
        let Found {
            first_element,
            writable,
            layout,
            on_gpu,
            stream,
        } = found;
        let is_known_writable = writable == Some(true);
        let writable = writable != Some(false);
        let (first, len) = layout.reach();
        let start = first_element.wrapping_sub(first);
        let span = match allocation::find(start, len) {
            Some(region) => region,
            // SAFETY: the object has said that these bytes are its elements', and lends them until the keep-alive is
            // dropped. `Py` may be dropped on any thread. Python memory is never behind a Rust reference. The stream
            // is the default one or torch's, which lasts as long as the process; the manual asks that an external one
            // outlive the memory's use here.
            #[allow(unsafe_code)]
            None => unsafe {
                let span = match on_gpu {
                    true => Region::from_cuda(start as *mut u8, len, writable, keep_alive()?)
                        .or_raise(py)?,
                    false => Region::from_raw(start as *mut u8, len, writable, keep_alive()?),
                };
                span.set_stream(Stream::from_raw(stream));
                span
            },
        };
        Ok(Self {
            span,
            first,
            writable,
            is_known_writable,
            layout,
        })
    }

    /// [`Self::of`] for a destination.
    pub fn writable(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let read_only =
            "the destination is read-only; give writable memory, such as a bytearray or a copy";
        Some(Self::of(object)?)
            .filter(|local| local.writable)
            .ok_or_else(|| PyValueError::new_err(read_only))
    }

    /// The elements in row-major order, as one region. Strided ones need a stand-in, for their first `len` bytes.
    pub fn dense(self, py: Python<'_>, len: usize) -> PyResult<(Region, Option<Staged>)> {
        if self.layout.is_contiguous() {
            return Ok((self.span, None));
        }
        let staging = Region::from(
            crate::rdma::client(py)?
                .alloc(len.min(self.layout.nbytes()))
                .or_raise(py)?,
        );
        Ok((staging.clone(), Some(Staged::new(self, staging))))
    }

    /// The elements in row-major order, as a source: strided ones are copied now.
    pub fn gathered(self, py: Python<'_>) -> PyResult<Region> {
        let (region, staged) = self.dense(py, usize::MAX)?;
        if let Some(staged) = &staged {
            py.detach(|| staged.gather()).or_raise(py)?;
        }
        Ok(region)
    }
}

/// An array from `tensor.numpy()` holds the tensor, which is not enough to keep its memory in place.
fn pin_under<'py>(view: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    static PIN_UNDER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if view.is_instance_of::<PyByteArray>() || view.is_instance_of::<PyBytes>() {
        return Ok(None);
    }
    let py = view.py();
    let link = if view.is_instance_of::<PyMemoryView>() {
        intern!(py, "obj")
    } else {
        intern!(py, "base")
    };
    let Some(lender) = view.getattr(link).ok().filter(|lender| !lender.is_none()) else {
        return Ok(None);
    };
    let pin = call(
        PIN_UNDER.import(py, "actix_mesh._tensors", "pin_under")?,
        (lender,),
    )?;
    Ok(Some(pin).filter(|pin| !pin.is_none()))
}

/// Torch's own DLPack export refuses Parameters, and doesn't keep a storage from being resized.
fn torch_tensor(object: &Bound<'_, PyAny>) -> PyResult<Option<(Found, Py<PyAny>)>> {
    static BORROW: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    type Borrowed = (
        usize,
        bool,
        String,
        usize,
        Vec<usize>,
        Vec<isize>,
        bool,
        usize,
        Py<PyAny>,
    );
    let borrowed = call(
        BORROW.import(object.py(), "actix_mesh._tensors", "borrow")?,
        (object,),
    )?;
    let Some(borrowed) = borrowed.extract::<Option<Borrowed>>()? else {
        return Ok(None);
    };
    let (first_element, writable, dtype, item_size, shape, strides, on_gpu, stream, keep_alive) =
        borrowed;
    let strides = strides
        .iter()
        .map(|stride| stride * item_size as isize)
        .collect();
    let layout = Layout::new(dtype.into(), item_size, shape.into(), Some(strides));
    Ok(Some((
        Found {
            first_element,
            writable: Some(writable),
            layout,
            on_gpu,
            stream,
        },
        keep_alive,
    )))
}

/// The name that torch and numpy share for a kind of number and its size in bytes.
fn dtype_name(kind: u8, size: usize) -> &'static str {
    let sized = |names: [&'static str; 5]| {
        names
            .get(size.trailing_zeros() as usize)
            .filter(|_| size.is_power_of_two())
            .copied()
    };
    let name = match kind {
        b'i' => sized(["int8", "int16", "int32", "int64", "void"]),
        b'u' => sized(["uint8", "uint16", "uint32", "uint64", "void"]),
        b'f' => sized(["void", "float16", "float32", "float64", "void"]),
        b'c' => sized(["void", "void", "complex32", "complex64", "complex128"]),
        b'b' => Some("bool"),
        _ => None,
    };
    name.unwrap_or("void")
}

/// Lets go of the objects whose regions were dropped on other threads. Any call into this module does that first.
#[pyfunction]
fn release_dropped() {}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(release_dropped, module)?)?;
    module.add_function(wrap_pyfunction!(allocation::alloc, module)?)
}
