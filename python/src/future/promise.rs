//! Futures whose work is Python code.

use std::fmt;

use futures_util::FutureExt;
use parking_lot::Mutex;
use pyo3::prelude::*;
use tokio::sync::oneshot;

use super::Future;
use crate::error::Raise;

/// An exception, and its text for a thread that has no GIL.
struct Raised(Py<PyAny>, String);

impl fmt::Display for Raised {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.1)
    }
}

impl Raise for Raised {
    fn raise(&self, py: Python<'_>) -> PyErr {
        PyErr::from_value(self.0.bind(py).clone())
    }
}

type Outcome = Result<Py<PyAny>, Raised>;

/// Ends the one `Future` that is made of it. A cancellation shows only then, and dropping it gives `None`.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(crate) struct Promise {
    sender: Mutex<Option<oneshot::Sender<Outcome>>>,
    receiver: Mutex<Option<oneshot::Receiver<Outcome>>>,
}

#[pymethods]
impl Promise {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = oneshot::channel();
        Self {
            sender: Mutex::new(Some(sender)),
            receiver: Mutex::new(Some(receiver)),
        }
    }

    fn succeed(&self, value: Py<PyAny>) {
        self.end(Ok(value));
    }

    fn fail(&self, error: Py<PyAny>, text: String) {
        self.end(Err(Raised(error, text)));
    }
}

impl Promise {
    fn end(&self, outcome: Outcome) {
        let sender = self.sender.lock().take();
        if let Some(sender) = sender {
            let _ = sender.send(outcome);
        }
    }

    pub(super) fn future(&self) -> Option<Future> {
        let receiver = self.receiver.lock().take()?;
        let outcome = receiver.map(|outcome| outcome.ok().transpose());
        Some(Future::watch(outcome, |_, value| Ok(value)).on_cancel(|| ()))
    }
}
