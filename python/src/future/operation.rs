//! The state of an operation whose end Python has yet to see.
//!
//! An operation is running, then converting, then settled. While it is converting, it has neither
//! a future nor an outcome: one thread has taken the future's output, and is running Python code on
//! it with no lock held. Other threads find nothing to poll, and are woken once it is settled. A
//! Ctrl-C during the conversion makes it running again, with a future that is ready at once.

use std::{
    future::ready,
    sync::{Arc, OnceLock},
    task::{Context, Poll, Wake, Waker},
};

use actix_mesh_runtime::ForkGuarded;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use pyo3::{exceptions::asyncio::CancelledError, prelude::*};

use super::{
    ending::{Ending, Interrupted, Outcome, Then},
    signal::Signal,
};
use crate::{background::background, error::OrRaise, logging::for_this_actor};

/// An outcome in a form that the garbage collector can see into. It must, because an exception
/// holds the frames that it passed through, and they hold its future.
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

struct Running {
    future: BoxFuture<'static, Box<dyn Ending>>,
    /// Asks the future to end early. Without it, dropping the future is what cancels.
    stop: Option<Box<dyn FnOnce() + Send>>,
    is_cancelled: bool,
}

pub(super) struct Operation {
    /// Empty from the future's end on, which is a moment before there is an outcome.
    running: ForkGuarded<Mutex<Option<Running>>>,
    pub outcome: OnceLock<Settled>,
    pub signal: Arc<Signal>,
    /// Says whom the operation is waiting for now.
    pub awaited: Option<Box<dyn Fn() -> String + Send + Sync>>,
}

impl Operation {
    pub fn new(future: BoxFuture<'static, Box<dyn Ending>>) -> Self {
        let running = Running {
            future,
            stop: None,
            is_cancelled: false,
        };
        Self {
            running: ForkGuarded::new(Mutex::new(Some(running))),
            outcome: OnceLock::new(),
            signal: Arc::default(),
            awaited: None,
        }
    }

    /// Makes [`Self::cancel`] call `stop`, in place of dropping the future.
    pub fn on_cancel(&mut self, stop: Box<dyn FnOnce() + Send>) {
        if let Ok(state) = self.running.get_mut()
            && let Some(running) = state.get_mut()
        {
            running.stop = Some(stop);
        }
    }

    /// Makes the result `function(result)`. Nobody may have polled the operation yet.
    pub fn then(&self, function: Py<PyAny>) {
        let Ok(state) = self.running.get() else {
            return;
        };

        let mut state = state.lock();
        if let Some(running) = state.take() {
            let future = running.future.map(|first| Then::boxed(first, function));
            *state = Some(Running {
                future: future.boxed(),
                ..running
            });
        }
    }

    /// Polls the future once. `None` means that the signal will be woken when there is news.
    pub fn poll(&self, py: Python<'_>) -> PyResult<Option<&Settled>> {
        if let Some(outcome) = self.outcome.get() {
            return Ok(Some(outcome));
        }

        let state = self.running.get().or_raise(py)?;
        let mut locked = state.lock();
        let Some(running) = locked.as_mut() else {
            return Ok(None);
        };
        let waker = Waker::from(self.signal.clone());
        let Poll::Ready(ending) = running.future.poll_unpin(&mut Context::from_waker(&waker))
        else {
            return Ok(None);
        };

        // From here on Python code can run, in destructors too, and let another thread in.
        let is_cancelled = running.is_cancelled;
        let ended = locked.take();
        drop(locked);
        drop(ended);

        match ending.into_python(py) {
            Ok(_) if is_cancelled => Ok(Some(self.settle(py, Err(CancelledError::new_err(()))))),
            Ok(outcome) => Ok(Some(self.settle(py, outcome))),
            Err(Interrupted { interrupt, rest }) => {
                *state.lock() = Some(Running {
                    future: ready(rest).boxed(),
                    stop: None,
                    is_cancelled,
                });
                self.signal.wake_by_ref();
                Err(interrupt)
            }
        }
    }

    fn settle(&self, py: Python<'_>, outcome: Outcome) -> &Settled {
        let outcome = Settled::new(py, outcome);
        let outcome = self.outcome.get_or_init(|| outcome);
        self.signal.wake_by_ref();
        outcome
    }

    /// Gives false if the operation has ended already.
    pub fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        if self.poll(py)?.is_some() {
            return Ok(false);
        }

        let mut locked = self.running.get().or_raise(py)?.lock();
        let Some(running) = locked.as_mut() else {
            return Ok(false);
        };
        if running.is_cancelled {
            return Ok(true);
        }
        running.is_cancelled = true;

        if let Some(stop) = running.stop.take() {
            drop(locked);
            stop();
            self.poll(py)?;
        } else {
            let unwanted = locked.take();
            drop(locked);
            drop(unwanted);
            self.settle(py, Err(CancelledError::new_err(())));
        }
        Ok(true)
    }
}

impl Drop for Operation {
    /// An operation goes on when its Python future is dropped.
    fn drop(&mut self) {
        let Ok(state) = self.running.get_mut() else {
            return;
        };
        let Some(Running {
            future,
            is_cancelled,
            ..
        }) = state.get_mut().take()
        else {
            return;
        };

        let finish = async move {
            let ending = future.await;
            if !is_cancelled {
                ending.abandon();
            }
        };
        Python::try_attach(|py| match background(py) {
            Ok(background) => drop(background.spawn(for_this_actor(finish))),
            Err(error) => tracing::warn!("an operation that nobody waits for is given up: {error}"),
        });
    }
}
