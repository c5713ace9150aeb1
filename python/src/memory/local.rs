//! Makes a region of any object that has memory to lend.

use actix_rdma::{Region, cuda::Stream};
use pyo3::{
    IntoPyObjectExt,
    exceptions::{PyTypeError, PyValueError},
    intern,
    prelude::*,
};

use super::{
    allocation, buffer, dlpack,
    layout::{Description, Layout},
    torch,
};
use crate::{callback::Kept, error::OrRaise};

/// An object's memory.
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

        if let Some((description, lease)) = buffer::lease(object)? {
            return Self::new(py, description, || {
                let lease = Py::new(py, lease)?.into_any();
                match torch::pin_under(object)? {
                    Some(pin) => Kept::wrap(py, (pin, lease).into_py_any(py)?),
                    None => Ok(lease),
                }
            });
        }

        let (description, keep_alive) = match torch::borrow(object)? {
            Some(tensor) => tensor,
            None if object.hasattr(intern!(py, "__dlpack__"))? => dlpack::export(object)?,
            None => {
                let kind = object.get_type().name()?;
                return Err(PyTypeError::new_err(format!(
                    "a {kind} is not memory; give a tensor, an array, or anything else with the \
                     buffer protocol or DLPack"
                )));
            }
        };
        Self::new(py, description, || Kept::wrap(py, keep_alive))
    }

    /// [`Self::of`] for a destination.
    pub fn writable(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let local = Self::of(object)?;
        if !local.writable {
            return Err(PyValueError::new_err(
                "the destination is read-only; give writable memory, such as a bytearray or a copy",
            ));
        }
        Ok(local)
    }

    /// `keep_alive` is called only for foreign memory. Memory from `alloc` has a region already.
    fn new(
        py: Python<'_>,
        description: Description,
        keep_alive: impl FnOnce() -> PyResult<Py<PyAny>>,
    ) -> PyResult<Self> {
        let writable = description.writable != Some(false);
        let extent = description.layout.extent();
        let start = description.first_element.wrapping_sub(extent.before_first);

        let span = match allocation::find(start, extent.len) {
            Some(region) => region,
            // SAFETY: the object has said that these bytes are its elements', and lends them until
            // the keep-alive is dropped. `Py` may be dropped on any thread. Python memory is never
            // behind a Rust reference. The stream is the default one or torch's, which lasts as
            // long as the process; the manual asks that an external one outlive the memory's use
            // here.
            #[allow(unsafe_code)]
            None => unsafe {
                let start = start as *mut u8;
                let span = if description.on_gpu {
                    Region::from_cuda(start, extent.len, writable, keep_alive()?).or_raise(py)?
                } else {
                    Region::from_raw(start, extent.len, writable, keep_alive()?)
                };
                span.set_stream(Stream::from_raw(description.stream));
                span
            },
        };

        Ok(Self {
            span,
            first: extent.before_first,
            writable,
            is_known_writable: description.writable == Some(true),
            layout: description.layout,
        })
    }
}
