//! Rust futures as Python futures, to await or to block on.
//!
//! The thread that waits does the polling, so a result takes no detour through a helper thread.

mod doorbell;
mod promise;
mod signal;
mod spin;
mod work;

use std::{
    cell::Cell,
    convert::Infallible,
    future::Future as RustFuture,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use pyo3::{
    IntoPyObjectExt, PyTraverseError, PyVisit,
    exceptions::{PyStopIteration, PyValueError, asyncio::CancelledError},
    prelude::*,
    types::{PyGenericAlias, PyTuple, PyType},
};

use self::{
    doorbell::Doorbell,
    signal::Listener,
    work::{Ending, Interrupted, Outcome, Settled, Work, unless_interrupted},
};
pub(crate) use self::{doorbell::Event, promise::Promise, signal::block_on, spin::spin};
use crate::{
    callback::call,
    error::{Raise, exception},
    process::background,
};

/// How often a blocked thread looks for Ctrl-C.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);
/// Awaits in a row that may end without giving the loop's other tasks a turn.
const AWAITS_PER_TURN: u8 = 16;

thread_local!(static AWAITS: Cell<u8> = const { Cell::new(0) });

struct Ended<T, E, F>(Result<T, E>, F);

impl<T: Send + 'static, E: Raise, F: FnOnce(Python<'_>, T) -> Outcome + Send + 'static> Ending
    for Ended<T, E, F>
{
    fn into_python(self: Box<Self>, py: Python<'_>) -> Result<Outcome, Interrupted> {
        match *self {
            Self(Ok(value), convert) => Ok(convert(py, value)),
            Self(Err(ref error), _) => unless_interrupted(py, Err(error.raise(py)), || self),
        }
    }

    fn abandon(self: Box<Self>) {
        if let Err(error) = self.0 {
            tracing::warn!("an operation failed, and nobody waited for it: {error}");
        }
    }
}

/// What a future's `convert` may return.
pub(crate) trait Value: for<'py> IntoPyObject<'py> {}
impl<T: for<'py> IntoPyObject<'py>> Value for T {}

enum State {
    Ready(Settled),
    Started(Work),
}

/// An operation that has started. Await it, or block with `get`. Dropping it cancels nothing.
#[pyclass(frozen, weakref, subclass, module = "actix_mesh")]
pub(crate) struct Future(State);

impl Future {
    pub fn ready(py: Python<'_>, outcome: PyResult<Py<PyAny>>) -> Self {
        Self(State::Ready(Settled::new(py, outcome)))
    }

    /// For a future whose work goes on unpolled, and whose polls are short: they hold the GIL.
    ///
    /// `convert` runs once, on the thread that waits. Python code belongs in [`Self::then`], which survives Ctrl-C.
    /// Cancelling drops the future, unless there is an [`Self::on_cancel`].
    pub fn watch<T: Send + 'static, E: Raise, V: Value>(
        future: impl RustFuture<Output = Result<T, E>> + Send + 'static,
        convert: impl FnOnce(Python<'_>, T) -> PyResult<V> + Send + 'static,
    ) -> Self {
        let convert = |py: Python<'_>, value| convert(py, value)?.into_py_any(py);
        Self(State::Started(Work::new(
            future
                .map(|result| Box::new(Ended(result, convert)) as _)
                .boxed(),
        )))
    }

    /// [`Self::watch`] for a future that can't fail, and whose value is of no interest.
    pub fn after(future: impl RustFuture + Send + 'static) -> Self {
        Self::watch(future.map(|_| Ok::<_, Infallible>(())), |py, ()| {
            Ok(py.None())
        })
    }

