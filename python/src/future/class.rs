//! `actix_mesh.Future`: how Rust makes one, and how Python waits for it.

use std::{cell::Cell, convert::Infallible, future::Future as RustFuture, time::Duration};

use actix_mesh_runtime::{Deadline, spin};
use futures_util::FutureExt;
use pyo3::{
    IntoPyObjectExt, PyTraverseError, PyVisit,
    exceptions::{PyStopIteration, PyValueError, asyncio::CancelledError},
    prelude::*,
    types::{PyGenericAlias, PyTuple, PyType},
};
use tokio::task::JoinError;

use super::{
    ending::{Ending, Unconverted},
    loop_waker::LoopWaker,
    operation::{Operation, Settled},
    promise::Promise,
    signal::Listener,
};
use crate::{
    background::background,
    callback::call,
    convert::{none, seconds},
    error::{Raise, exception},
    logging::{flush_records, for_this_actor},
};

/// How often a blocked thread looks for Ctrl-C.
pub(crate) const SIGNAL_CHECK: Duration = Duration::from_millis(50);
/// How many awaits in a row may end without yielding to the event loop's other tasks.
const AWAITS_PER_YIELD: u8 = 16;

thread_local!(static AWAITS_SINCE_YIELD: Cell<u8> = const { Cell::new(0) });

/// What a future's `convert` may return.
pub(crate) trait Value: for<'py> IntoPyObject<'py> {}
impl<T: for<'py> IntoPyObject<'py>> Value for T {}

enum State {
    /// It ended within the call that started it.
    Ready(Settled),
    Started(Operation),
}

/// An operation that has started. Await it, or block with `get`. Dropping it cancels nothing.
#[pyclass(frozen, weakref, subclass, module = "actix_mesh")]
pub(crate) struct Future(State);

impl Future {
    /// For an operation that has ended already.
    pub fn ready(py: Python<'_>, outcome: PyResult<Py<PyAny>>) -> Self {
        Self(State::Ready(Settled::new(py, outcome)))
    }

    /// For a future whose work goes on unpolled, and whose polls are short: they hold the GIL.
    ///
    /// `convert` runs once, on the thread that waits. Python code belongs in [`Self::then`], which
    /// survives Ctrl-C. Cancelling drops the future, unless there is an [`Self::on_cancel`].
    pub fn watch<T: Send + 'static, E: Raise, V: Value>(
        future: impl RustFuture<Output = Result<T, E>> + Send + 'static,
        convert: impl FnOnce(Python<'_>, T) -> PyResult<V> + Send + 'static,
    ) -> Self {
        let convert = |py: Python<'_>, value| convert(py, value)?.into_py_any(py);
        let ending =
            future.map(|result| Box::new(Unconverted { result, convert }) as Box<dyn Ending>);
        Self(State::Started(Operation::new(ending.boxed())))
    }

    /// [`Self::watch`] for a future that can't fail, and whose value is of no interest.
    pub fn after(future: impl RustFuture + Send + 'static) -> Self {
        Self::watch(future.map(|_| Ok::<_, Infallible>(())), none)
    }

    /// For a future that needs polling to get on. The background thread runs it, with tokio's
    /// timers and I/O.
    ///
    /// Cancelling drops the future there, and shows in Python only after that.
    pub fn spawn<T: Send + 'static, E: Raise, V: Value>(
        py: Python<'_>,
        future: impl RustFuture<Output = Result<T, E>> + Send + 'static,
        convert: impl FnOnce(Python<'_>, T) -> PyResult<V> + Send + 'static,
    ) -> PyResult<Self> {
        let task = background(py)?.spawn(for_this_actor(future));
        let abort = task.abort_handle();

        // A task that panicked or was aborted has no error of type `E`, so that goes as a value.
        let joined = task.map(|joined| match joined {
            Ok(result) => result.map(Ok),
            Err(lost) => Ok(Err(lost)),
        });
        let convert = |py: Python<'_>, joined: Result<T, JoinError>| match joined {
            Ok(value) => convert(py, value),
            Err(lost) => Err(exception(py, "MeshError", lost)),
        };

