//! Holds the history against the promises.
//!
//! Each event is judged as it comes, and a violation names the promise in the manual that it
//! breaks. A failure is a violation unless it has a cause: a short deadline, memory that was free
//! to change, or a proc that the run has ended. So the checker is told of each end before it
//! happens.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Duration,
};

use actix_mesh::{Fault, ProcId, SendError};
use actix_rdma::{Error, ErrorKind, Transport};

use crate::history::{Event, Haste, LOAD, Op, Place, Stamp, TICK, Target};

/// The mail that one proc may have in one mailbox, as docs/mesh.md states it.
const WINDOW: usize = 4 << 20;
/// Ops of this size, which take several chunks, are counted apart.
const LARGE: usize = 2 << 20;

/// The promise that is broken, if one is.
pub type Judgement = Result<(), &'static str>;

pub fn require(promise: &'static str, is_kept: bool) -> Judgement {
    if is_kept { Ok(()) } else { Err(promise) }
}

/// The messages of one sender to one receiver.
#[derive(Default)]
struct Mail {
    /// One more than the number that was last handled.
    next_number: u64,
    /// How many patient messages have been handled.
    patient_handled: u64,
    hasty_handled: HashSet<u64>,
    /// The sender was told that these were not delivered.
    undelivered: HashSet<u64>,
    /// The receiver has declared the sender dead for its silence.
    is_closed: bool,
}

#[derive(Default)]
pub struct Checker {
    liveness: Duration,
    /// Verbs links are cut, which may use up an op's retries.
    pub links_break: bool,
    transports: HashMap<ProcId, Vec<Transport>>,
    /// Procs that were killed, silenced or told to stop.
    ended: HashSet<ProcId>,
    /// Those that were told to stop. They drop their calls, which withdraws them.
    stopped: HashSet<ProcId>,
    /// By sender and receiver.
    mail: HashMap<(ProcId, ProcId), Mail>,
    /// How often each kind of thing has happened.
    pub counts: BTreeMap<String, u64>,
    pub violations: Vec<String>,
}

impl Checker {
    pub fn new(liveness: Duration, links_break: bool) -> Self {
        Self {
            liveness,
            links_break,
            ..Self::default()
        }
    }

    /// Takes note of a new worker.
    pub fn admit(&mut self, proc: ProcId, transports: Vec<Transport>) {
        self.transports.insert(proc, transports);
    }

    /// To be called before the proc is ended.
    pub fn expect_end(&mut self, proc: ProcId, is_orderly: bool) {
        self.ended.insert(proc);
        if is_orderly {
            self.stopped.insert(proc);
        }
    }

    pub fn count(&mut self, what: impl Into<String>) {
        *self.counts.entry(what.into()).or_default() += 1;
    }

    /// A kind of work that these procs have not done `since` the counts given. With any missing, a
    /// run shows little.
    pub fn missing_work(&self, procs: &[ProcId], since: &BTreeMap<String, u64>) -> Option<String> {
        let mut kinds = Vec::new();
        for proc in procs {
            let preferred = self.transports[proc][0];
            kinds.push(format!("reads by {preferred} of 2 MiB or more"));
            kinds.push(format!("writes by {preferred}"));
        }
        kinds.extend(["pulls", "messages handled"].map(String::from));

        kinds
            .into_iter()
            .find(|kind| self.counts.get(kind) == since.get(kind))
    }

    /// Judges what the worker on `witness` saw, and keeps the violations.
    pub fn check(&mut self, witness: ProcId, events: &[Event]) {
        for event in events {
            if let Err(promise) = self.judge(witness, event) {
                let violation = format!("{promise} is broken: {witness} saw {event:?}");
                self.violations.push(violation);
            }
        }
    }