    /// For a future that needs polling to get on: the background thread runs it, with tokio's timers and I/O.
    ///
    /// Cancelling drops the future there, and shows in Python only after that.
    pub fn spawn<T: Send + 'static, E: Raise, V: Value>(
        py: Python<'_>,
        future: impl RustFuture<Output = Result<T, E>> + Send + 'static,
        convert: impl FnOnce(Python<'_>, T) -> PyResult<V> + Send + 'static,
    ) -> Self {
        let task = background(py).spawn(future);
        let abort = task.abort_handle();
        let joined = task
            .map(|joined| joined.map_or_else(|aborted| Ok(Err(aborted)), |result| result.map(Ok)));
        let convert = |py: Python<'_>, joined: Result<T, _>| {
            convert(
                py,
                joined.map_err(|panic| exception(py, "MeshError", panic))?,
            )
        };
        Self::watch(joined, convert).on_cancel(move || abort.abort())
    }

    /// [`Self::spawn`] for a future whose first poll fixes its place among others. That is made here, with the GIL.
    pub fn spawn_in_order<T: Send + 'static, E: Raise, V: Value>(
        py: Python<'_>,
        future: impl RustFuture<Output = Result<T, E>> + Send + 'static,
        convert: impl FnOnce(Python<'_>, T) -> PyResult<V> + Send + 'static,
    ) -> Self {
        let mut future = future.boxed();
        let ended = {
            let _runtime = background(py).enter();
            (&mut future).now_or_never()
        };
        match ended {
            Some(outcome) => Self::watch(std::future::ready(outcome), convert),
            None => Self::spawn(py, future, convert),
        }
    }

    /// Makes cancelling call `stop`, and then wait for the future to end, as one that touches memory must.
    pub fn on_cancel(mut self, stop: impl FnOnce() + Send + 'static) -> Self {
        if let State::Started(work) = &mut self.0
            && let Some(running) = work.running.get_mut()
        {
            running.stop = Some(Box::new(stop));
        }
        self
    }

    /// Makes the result `function(result)`. If Ctrl-C lands in `function`, the next wait calls it again.
    pub fn then(self, function: &Bound<'_, PyAny>) -> Self {
        if let State::Started(work) = &self.0 {
            work.then(function.clone().unbind());
        }
        self
    }

    /// Blocks without the GIL. `None` means that the deadline passed.
    fn wait(&self, py: Python<'_>, limit: Option<Duration>) -> PyResult<Option<&Settled>> {
        let work = match &self.0 {
            State::Ready(outcome) => return Ok(Some(outcome)),
            State::Started(work) => work,
        };
        let (deadline, mut hopeful) = (
            limit.and_then(|limit| Instant::now().checked_add(limit)),
            true,
        );
        loop {
            let seen = work.signal.wakes();
            if let Some(outcome) = work.poll(py)? {
                return Ok(Some(outcome));
            }
            let left = deadline.map_or(SIGNAL_CHECK, |deadline| {
                deadline.saturating_duration_since(Instant::now())
            });
            if left.is_zero() {
                return Ok(None);
            }
            let signal = &work.signal;
            py.detach(|| {
                hopeful = hopeful && spin(|| signal.wakes() != seen);
                if !hopeful {
                    signal.sleep(seen, left.min(SIGNAL_CHECK));
                }
            });
            py.check_signals()?;
        }
    }

    /// One step of an await: `StopIteration`, or what the task must wait for.
    fn step(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        if AWAITS.replace(AWAITS.get() + 1) == AWAITS_PER_TURN {
            AWAITS.set(0);
            return Ok(py.None());
        }
        let outcome = match &self.0 {
            State::Ready(outcome) => outcome,
            State::Started(work) => loop {
                let (signal, seen) = (&work.signal, work.signal.wakes());
                if let Some(outcome) = work.poll(py)? {
                    break outcome;
                }
                if !py.detach(|| spin(|| signal.wakes() != seen)) {
                    let (doorbell, waiter) = Doorbell::waiter(py)?;
                    signal.listen(seen, Listener::Task(doorbell, waiter.clone_ref(py)));
                    AWAITS.set(0);
                    return Ok(waiter);
                }
            },
        };
        Err(PyStopIteration::new_err((outcome.outcome(py)?,)))
    }
}

