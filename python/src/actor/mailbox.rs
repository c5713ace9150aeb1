//! The actix actor behind a Python actor.
//!
//! Its context has no thread of its own. The Python thread polls it whenever it wants a message, so mail goes from the
//! I/O thread straight to the endpoint, and stays in the mesh's bounded mailbox until the actor is ready for it.

use std::{
    cell::{Cell, RefCell},
    future::{pending, poll_fn},
    os::fd::{AsFd, BorrowedFd},
    pin::Pin,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{self, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use actix::{
    Actor, AsyncContext, Context, Handler, Running,
    dev::{MessageResponse, OneshotSender},
    fut::wrap_future,
};
use actix_mesh::{BoxError, Proc, remote};
use bytes::Bytes;
use parking_lot::Mutex;
use pyo3::{exceptions::PyRuntimeError, prelude::*};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::{runtime, task::LocalSet};

use super::{Call, Description, Raised};
use crate::{
    future::{Event, seconds, spin},
    pickle,
};

/// How long a stream of mail may keep the event loop from its sockets.
const IO_TURN: Duration = Duration::from_micros(500);

type Reply = Result<Bytes, Box<Raised>>;

/// What the actix actor and its Python thread share. It holds one message at most.
#[derive(Default)]
struct Tray {
    delivery: Cell<Option<Delivery>>,
    /// Wakes the actor once the tray is empty.
    emptied: Cell<Option<Waker>>,
    stopping: Cell<bool>,
    closed: Cell<bool>,
}

pub(super) struct PythonActor(Rc<Tray>);

impl Actor for PythonActor {
    type Context = Context<Self>;

    /// Whoever stops the actor hears of its end only once Python has cleaned up and closed the mailbox.
    fn stopping(&mut self, ctx: &mut Context<Self>) -> Running {
        self.0.stopping.set(true);
        ctx.wait(wrap_future(pending()));
        if self.0.closed.get() {
            Running::Stop
        } else {
            Running::Continue
        }
    }
}

pub(super) struct Handover(Call, Rc<Tray>);

impl MessageResponse<PythonActor, Call> for Handover {
    fn handle(self, ctx: &mut Context<PythonActor>, reply: Option<OneshotSender<Reply>>) {
        let Self(call, tray) = self;
        tray.delivery.set(Some(Delivery {
            call,
            reply: Mutex::new(reply),
        }));
        ctx.wait(wrap_future(poll_fn(move |cx| {
            let Some(delivery) = tray.delivery.take() else {
                return Poll::Ready(());
            };
            tray.delivery.set(Some(delivery));
            tray.emptied.set(Some(cx.waker().clone()));
            Poll::Pending
        })));
    }
}

impl Handler<Call> for PythonActor {
    type Result = Handover;

    fn handle(&mut self, call: Call, _: &mut Context<Self>) -> Handover {
        Handover(call, self.0.clone())
    }
}

remote!(PythonActor: Call);

/// Tells the Python thread that the context needs a poll. That costs a system call only if the thread sleeps.
struct Alarm {
    due: AtomicBool,
    asleep: AtomicBool,
    event: Event,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.due.store(true, SeqCst);
        if self.asleep.swap(false, SeqCst) {
            self.event.set();
        }
    }
}

impl Alarm {
    /// Waits for the alarm, for `io` to be readable or for `limit`. True if `io` is readable.
    fn wait(&self, io: Option<BorrowedFd<'_>>, limit: Option<Duration>) -> bool {
        let watch = |limit: Option<Duration>| {
            let fds = [self.event.as_fd(), io.unwrap_or(self.event.as_fd())];
            let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            let _interrupted = poll(
                &mut fds,
                limit
                    .and_then(|limit| Timespec::try_from(limit).ok())
                    .as_ref(),
            );
            if !fds[0].revents().is_empty() {
                self.event.clear();
            }
            io.is_some() && !fds[1].revents().is_empty()
        };
        let (mut readable, start) = (false, Instant::now());
        let left = || limit.map(|limit| limit.saturating_sub(start.elapsed()));
        let over = spin(|| {
            self.due.load(SeqCst) || left() == Some(Duration::ZERO) || {
                readable = io.is_some() && watch(Some(Duration::ZERO));
                readable
            }
        });
        if !over {
            self.asleep.store(true, SeqCst);
            readable = !self.due.load(SeqCst) && watch(left());
            self.asleep.store(false, SeqCst);
        }
        readable
    }
}

struct Mailbox {
    tasks: RefCell<LocalSet>,
    /// This thread has no runtime, so the context uses the I/O thread's timers.
    timers: runtime::Handle,
    tray: Rc<Tray>,
    alarm: Arc<Alarm>,
    waker: Waker,
    last_io_turn: Cell<Instant>,
}

thread_local!(static MAILBOX: RefCell<Option<Rc<Mailbox>>> = const { RefCell::new(None) });

impl Mailbox {
    /// Sends the replies that are ready, and fills the tray if there is mail.
    fn turn(&self) {
        while self.alarm.due.swap(false, SeqCst) {
            let _timers = self.timers.enter();
            let _ = Pin::new(&mut *self.tasks.borrow_mut())
                .poll(&mut task::Context::from_waker(&self.waker));
        }
    }

    fn take(&self) -> Option<Delivery> {
        self.turn();
        let delivery = self.tray.delivery.take()?;
        self.tray.emptied.take().into_iter().for_each(Waker::wake);
        Some(delivery)
    }
}

pub(super) fn open(proc: &Proc, name: &str, timers: runtime::Handle) -> Result<(), BoxError> {
    let (tasks, tray) = (LocalSet::new(), Rc::<Tray>::default());
    let alarm = Arc::new(Alarm {
        due: true.into(),
        asleep: false.into(),
        event: Event::new()?,
    });
    let addr = {
        let _entered = tasks.enter();
        PythonActor(tray.clone()).start()
    };
    proc.export(name, addr)?;
    let (tasks, waker, last_io_turn) = (
        RefCell::new(tasks),
        alarm.clone().into(),
        Cell::new(Instant::now()),
    );
    MAILBOX.set(Some(Rc::new(Mailbox {
        tasks,
        timers,
        tray,
        alarm,
        waker,
        last_io_turn,
    })));
    Ok(())
}

/// Whether this is an actor's thread.
pub(super) fn is_open() -> bool {
    MAILBOX.with_borrow(Option::is_some)
}

/// Waits for this thread's actor to get a message or be stopped, for `timeout`, or for `io` to be readable.
///
/// It gives the message if any, whether `io` is worth a look, and whether the actor must stop.
#[pyfunction]
#[pyo3(signature = (io=None, timeout=None))]
pub(super) fn next_mail(
    py: Python<'_>,
    io: Option<i32>,
    timeout: Option<f64>,
) -> PyResult<(Option<Delivery>, bool, bool)> {
    let mailbox = MAILBOX
        .with_borrow(Clone::clone)
        .ok_or_else(|| PyRuntimeError::new_err("not an actor's thread"))?;
    // SAFETY: the caller is the event loop's selector, which keeps its own descriptor open during this call.
    #[allow(unsafe_code)]
    let io = io
        .filter(|fd| *fd >= 0)
        .map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });
    let (alarm, limit) = (&*mailbox.alarm, seconds(timeout)?);
    let (mut delivery, mut io_turn) = (mailbox.take(), limit == Some(Duration::ZERO));
    if delivery.is_none() && !io_turn && !mailbox.tray.stopping.get() {
        io_turn = py.detach(|| alarm.wait(io, limit));
        mailbox.last_io_turn.set(Instant::now());
        delivery = mailbox.take();
    } else if io_turn || mailbox.last_io_turn.get().elapsed() > IO_TURN {
        io_turn = true;
        mailbox.last_io_turn.set(Instant::now());
    }
    Ok((delivery, io_turn, mailbox.tray.stopping.get()))
}

