//! Holds what a job's parties saw against S6 and M5.
//!
//! Any proc may be declared dead at any time, since a busy machine can outlast a job's short
//! liveness limit. Sync must go on all the same, so no verdict is a violation here, and no failure
//! of a commit or a pull has an excuse.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    time::Duration,
};

use actix_mesh::{BoxError, ProcId, SendError};
use actix_rdma::ErrorKind;
use actix_tensor_store::Error;

use crate::{
    checker::{Judgement, require},
    history::TICK,
    party::protocol::{Event, Postmark, Role, Step, key_name},
};

/// How soon sync must resume once a party is back.
const RESUME_LIMIT: Duration = Duration::from_secs(5);
/// A commit takes about a millisecond. One that waited for a party would take a second or more.
const COMMIT_LIMIT: Duration = Duration::from_millis(500);

/// What the checker remembers of one party.
pub struct Witness {
    role: Role,
    /// The last version that it was given.
    held: Option<Step>,
    /// The first id of its mail proc.
    mail_id: Option<ProcId>,
}

impl Witness {
    pub fn new(role: Role) -> Self {
        Self {
            role,
            held: None,
            mail_id: None,
        }
    }
}

/// The letters of one sender to one receiver, each by its session and its number in that.
#[derive(Default)]
struct Mail {
    /// By session, how many have been handled.
    handled: BTreeMap<u64, u64>,
    /// The sender was told that these were not delivered.
    undelivered: HashSet<(u64, u64)>,
}

#[derive(Default)]
pub struct Checker {
    /// How many runs trainers have begun.
    runs: u64,
    /// Steps that a rank's successor has published again, so that a generator may get them twice.
    republished: HashSet<Step>,
    /// How many keys there have been.
    keys: u64,
    /// The keys below this one have died with a store.
    first_living_key: u64,
    /// By the first ids of sender and receiver.
    mail: HashMap<(ProcId, ProcId), Mail>,
    /// How often each kind of thing has happened.
    pub counts: BTreeMap<String, u64>,
}

// What the run does.
impl Checker {
    /// The first step of a new trainer.
    pub fn begin_run(&mut self) -> Step {
        self.runs += 1;
        Step {
            run: self.runs,
            version: 0,
        }
    }

    pub fn note_republished(&mut self, step: Step) {
        self.republished.insert(step);
    }

    pub fn new_key(&mut self) -> u64 {
        self.keys += 1;
        self.keys - 1
    }

    pub fn note_store_killed(&mut self) {
        self.first_living_key = self.keys;
    }

    pub fn count(&mut self, what: impl Into<String>) {
        *self.counts.entry(what.into()).or_default() += 1;
    }
}

// What the parties see.
impl Checker {
    pub fn check(&mut self, witness: &mut Witness, event: &Event) -> Result<(), BoxError> {
        let Witness { role, held, .. } = *witness;

        self.judge(witness, event).map_err(|promise| {
            let after = held.map_or(String::new(), |held| format!(", after {held:?}"));
            format!("{promise} is broken: the {role:?} saw {event:?}{after}").into()
        })
    }

    fn judge(&mut self, witness: &mut Witness, event: &Event) -> Judgement {
        match event {
            Event::Started | Event::Done => Ok(()),
            Event::Named(ids) => {
                witness.mail_id = Some(ids.mail.first());
                Ok(())
            }
            Event::Crashed(_) => Err("the run"),

            Event::Committed {
                step,
                outcome,
                ticks,
            } => {
                self.count("commits");
                require("S6", outcome.as_ref().ok() == Some(&step.version))?;
                require("S6", TICK * *ticks <= COMMIT_LIMIT)
            }
            Event::Received {
                version,
                is_from_peers,
                outcome,
            } => {
                self.count("versions compared");
                if *is_from_peers {
                    self.count("versions compared that came from peers");
                }

                let step = *outcome.as_ref().map_err(|_| "S1")?;
                require("S1", step.version == *version)?;
                self.received(witness, step)
            }
            Event::SyncFailed(_) => Err("S6"),
            Event::Resumed { ticks, starved, .. } => {
                let waited = (TICK * *ticks).saturating_sub(*starved);
                self.count(format!("waits for sync under {} s", waited.as_secs() + 1));
                require("S6", waited <= RESUME_LIMIT)
            }
            Event::Put { key, outcome } => match outcome {
                Ok(()) => Ok(()),
                Err(error) => self.interrupted(*key, error),
            },
            Event::Got {
                key,
                was_hasty,
                outcome,
            } => self.got(*key, *was_hasty, outcome),

            Event::Handled(postmark) => {
                let receiver = witness.mail_id.expect("nobody knew of it before");
                self.handled(receiver, postmark)
            }
            Event::Unanswered {
                postmark,
                error,
                is_dead,
            } => {
                require("M2", *is_dead)?;
                self.unanswered(postmark, error)
            }
            Event::Revived {
                old,
                new,
                old_call,
                old_read,
            } => {
                self.count("dead ids and handles tried after a revival");
                let is_gone =
                    |error: &actix_rdma::Error| matches!(error.kind(), ErrorKind::OwnerGone(_));

                require("M5", new != old && new.is_same_proc(*old))?;
                require(
                    "M5",
                    old_call.as_ref().is_err_and(SendError::is_undelivered),
                )?;
                require("M5", old_read.as_ref().is_err_and(is_gone))
            }
        }
    }

