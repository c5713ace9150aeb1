//! A link as any thread sees it: what is queued, what is awaited, and what is owed.

use std::{
    any::Any,
    io::{self, IoSlice},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

use super::{
    credit::{Admission, Credit, SendWindows, cost},
    frame::{Control, Frame, MailHeader, Malformed, Numbered},
    session::Session,
    unstarted::Unstarted,
};
use crate::{
    ActorId, Cause, Fault, ProcId, SendError,
    codec::Payload,
    error::Failure,
    limits::WINDOW,
    net::{Credentials, Stream},
};

/// Senders write to the socket themselves, which spares a thread hop, until this many writes follow each other
/// within [`BURST_GAP`] unanswered. Then the I/O thread takes over, and gathers them.
const BURST: u8 = 2;
const BURST_GAP: Duration = Duration::from_micros(20);
const SENDER_WRITE_LIMIT: usize = 128 << 10;

/// A message or a reply: serialized, or as it is when it stays in its proc.
pub(crate) enum Body {
    Wire(Payload),
    Value(Box<dyn Any + Send>),
}

pub(crate) type Outcome = Result<Body, Failure>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    /// Ends with the reply.
    Call,
    /// One-way; ends once there is room.
    Post,
    /// One-way; can't wait.
    Try,
}

/// A send that has not ended yet.
pub(crate) struct Pending {
    pub ticket: u64,
    pub outcome: oneshot::Receiver<Outcome>,
}

pub(crate) struct Outgoing {
    pub message: &'static str,
    pub trace: String,
    pub payload: Payload,
    pub mode: Mode,
}

/// The proc, as its links need it.
pub(crate) trait Router: Send + Sync + 'static {
    /// What one read has brought. It is in its mailboxes once this is dropped.
    type Batch: Default;

    fn credentials(&self) -> &Credentials;
    fn deliver(
        &self,
        batch: &mut Self::Batch,
        link: &Arc<Link>,
        label: MailHeader<'_>,
        payload: Payload,
    );
    fn cancel(&self, link: &Arc<Link>, actor: &str, call: u64);
    fn report(&self, error: SendError, count: u64);
    fn peer_lost(&self, peer: ProcId, cause: Cause) -> impl Future<Output = ()> + Send;
}

struct Waiter {
    outcome: oneshot::Sender<Outcome>,
    /// Zero until its frame is queued.
    seq: u64,
}

/// Whose turn it is to write to the socket.
#[derive(Clone, Copy, PartialEq)]
enum Writer {
    Sender,
    IoThread,
}

#[derive(Default)]
struct State {
    session: Session,
    windows: SendWindows<(u64, Outgoing)>,
    waiters: FxHashMap<u64, Waiter>,
    last_ticket: u64,
    one_way: Unstarted,
    owed: FxHashMap<Box<str>, Credit>,
    stream: Option<Arc<Stream>>,
    writer: Option<Writer>,
    burst: u8,
    last_write: Option<Instant>,
    /// The I/O thread has been asked to send acks and credit soon.
    settling: bool,
    /// The peer held all that was sent when this proc said goodbye.
    was_flushed: bool,
    ended: Option<Cause>,
}

impl State {
    fn transmit(
        &mut self,
        actor: &Arc<str>,
        ticket: u64,
        Outgoing {
            message,
            trace,
            payload,
            mode,
        }: Outgoing,
    ) {
        let call = if mode == Mode::Call { ticket } else { 0 };
        let seq = self.session.send(Frame::Mail(
            MailHeader {
                call,
                actor,
                message,
                trace: &trace,
            },
            payload,
        ));
        if mode == Mode::Call {
            self.waiters
                .entry(ticket)
                .and_modify(|waiter| waiter.seq = seq);
        } else {
            self.one_way.add(actor, message, seq);
        }
    }

    fn credit(&mut self, actor: &str, Credit { bytes, one_way }: Credit) {
        self.control(Control::Credit {
            actor: actor.to_owned(),
            bytes: bytes as u64,
            one_way,
        });
    }