/// Ends this thread's actor: its name is free, and the calls that it has not answered fail.
#[pyfunction]
pub(super) fn close_mailbox() {
    if let Some(mailbox) = MAILBOX.take() {
        mailbox.tray.closed.set(true);
    }
}

/// A call, and the way back to its caller.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct Delivery {
    call: Call,
    reply: Mutex<Option<OneshotSender<Reply>>>,
}

impl Delivery {
    fn finish(&self, reply: Reply) {
        let _closed = self.reply.lock().take().map(|sender| sender.send(reply));
        MAILBOX.with_borrow(|mailbox| mailbox.as_deref().map(Mailbox::turn));
    }
}

#[pymethods]
impl Delivery {
    #[getter]
    fn endpoint(&self) -> &str {
        &self.call.endpoint
    }

    #[getter]
    fn wants_reply(&self) -> bool {
        self.call.wants_reply
    }

    fn arguments<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        pickle::loads(py, &self.call.arguments)
    }

    fn succeed(&self, result: &Bound<'_, PyAny>) -> PyResult<()> {
        self.finish(Ok(if self.call.wants_reply {
            pickle::dumps(result)?
        } else {
            Bytes::new()
        }));
        Ok(())
    }

    fn fail(&self, error: Description) {
        self.finish(Err(error.into()));
    }
}
