//! The Rust half of `actix_mesh.store`.

mod filling;
mod keyed;
mod publisher;
mod subscriber;
mod tensor;

use std::fmt;

use actix_mesh::{Cause, Fault};
use actix_tensor_store::Error;
use pyo3::{
    exceptions::{PyKeyError, PyKeyboardInterrupt, PyValueError},
    prelude::*,
};

use crate::error::{Raise, exception, forked};

/// The controller's name. The `$` keeps users' actors from taking it.
const STORE: &str = "$store";

impl Raise for Error {
    fn raise(&self, py: Python<'_>) -> PyErr {
        let class = match self {
            Self::MissingKey(key) => return PyKeyError::new_err(key.clone()),
            Self::Mismatch { .. } | Self::Invalid(_) => {
                return PyValueError::new_err(self.to_string());
            }
            Self::NotRunning(Cause::Forked) => return forked(py),
            Self::Rdma(error) => return error.raise(py),
            Self::Send(error)
                if error.actor().name() == STORE
                    && matches!(
                        error.fault(),
                        Fault::NoSuchActor | Fault::Ended(Cause::Stopped)
                    ) =>
            {
                return exception(
                    py,
                    "StoreError",
                    "no store is running; call store.initialize() in the main process",
                );
            }
            Self::Send(error) => return error.raise(py),
            Self::Mixed(cause) => {
                let cause = cause.raise(py);
                if cause.is_instance_of::<PyKeyboardInterrupt>(py) {
                    return cause;
                }
                let error = exception(py, "MixedError", self);
                error.set_cause(py, Some(cause));
                return error;
            }
            Self::Timeout { .. } => "DeadlineError",
            Self::Full { .. } => "StoreFullError",
            Self::VersionGone(_) => "VersionGoneError",
            _ => "StoreError",
        };
        exception(py, class, self)
    }
}

/// An error in which a missing name comes with its cure, where a bare `KeyError` would say too little.
#[derive(Debug)]
enum Explained {
    Missing(String),
    Other(Error),
}

impl fmt::Display for Explained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing(text) => text.fmt(f),
            Self::Other(error) => error.fmt(f),
        }
    }
}

impl Raise for Explained {
    fn raise(&self, py: Python<'_>) -> PyErr {
        match self {
            Self::Missing(text) => PyKeyError::new_err(text.clone()),
            Self::Other(error) => error.raise(py),
        }
    }
}

fn closed() -> PyErr {
    PyValueError::new_err("it has been closed")
}

fn none(py: Python<'_>, (): ()) -> PyResult<Py<PyAny>> {
    Ok(py.None())
}

/// Bytes, or text with a unit.
#[derive(FromPyObject)]
enum Size {
    Bytes(i128),
    Text(String),
}

fn memory_limit(limit: Option<Size>) -> PyResult<Option<usize>> {
    let bytes = |limit| match limit {
        Size::Bytes(bytes) => usize::try_from(bytes).map_err(|_| bytes.to_string()),
        Size::Text(text) => actix_mesh::plugin::parse_size(text.trim()).ok_or(format!("{text:?}")),
    };
    let refuse = |given| {
        PyValueError::new_err(format!(
            "a memory limit is bytes, or text such as \"8 GiB\", not {given}"
        ))
    };
    limit.map(bytes).transpose().map_err(refuse)
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<tensor::View>()?;
    module.add_class::<keyed::Store>()?;
    module.add_class::<publisher::Prepared>()?;
    module.add_class::<publisher::Publisher>()?;
    module.add_class::<subscriber::Subscriber>()?;
    module.add_class::<subscriber::Reserved>()?;
    module.add_function(wrap_pyfunction!(tensor::copy_views, module)?)?;
    module.add_function(wrap_pyfunction!(keyed::save_checkpoint, module)?)?;
    module.add_function(wrap_pyfunction!(keyed::load_checkpoint, module)?)
}
