//! One proc's sends to one [`Location`], from their calls until their outcomes.
//!
//! While the actor is there, a send goes straight to its link. Once one fails because the actor is
//! gone, that send and all later ones are *held*. A task then looks for the actor for as long as
//! any is held, and sends them on.
//!
//! Invariants:
//!
//! - At most once: a message is sent again only after a failure that says "not delivered".
//! - In call order: sends are numbered, and none is sent again if a later one may have been
//!   handled. It fails instead.
//! - While any send is held there is no target, so nothing overtakes it, and the task is running.
//!
//! All of a proc's recipients for one location share an outbox, so that order holds across message
//! types. Its lock comes before those of links and mailboxes.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll, Waker},
};

use parking_lot::Mutex;
use tokio::time::sleep;

use super::lookup::{Location, RETRY_PAUSE, is_absence, may_pass};
use crate::{
    ActorId, Cause, Error, Fault, Proc, ProcId,
    actor::Target,
    codec::Payload,
    error::Failure,
    limits::BACKLOG,
    link::{self, Body, Mode, Outcome, Pending},
    node::Node,
};

/// A message, ready for whichever proc has the address.
pub(super) struct Sealed {
    pub name: &'static str,
    pub payload: Payload,
    pub mode: Mode,
}

enum Stage {
    /// It waits for the actor. It has the failure of its last try, if it had one.
    Held(Option<Failure>),
    /// A link or a mailbox has it.
    Sent(Arc<Target>, Pending),
    Ended(Outcome),
}

struct Entry {
    message: Sealed,
    stage: Stage,
    sender: Option<Waker>,
}

/// Where a send is.
pub(super) enum Progress {
    Held,
    Sent,
    Ended(Outcome),
}

struct State {
    /// `None` while the actor is not known to be there.
    target: Option<Arc<Target>>,
    /// The last proc that had the actor.
    last_seen: ProcId,
    /// Why the last try to find it failed.
    last_error: Option<String>,
    is_searching: bool,

    /// By number, which counts from 1.
    entries: BTreeMap<u64, Entry>,
    last_number: u64,
    /// No send up to this number may be sent again, since this one may have been handled.
    last_delivered: u64,
    /// The cost of the entries whose senders can't wait.
    backlog: usize,
}

impl State {
    /// Offers a message to the target, if there is one.
    fn offer(&mut self, number: u64, message: &Sealed) -> Stage {
        let Some(target) = self.target.clone() else {
            return Stage::Held(None);
        };

        let body = Body::Wire(message.payload.clone());
        match target.send_body(message.name, body, message.mode) {
            Ok(Some(pending)) => Stage::Sent(target, pending),
            Ok(None) => self.judge(number, Ok(Body::empty())),
            Err(failure) => self.judge(number, Err(failure)),
        }
    }

    /// What becomes of a send whose try has ended.
    fn judge(&mut self, number: u64, outcome: Outcome) -> Stage {
        match outcome {
            Err(failure) if !failure.may_have_run => {
                if !is_absence(&failure.fault) || number <= self.last_delivered {
                    return Stage::Ended(Err(failure));
                }
                self.target = None;
                Stage::Held(Some(failure))
            }
            outcome => {
                self.last_delivered = self.last_delivered.max(number);
                Stage::Ended(outcome)
            }
        }
    }

    /// Sends what is held to an actor that has been found.
    fn resume(&mut self, target: Arc<Target>) {
        let mut entries = mem::take(&mut self.entries);

        // Senders that are not polling have yet to see how their tries ended.
        for (&number, entry) in &mut entries {
            if let Stage::Sent(_, pending) = &mut entry.stage {
                match pending.outcome.try_recv() {
                    Ok(outcome) => entry.stage = self.judge(number, outcome),
                    Err(_) => self.last_delivered = self.last_delivered.max(number),
                }
            }
        }

        self.last_seen = target.id.proc();
        self.last_error = None;
        self.target = Some(target);

        for (&number, entry) in &mut entries {
            entry.stage = match &entry.stage {
                Stage::Held(Some(failure)) if number <= self.last_delivered => {
                    Stage::Ended(Err(failure.clone()))
                }
                Stage::Held(_) => self.offer(number, &entry.message),
                Stage::Sent(..) | Stage::Ended(_) => continue,
            };
        }
        self.entries = entries;
        self.wake_senders();
    }

