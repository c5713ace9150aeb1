//! Tells Python which procs have died. The package's `_deaths.py` is the other half.

use std::sync::mpsc::{Receiver, Sender, channel};

use actix_mesh::Cause;
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::{background::background, convert::parse_id, process::proc};

/// How a proc ended: the cause in words, whether it was a clean stop, and the exit status or the
/// signal if one is known.
type End = (String, bool, Option<i32>, Option<i32>);

fn describe(cause: &Cause) -> End {
    let text = cause.to_string();
    match *cause {
        Cause::ShutDown | Cause::LocalStop | Cause::Forked => (text, true, None, None),
        Cause::Exited(status) => (text, false, Some(status), None),
        Cause::Killed(signal) => (text, false, None, Some(signal)),
        _ => (text, false, None, None),
    }
}

/// The ends of the procs that are watched, in the order in which they become known.
#[pyclass(frozen, module = "actix_mesh._native")]
struct Ends {
    sender: Sender<(String, End)>,
    receiver: Mutex<Receiver<(String, End)>>,
}

#[pymethods]
impl Ends {
    #[new]
    fn new() -> Self {
        let (sender, receiver) = channel();
        let receiver = Mutex::new(receiver);
        Self { sender, receiver }
    }

    fn watch(&self, py: Python<'_>, id: String) -> PyResult<()> {
        let ended = proc(py)?.ended(parse_id(&id)?);
        let sender = self.sender.clone();

        background(py)?.spawn(async move {
            let _nobody_listens = sender.send((id, describe(&ended.await)));
        });
        Ok(())
    }

    /// Blocks, without the GIL, for the next proc's id and end.
    fn next(&self, py: Python<'_>) -> (String, End) {
        let next = py.detach(|| self.receiver.lock().recv());
        next.expect("this holds a sender")
    }
}

/// How the proc ended, if it is known to have.
#[pyfunction]
fn end_of(py: Python<'_>, id: &str) -> PyResult<Option<End>> {
    let cause = proc(py)?.cause_of_death(parse_id(id)?);
    Ok(cause.as_ref().map(describe))
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Ends>()?;
    module.add_function(wrap_pyfunction!(end_of, module)?)
}