/// For [`Future::on_cancel`]: a future that runs `op` to its end, and a function that has `cancel` called on it.
pub(crate) fn cancellable<F: RustFuture + Unpin>(
    mut op: F,
    cancel: fn(&F),
) -> (impl RustFuture<Output = F::Output>, impl FnOnce() + Send) {
    let (ask, asked) = tokio::sync::oneshot::channel();
    let mut asked = asked.fuse();
    let run = std::future::poll_fn(move |cx| {
        if matches!(asked.poll_unpin(cx), std::task::Poll::Ready(Ok(()))) {
            cancel(&op);
        }
        op.poll_unpin(cx)
    });
    (run, move || ask.send(()).unwrap_or_default())
}

/// A `timeout` argument. Infinity is as good as for ever.
pub(crate) fn seconds(timeout: Option<f64>) -> PyResult<Option<Duration>> {
    const LONGEST: f64 = 1e9;
    let checked = |seconds: f64| match seconds >= 0.0 {
        true => Ok(Duration::from_secs_f64(seconds.min(LONGEST))),
        false => Err(PyValueError::new_err(format!(
            "a timeout is zero or more seconds, or None, but not {seconds}"
        ))),
    };
    timeout.map(checked).transpose()
}

// With send, throw and close it is a coroutine to asyncio. So a task that is cancelled before its first step still
// passes the cancellation on.
#[pymethods]
impl Future {
    #[new]
    fn new(promise: &Promise) -> PyResult<Self> {
        promise
            .future()
            .ok_or_else(|| PyValueError::new_err("the promise has its future already"))
    }

    /// Blocks for the result. A timeout raises `TimeoutError` and, like Ctrl-C, leaves the operation running.
    #[pyo3(signature = (timeout=None))]
    pub fn get(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let limit = seconds(timeout)?;
        let late = || {
            format!(
                "no result within {:?}; the operation goes on",
                limit.unwrap_or_default()
            )
        };
        self.wait(py, limit)?
            .ok_or_else(|| exception(py, "DeadlineError", late()))?
            .outcome(py)
    }

    /// Whether the operation has ended.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.wait(py, Some(Duration::ZERO))?.is_some())
    }

    /// Cancels the operation, unless it has ended. Waiting then raises `CancelledError`, once its memory is quiet.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        match &self.0 {
            State::Ready(_) => Ok(false),
            State::Started(work) => work.cancel(py),
        }
    }

    fn __await__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.step(py)
    }

    fn send(&self, py: Python<'_>, _value: &Bound<'_, PyAny>) -> PyResult<Py<PyAny>> {
        self.step(py)
    }

    #[pyo3(signature = (error, *_legacy))]
    fn throw(
        &self,
        py: Python<'_>,
        error: Bound<'_, PyAny>,
        _legacy: &Bound<'_, PyTuple>,
    ) -> PyResult<Py<PyAny>> {
        let error = PyErr::from_value(error);
        if let State::Started(work) = &self.0
            && error.is_instance_of::<CancelledError>(py)
            && work.cancel(py)?
            && work.poll(py)?.is_none()
        {
            return self.step(py);
        }
        Err(error)
    }

    fn close(&self) {}

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let settled = match &self.0 {
            State::Ready(settled) => Some(settled),
            State::Started(work) => work.outcome.get(),
        };
        visit.call(settled.map(|settled| &settled.object))
    }

    #[classmethod]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        item: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        Ok(PyGenericAlias::new(class.py(), class, item)?.into_any())
    }

    /// Makes the result `function(result)`. It is for the package's own use, on a future that nobody has seen yet.
    ///
    /// After a Ctrl-C, `function` may be called again with the same value, so it must not use that up.
    fn _then<'py>(this: Bound<'py, Self>, function: Py<PyAny>) -> PyResult<Bound<'py, Self>> {
        match &this.get().0 {
            State::Ready(outcome) => {
                let py = this.py();
                let outcome = outcome
                    .outcome(py)
                    .and_then(|value| call(function.bind(py), (value,)));
                Bound::new(py, Self::ready(py, outcome.map(Bound::unbind)))
            }
            State::Started(work) => {
                work.then(function);
                Ok(this)
            }
        }
    }
}
