//! The Rust half of `actix_mesh.metrics`.

use std::{convert::Infallible, io};

use actix_mesh_metrics::{Server, gather, serve};
use parking_lot::Mutex;
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::future::Future;

#[pyclass(frozen, module = "actix_mesh._native")]
struct MetricsServer {
    #[pyo3(get)]
    address: String,
    /// `None` once it is closed.
    server: Mutex<Option<Server>>,
}

#[pymethods]
impl MetricsServer {
    #[new]
    fn new(py: Python<'_>, address: &str) -> PyResult<Self> {
        match py.detach(|| serve(address)) {
            Ok(server) => Ok(Self {
                address: server.address().to_string(),
                server: Mutex::new(Some(server)),
            }),
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
                Err(PyValueError::new_err(error.to_string()))
            }
            Err(error) => Err(error.into()),
        }
    }

    fn close(&self, py: Python<'_>) {
        let server = self.server.lock().take();
        py.detach(|| drop(server));
    }
}

/// What a scrape would get.
#[pyfunction]
fn metrics_text(py: Python<'_>) -> PyResult<Future> {
    let text = async { Ok::<_, Infallible>(gather().await.to_text()) };
    Future::spawn(py, text, |_, text| Ok(text))
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<MetricsServer>()?;
    module.add_function(wrap_pyfunction!(metrics_text, module)?)
}
