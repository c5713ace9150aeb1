//! The state of an operation that Python has yet to see the end of.

use std::{
    future::ready,
    sync::{Arc, OnceLock},
    task::{Context, Poll, Wake, Waker},
};

use actix_mesh_runtime::ForkGuard;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use pyo3::{
    exceptions::{PyKeyboardInterrupt, asyncio::CancelledError},
    prelude::*,
};

use super::signal::Signal;
use crate::{callback::call, error::forked, process::background};

pub(super) type Outcome = PyResult<Py<PyAny>>;

/// An outcome that the collector can see into. An exception holds the frames that it passed, and they hold its future.
pub(super) struct Settled {
    pub object: Py<PyAny>,
    is_raised: bool,
}

impl Settled {
    pub fn new(py: Python<'_>, outcome: Outcome) -> Self {
        Self {
            is_raised: outcome.is_err(),
            object: outcome.unwrap_or_else(|error| error.into_value(py).into_any()),
        }
    }

    pub fn outcome(&self, py: Python<'_>) -> Outcome {
        let object = self.object.bind(py).clone();
        if self.is_raised {
            Err(PyErr::from_value(object))
        } else {
            Ok(object.unbind())
        }
    }
}

/// What a Rust future ended with, on its way to a thread that has the GIL.
pub(super) trait Ending: Send {
    fn into_python(self: Box<Self>, py: Python<'_>) -> Result<Outcome, Interrupted>;

    /// Nobody is left to see it.
    fn abandon(self: Box<Self>);
}

/// A Ctrl-C that landed while Python code was making an outcome, and what the next wait must take up again.
pub(super) struct Interrupted(PyErr, Box<dyn Ending>);

pub(super) fn unless_interrupted(
    py: Python<'_>,
    outcome: Outcome,
    rest: impl FnOnce() -> Box<dyn Ending>,
) -> Result<Outcome, Interrupted> {
    match outcome {
        Err(error) if error.is_instance_of::<PyKeyboardInterrupt>(py) => {
            Err(Interrupted(error, rest()))
        }
        outcome => Ok(outcome),
    }
}

impl Ending for Py<PyAny> {
    fn into_python(self: Box<Self>, _: Python<'_>) -> Result<Outcome, Interrupted> {
        Ok(Ok(*self))
    }

    fn abandon(self: Box<Self>) {}
}

struct Then(Box<dyn Ending>, Py<PyAny>);

impl Ending for Then {
    fn into_python(self: Box<Self>, py: Python<'_>) -> Result<Outcome, Interrupted> {
        let Self(ending, function) = *self;
        match ending.into_python(py) {
            Ok(Ok(value)) => {
                let outcome = call(function.bind(py), (&value,)).map(Bound::unbind);
                unless_interrupted(py, outcome, || Box::new(Self(Box::new(value), function)))
            }
            Ok(failed) => Ok(failed),
            Err(Interrupted(error, rest)) => {
                Err(Interrupted(error, Box::new(Self(rest, function))))
            }
        }
    }

    fn abandon(self: Box<Self>) {
        self.0.abandon();
    }
}

pub(super) struct Running {
    pub future: BoxFuture<'static, Box<dyn Ending>>,
    /// Asks the future to end early. Without it, dropping the future is what cancels.
    pub stop: Option<Box<dyn FnOnce() + Send>>,
    pub cancelled: bool,
}

pub(super) struct Work {
    /// Empty from the future's end on, which is a moment before there is an outcome.
    pub running: Mutex<Option<Running>>,
    pub outcome: OnceLock<Settled>,
    pub signal: Arc<Signal>,
    fork_guard: ForkGuard,
}

impl Work {
    pub fn new(future: BoxFuture<'static, Box<dyn Ending>>) -> Self {
        Self {
            running: Mutex::new(Some(Running {
                future,
                stop: None,
                cancelled: false,
            })),
            outcome: OnceLock::new(),
            signal: Arc::default(),
            fork_guard: ForkGuard::new(),
        }
    }

    pub fn then(&self, function: Py<PyAny>) {
        let mut running = self.running.lock();
        *running = running.take().map(
            |Running {
                 future,
                 stop,
                 cancelled,
             }| {
                let future = future
                    .map(|ending| Box::new(Then(ending, function)) as _)
                    .boxed();
                Running {
                    future,
                    stop,
                    cancelled,
                }
            },
        );
    }

    pub fn poll(&self, py: Python<'_>) -> PyResult<Option<&Settled>> {
        if let Some(outcome) = self.outcome.get() {
            return Ok(Some(outcome));
        }
        if self.fork_guard.is_forked() {
            return Err(forked(py));
        }
        let mut guard = self.running.lock();
        let Some(running) = guard.as_mut() else {
            return Ok(None);
        };
        let waker = Waker::from(self.signal.clone());
        let Poll::Ready(ending) = running
            .future
            .as_mut()
            .poll(&mut Context::from_waker(&waker))
        else {
            return Ok(None);
        };
        let (cancelled, ended) = (running.cancelled, guard.take());
        // From here on Python code can run, and let another thread in.
        drop(guard);
        drop(ended);
        match ending.into_python(py) {
            Ok(_) if cancelled => Ok(Some(self.settle(py, Err(CancelledError::new_err(()))))),
            Ok(outcome) => Ok(Some(self.settle(py, outcome))),
            Err(Interrupted(error, rest)) => {
                *self.running.lock() = Some(Running {
                    future: ready(rest).boxed(),
                    stop: None,
                    cancelled,
                });
                self.signal.wake_by_ref();
                Err(error)
            }
        }
    }

    fn settle(&self, py: Python<'_>, outcome: Outcome) -> &Settled {
        let outcome = Settled::new(py, outcome);
        let outcome = self.outcome.get_or_init(|| outcome);
        self.signal.wake_by_ref();
        outcome
    }

    /// False if it has ended already.
    pub fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        if self.poll(py)?.is_some() {
            return Ok(false);
        }
        let mut guard = self.running.lock();
        let Some(running) = guard.as_mut() else {
            return Ok(false);
        };
        if std::mem::replace(&mut running.cancelled, true) {
            return Ok(true);
        }
        if let Some(stop) = running.stop.take() {
            drop(guard);
            stop();
            self.poll(py)?;
        } else {
            let unwanted = guard.take();
            drop(guard);
            drop(unwanted);
            self.settle(py, Err(CancelledError::new_err(())));
        }
        Ok(true)
    }
}

impl Drop for Work {
    /// An operation goes on when its future is dropped.
    fn drop(&mut self) {
        let Some(Running {
            future, cancelled, ..
        }) = self.running.get_mut().take()
        else {
            return;
        };
        if self.fork_guard.is_forked() {
            return std::mem::forget(future);
        }
        let finish = async move {
            let ending = future.await;
            if !cancelled {
                ending.abandon();
            }
        };
        Python::try_attach(|py| drop(background(py).spawn(finish)));
    }
}
