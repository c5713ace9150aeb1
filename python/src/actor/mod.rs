//! Python actors. Each is an actix actor whose context is polled by the Python thread that runs its endpoints.

mod endpoint;
mod host;
mod mailbox;

use std::{fmt, sync::Arc};

use bytes::Bytes;
use pyo3::{prelude::*, types::PyBytes};
use serde::{Deserialize, Serialize};

pub(crate) use self::host::Hosting;
use crate::error::{Raise, exception_with};

/// A call of an endpoint.
#[derive(Clone, actix::Message, Serialize, Deserialize)]
#[rtype(result = "Result<Bytes, Box<Raised>>")]
struct Call {
    endpoint: Arc<str>,
    /// The pickled pair of positional and keyword arguments.
    arguments: Bytes,
    wants_reply: bool,
}

/// An exception from an endpoint or a constructor.
#[derive(Serialize, Deserialize)]
struct Raised {
    /// The actor and the method.
    place: String,
    type_name: String,
    message: String,
    traceback: String,
    /// Empty if it couldn't be pickled.
    pickled: Bytes,
}

/// What `actix_mesh._serving.describe` makes of an exception.
type Description = (String, String, String, String, Vec<u8>);

impl From<Description> for Box<Raised> {
    fn from((place, type_name, message, traceback, pickled): Description) -> Self {
        Box::new(Raised {
            place,
            type_name,
            message,
            traceback,
            pickled: pickled.into(),
        })
    }
}

/// Why a call has no result.
enum CallError {
    Raised(Box<Raised>),
    /// The error, and the endpoint's name.
    Send(actix_mesh::SendError, Arc<str>),
    /// The proc could not make room for the actor.
    Refused(String),
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Raised(raised) => write!(f, "{} raised\n{}", raised.place, raised.traceback),
            Self::Send(error, endpoint) => {
                let outcome = if error.is_undelivered() {
                    "not delivered"
                } else {
                    "outcome unknown"
                };
                write!(
                    f,
                    "{endpoint}() of actor {}: {outcome}: {}",
                    error.actor(),
                    error.fault()
                )
            }
            Self::Refused(reason) => f.write_str(reason),
        }
    }
}

impl Raise for CallError {
    fn raise(&self, py: Python<'_>) -> PyErr {
        match self {
            Self::Raised(raised) => {
                let Raised {
                    place,
                    type_name,
                    message,
                    traceback,
                    pickled,
                } = &**raised;
                exception_with(
                    py,
                    "ActorError",
                    (
                        place,
                        type_name,
                        message,
                        traceback,
                        PyBytes::new(py, pickled),
                    ),
                )
            }
            Self::Send(error, _) => crate::error::send_failure(py, error, self.to_string()),
            Self::Refused(reason) => crate::error::exception(py, "SpawnError", reason),
        }
    }
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<endpoint::Actors>()?;
    module.add_class::<endpoint::Endpoint>()?;
    module.add_class::<host::Order>()?;
    module.add_class::<mailbox::Delivery>()?;
    module.add_function(wrap_pyfunction!(host::spawn_actors, module)?)?;
    module.add_function(wrap_pyfunction!(mailbox::next_mail, module)?)?;
    module.add_function(wrap_pyfunction!(mailbox::close_mailbox, module)?)
}
