//! The numbers that Python's reporter looks at. The work itself never calls Python.

use pyo3::prelude::*;

#[pyclass(frozen, module = "actix_mesh._native")]
#[derive(Default)]
pub(super) struct Progress(pub actix_tensor_store::Progress);

#[pymethods]
impl Progress {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// The bytes done and the total, once that is known.
    fn get(&self) -> Option<(usize, usize)> {
        self.0.get()
    }

    /// Whether work that was given it goes on.
    fn is_in_use(&self) -> bool {
        self.0.is_shared()
    }
}