    /// Each generator asks for the next version, so it must get a later one than it has.
    fn received(&self, witness: &mut Witness, step: Step) -> Judgement {
        let last = witness.held.replace(step);
        let is_excused_repeat = last == Some(step) && self.republished.contains(&step);
        require("S6", last < Some(step) || is_excused_repeat)
    }

    fn got(&mut self, key: u64, was_hasty: bool, outcome: &Result<bool, Error>) -> Judgement {
        let has_died = key < self.first_living_key;

        match outcome {
            Ok(is_right) => {
                self.count("keys that outlived a fault");
                require("S6", *is_right && !has_died)
            }
            Err(Error::MissingKey(name)) => {
                self.count("keys that died with the store");
                require("S6", has_died && *name == key_name(key))
            }
            Err(error @ Error::Timeout { .. }) => {
                self.count("gets that timed out while the store was away");
                require("S6", was_hasty && names(error, key))
            }
            Err(error) => self.interrupted(key, error),
        }
    }

    /// A call may fail if the store is declared dead in its midst.
    fn interrupted(&mut self, key: u64, error: &Error) -> Judgement {
        self.count("calls on keys that lost the store");
        let is_lost = matches!(error, Error::Unreachable { .. });
        require("S6", is_lost && names(error, key))
    }

    /// A session may lose its last letters, but no others, and none may come after a later session.
    fn handled(&mut self, receiver: ProcId, postmark: &Postmark) -> Judgement {
        self.count("letters handled");
        let Postmark {
            from,
            session,
            number,
            is_to_dead_id,
        } = *postmark;
        require("M5", !is_to_dead_id)?;

        let mail = self.mail.entry((from, receiver)).or_default();
        require("M5", mail.handled.keys().next_back() <= Some(&session))?;
        require("M2", !mail.undelivered.contains(&(session, number)))?;

        let handled = mail.handled.entry(session).or_default();
        *handled += 1;
        require("M1", *handled == number + 1)
    }

    fn unanswered(&mut self, postmark: &Postmark, error: &SendError) -> Judgement {
        self.count("sessions that ended with a verdict");
        if !error.is_undelivered() {
            return Ok(());
        }

        let receiver = error.actor().proc().first();
        let mail = self.mail.entry((postmark.from, receiver)).or_default();
        mail.undelivered.insert((postmark.session, postmark.number));

        let handled = mail.handled.get(&postmark.session);
        require("M2", handled.is_none_or(|count| *count <= postmark.number))
    }
}

fn names(error: &Error, key: u64) -> bool {
    error.to_string().contains(&key_name(key))
}

#[test]
fn a_version_that_goes_back_or_comes_twice_is_noticed() {
    let judge = |steps: &[(u64, u64)]| {
        let mut checker = Checker::default();
        checker.note_republished(Step { run: 1, version: 5 });

        let mut witness = Witness::new(Role::Puller);
        let mut steps = steps.iter().map(|&(run, version)| Step { run, version });
        steps.try_for_each(|step| checker.received(&mut witness, step))
    };

    assert_eq!(judge(&[(1, 3), (1, 5), (1, 5), (2, 0)]), Ok(()));
    assert_eq!(judge(&[(1, 6), (1, 5)]), Err("S6"));
    assert_eq!(judge(&[(1, 3), (1, 3)]), Err("S6"));
    assert_eq!(judge(&[(2, 0), (1, 9)]), Err("S6"));
}

#[test]
fn a_letter_that_is_late_repeated_or_skipped_is_noticed() {
    let id: ProcId = "127.0.0.1:4000#00c0ffee00c0ffee".parse().unwrap();
    let judge = |letters: &[(u64, u64)]| {
        let mut checker = Checker::default();

        letters.iter().try_for_each(|&(session, number)| {
            let postmark = Postmark {
                from: id,
                session,
                number,
                is_to_dead_id: false,
            };
            checker.handled(id, &postmark)
        })
    };

    assert_eq!(judge(&[(0, 0), (0, 1), (2, 0)]), Ok(()));
    assert_eq!(judge(&[(0, 0), (1, 0), (0, 1)]), Err("M5"));
    assert_eq!(judge(&[(0, 0), (0, 0)]), Err("M1"));
    assert_eq!(judge(&[(0, 0), (1, 1)]), Err("M1"));
}
