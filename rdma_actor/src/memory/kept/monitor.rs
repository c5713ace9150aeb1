//! The thread that reads the kernel's events, and the log in which it leaves them.
//!
//! A thread that unmaps watched memory is blocked until this one has read its event, and may hold
//! any lock meanwhile, the allocator's too. So once this thread has started, it allocates nothing,
//! frees nothing, takes no lock and runs no signal handler. It writes to a ring of atomics, and
//! wakes another thread to do the rest.

use std::{
    io,
    ops::Range,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use actix_mesh_runtime::spawn_thread;

use super::userfaultfd::{Event, Userfaultfd, block_signals};

/// How many events the log holds. If more come before any is taken, all memory counts as changed.
pub const LOG_LEN: usize = 4096;

/// How long [`Monitor::catch_up`] waits for other threads to finish unmapping.
pub const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Logged {
    start: AtomicUsize,
    end: AtomicUsize,
    stays_mapped: AtomicBool,
}

pub struct Monitor {
    userfaultfd: Userfaultfd,
    has_started: AtomicBool,
    /// Odd from before an event is read until it is in the log.
    reads: AtomicUsize,
    log: Box<[Logged]>,
    /// How many events have ever been put in the log, and taken from it.
    written: AtomicUsize,
    taken: AtomicUsize,
    has_overflowed: AtomicBool,
    /// Whether the last catching up failed.
    is_behind: AtomicBool,
}

impl Monitor {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            userfaultfd: Userfaultfd::open()?,
            has_started: AtomicBool::new(false),
            reads: AtomicUsize::new(0),
            log: (0..LOG_LEN).map(|_| Logged::default()).collect(),
            written: AtomicUsize::new(0),
            taken: AtomicUsize::new(0),
            has_overflowed: AtomicBool::new(false),
            is_behind: AtomicBool::new(false),
        })
    }

    /// Starts the thread, which unparks `listener` after each event.
    pub fn start(&'static self, listener: Thread) -> io::Result<()> {
        spawn_thread("rdma-pages", move || self.run(&listener))?;

        // A thread allocates as it starts, so nothing may be watched before then.
        while !self.has_started.load(SeqCst) {
            thread::yield_now();
        }
        Ok(())
    }

    fn run(&self, listener: &Thread) {
        block_signals();
        self.has_started.store(true, SeqCst);

        loop {
            self.userfaultfd.wait();

            self.reads.fetch_add(1, SeqCst);
            match self.userfaultfd.read() {
                Ok(Some(event)) => self.write(event),
                Ok(None) => {}
                // The program has closed our descriptor, so nothing is watched any more.
                Err(_) => return,
            }
            self.reads.fetch_add(1, SeqCst);

            listener.unpark();
        }
    }

    fn write(&self, event: Event) {
        let written = self.written.load(SeqCst);
        if written - self.taken.load(SeqCst) == LOG_LEN {
            self.has_overflowed.store(true, SeqCst);
            return;
        }

        let logged = &self.log[written % LOG_LEN];
        logged.start.store(event.range.start, SeqCst);
        logged.end.store(event.range.end, SeqCst);
        logged.stays_mapped.store(event.stays_mapped, SeqCst);
        self.written.store(written + 1, SeqCst);
    }

    /// Logs the events of these pages from now on. Call it only after [`start`](Self::start).
    pub fn watch(&self, pages: &Range<usize>) -> io::Result<()> {
        self.userfaultfd.register(pages)
    }

    /// Waits until every change that was made before this call is in the log. False if it can't
    /// tell.
    ///
    /// That includes a `munmap` that has not returned yet. Its addresses are free before its event
    /// is sent, so the caller may have been given them already.
    pub fn catch_up(&self) -> bool {
        // Events may never let up, and an `mremap` that fails late leaves one counted for good. So
        // after one wait in vain, calls only look.
        let was_behind = self.is_behind.load(SeqCst);
        let is_caught_up = self.wait_for_events(!was_behind);
        if was_behind == is_caught_up {
            self.is_behind.store(!is_caught_up, SeqCst);
        }
        is_caught_up
    }

    fn wait_for_events(&self, may_pause: bool) -> bool {
        let mut deadline = None;
        let mut pause = || {
            if !may_pause {
                return false;
            }
            thread::sleep(Duration::from_micros(20));
            let now = Instant::now();
            now < *deadline.get_or_insert(now + PATIENCE)
        };

        loop {
            match self.userfaultfd.has_pending_events() {
                Ok(false) => break,
                Ok(true) if pause() => {}
                _ => return false,
            }
        }

        let reads = self.reads.load(SeqCst);
        while reads % 2 == 1 && self.reads.load(SeqCst) == reads {
            if !pause() {
                return false;
            }
        }
        true
    }

    /// Takes the oldest event from the log. Only one thread at a time may call it.
    pub fn take(&self) -> Option<Event> {
        let taken = self.taken.load(SeqCst);
        if taken == self.written.load(SeqCst) {
            return self.has_overflowed.swap(false, SeqCst).then_some(Event {
                range: 0..usize::MAX,
                stays_mapped: true,
            });
        }

        let logged = &self.log[taken % LOG_LEN];
        let event = Event {
            range: logged.start.load(SeqCst)..logged.end.load(SeqCst),
            stays_mapped: logged.stays_mapped.load(SeqCst),
        };
        self.taken.store(taken + 1, SeqCst);
        Some(event)
    }
}
