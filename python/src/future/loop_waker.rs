//! Wakes an asyncio loop from any thread, without the GIL.
//!
//! A task that awaits an operation really waits for an asyncio future, its *waiter*. Completing
//! that takes the GIL, so the waking thread only queues it and makes an eventfd readable. The loop
//! watches that descriptor, and completes the queued waiters on its own thread.

use std::os::fd::{AsFd, AsRawFd};

use parking_lot::Mutex;
use pyo3::{intern, prelude::*, sync::PyOnceLock};

use crate::{callback::call, event::Event};

/// One loop's reader callback, and the waiters that it has yet to complete.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct LoopWaker {
    event: Event,
    due: Mutex<Vec<Py<PyAny>>>,
}

impl LoopWaker {
    /// The running loop's waker, and a new waiter.
    pub fn with_waiter(py: Python<'_>) -> PyResult<(Py<Self>, Py<PyAny>)> {
        static WAITER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();

        let new_waiter = WAITER.import(py, "actix_mesh._asyncio", "waiter")?;
        call(new_waiter, (py.get_type::<Self>(),))?.extract()
    }

    pub fn wake(&self, waiter: Py<PyAny>) {
        let mut due = self.due.lock();
        due.push(waiter);
        let is_first = due.len() == 1;
        drop(due);

        // Otherwise the event is set already, or the loop is about to take the queue.
        if is_first {
            self.event.set();
        }
    }
}

#[pymethods]
impl LoopWaker {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self {
            event: Event::new()?,
            due: Mutex::default(),
        })
    }

    fn fileno(&self) -> i32 {
        self.event.as_fd().as_raw_fd()
    }

    /// The loop calls this when the descriptor is readable.
    fn __call__(&self, py: Python<'_>) -> PyResult<()> {
        self.event.clear();
        let due = std::mem::take(&mut *self.due.lock());

        for waiter in due {
            let waiter = waiter.bind(py);
            let was_cancelled = waiter.call_method0(intern!(py, "done"))?.is_truthy()?;
            if !was_cancelled {
                let set_result = waiter.getattr(intern!(py, "set_result"))?;
                call(&set_result, (py.None(),))?;
            }
        }
        Ok(())
    }
}
