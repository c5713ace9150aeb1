//! A link as any thread sees it.
//!
//! One lock guards all of a link. It is never held while the socket is written to, or while the
//! proc is called, so a mailbox may call its link while it holds its own lock.

use std::{
    io::{self, IoSlice},
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{
    credit::Credit,
    frame::{Control, Frame},
    message::{Outgoing, Sent},
    state::{State, Withdrawal},
    writer::{WriteHalf, Writer},
};
use crate::{
    Cause, ProcId, SendError,
    codec::Payload,
    error::Failure,
    net::{Stream, Terms, round_trip},
};

/// The most that a sender writes by itself, before it leaves the rest to the I/O thread.
const SENDER_WRITE_LIMIT: usize = 128 << 10;

/// What a link's lock guards.
#[derive(Default)]
pub(super) struct Inner {
    pub state: State,
    pub output: WriteHalf,
    /// Whether the I/O thread has been asked to send acks and credit soon.
    are_acks_scheduled: bool,
    /// Once this is set, the rest is empty and stays so.
    pub ended: Option<Cause>,
}

/// One end of a link.
///
/// It is aligned away from its `Arc`'s counts, which each message changes on two threads.
#[repr(align(128))]
pub(crate) struct Link {
    pub peer: ProcId,
    /// This proc's, in the epoch that ends when this link does.
    pub terms: Terms,
    pub opened: Instant,
    /// Whether a frame has ever come. Each end begins a connection with one.
    pub(super) has_heard: AtomicBool,
    pub(super) inner: Mutex<Inner>,
    /// Tells the I/O thread that it has become the writer.
    pub(super) wants_write: Notify,
    /// Tells the I/O thread that acks or credit are owed.
    pub(super) wants_acks: Notify,
    /// Tells those who wait for a flush or a hang-up to look again.
    progress: Notify,
    pub(super) ended: CancellationToken,
}

impl Link {
    pub fn new(peer: ProcId, terms: Terms) -> Arc<Self> {
        Arc::new(Self {
            peer,
            terms,
            opened: Instant::now(),
            has_heard: AtomicBool::new(false),
            inner: Mutex::default(),
            wants_write: Notify::new(),
            wants_acks: Notify::new(),
            progress: Notify::new(),
            ended: CancellationToken::new(),
        })
    }

    /// Whether the peer has ever served it.
    pub fn has_heard(&self) -> bool {
        self.has_heard.load(Relaxed)
    }

    /// That of its connection, if it has one now.
    pub fn round_trip(&self) -> Option<Duration> {
        let stream = self.inner.lock().output.stream.clone()?;
        round_trip(stream.socket())
    }

    /// Queues a message behind this proc's earlier ones to `actor`.
    pub fn send(&self, actor: &Arc<str>, outgoing: Outgoing) -> Sent {
        let mut inner = self.inner.lock();
        if let Some(cause) = &inner.ended {
            return Err(Failure::ended(cause.clone()));
        }

        let accepted = inner.state.send(actor, outgoing)?;
        if accepted.is_queued {
            self.start_writing(inner);
        }
        Ok(accepted.pending)
    }

    /// Takes a send back. True if it had not left, and so will never be handled.
    pub fn withdraw(&self, actor: &str, ticket: u64) -> bool {
        let mut inner = self.inner.lock();

        let withdrawal = inner.state.withdraw(actor, ticket);
        if withdrawal == Withdrawal::Cancelling {
            self.start_writing(inner);
        }
        withdrawal == Withdrawal::Removed
    }

    /// Answers one of the peer's calls.
    pub fn reply(&self, call: u64, result: Result<Payload, Failure>) {
        self.queue(match result {
            Ok(payload) => Frame::Reply(call, payload),
            Err(failure) => Frame::Control(Control::Failed { call, failure }),
        });
    }

    /// Tells the peer that its one-way message failed.
    pub fn bounce(&self, actor: &str, message: &str, failure: Failure) {
        self.queue(Frame::Control(Control::Bounce {
            actor: actor.to_owned(),
            message: message.to_owned(),
            failure,
        }));
    }

    fn queue(&self, frame: Frame<'_>) {
        let mut inner = self.inner.lock();
        if inner.ended.is_none() {
            inner.state.session.send(frame);
            self.start_writing(inner);
        }
    }

    /// Gives credit back: at once if it is much, or else with the next acks.
    pub fn return_credit(&self, actor: &str, credit: Credit) {
        let mut inner = self.inner.lock();
        if inner.ended.is_some() {
            return;
        }

        self.schedule_acks(&mut inner);
        let was_queued = inner.state.owe_credit(actor, credit);
        if was_queued {
            self.start_writing(inner);
        }
    }

    /// Has the I/O thread call [`Self::send_acks`] soon.
    pub(super) fn schedule_acks(&self, inner: &mut Inner) {
        if !inner.are_acks_scheduled {
            inner.are_acks_scheduled = true;
            self.wants_acks.notify_one();
        }
    }

    /// Sends the credit and the ack that are owed.
    pub(super) fn send_acks(&self) {
        self.acknowledge(false);
    }

    /// Likewise, but sends an ack even if none is owed.
    pub(super) fn send_heartbeat(&self) {
        self.acknowledge(true);
    }

    fn acknowledge(&self, is_heartbeat: bool) {
        let mut inner = self.inner.lock();
        inner.are_acks_scheduled = false;
        inner.state.queue_owed_credit();

        // Behind output that is stuck, acks would only pile up. So one that is owed waits.
        let session = &mut inner.state.session;
        let owes_ack = session.owes_ack();
        if (is_heartbeat || owes_ack) && !session.has_output() {
            session.send(Frame::Ack);
        } else if owes_ack {
            self.schedule_acks(&mut inner);
        }

        self.start_writing(inner);
    }

    /// Sees to it that the session's output gets written, by this thread or by the I/O thread.
    pub(super) fn start_writing(&self, mut inner: MutexGuard<'_, Inner>) {
        if inner.output.writer.is_some() || !inner.state.session.has_output() {
            return;
        }
        let Some(stream) = inner.output.stream.clone() else {
            return;
        };

        if inner.output.choose_writer() == Writer::Sender {
            // An error is left for the I/O thread to meet again.
            if let Ok(true) = write_once(&mut inner, &stream, SENDER_WRITE_LIMIT) {
                return;
            }
            inner.output.writer = Some(Writer::IoThread);
        }

        drop(inner);
        self.wants_write.notify_one();
    }

    /// One write by the I/O thread, if that is the writer. True if it has no more to do.
    pub(super) fn write(&self, stream: &Arc<Stream>, limit: usize) -> io::Result<bool> {
        let mut inner = self.inner.lock();
        if inner.output.writer != Some(Writer::IoThread) {
            return Ok(true);
        }
        write_once(&mut inner, stream, limit)
    }

    /// Moves to a new connection, whose first write is the I/O thread's, or to none.
    pub(super) fn attach(&self, stream: Option<Arc<Stream>>) {
        let mut inner = self.inner.lock();
        if stream.is_some() {
            inner.state.session.reconnect();
        }

        inner.output.stream = stream;
        inner.output.writer = Some(Writer::IoThread);
    }

    pub(super) fn note_progress(&self) {
        self.progress.notify_waiters();
    }

    async fn wait_until(&self, holds: impl Fn(&Inner) -> bool) {
        loop {
            // This comes before the look, so that no progress can slip in between.
            let progress = self.progress.notified();
            if holds(&self.inner.lock()) {
                return;
            }
            progress.await;
        }
    }

    /// Waits until the peer holds all that was sent, or the link ends.
    pub async fn flushed(&self) {
        self.wait_until(|inner| inner.ended.is_some() || inner.state.is_flushed())
            .await;
    }

    /// Says goodbye, and waits for the peer to hang up: closing first could make TCP discard what
    /// it hasn't read.
    pub async fn leave(&self) {
        self.inner.lock().state.begin_leaving();
        self.send_acks();
        self.queue(Frame::Control(Control::Goodbye));

        self.wait_until(|inner| inner.output.stream.is_none()).await;
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    pub async fn ended(&self) -> Cause {
        self.ended.cancelled().await;
        self.inner.lock().ended.clone().unwrap_or(Cause::LocalStop)
    }

    /// Ends the link for good. It fails the sends that are awaited, and passes the other lost
    /// messages to `report`, with a count for each kind.
    pub fn end(&self, cause: &Cause, report: impl Fn(SendError, u64)) {
        let mut inner = self.inner.lock();
        if inner.ended.is_some() {
            return;
        }
        let mut remains = mem::take(&mut *inner);
        inner.ended = Some(cause.clone());
        drop(inner);

        remains.state.fail_all(self.peer, cause, report);
        self.ended.cancel();
        self.note_progress();
    }
}

/// Makes one write, during which the lock is released. True if this thread is no longer the writer.
fn write_once(
    inner: &mut MutexGuard<'_, Inner>,
    stream: &Arc<Stream>,
    limit: usize,
) -> io::Result<bool> {
    let output = inner.state.session.output(limit);
    let slices: SmallVec<[_; 8]> = output.iter().map(|bytes| IoSlice::new(bytes)).collect();
    let written = MutexGuard::unlocked(inner, || stream.try_write(&slices));

    if !inner.output.is_current(stream) {
        // The link has moved on to another connection, which has its own writer.
        return Ok(true);
    }
    inner.state.session.wrote(written?);
    inner.output.note_write();

    if !inner.state.session.has_output() && stream.is_flushed() {
        inner.output.writer = None;
    }
    Ok(inner.output.writer.is_none())
}