    fn fail_held(&mut self, failure: &Failure) {
        for entry in self.entries.values_mut() {
            if matches!(entry.stage, Stage::Held(_)) {
                entry.stage = Stage::Ended(Err(failure.clone()));
            }
        }
        self.wake_senders();
    }

    fn wake_senders(&mut self) {
        for entry in self.entries.values_mut() {
            if let Some(sender) = entry.sender.take() {
                sender.wake();
            }
        }
    }

    fn holds_any(&self) -> bool {
        let mut entries = self.entries.values();
        entries.any(|entry| matches!(entry.stage, Stage::Held(_)))
    }

    fn insert(&mut self, number: u64, entry: Entry) {
        self.backlog += entry.message.backlog_cost();
        self.entries.insert(number, entry);
    }

    fn remove(&mut self, number: u64) -> Entry {
        let entry = self.entries.remove(&number);
        let entry = entry.expect("only a send's own request removes it, once");
        self.backlog -= entry.message.backlog_cost();
        entry
    }
}

impl Sealed {
    fn backlog_cost(&self) -> usize {
        match self.mode {
            Mode::Try => link::cost(&self.payload),
            Mode::Call | Mode::Post => 0,
        }
    }
}

/// A proc's outboxes. It keeps this as an extension.
#[derive(Default)]
struct Outboxes(Mutex<HashMap<Location, Weak<Outbox>>>);

pub(super) struct Outbox {
    pub node: Arc<Node>,
    pub location: Location,
    state: Mutex<State>,
}

impl Outbox {
    /// The proc's outbox for `location`, where the proc `last_seen` had the actor.
    pub fn of(node: &Arc<Node>, location: Location, last_seen: ProcId) -> Arc<Self> {
        // A fork may take no lock, and sends nothing.
        if node.check_not_forked().is_err() {
            return Self::new(node, location, last_seen, None);
        }

        let outboxes = node.plugins.insert_extension(Arc::<Outboxes>::default());
        let mut outboxes = outboxes.0.lock();
        if let Some(outbox) = outboxes.get(&location).and_then(Weak::upgrade) {
            return outbox;
        }

        // A live link spares the handshake.
        let is_there = last_seen.is_same_proc(node.id()) || node.any_link_with(last_seen).is_some();
        let actor = ActorId::new(last_seen, &location.actor);
        let target = is_there.then(|| Target::new(node.clone(), actor));
        let outbox = Self::new(node, location.clone(), last_seen, target);

        outboxes.retain(|_, outbox| outbox.strong_count() > 0);
        outboxes.insert(location, Arc::downgrade(&outbox));
        outbox
    }

    fn new(
        node: &Arc<Node>,
        location: Location,
        last_seen: ProcId,
        target: Option<Arc<Target>>,
    ) -> Arc<Self> {
        let state = State {
            target,
            last_seen,
            last_error: None,
            is_searching: false,
            entries: BTreeMap::new(),
            last_number: 0,
            last_delivered: 0,
            backlog: 0,
        };
        Arc::new(Self {
            node: node.clone(),
            location,
            state: Mutex::new(state),
        })
    }

    /// The actor, as it was last seen.
    pub fn actor(&self) -> ActorId {
        // In a fork the lock may be held for good, and any id will do for the error.
        let proc = match self.node.check_not_forked() {
            Ok(()) => self.state.lock().last_seen,
            Err(_) => self.node.id(),
        };
        ActorId::new(proc, &self.location.actor)
    }

