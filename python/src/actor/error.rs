//! Why a call or a spawn has no result.

use std::fmt;

use actix_mesh::{ActorId, SendError};
use pyo3::{prelude::*, types::PyBytes};

use super::places::Place;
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
        /// For a constructor, this is not the actor that the message went to.
        actor: ActorId,
        endpoint: String,
        place: Option<Place>,
    },
    /// The proc could not make room for the actor.
    Refused(String),
}

impl fmt::Display for CallError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Raised(raised) => write!(f, "{} raised\n{}", raised.place, raised.traceback),
            Self::Send {
                error,
                actor,
                endpoint,
                place,
            } => {
                let outcome = if error.is_undelivered() {
                    "not delivered"
                } else {
                    "outcome unknown"
                };

                write!(f, "{endpoint}() of actor {:?}", actor.name())?;
                if let Some(place) = place {
                    write!(f, " at {place}")?;
                }
                write!(f, " on {}: {outcome}: {}", actor.proc(), error.fault())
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
                    &raised.actor,
                    raised.rank,
                );
                exception_with(py, "ActorError", arguments)
            }
            Self::Send {
                error,
                actor,
                place,
                ..
            } => {
                let failure = send_failure(py, error, self.to_string());
                let rank = place.as_ref().map(|place| place.0.rank());

                let named = failure.value(py).setattr("actor", actor.name());
                let ranked = failure.value(py).setattr("rank", rank);
                named.and(ranked).err().unwrap_or(failure)
            }
            Self::Refused(reason) => exception(py, "SpawnError", reason),
        }
    }
}
