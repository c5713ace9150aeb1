//! Why a call or a spawn has no result.

use std::{fmt, sync::Arc};

use actix_mesh::SendError;
use pyo3::{prelude::*, types::PyBytes};

use crate::{
    error::{Raise, exception, exception_with, send_failure},
    hosting::Raised,
};

pub(super) enum CallError {
    /// The endpoint or the constructor raised.
    Raised(Box<Raised>),
    /// The message, or its reply, didn't arrive.
    Send {
        error: SendError,
        endpoint: Arc<str>,
    },
    /// The proc could not make room for the actor.
    Refused(String),
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Raised(raised) => write!(f, "{} raised\n{}", raised.place, raised.traceback),
            Self::Send { error, endpoint } => {
                let outcome = if error.is_undelivered() {
                    "not delivered"
                } else {
                    "outcome unknown"
                };
                let actor = error.actor();
                let fault = error.fault();
                write!(f, "{endpoint}() of actor {actor}: {outcome}: {fault}")
            }
            Self::Refused(reason) => f.write_str(reason),
        }
    }
}

impl Raise for CallError {
    fn raise(&self, py: Python<'_>) -> PyErr {
        match self {
            Self::Raised(raised) => {
                let arguments = (
                    &raised.place,
                    &raised.type_name,
                    &raised.message,
                    &raised.traceback,
                    PyBytes::new(py, &raised.pickled),
                );
                exception_with(py, "ActorError", arguments)
            }
            Self::Send { error, .. } => send_failure(py, error, self.to_string()),
            Self::Refused(reason) => exception(py, "SpawnError", reason),
        }
    }
}
