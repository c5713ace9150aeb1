//! Turns Rust's errors into the exceptions of `actix_mesh.errors`.

use std::{convert::Infallible, fmt::Display};

use actix_mesh::{Cause, Error, Fault, SendError};
use actix_mesh_runtime::Forked;
use actix_rdma::{ErrorKind, Failed, Region};
use pyo3::{
    exceptions::{PyMemoryError, PyValueError},
    prelude::*,
    types::PyTuple,
};

use crate::callback::call;

/// An error that has a Python exception.
pub(crate) trait Raise: Display + Send + 'static {
    fn raise(&self, py: Python<'_>) -> PyErr;
}

/// For `result.or_raise(py)?`.
pub(crate) trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T, E: Raise> OrRaise<T> for Result<T, E> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| error.raise(py))
    }
}

/// Builds the exception that `actix_mesh.errors` calls `class`.
pub(crate) fn exception_with<'py>(
    py: Python<'py>,
    class: &str,
    args: impl IntoPyObject<'py, Output = Bound<'py, PyTuple>, Error = PyErr>,
) -> PyErr {
    let built = py
        .import("actix_mesh.errors")
        .and_then(|errors| call(&errors.getattr(class)?, args));

    match built {
        Ok(exception) => PyErr::from_value(exception),
        Err(failure) => failure,
    }
}

/// The same, for a class that takes only a message.
pub(crate) fn exception(py: Python<'_>, class: &str, message: impl Display) -> PyErr {
    exception_with(py, class, (message.to_string(),))
}

pub(crate) fn forked(py: Python<'_>) -> PyErr {
    exception(py, "ForkError", Cause::Forked)
}

impl Raise for Forked {
    fn raise(&self, py: Python<'_>) -> PyErr {
        forked(py)
    }
}

impl Raise for Infallible {
    fn raise(&self, _: Python<'_>) -> PyErr {
        match *self {}
    }
}

/// The exception for a failed message, with `text` as its message.
pub(crate) fn send_failure(py: Python<'_>, error: &SendError, text: String) -> PyErr {
    match error.fault() {
        Fault::Ended(Cause::Forked) => forked(py),
        Fault::Timeout(_) => exception(py, "DeadlineError", text),
        _ => exception_with(py, "DeliveryError", (text, error.is_undelivered())),
    }
}

impl Raise for SendError {
    fn raise(&self, py: Python<'_>) -> PyErr {
        send_failure(py, self, self.to_string())
    }
}

impl Raise for Error {
    fn raise(&self, py: Python<'_>) -> PyErr {
        match self {
            Self::Send(error) => error.raise(py),
            Self::NotRunning(Cause::Forked) => forked(py),
            Self::Setting(_) | Self::Shape(_) | Self::Name { .. } => {
                PyValueError::new_err(self.to_string())
            }
            Self::Plugin(error) if error.is::<actix_mesh::SettingError>() => {
                PyValueError::new_err(self.to_string())
            }
            Self::Spawn { .. } | Self::HostGone { .. } | Self::Actor { .. } | Self::Join(_) => {
                exception(py, "SpawnError", self)
            }
            _ => exception(py, "MeshError", self),
        }
    }
}

impl Raise for actix_rdma::Error {
    fn raise(&self, py: Python<'_>) -> PyErr {
        let class = match self.kind() {
            ErrorKind::NotRunning(Cause::Forked) => return forked(py),
            ErrorKind::Range(_) | ErrorKind::Invalid(_) => {
                return PyValueError::new_err(self.to_string());
            }
            ErrorKind::Exhausted(_) => return PyMemoryError::new_err(self.to_string()),
            ErrorKind::Revoked => "RevokedError",
            ErrorKind::Stale => "StaleError",
            ErrorKind::ReadOnly | ErrorKind::NotOwner => "AccessError",
            ErrorKind::OwnerGone(_) => "OwnerGoneError",
            ErrorKind::Timeout(_) => "DeadlineError",
            _ => "RdmaError",
        };
        exception(py, class, self)
    }
}

impl Raise for Failed<Region> {
    fn raise(&self, py: Python<'_>) -> PyErr {
        self.error.raise(py)
    }
}
