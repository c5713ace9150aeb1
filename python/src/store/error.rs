//! The store's errors as exceptions.

use std::fmt;

use actix_mesh::{Cause, Fault, SendError};
use actix_tensor_store::{Error, Store};
use pyo3::{
    exceptions::{PyKeyError, PyKeyboardInterrupt, PyValueError},
    prelude::*,
};

use crate::error::{Raise, exception, forked};

/// The controller's name. The `$` keeps users' actors from taking it.
pub(super) const STORE: &str = Store::SERVED;

impl Raise for Error {
    fn raise(&self, py: Python<'_>) -> PyErr {
        match self {
            Self::MissingKey(key) => PyKeyError::new_err(key.to_string()),
            Self::Mismatch { .. } | Self::Invalid(_) => PyValueError::new_err(self.to_string()),
            Self::NotRunning(Cause::Forked) => forked(py),
            Self::Rdma(error) => error.raise(py),
            Self::Send(error) if found_no_controller(error) => {
                let reason = "no store is running; call store.initialize() in the main process, or \
                              store.connect() to use one that is served. \
                              Under a launcher, call join() on every rank and initialize() on \
                              rank 0, and have the others wait for that";
                exception(py, "StoreError", reason)
            }
            Self::Send(error) => error.raise(py),
            Self::Mixed(cause) => {
                // Building the cause runs Python code, and a Ctrl-C in that must not be wrapped.
                let cause = cause.raise(py);
                if cause.is_instance_of::<PyKeyboardInterrupt>(py) {
                    return cause;
                }

                let error = exception(py, "MixedError", self);
                error.set_cause(py, Some(cause));
                error
            }
            Self::SourceLost(_) => exception(py, "_SourceLostError", self),
            Self::Timeout { .. } => exception(py, "DeadlineError", self),
            Self::Full { .. } => exception(py, "StoreFullError", self),
            Self::VersionGone(_) => exception(py, "VersionGoneError", self),
            _ => exception(py, "StoreError", self),
        }
    }
}

fn found_no_controller(error: &SendError) -> bool {
    let is_absent = matches!(
        error.fault(),
        Fault::NoSuchActor | Fault::Ended(Cause::Stopped)
    );
    is_absent && error.actor().name() == STORE
}

/// An error in which a missing name comes with advice, where a bare `KeyError` would say too
/// little.
#[derive(Debug)]
pub(super) enum Explained {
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

/// For the use of a publisher, a subscriber or a pull after its end.
pub(super) fn closed() -> PyErr {
    PyValueError::new_err("it has been closed")
}
