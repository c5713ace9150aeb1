//! The actix actor behind a Python actor.
//!
//! Its context has no thread of its own. The Python thread polls it whenever it wants a message, so
//! mail goes from the I/O thread straight to the endpoint. The handler only puts the call in a
//! slot, from which the Python thread takes it once the poll has returned.
//!
//! Invariants:
//!
//! - The slot holds one call at most, and the context waits until it is empty. So mail stays in the
//!   mesh's bounded mailbox until the actor is ready for it.
//! - No Python code runs within a poll of the context.
//! - Whoever stops the actor hears of its end only once Python has cleaned up and has closed the
//!   mailbox. The proc's own stop waits for that too, so the clean-up can still send messages.

use std::{
    cell::{Cell, RefCell},
    future::{pending, poll_fn},
    os::fd::BorrowedFd,
    pin::Pin,
    rc::Rc,
    sync::Arc,
    task::{self, Poll, Waker},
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
use tokio::{runtime, task::LocalSet};

use super::{
    messages::{Call, Description, Raised},
    parker::Parker,
};
use crate::{
    activity::{Activity, RunningCall},
    convert::seconds,
    pickle,
};

/// How long a stream of mail may keep the event loop from its sockets.
const IO_CHECK_INTERVAL: Duration = Duration::from_micros(500);

type Reply = Result<Bytes, Box<Raised>>;

/// What the actix actor and its Python thread share.
struct Slot {
    activity: Arc<Activity>,
    delivery: Cell<Option<Delivery>>,
    /// Wakes the context once the delivery has been taken.
    on_taken: Cell<Option<Waker>>,
    /// The actor has been asked to stop.
    is_stopping: Cell<bool>,
    /// Python has cleaned up.
    is_closed: Cell<bool>,
}

impl Slot {
    fn new(activity: Arc<Activity>) -> Self {
        Self {
            activity,
            delivery: Cell::default(),
            on_taken: Cell::default(),
            is_stopping: Cell::default(),
            is_closed: Cell::default(),
        }
    }

    fn poll_taken(&self, cx: &mut task::Context<'_>) -> Poll<()> {
        let Some(delivery) = self.delivery.take() else {
            return Poll::Ready(());
        };

        self.delivery.set(Some(delivery));
        self.on_taken.set(Some(cx.waker().clone()));
        Poll::Pending
    }
}

pub(crate) struct PythonActor(Rc<Slot>);

impl Actor for PythonActor {
    type Context = Context<Self>;

    /// Tells Python, and handles no more mail while it cleans up.
    fn stopping(&mut self, ctx: &mut Context<Self>) -> Running {
        self.0.is_stopping.set(true);
        ctx.wait(wrap_future(pending()));

        if self.0.is_closed.get() {
            Running::Stop
        } else {
            Running::Continue
        }
    }
}

/// A call on its way to the slot. It is a response, since only that gets the reply's sender.
pub(crate) struct Handover {
    call: Call,
    slot: Rc<Slot>,
}

impl MessageResponse<PythonActor, Call> for Handover {
    fn handle(self, ctx: &mut Context<PythonActor>, reply: Option<OneshotSender<Reply>>) {
        let Self { call, slot } = self;
        slot.delivery.set(Some(Delivery {
            call,
            reply: Mutex::new(reply),
            running: Mutex::default(),
        }));
        slot.activity.note_next_call();

        ctx.wait(wrap_future(poll_fn(move |cx| slot.poll_taken(cx))));
    }
}

impl Handler<Call> for PythonActor {
    type Result = Handover;

    fn handle(&mut self, call: Call, _: &mut Context<Self>) -> Handover {
        Handover {
            call,
            slot: self.0.clone(),
        }
    }
}

remote!(PythonActor as "python::Actor": Call);

/// The Python thread's side of its actor.
struct Mailbox {
    /// Holds the actor's context.
    tasks: RefCell<LocalSet>,
    /// This thread has no runtime, so the context uses the I/O thread's timers.
    timers: runtime::Handle,
    slot: Rc<Slot>,
    parker: Arc<Parker>,
    /// The parker, as a waker.
    waker: Waker,
    last_io_check: Cell<Instant>,
}

thread_local!(static MAILBOX: RefCell<Option<Rc<Mailbox>>> = const { RefCell::new(None) });

impl Mailbox {
    /// Sends the replies that are ready, and fills the slot if there is mail.
    fn poll_context(&self) {
        while self.parker.take_wake() {
            let _timers = self.timers.enter();
            let mut tasks = self.tasks.borrow_mut();
            let _ = Pin::new(&mut *tasks).poll(&mut task::Context::from_waker(&self.waker));
        }
    }

    /// The next call, if there is one now.
    fn take(&self) -> Option<Delivery> {
        self.poll_context();

        let mut delivery = self.slot.delivery.take()?;
        let endpoint = delivery.call.endpoint.clone();
        *delivery.running.get_mut() = Some(self.slot.activity.begin(endpoint));

        if let Some(context) = self.slot.on_taken.take() {
            context.wake();
        }
        Some(delivery)
    }
}

/// Exports an actor, and makes the calling thread its thread.
pub(super) fn open(
    proc: &Proc,
    activity: Arc<Activity>,
    timers: runtime::Handle,
) -> Result<(), BoxError> {
    let tasks = LocalSet::new();
    let slot = Rc::new(Slot::new(activity));
    let parker = Arc::new(Parker::new()?);

    let addr = {
        let _entered = tasks.enter();
        PythonActor(slot.clone()).start()
    };
    proc.adopt(&slot.activity.name, addr)?;
    slot.activity.register();

    MAILBOX.set(Some(Rc::new(Mailbox {
        tasks: RefCell::new(tasks),
        timers,
        slot,
        waker: parker.clone().into(),
        parker,
        last_io_check: Cell::new(Instant::now()),
    })));
    Ok(())
}

pub(crate) fn is_actor_thread() -> bool {
    MAILBOX.with_borrow(Option::is_some)
}

/// Waits for this thread's actor to get a message or be stopped, for `timeout`, or for `io` to be
/// readable.
///
/// It gives the message if any, whether `io` is worth a look, and whether the actor must stop.
#[pyfunction]
#[pyo3(signature = (io=None, timeout=None))]
pub(super) fn next_mail(
    py: Python<'_>,
    io: Option<i32>,
    timeout: Option<f64>,
) -> PyResult<(Option<Delivery>, bool, bool)> {
    let Some(mailbox) = MAILBOX.with_borrow(Clone::clone) else {
        return Err(PyRuntimeError::new_err("not an actor's thread"));
    };
    let limit = seconds(timeout)?;
    // SAFETY: the caller is the event loop's selector, which keeps its own descriptor open during
    // this call.
    #[allow(unsafe_code)]
    let io = io
        .filter(|fd| *fd >= 0)
        .map(|fd| unsafe { BorrowedFd::borrow_raw(fd) });

    let mut delivery = mailbox.take();
    let may_wait = limit != Some(Duration::ZERO);
    let mut check_io = false;

    if delivery.is_none() && may_wait && !mailbox.slot.is_stopping.get() {
        let parker = &*mailbox.parker;
        check_io = py.detach(|| parker.park(io, limit));
        mailbox.last_io_check.set(Instant::now());
        delivery = mailbox.take();
    } else if !may_wait || mailbox.last_io_check.get().elapsed() > IO_CHECK_INTERVAL {
        check_io = true;
        mailbox.last_io_check.set(Instant::now());
    }

    Ok((delivery, check_io, mailbox.slot.is_stopping.get()))
}

/// Ends this thread's actor: its name is free, and the calls that it has not answered fail.
#[pyfunction]
pub(super) fn close_mailbox() {
    if let Some(mailbox) = MAILBOX.take() {
        mailbox.slot.is_closed.set(true);
    }
}

/// A call, and the way back to its caller.
#[pyclass(frozen, module = "actix_mesh._native")]
pub(super) struct Delivery {
    call: Call,
    reply: Mutex<Option<OneshotSender<Reply>>>,
    running: Mutex<Option<RunningCall>>,
}

impl Delivery {
    fn finish(&self, reply: Reply) {
        self.running.lock().take();
        if let Some(sender) = self.reply.lock().take() {
            let _caller_is_gone = sender.send(reply);
        }

        // The reply leaves with the context's next poll, which must not wait for the next message.
        MAILBOX.with_borrow(|mailbox| {
            if let Some(mailbox) = mailbox {
                mailbox.poll_context();
            }
        });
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
        let pickled = if self.call.wants_reply {
            pickle::dumps(result)?
        } else {
            Bytes::new()
        };
        self.finish(Ok(pickled));
        Ok(())
    }

    fn fail(&self, error: Description) {
        self.finish(Err(error.into()));
    }
}
