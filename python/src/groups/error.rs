//! The errors of groups as exceptions.

use actix_collectives::Error;
use pyo3::prelude::*;

use crate::error::{Raise, exception};

impl Raise for Error {
    fn raise(&self, py: Python<'_>) -> PyErr {
        let class = match self {
            Self::Timeout { .. } => "GroupDeadlineError",
            Self::Gone { .. } => "RankGoneError",
            _ => "GroupError",
        };
        exception(py, class, self)
    }
}
