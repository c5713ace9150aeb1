//! How the output of a Rust future becomes a Python value or exception.
//!
//! That step may run Python code, such as unpickling, in which a Ctrl-C can land. The interrupt
//! belongs to the wait and not to the operation. So the step gives back what is left to do, and
//! the next wait takes it up again.

use pyo3::{exceptions::PyKeyboardInterrupt, prelude::*};

use crate::{callback::call, error::Raise};

pub(super) type Outcome = PyResult<Py<PyAny>>;

/// What a Rust future ended with, on its way to a thread that has the GIL.
pub(super) trait Ending: Send {
    fn into_python(self: Box<Self>, py: Python<'_>) -> Result<Outcome, Interrupted>;

    /// Disposes of it when nobody is left to see it.
    fn abandon(self: Box<Self>);
}

/// A Ctrl-C that landed while Python code was making an outcome.
pub(super) struct Interrupted {
    pub interrupt: PyErr,
    /// What the next wait must take up again.
    pub rest: Box<dyn Ending>,
}

fn unless_interrupted(
    py: Python<'_>,
    outcome: Outcome,
    rest: impl FnOnce() -> Box<dyn Ending>,
) -> Result<Outcome, Interrupted> {
    match outcome {
        Err(interrupt) if interrupt.is_instance_of::<PyKeyboardInterrupt>(py) => Err(Interrupted {
            interrupt,
            rest: rest(),
        }),
        outcome => Ok(outcome),
    }
}

/// A future's result, and the function that makes a Python object of its value.
pub(super) struct Unconverted<T, E, F> {
    pub result: Result<T, E>,
    pub convert: F,
}

impl<T, E, F> Ending for Unconverted<T, E, F>
where
    T: Send + 'static,
    E: Raise,
    F: FnOnce(Python<'_>, T) -> Outcome + Send + 'static,
{
    fn into_python(self: Box<Self>, py: Python<'_>) -> Result<Outcome, Interrupted> {
        match self.result {
            Ok(value) => Ok((self.convert)(py, value)),
            Err(ref error) => unless_interrupted(py, Err(error.raise(py)), || self),
        }
    }

    fn abandon(self: Box<Self>) {
        if let Err(error) = self.result {
            tracing::warn!("an operation failed, and nobody waited for it: {error}");
        }
    }
}

/// A value that has been converted already.
impl Ending for Py<PyAny> {
    fn into_python(self: Box<Self>, _: Python<'_>) -> Result<Outcome, Interrupted> {
        Ok(Ok(*self))
    }

    fn abandon(self: Box<Self>) {}
}

/// An ending whose value is still to be passed through a Python function.
pub(super) struct Then {
    first: Box<dyn Ending>,
    function: Py<PyAny>,
}

impl Then {
    pub fn boxed(first: Box<dyn Ending>, function: Py<PyAny>) -> Box<dyn Ending> {
        Box::new(Self { first, function })
    }
}

impl Ending for Then {
    fn into_python(self: Box<Self>, py: Python<'_>) -> Result<Outcome, Interrupted> {
        let Self { first, function } = *self;

        match first.into_python(py) {
            Ok(Ok(value)) => {
                let outcome = call(function.bind(py), (&value,)).map(Bound::unbind);
                unless_interrupted(py, outcome, || Self::boxed(Box::new(value), function))
            }
            Ok(Err(error)) => Ok(Err(error)),
            Err(Interrupted { interrupt, rest }) => Err(Interrupted {
                interrupt,
                rest: Self::boxed(rest, function),
            }),
        }
    }

    fn abandon(self: Box<Self>) {
        self.first.abandon();
    }
}
