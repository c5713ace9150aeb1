//! The records that wait for Python.
//!
//! A warning or an error that can't wait here goes to stderr: if the queue is full, if Python has
//! closed it at exit, or in a fork that has none. Other such records are dropped, and counted.

use std::{
    collections::VecDeque,
    mem,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use actix_mesh_runtime::PerProcess;
use parking_lot::{Condvar, Mutex};
use pyo3::prelude::*;

use super::{levels::WARNING, record::Record};

const MAX_BYTES: usize = 8 << 20;
/// The room beyond that, which only warnings and errors may take.
const RESERVE: usize = 1 << 20;

static QUEUE: PerProcess<Queue> = PerProcess::new();
/// Set from a push until Python comes back for more and finds none.
static HAS_UNHANDLED: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    records: VecDeque<Record>,
    bytes: usize,
    /// Since Python last asked.
    dropped: u64,
    is_closed: bool,
}

/// False if this process has its queue already. The caller holds the GIL.
pub(super) fn open() -> bool {
    let is_new = QUEUE.get().is_none();
    QUEUE.get_or_init(Queue::default);
    is_new
}

pub(super) fn push(mut record: Record) {
    let is_warning = record.level >= WARNING;

    if let Some(queue) = QUEUE.get() {
        let limit = MAX_BYTES + if is_warning { RESERVE } else { 0 };
        let mut state = queue.state.lock();

        if !state.is_closed && state.bytes + record.size() <= limit {
            state.bytes += record.size();
            state.records.push_back(record);
            HAS_UNHANDLED.store(true, Relaxed);
            queue.changed.notify_one();
            return;
        }
        state.dropped += 1;
    }

    if is_warning && !record.is_on_stderr {
        record.write_to_stderr();
    }
}

#[inline]
pub(super) fn has_unhandled() -> bool {
    HAS_UNHANDLED.load(Relaxed)
}

/// Blocks until there is a record. False once the queue is closed.
#[pyfunction]
pub(super) fn wait_for_records(py: Python<'_>) -> bool {
    let Some(queue) = QUEUE.get() else {
        return false;
    };

    py.detach(|| {
        let mut state = queue.state.lock();
        let is_idle = |state: &mut State| state.records.is_empty() && !state.is_closed;
        queue.changed.wait_while(&mut state, is_idle);
        !state.is_closed
    })
}

/// How many records wait, and how many have been dropped since the last call.
#[pyfunction]
pub(super) fn waiting_records() -> (usize, u64) {
    QUEUE.get().map_or((0, 0), |queue| {
        let mut state = queue.state.lock();
        (state.records.len(), mem::take(&mut state.dropped))
    })
}

/// The oldest record. The caller has handled all that it took before.
#[pyfunction]
pub(super) fn next_record() -> Option<Record> {
    let mut state = QUEUE.get().map(|queue| queue.state.lock());

    if let Some(state) = &mut state
        && let Some(record) = state.records.pop_front()
    {
        state.bytes -= record.size();
        return Some(record);
    }

    HAS_UNHANDLED.store(false, Relaxed);
    None
}

/// Takes no more records. Those that wait stay.
#[pyfunction]
pub(super) fn close_records() {
    if let Some(queue) = QUEUE.get() {
        queue.state.lock().is_closed = true;
        queue.changed.notify_all();
    }
}