    fn note_flush(&mut self) {
        self.was_flushed = self.session.is_settled();
    }

    fn control(&mut self, control: Control) {
        self.session.send(Frame::Control(control));
    }
}

/// Aligned away from its `Arc`'s counts, which each message changes on two threads.
#[repr(align(128))]
pub(crate) struct Link {
    pub peer: ProcId,
    pub opened: Instant,
    state: Mutex<State>,
    pub(super) wants_flush: Notify,
    pub(super) wants_settling: Notify,
    progress: Notify,
    pub(super) ended: CancellationToken,
}

impl Link {
    pub fn new(peer: ProcId) -> Arc<Self> {
        Arc::new(Self {
            peer,
            opened: Instant::now(),
            state: Mutex::default(),
            wants_flush: Notify::new(),
            wants_settling: Notify::new(),
            progress: Notify::new(),
            ended: CancellationToken::new(),
        })
    }

    /// Queues a message behind this proc's earlier ones to `actor`. `None` means that the send has ended well.
    pub fn send(&self, actor: &Arc<str>, letter: Outgoing) -> Result<Option<Pending>, Failure> {
        let mut state = self.state.lock();
        if let Some(cause) = &state.ended {
            return Err(Failure::undelivered(Fault::Ended(cause.clone())));
        }
        let cost = cost(&letter.payload);
        let room = state.windows.ask(actor, cost);
        state.last_ticket += 1;
        let ticket = state.last_ticket;
        let pending = match (letter.mode, &room) {
            (Mode::Try, Admission::Full) => return Err(Failure::undelivered(Fault::Full)),
            (Mode::Try, _) | (Mode::Post, Admission::Now) => None,
            _ => {
                let (sender, outcome) = oneshot::channel();
                state.waiters.insert(
                    ticket,
                    Waiter {
                        outcome: sender,
                        seq: 0,
                    },
                );
                Some(Pending { ticket, outcome })
            }
        };
        if matches!(room, Admission::Now) {
            state.transmit(actor, ticket, letter);
            self.flush(state);
        } else {
            state.windows.hold(actor, cost, (ticket, letter));
        }
        Ok(pending)
    }

