//! The sending end of a future whose work is Python code.

use std::fmt;

use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::sync::oneshot;

use crate::error::Raise;

/// An exception that Python code has raised.
pub(super) struct Raised {
    exception: Py<PyAny>,
    /// For the log, which a thread without the GIL may have to write.
    text: String,
}

impl fmt::Display for Raised {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Raise for Raised {
    fn raise(&self, py: Python<'_>) -> PyErr {
        PyErr::from_value(self.exception.bind(py).clone())
    }
}

type Outcome = Result<Py<PyAny>, Raised>;

/// Ends the one `Future` that is made of it. A cancellation of that future shows only then,
/// unless the promise is detached. Dropping the promise ends the future with `None`.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(crate) struct Promise {
    /// The work touches none of the caller's memory, so the caller need not wait for it.
    pub(super) is_detached: bool,
    sender: Mutex<Option<oneshot::Sender<Outcome>>>,
    receiver: Mutex<Option<oneshot::Receiver<Outcome>>>,
}

#[pymethods]
impl Promise {
    #[new]
    #[pyo3(signature = (*, detached=false))]
    fn new(detached: bool) -> Self {
        let (sender, receiver) = oneshot::channel();
        Self {
            is_detached: detached,
            sender: Mutex::new(Some(sender)),
            receiver: Mutex::new(Some(receiver)),
        }
    }

    fn succeed(&self, value: Py<PyAny>) {
        self.end(Ok(value));
    }

    fn fail(&self, error: Py<PyAny>, text: String) {
        self.end(Err(Raised {
            exception: error,
            text,
        }));
    }
}

impl Promise {
    fn end(&self, outcome: Outcome) {
        let sender = self.sender.lock().take();
        if let Some(sender) = sender {
            let _nobody_waits = sender.send(outcome);
        }
    }

    /// The receiving end, which only the first call gets.
    pub(super) fn take_receiver(&self) -> Option<oneshot::Receiver<Outcome>> {
        self.receiver.lock().take()
    }
}