    /// Sends a message, or holds it. Gives its number, by which the caller must see it to its end,
    /// or else withdraw it.
    pub fn send(self: &Arc<Self>, message: Sealed) -> Result<u64, Failure> {
        self.node.check_not_forked().map_err(Failure::ended)?;

        let mut state = self.state.lock();
        if message.mode == Mode::Try && state.backlog >= BACKLOG {
            return Err(Failure::undelivered(Fault::Full));
        }

        state.last_number += 1;
        let number = state.last_number;
        let stage = state.offer(number, &message);
        if matches!(stage, Stage::Held(_)) {
            self.begin_search(&mut state);
        }

        let entry = Entry {
            message,
            stage,
            sender: None,
        };
        state.insert(number, entry);
        Ok(number)
    }

    /// Tells where a send is, and wakes the caller when that changes. One that has ended is
    /// forgotten.
    pub fn poll(self: &Arc<Self>, number: u64, cx: &mut Context<'_>) -> Progress {
        let mut state = self.state.lock();
        let mut entry = state.remove(number);

        if let Stage::Sent(_, pending) = &mut entry.stage
            && let Poll::Ready(outcome) = Pin::new(&mut pending.outcome).poll(cx)
        {
            let outcome = outcome.unwrap_or_else(|_| Err(Failure::unknown(Fault::NoReply)));
            entry.stage = state.judge(number, outcome);
        }

        let progress = match entry.stage {
            Stage::Ended(outcome) => return Progress::Ended(outcome),
            Stage::Sent(..) => Progress::Sent,
            Stage::Held(_) => {
                self.begin_search(&mut state);
                Progress::Held
            }
        };
        entry.sender = Some(cx.waker().clone());
        state.insert(number, entry);
        progress
    }

    /// Takes a send back, and forgets it. It fails with `fault`, unless it had ended already.
    pub fn withdraw(&self, number: u64, fault: Fault) -> Outcome {
        let mut state = self.state.lock();

        match state.remove(number).stage {
            Stage::Ended(outcome) => outcome,
            Stage::Held(_) => {
                let reason = state.last_error.as_deref().unwrap_or("no answer");
                let note = format!("it is not back at {}: {reason}", self.location.address);
                Err(Failure {
                    note: Some(note.into()),
                    ..Failure::undelivered(fault)
                })
            }
            Stage::Sent(target, mut pending) => {
                let may_have_run = !target.withdraw(pending.ticket);
                let outcome = pending.outcome.try_recv();
                let outcome = outcome.unwrap_or(Err(Failure::new(fault, may_have_run)));

                if !matches!(&outcome, Err(failure) if !failure.may_have_run) {
                    state.last_delivered = state.last_delivered.max(number);
                }
                outcome
            }
        }
    }

    fn begin_search(self: &Arc<Self>, state: &mut State) {
        if !mem::replace(&mut state.is_searching, true) {
            self.node.io.spawn(self.clone().search());
        }
    }

    /// Looks for the actor for as long as any send is held.
    async fn search(self: Arc<Self>) {
        let proc = Proc::borrowing(self.node.clone());

        loop {
            let find = self.location.find(&proc);
            let found = self.node.stopping.run_until_cancelled(find).await;
            let found = found.unwrap_or(Err(Error::NotRunning(Cause::LocalStop)));

            {
                let mut state = self.state.lock();
                match found {
                    Ok((target, _)) => state.resume(target),
                    Err(error) if may_pass(&error) => state.last_error = Some(error.to_string()),
                    Err(error) => state.fail_held(&failure_for(error)),
                }

                state.is_searching = state.holds_any();
                if !state.is_searching {
                    return;
                }
            }
            sleep(RETRY_PAUSE).await;
        }
    }
}

/// The failure of the held sends, when there is no hope of finding the actor.
fn failure_for(error: Error) -> Failure {
    match error {
        Error::NotRunning(cause) => Failure::ended(cause),
        Error::Rejected { reason, .. } => Failure::ended(Cause::Rejected(reason)),
        Error::Send(error) => Failure::undelivered(error.fault().clone()),
        other => Failure::ended(Cause::Unreachable(other.to_string())),
    }
}