        Ok(Self::watch(joined, convert).on_cancel(move || abort.abort()))
    }

    /// [`Self::spawn`] for a future whose first poll fixes its place among others. That poll is
    /// made here, with the GIL, so the places are in the order of Python's calls.
    pub fn spawn_in_order<T: Send + 'static, E: Raise, V: Value>(
        py: Python<'_>,
        future: impl RustFuture<Output = Result<T, E>> + Send + 'static,
        convert: impl FnOnce(Python<'_>, T) -> PyResult<V> + Send + 'static,
    ) -> PyResult<Self> {
        let mut future = future.boxed();
        let ended = {
            let _runtime = background(py)?.enter();
            (&mut future).now_or_never()
        };

        match ended {
            Some(result) => Ok(Self::watch(std::future::ready(result), convert)),
            None => Self::spawn(py, future, convert),
        }
    }

    /// Makes cancelling call `stop` and then wait for the future to end, as one that touches memory
    /// must.
    pub fn on_cancel(mut self, stop: impl FnOnce() + Send + 'static) -> Self {
        if let State::Started(operation) = &mut self.0 {
            operation.on_cancel(Box::new(stop));
        }
        self
    }

    /// Has a timeout say whom the operation is waiting for.
    pub fn awaiting(mut self, whom: impl Fn() -> String + Send + Sync + 'static) -> Self {
        if let State::Started(operation) = &mut self.0 {
            operation.awaited = Some(Box::new(whom));
        }
        self
    }

    /// Makes the result `function(result)`. If Ctrl-C lands in `function`, the next wait calls it
    /// again.
    pub fn then(self, function: &Bound<'_, PyAny>) -> Self {
        if let State::Started(operation) = &self.0 {
            operation.then(function.clone().unbind());
        }
        self
    }

    /// Blocks without the GIL. `None` means that `limit` has passed.
    fn wait(&self, py: Python<'_>, limit: Option<Duration>) -> PyResult<Option<&Settled>> {
        let operation = match &self.0 {
            State::Ready(settled) => return Ok(Some(settled)),
            State::Started(operation) => operation,
        };
        let signal = &operation.signal;
        let deadline = limit.map(Deadline::after);
        let mut is_spinning = true;

        loop {
            let seen = signal.wakes();
            if let Some(settled) = operation.poll(py)? {
                return Ok(Some(settled));
            }

            let left = deadline.map_or(SIGNAL_CHECK, |deadline| deadline.left());
            if left.is_zero() {
                return Ok(None);
            }

            // Once a spin has failed, the operation is a slow one, and this wait only sleeps.
            py.detach(|| {
                is_spinning = is_spinning && spin::briefly(|| signal.wakes() != seen);
                if !is_spinning {
                    signal.sleep(seen, left.min(SIGNAL_CHECK));
                }
            });
            py.check_signals()?;
        }
    }

    /// One step of an await. It raises `StopIteration` with the result, or gives what the task must
    /// wait for.
    fn step(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        // Asyncio takes `None` as a request to run its other tasks first.
        let awaits = AWAITS_SINCE_YIELD.get();
        if awaits == AWAITS_PER_YIELD {
            AWAITS_SINCE_YIELD.set(0);
            return Ok(py.None());
        }
        AWAITS_SINCE_YIELD.set(awaits + 1);

        let operation = match &self.0 {
            State::Ready(settled) => return Err(end_of_await(py, settled)),
            State::Started(operation) => operation,
        };
        let signal = &operation.signal;

        loop {
            let seen = signal.wakes();
            if let Some(settled) = operation.poll(py)? {
                return Err(end_of_await(py, settled));
            }

            let was_woken = py.detach(|| spin::briefly(|| signal.wakes() != seen));
            if !was_woken {
                let (waker, waiter) = LoopWaker::with_waiter(py)?;
                let listener = Listener::Task {
                    waker,
                    waiter: waiter.clone_ref(py),
                };
                signal.listen(seen, listener);
                AWAITS_SINCE_YIELD.set(0);
                return Ok(waiter);
            }
        }
    }
}

