//! How an actor's Python thread sleeps until its actix context needs a poll.
//!
//! A wake costs a system call only if the thread is asleep. The waker sets `is_due` and then reads
//! `is_asleep`, while the thread sets `is_asleep` and then reads `is_due`. So at least one of them
//! sees the other's write, and no wake is lost.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::Wake,
    time::Duration,
};

use actix_mesh_runtime::{Deadline, spin};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::event::Event;

/// The waker of an actor's context, and what its thread sleeps on.
pub(super) struct Parker {
    is_due: AtomicBool,
    is_asleep: AtomicBool,
    event: Event,
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_due.store(true, SeqCst);
        if self.is_asleep.swap(false, SeqCst) {
            self.event.set();
        }
    }
}

impl Parker {
    /// It starts out woken, since a new context needs its first poll.
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            is_due: true.into(),
            is_asleep: false.into(),
            event: Event::new()?,
        })
    }

    /// Whether it has been woken since the last call.
    pub fn take_wake(&self) -> bool {
        self.is_due.swap(false, SeqCst)
    }

    /// Waits for a wake, for `io` to be readable, or for `limit`. Gives true if `io` is readable.
    pub fn park(&self, io: Option<BorrowedFd<'_>>, limit: Option<Duration>) -> bool {
        let deadline = limit.map(Deadline::after);
        let mut is_readable = false;

        let is_over = spin::briefly(|| {
            if self.is_due.load(SeqCst) || deadline.is_some_and(|deadline| deadline.has_passed()) {
                return true;
            }
            is_readable = io.is_some() && self.poll(io, Some(Duration::ZERO));
            is_readable
        });
        if is_over {
            return is_readable;
        }

        self.is_asleep.store(true, SeqCst);
        if !self.is_due.load(SeqCst) {
            is_readable = self.poll(io, deadline.map(|deadline| deadline.left()));
        }
        self.is_asleep.store(false, SeqCst);
        is_readable
    }

    /// One `poll` system call on the event and on `io`. Gives true if `io` is readable.
    fn poll(&self, io: Option<BorrowedFd<'_>>, limit: Option<Duration>) -> bool {
        let event = self.event.as_fd();
        let mut watched =
            [event, io.unwrap_or(event)].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
        let _interrupted = poll(&mut watched, limit.as_ref());

        let [event_is_set, io_is_readable] = watched.map(|fd| !fd.revents().is_empty());
        if event_is_set {
            self.event.clear();
        }
        io.is_some() && io_is_readable
    }
}