    fn judge(&mut self, witness: ProcId, event: &Event) -> Judgement {
        match event {
            Event::Handled(stamp) => self.handled(witness, stamp),
            Event::Answered { to, stamp, outcome } => match outcome {
                Ok(number) => {
                    self.count("calls answered");
                    require("M2", *number == stamp.number)
                }
                Err(error) => self.unanswered(*to, stamp, error),
            },
            Event::Reported(error) => {
                self.count("reports of one-way messages");
                require("M1", self.ended.contains(&error.actor().proc()))
            }
            Event::Refused(error) => require("M5", self.ended.contains(&error.actor().proc())),
            Event::Flooded { admitted } => require("M3", *admitted <= WINDOW + LOAD),
            Event::Verdict {
                peer,
                was_silent,
                waited,
                ticks,
                later_call,
            } => {
                self.count("verdicts");
                self.mail.entry((*peer, witness)).or_default().is_closed |= was_silent;

                require("M5", self.is_timely(*was_silent, *waited, *ticks))?;
                let is_final = later_call.as_ref().is_err_and(SendError::is_undelivered);
                require("M5", is_final)
            }

            Event::Ended { op, outcome } => match outcome {
                Ok(transport) => self.succeeded(witness, op, *transport),
                Err(error) => self.failed(op, error),
            },
            Event::Versions {
                read,
                known,
                was_demanded,
            } => {
                let is_allowed = |version| version == *known || (version > *known && !was_demanded);
                let is_right =
                    |version: &Option<u64>| *version == read[0] && version.is_some_and(is_allowed);
                require("R6", read.iter().all(is_right))
            }
            Event::Compared {
                place, first_wrong, ..
            } => self.compared(*place, first_wrong.is_none()),
            Event::Released(outcome) => {
                let is_refused =
                    matches!(outcome, Err(error) if *error.kind() == ErrorKind::NotOwner);
                require("R3", is_refused)
            }
            Event::Quarantined => {
                self.count("quarantines");
                Ok(())
            }

            Event::Pulled { from, outcome } => match outcome {
                Ok(_) => {
                    self.count("pulls");
                    Ok(())
                }
                Err(error) => {
                    self.count("pulls that failed");
                    require("S2", self.excuses_pull(*from, error))
                }
            },
            Event::Crashed(_) => Err("the run"),
        }
    }

    /// Whether a peer was reported gone neither too soon nor too late. Lateness is counted in
    /// ticks, which a starved witness has few of.
    fn is_timely(&self, was_silent: bool, waited: Duration, ticks: u32) -> bool {
        let waited_awake = TICK * ticks;
        if !was_silent {
            return waited_awake <= Duration::from_secs(1);
        }

        // The silence began at the last heartbeat, some time before the wait did.
        waited >= self.liveness / 2 && waited_awake <= self.liveness * 5 / 4
    }

    fn compared(&mut self, place: Place, is_right: bool) -> Judgement {
        let (promise, what) = match place {
            Place::Read(_) => ("R6", "reads"),
            Place::Weights => ("S1", "pulled weights"),
            Place::HeldWeights => ("S3", "held weights"),
            Place::Written => ("R1", "writes"),
            Place::WrittenEarlier => ("R5", "writes, later"),
            Place::Margin => ("R3", "margins"),
            Place::Revoked => ("R4", "revoked memory"),
            Place::Returned => ("R5", "destinations, later"),
        };

        self.count(format!("bytes compared: {what}"));
        require(promise, is_right)
    }

    fn handled(&mut self, witness: ProcId, stamp: &Stamp) -> Judgement {
        self.count("messages handled");
        let mail = self.mail.entry((stamp.from, witness)).or_default();

        let none_is_lost =
            stamp.patient_before == mail.patient_handled || self.stopped.contains(&stamp.from);
        let is_in_order = stamp.number >= mail.next_number && none_is_lost;

        mail.next_number = stamp.number + 1;
        mail.patient_handled = stamp.patient_before + u64::from(stamp.haste == Haste::Patient);
        if stamp.haste == Haste::Hasty {
            mail.hasty_handled.insert(stamp.number);
        }

        require("M1", is_in_order)?;
        require("M2", !mail.undelivered.contains(&stamp.number))?;
        require("M5", !mail.is_closed)
    }