/// An await always ends in an exception: the operation's own, or `StopIteration` with its value.
fn end_of_await(py: Python<'_>, settled: &Settled) -> PyErr {
    match flush_records(py).and_then(|()| settled.outcome(py)) {
        Ok(value) => PyStopIteration::new_err((value,)),
        Err(error) => error,
    }
}

// With `send`, `throw` and `close`, it is a coroutine to asyncio. So a task that is cancelled
// before its first step still passes the cancellation on.
#[pymethods]
impl Future {
    #[new]
    fn new(promise: &Promise) -> PyResult<Self> {
        let Some(receiver) = promise.take_receiver() else {
            return Err(PyValueError::new_err("the promise has its future already"));
        };

        let outcome = receiver.map(|sent| sent.ok().transpose());
        let future = Self::watch(outcome, |_, value| Ok(value));
        if promise.is_detached {
            return Ok(future);
        }

        // The Python code can't be stopped from here, so cancelling only waits for its end.
        Ok(future.on_cancel(|| ()))
    }

    /// Blocks for the result. A timeout raises `TimeoutError` and, like Ctrl-C, leaves the
    /// operation running.
    #[pyo3(signature = (timeout=None))]
    pub fn get(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        let limit = seconds(timeout)?;
        if let Some(settled) = self.wait(py, limit)? {
            flush_records(py)?;
            return settled.outcome(py);
        }

        let limit = limit.unwrap_or_default();
        let whom = self
            ._awaited()
            .map_or(String::new(), |whom| format!(" from {whom}"));
        let reason = format!("no result within {limit:?}{whom}; the operation goes on");
        Err(exception(py, "DeadlineError", reason))
    }

    /// Whom the operation is waiting for, if it knows.
    fn _awaited(&self) -> Option<String> {
        match &self.0 {
            State::Ready(_) => None,
            State::Started(operation) => operation.awaited.as_ref().map(|whom| whom()),
        }
    }

    /// Whether the operation has ended.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.wait(py, Some(Duration::ZERO))?.is_some())
    }

    /// Cancels the operation, unless it has ended. Waiting then raises `CancelledError`, once
    /// nothing touches the operation's memory.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        match &self.0 {
            State::Ready(_) => Ok(false),
            State::Started(operation) => operation.cancel(py),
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

        // A cancelled task goes on waiting for as long as its operation may still touch memory.
        if let State::Started(operation) = &self.0
            && error.is_instance_of::<CancelledError>(py)
            && operation.cancel(py)?
            && operation.poll(py)?.is_none()
        {
            return self.step(py);
        }
        Err(error)
    }

    fn close(&self) {}

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let settled = match &self.0 {
            State::Ready(settled) => Some(settled),
            State::Started(operation) => operation.outcome.get(),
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

    /// Makes the result `function(result)`. It is for the package's own use, on a future that
    /// nobody has seen yet.
    ///
    /// After a Ctrl-C, `function` may be called again with the same value, so it must not use that
    /// up.
    fn _then<'py>(this: Bound<'py, Self>, function: Py<PyAny>) -> PyResult<Bound<'py, Self>> {
        let py = this.py();

        match &this.get().0 {
            State::Ready(settled) => {
                let outcome = settled
                    .outcome(py)
                    .and_then(|value| call(function.bind(py), (value,)));
                Bound::new(py, Self::ready(py, outcome.map(Bound::unbind)))
            }
            State::Started(operation) => {
                operation.then(function);
                Ok(this)
            }
        }
    }
}
