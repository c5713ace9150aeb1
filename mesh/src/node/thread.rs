//! A thread that a proc starts only if it is needed.

use actix_mesh_runtime::SharedThread;
use parking_lot::Mutex;

use crate::Error;

pub(super) struct LazyThread {
    name: &'static str,
    state: Mutex<State>,
}

enum State {
    Unstarted,
    Running(SharedThread),
    /// The proc has stopped.
    Released,
}

impl LazyThread {
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            state: Mutex::new(State::Unstarted),
        }
    }

    /// The thread, which is started if need be.
    pub fn get(&self) -> Result<SharedThread, Error> {
        let mut state = self.state.lock();
        if let State::Running(thread) = &*state {
            return Ok(thread.clone());
        }

        let action = format!("start the thread {}", self.name);
        let thread = SharedThread::start(self.name).map_err(Error::io(action))?;

        // A stopped proc keeps no thread. What runs on it may hold the proc, and neither would end.
        if let State::Unstarted = *state {
            *state = State::Running(thread.clone());
        }
        Ok(thread)
    }

    /// Lets go of the thread, which ends once its other holders have too.
    pub fn release(&self) {
        *self.state.lock() = State::Released;
    }
}