    fn unanswered(&mut self, to: ProcId, stamp: &Stamp, error: &SendError) -> Judgement {
        if error.is_undelivered() {
            self.count("messages not delivered");
            let mail = self.mail.entry((stamp.from, to)).or_default();
            mail.undelivered.insert(stamp.number);

            let was_handled = match stamp.haste {
                Haste::Patient => stamp.number < mail.next_number,
                Haste::Hasty => mail.hasty_handled.contains(&stamp.number),
            };
            require("M2", !was_handled)?;
        } else {
            self.count("calls of unknown outcome");
        }

        require("M2", error.actor().proc() == to)?;
        match error.fault() {
            Fault::Timeout(_) => require("M2", stamp.haste == Haste::Hasty),
            _ => require("M5", self.ended.contains(&to)),
        }
    }

    fn succeeded(&mut self, witness: ProcId, op: &Op, transport: Transport) -> Judgement {
        let kind = if op.is_write { "writes" } else { "reads" };
        let name = format!("{kind} by {transport}");
        if op.len >= LARGE {
            self.count(format!("{name} of 2 MiB or more"));
        }
        self.count(name);

        require("R3", matches!(op.target, Target::Steady | Target::Changing))?;

        let ours = &self.transports[&witness];
        let theirs = &self.transports[&op.owner];
        let is_local = op.owner == witness && ours[0] == Transport::Loopback;
        require(
            "R8",
            ours.contains(&transport) && theirs.contains(&transport),
        )?;
        require("R8", (transport == Transport::Loopback) == is_local)
    }

    fn failed(&mut self, op: &Op, error: &Error) -> Judgement {
        let has_ended = self.ended.contains(&op.owner);
        let (name, promise, has_cause) = match error.kind() {
            ErrorKind::Timeout(_) => ("timed out", "R2 or R7", op.haste == Haste::Hasty),
            ErrorKind::Cancelled => ("cancelled", "R7", op.haste == Haste::Hasty),
            ErrorKind::Stale => ("stale", "R7", op.target == Target::Changing && !op.is_write),
            // A proc that shuts down revokes all that it has.
            ErrorKind::Revoked => ("revoked", "R7", op.target != Target::Steady || has_ended),
            ErrorKind::ReadOnly => ("read-only", "R7", op.target == Target::Forbidden),
            ErrorKind::OwnerGone(_) => ("owner gone", "M5", has_ended),
            ErrorKind::NoTransport(_) => ("no transport", "R7", self.links_break),
            _ => ("other", "R7", false),
        };

        self.count(format!("ops that failed: {name}"));
        require(promise, has_cause)?;

        // The error must name the peer, and the transport too if the peer refused the op.
        let was_refused = matches!(error.kind(), ErrorKind::Stale | ErrorKind::Revoked);
        require("R7", error.peer().map(ProcId::first) == Some(op.owner))?;
        require("R7", error.transport().is_some() || !was_refused)
    }

    /// Whether a pull from this publisher has a cause to fail so.
    fn excuses_pull(&self, from: ProcId, error: &actix_tensor_store::Error) -> bool {
        use actix_tensor_store::Error::{Mixed, Rdma, Timeout};

        match error {
            Mixed(cause) => self.excuses_pull(from, cause),
            Timeout { .. } => true,
            // Past its deadline a pull gives its read's own error, without asking whether the
            // version has gone.
            Rdma(error) => match error.kind() {
                ErrorKind::Timeout(_) | ErrorKind::Revoked | ErrorKind::Stale => true,
                ErrorKind::NoTransport(_) if self.links_break => true,
                _ => self.ended.contains(&from),
            },
            _ => self.ended.contains(&from),
        }
    }
}
