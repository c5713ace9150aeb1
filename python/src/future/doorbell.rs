//! Wakes an asyncio loop from any thread, without the GIL.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use parking_lot::Mutex;
use pyo3::{intern, prelude::*, sync::PyOnceLock};
use rustix::event::{EventfdFlags, eventfd};

use crate::callback::call;

/// A descriptor that any thread can make readable.
pub(crate) struct Event(OwnedFd);

impl Event {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(
            0,
            EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK,
        )?))
    }

    pub fn set(&self) {
        let _full_counter = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        let _was_clear = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Event {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// One loop's reader callback, and the asyncio futures that it has yet to complete.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct Doorbell {
    event: Event,
    due: Mutex<Vec<Py<PyAny>>>,
}

impl Doorbell {
    /// The running loop's doorbell, and a new asyncio future for a task to wait on.
    pub fn waiter(py: Python<'_>) -> PyResult<(Py<Self>, Py<PyAny>)> {
        static WAITER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        call(
            WAITER.import(py, "actix_mesh._asyncio", "waiter")?,
            (py.get_type::<Self>(),),
        )?
        .extract()
    }

    pub fn ring(&self, waiter: Py<PyAny>) {
        let mut due = self.due.lock();
        due.push(waiter);
        if due.len() == 1 {
            drop(due);
            self.event.set();
        }
    }
}

#[pymethods]
impl Doorbell {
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

    fn __call__(&self, py: Python<'_>) -> PyResult<()> {
        self.event.clear();
        let due = std::mem::take(&mut *self.due.lock());
        for waiter in due {
            if !waiter
                .call_method0(py, intern!(py, "done"))?
                .is_truthy(py)?
            {
                call(
                    &waiter.bind(py).getattr(intern!(py, "set_result"))?,
                    (py.None(),),
                )?;
            }
        }
        Ok(())
    }
}
