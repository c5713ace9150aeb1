//! Holds the history against the promises.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Duration,
};

use actix_mesh::{Fault, ProcId, SendError};
use actix_rdma::{Error, ErrorKind, Transport};

use crate::history::{Event, Haste, LOAD, Op, Place, Stamp, TICK, Target};

/// The mail that one proc may have in one mailbox, as docs/mesh.md states it.
const WINDOW: usize = 4 << 20;
const LARGE: usize = 2 << 20;

/// The promise that is broken, if one is.
type Judgement = Result<(), &'static str>;

fn require(promise: &'static str, is_kept: bool) -> Judgement {
    if is_kept { Ok(()) } else { Err(promise) }
}

/// The messages of one sender to one receiver.
#[derive(Default)]
struct Mail {
    next_number: u64,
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
    mail: HashMap<(ProcId, ProcId), Mail>,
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

    pub fn admit(&mut self, proc: ProcId, transports: Vec<Transport>) {
        self.transports.insert(proc, transports);
    }

    /// To be called before the proc is ended.
    pub fn doom(&mut self, proc: ProcId, is_orderly: bool) {
        self.ended.insert(proc);
        self.stopped.extend(is_orderly.then_some(proc));
    }

    pub fn count(&mut self, what: impl Into<String>) {
        *self.counts.entry(what.into()).or_default() += 1;
    }

    /// A kind of work that these procs have not done `since` the counts given. With any missing, a run shows little.
    pub fn missing_work(&self, procs: &[ProcId], since: &BTreeMap<String, u64>) -> Option<String> {
        let ops = procs
            .iter()
            .map(|proc| &self.transports[proc])
            .flat_map(|list| {
                [
                    format!("reads by {} of 2 MiB or more", list[0]),
                    format!("writes by {}", list[0]),
                ]
            });
        ops.chain(["pulls", "messages handled"].map(String::from))
            .find(|work| self.counts.get(work) == since.get(work))
    }

    pub fn check(&mut self, witness: ProcId, event: &Event) {
        if let Err(promise) = self.judge(witness, event) {
            self.violations
                .push(format!("{promise} is broken: {witness} saw {event:?}"));
        }
    }

    fn judge(&mut self, witness: ProcId, event: &Event) -> Judgement {
        match event {
            Event::Handled(stamp) => self.handled(witness, stamp),
            Event::Answered {
                stamp,
                outcome: Ok(number),
                ..
            } => {
                self.count("calls answered");
                require("M2", *number == stamp.number)
            }
            Event::Answered {
                to,
                stamp,
                outcome: Err(error),
            } => self.unanswered(*to, stamp, error),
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
                // The silence began at the last heartbeat, some time before the wait did.
                let (earliest, latest) = match was_silent {
                    true => (self.liveness / 2, self.liveness * 5 / 4),
                    false => (Duration::ZERO, Duration::from_secs(1)),
                };
                require("M5", *waited >= earliest && TICK * *ticks <= latest)?;
                require(
                    "M5",
                    later_call.as_ref().is_err_and(SendError::is_undelivered),
                )
            }
            Event::Ended {
                op,
                outcome: Ok(transport),
            } => self.succeeded(witness, op, *transport),
            Event::Ended {
                op,
                outcome: Err(error),
            } => self.failed(op, error),
            Event::Versions {
                read,
                known,
                was_demanded,
            } => {
                let is_right =
                    |version: u64| version == *known || (version > *known && !was_demanded);
                require(
                    "R6",
                    read.iter()
                        .all(|version| *version == read[0] && version.is_some_and(is_right)),
                )
            }
            Event::Compared {
                place, first_wrong, ..
            } => {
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
                require(promise, first_wrong.is_none())
            }
            Event::Released(outcome) => require(
                "R3",
                outcome
                    .as_ref()
                    .is_err_and(|error| *error.kind() == ErrorKind::NotOwner),
            ),
            Event::Quarantined => {
                self.count("quarantines");
                Ok(())
            }
            Event::Pulled { from, outcome } => {
                self.count(if outcome.is_ok() {
                    "pulls"
                } else {
                    "pulls that failed"
                });
                require(
                    "S2",
                    outcome
                        .as_ref()
                        .err()
                        .is_none_or(|error| self.excuses_pull(*from, error)),
                )
            }
            Event::Crashed(_) => Err("the run"),
        }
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
        self.count(if error.is_undelivered() {
            "messages not delivered"
        } else {
            "calls of unknown outcome"
        });
        if error.is_undelivered() {
            let mail = self.mail.entry((stamp.from, to)).or_default();
            mail.undelivered.insert(stamp.number);
            let was_handled = match stamp.haste {
                Haste::Patient => stamp.number < mail.next_number,
                Haste::Hasty => mail.hasty_handled.contains(&stamp.number),
            };
            require("M2", !was_handled)?;
        }
        require("M2", error.actor().proc() == to)?;
        match error.fault() {
            Fault::Timeout(_) => require("M2", stamp.haste == Haste::Hasty),
            _ => require("M5", self.ended.contains(&to)),
        }
    }

    fn succeeded(&mut self, witness: ProcId, op: &Op, transport: Transport) -> Judgement {
        let name = format!(
            "{} by {transport}",
            if op.is_write { "writes" } else { "reads" }
        );
        if op.len >= LARGE {
            self.count(format!("{name} of 2 MiB or more"));
        }
        self.count(name);
        require("R3", matches!(op.target, Target::Steady | Target::Changing))?;
        let (ours, theirs) = (&self.transports[&witness], &self.transports[&op.owner]);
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
        let was_refused = matches!(error.kind(), ErrorKind::Stale | ErrorKind::Revoked);
        require(
            "R7",
            error.peer() == Some(op.owner) && (error.transport().is_some() || !was_refused),
        )
    }

    fn excuses_pull(&self, from: ProcId, error: &actix_tensor_store::Error) -> bool {
        use actix_tensor_store::Error::{Mixed, Rdma, Timeout};
        match error {
            Mixed(cause) => self.excuses_pull(from, cause),
            Timeout { .. } => true,
            // Past its deadline a pull gives its read's own error, without asking whether the version has gone.
            Rdma(error)
                if matches!(
                    error.kind(),
                    ErrorKind::Timeout(_) | ErrorKind::Revoked | ErrorKind::Stale
                ) =>
            {
                true
            }
            Rdma(error)
                if matches!(error.kind(), ErrorKind::NoTransport(_)) && self.links_break =>
            {
                true
            }
            _ => self.ended.contains(&from),
        }
    }
}