    /// Takes a send back. True if it had not left, and so will never be handled.
    pub fn withdraw(&self, actor: &str, ticket: u64) -> bool {
        let mut state = self.state.lock();
        match state.waiters.remove(&ticket) {
            Some(Waiter { seq: 0, .. }) => state
                .windows
                .withdraw(actor, |(held, _)| *held == ticket)
                .is_some(),
            Some(_) => {
                state.control(Control::Cancel {
                    actor: actor.to_owned(),
                    call: ticket,
                });
                self.flush(state);
                false
            }
            None => false,
        }
    }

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
        let mut state = self.state.lock();
        if state.ended.is_none() {
            state.session.send(frame);
            self.flush(state);
        }
    }

    /// Gives credit back: at once if it is much, or else with the next acks.
    pub fn return_credit(&self, actor: &str, credit: Credit) {
        let mut state = self.state.lock();
        if state.ended.is_some() {
            return;
        }
        self.settle_soon(&mut state);
        let owed = match state.owed.get_mut(actor) {
            Some(owed) => owed,
            None => state.owed.entry(actor.into()).or_default(),
        };
        *owed += credit;
        if owed.bytes >= WINDOW / 4 {
            let owed = std::mem::take(owed);
            state.credit(actor, owed);
            self.flush(state);
        }
    }

    fn settle_soon(&self, state: &mut State) {
        if !std::mem::replace(&mut state.settling, true) {
            self.wants_settling.notify_one();
        }
    }

    /// Sends the credit and the ack that are owed; as a heartbeat, an ack in any case.
    pub(super) fn settle(&self, heartbeat: bool) {
        let mut state = self.state.lock();
        state.settling = false;
        for (actor, owed) in std::mem::take(&mut state.owed)
            .into_iter()
            .filter(|(_, owed)| owed.bytes > 0)
        {
            state.credit(&actor, owed);
        }
        if (heartbeat || state.session.owes_ack()) && !state.session.has_output() {
            state.session.send(Frame::Ack);
        } else if state.session.owes_ack() {
            self.settle_soon(&mut state);
        }
        self.flush(state);
    }

    fn flush(&self, mut state: MutexGuard<'_, State>) {
        if state.writer.is_some() || !state.session.has_output() {
            return;
        }
        let Some(stream) = state.stream.clone() else {
            return;
        };
        let in_burst = state.last_write.is_some_and(|at| at.elapsed() < BURST_GAP);
        state.burst = if in_burst {
            state.burst.saturating_add(1)
        } else {
            0
        };
        if state.burst < BURST {
            state.writer = Some(Writer::Sender);
            // An error is left for the I/O thread to meet again.
            if matches!(
                Self::write_once(&mut state, &stream, SENDER_WRITE_LIMIT),
                Ok(true)
            ) {
                return;
            }
        }
        state.writer = Some(Writer::IoThread);
        drop(state);
        self.wants_flush.notify_one();
    }

    /// One write by the I/O thread, if it is its turn. True if it has no more to do.
    pub(super) fn write(&self, stream: &Arc<Stream>, limit: usize) -> io::Result<bool> {
        let mut state = self.state.lock();
        if state.writer == Some(Writer::IoThread) {
            Self::write_once(&mut state, stream, limit)
        } else {
            Ok(true)
        }
    }

    /// True if the writer's turn is over.
    fn write_once(
        state: &mut MutexGuard<'_, State>,
        stream: &Arc<Stream>,
        limit: usize,
    ) -> io::Result<bool> {
        let output = state.session.output(limit);
        let slices: SmallVec<[_; 8]> = output.iter().map(|bytes| IoSlice::new(bytes)).collect();
        let written = MutexGuard::unlocked(state, || stream.try_write(&slices));
        if !state
            .stream
            .as_ref()
            .is_some_and(|current| Arc::ptr_eq(current, stream))
        {
            // The link has moved on to another connection, which has its own writer.
            return Ok(true);
        }
        state.session.wrote(written?);
        state.last_write = Some(Instant::now());
        if !state.session.has_output() && stream.is_flushed() {
            state.writer = None;
        }
        Ok(state.writer.is_none())
    }

    /// Moves to a new connection, whose first write is the I/O thread's, or to none.
    pub(super) fn attach(&self, stream: Option<Arc<Stream>>) {
        let mut state = self.state.lock();
        if stream.is_some() {
            state.session.reconnect();
        }
        (state.stream, state.writer) = (stream, Some(Writer::IoThread));
    }

    /// Acts on a frame. True if it is the peer's goodbye.
    pub(super) fn receive<R: Router>(
        self: &Arc<Self>,
        numbered: Numbered<'_>,
        router: &R,
        batch: &mut R::Batch,
    ) -> Result<bool, Malformed> {
        if !matches!(numbered.frame, Frame::Mail(..)) {
            // No reply, failure or cancellation may overtake the mail before it.
            drop(std::mem::take(batch));
        }
        let mut state = self.state.lock();
        if state.ended.is_some() {
            return Ok(false);
        }
        let is_new = state.session.receive(numbered.seq, numbered.ack)?;
        state.last_write = None;
        if !is_new {
            return Ok(false);
        }
        self.settle_soon(&mut state);
        let finish = |mut state: MutexGuard<'_, State>, call, outcome| {
            let waiter = state.waiters.remove(&call);
            drop(state);
            waiter.map(|waiter| waiter.outcome.send(outcome));
        };
        match numbered.frame {
            Frame::Ack => {}
            Frame::Mail(label, payload) => {
                drop(state);
                router.deliver(batch, self, label, payload);
            }
            Frame::Reply(call, payload) => finish(state, call, Ok(Body::Wire(payload))),
            Frame::Control(Control::Failed { call, failure }) => finish(state, call, Err(failure)),
            Frame::Control(Control::Bounce {
                actor,
                message,
                failure,
            }) => {
                drop(state);
                router.report(
                    SendError::new(ActorId::new(self.peer, &actor), message, failure),
                    1,
                );
            }
            Frame::Control(Control::Cancel { actor, call }) => {
                drop(state);
                router.cancel(self, &actor, call);
            }
            Frame::Control(Control::Credit {
                actor,
                bytes,
                one_way,
            }) => {
                state.one_way.retire(&actor, one_way);
                let (actor, admitted) = state
                    .windows
                    .credit(&actor, bytes as usize)
                    .unwrap_or_default();
                for (ticket, letter) in admitted {
                    if letter.mode == Mode::Post {
                        state
                            .waiters
                            .remove(&ticket)
                            .map(|post| post.outcome.send(Ok(Body::Wire(Payload::default()))));
                    }
                    state.transmit(&actor, ticket, letter);
                }
                self.flush(state);
            }
            Frame::Control(Control::Goodbye) => return Ok(true),
        }
        Ok(false)
    }

    pub(super) fn note_progress(&self) {
        self.progress.notify_waiters();
    }

    /// Waits until the peer holds all that was sent, or the link ends.
    pub async fn flushed(&self) {
        loop {
            let progress = self.progress.notified();
            {
                let state = self.state.lock();
                if state.ended.is_some()
                    || (state.session.is_settled() && !state.windows.holds_any())
                {
                    return;
                }
            }
            progress.await;
        }
    }

    /// Says goodbye, and waits for the peer to hang up: closing first could make TCP discard what it hasn't read.
    pub async fn leave(&self) {
        self.state.lock().note_flush();
        self.settle(false);
        self.queue(Frame::Control(Control::Goodbye));
        loop {
            let progress = self.progress.notified();
            if self.state.lock().stream.is_none() {
                return;
            }
            progress.await;
        }
    }

    pub fn has_ended(&self) -> bool {
        self.ended.is_cancelled()
    }

    pub async fn ended(&self) -> Cause {
        self.ended.cancelled().await;
        self.state.lock().ended.clone().unwrap_or(Cause::LocalStop)
    }

    /// Ends the link for good, and fails or reports all that it still held.
    pub fn end(&self, cause: &Cause, router: &impl Router) {
        let state = {
            let mut state = self.state.lock();
            if state.ended.is_some() {
                return;
            }
            std::mem::replace(
                &mut *state,
                State {
                    ended: Some(cause.clone()),
                    ..State::default()
                },
            )
        };
        let (offered, is_settled) = (state.session.offered(), state.was_flushed);
        let failure = |may_have_run| Failure::new(Fault::Ended(cause.clone()), may_have_run);
        let mut lost = state.one_way.tally(offered);
        for (actor, (_, letter)) in state
            .windows
            .into_held()
            .filter(|(_, (_, letter))| letter.mode == Mode::Try)
        {
            *lost.entry((actor, letter.message, false)).or_default() += 1;
        }
        // A proc that leaves has flushed its mail, and simply won't be there to hear of it being handled.
        lost.retain(|(.., may_have_run), count| {
            *count > 0 && !(*may_have_run && *cause == Cause::LocalStop && is_settled)
        });
        for ((actor, message, may_have_run), count) in lost {
            router.report(
                SendError::new(
                    ActorId::new(self.peer, &actor),
                    message,
                    failure(may_have_run),
                ),
                count,
            );
        }
        for Waiter { outcome, seq } in state.waiters.into_values() {
            let _ = outcome.send(Err(failure((1..=offered).contains(&seq))));
        }
        self.ended.cancel();
        self.note_progress();
    }
}
