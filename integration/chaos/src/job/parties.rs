//! The parties of one job, and the loop that hears from them.
//!
//! Every wait of the run is in that loop. It gives each event to the checker, and keeps the trainer
//! going: once both ranks have committed a step, it names the next.

use std::{
    collections::HashMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use actix_mesh::BoxError;
use actix_mesh_integration::{
    net::free_address,
    process::{PATIENCE, Process},
};
use tokio::{sync::mpsc, time::timeout};

use super::{
    checker::{Checker, Witness},
    member::{Member, Report, Surroundings},
};
use crate::{
    options::Options,
    party::protocol::{Event, Ids, Order, Role, Setup, Step, TRAINER_RANKS},
};

/// The parties' groups are counted from here. No such group need exist.
const FIRST_GROUP: u32 = 61_000;

pub struct Job<'a> {
    pub options: &'a Options,
    pub checker: &'a mut Checker,
    pub random: fastrand::Rng,
    pub liveness: Duration,
    /// The step that the ranks have been told to commit.
    pub step: Step,
    /// While this is set, the trainer is given no further step.
    pub is_resting: bool,
    /// By rank, whether it has committed `step`.
    has_committed: [bool; TRAINER_RANKS],
    /// The running parties, oldest first.
    members: Vec<Member>,
    /// Each party whose events are not all in, by its process's id.
    witnesses: HashMap<u32, Witness>,
    reports: mpsc::UnboundedReceiver<Report>,
    reporter: mpsc::UnboundedSender<Report>,
    store: SocketAddr,
    secret: String,
    /// How many parties there have been.
    started: usize,
}

// Starts and ends.
impl<'a> Job<'a> {
    pub fn new(
        options: &'a Options,
        liveness: Duration,
        random: fastrand::Rng,
        checker: &'a mut Checker,
    ) -> Self {
        let (reporter, reports) = mpsc::unbounded_channel();

        Self {
            options,
            random,
            liveness,
            step: checker.begin_run(),
            checker,
            is_resting: false,
            has_committed: [false; TRAINER_RANKS],
            members: Vec::new(),
            witnesses: HashMap::new(),
            reports,
            reporter,
            store: free_address(),
            secret: fastrand::u128(..).to_string(),
            started: 0,
        }
    }

    /// Starts a party, and waits until it has taken up its role.
    pub async fn start(&mut self, role: Role) -> Result<(), BoxError> {
        let setup = Setup {
            role,
            store: self.store,
            liveness: self.liveness,
            tls: self.options.tls,
            seed: self.random.u64(..),
            first_step: self.step,
        };

        let lists = self.options.transport_lists();
        let group = FIRST_GROUP + self.started as u32;
        let surroundings = Surroundings {
            secret: &self.secret,
            transports: lists[self.random.usize(..lists.len())],
            group: self.options.network.then_some(group),
            reports: self.reporter.clone(),
        };

        let member = Member::start(&setup, surroundings)?;
        let witness = Witness::new(role);
        self.witnesses.insert(member.process().0, witness);
        self.members.push(member);
        self.started += 1;

        self.await_answers("a party doesn't start by itself").await
    }

    /// Kills the oldest party of each role. A trainer that loses every rank begins a new run, while
    /// a single rank's successor goes on from the same step.
    pub fn kill(&mut self, roles: &[Role]) {
        for role in roles {
            let index = self.members.iter().position(|member| member.role == *role);
            self.members.remove(index.expect("each role has a party"));

            match role {
                Role::Store => self.checker.note_store_killed(),
                Role::Rank(rank) => self.has_committed[*rank] = false,
                Role::Puller | Role::Follower => {}
            }
        }

        match roles.iter().filter(|role| role.is_rank()).count() {
            0 => {}
            TRAINER_RANKS => self.step = self.checker.begin_run(),
            _ => self.checker.note_republished(self.step),
        }
    }

    /// The oldest party that has this role.
    pub fn member(&self, role: Role) -> &Member {
        let member = self.members.iter().find(|member| member.role == role);
        member.expect("each role has a party")
    }

    pub fn ids(&self, role: Role) -> Ids {
        self.member(role).ids.expect("it has started")
    }
}

// Orders and events.
impl Job<'_> {
    /// Gives an order to each party whose role is chosen.
    pub fn order(&mut self, is_chosen: impl Fn(Role) -> bool, order: &Order) {
        for member in &mut self.members {
            if is_chosen(member.role) {
                member.send(order);
                member.owed += 1;
            }
        }
    }

    /// Waits until every order has been carried out, or else says which promise is broken.
    pub async fn await_answers(&mut self, otherwise: &str) -> Result<(), BoxError> {
        let has_all = |job: &Self| job.members.iter().all(|member| member.owed == 0);
        if self.run_until(PATIENCE, has_all).await? {
            return Ok(());
        }

        let late = self.members.iter().filter(|member| member.owed > 0);
        let late = Vec::from_iter(late.map(|member| member.role));
        Err(format!("{otherwise}: the run still waits for {late:?}").into())
    }

    /// Waits until both ranks have committed this step.
    pub async fn await_commit(&mut self, step: Step) -> Result<(), BoxError> {
        let is_past = |job: &Self| job.step > step || (job.step == step && job.is_step_done());
        if !self.run_until(PATIENCE, is_past).await? {
            return Err("S6 is broken: a commit waits for another party".into());
        }
        Ok(())
    }

    /// Lets the parties work for a while.
    pub async fn run_for(&mut self, length: Duration) -> Result<(), BoxError> {
        self.run_until(length, |_| false).await.map(drop)
    }

    /// Tells whether the condition came to hold within `limit`. It fails at the first violation.
    async fn run_until(
        &mut self,
        limit: Duration,
        holds: impl Fn(&Self) -> bool,
    ) -> Result<bool, BoxError> {
        let start = Instant::now();

        loop {
            self.keep_training();
            if holds(self) {
                return Ok(true);
            }

            let Some(left) = limit.checked_sub(start.elapsed()) else {
                return Ok(false);
            };
            if let Ok(Some((process, event))) = timeout(left, self.reports.recv()).await {
                self.take(process, event)?;
            }
        }
    }

    fn is_step_done(&self) -> bool {
        self.has_committed == [true; TRAINER_RANKS]
    }

    fn keep_training(&mut self) {
        if self.is_resting || !self.is_step_done() {
            return;
        }

        self.step = self.step.next();
        self.has_committed = [false; TRAINER_RANKS];
        for rank in 0..TRAINER_RANKS {
            self.member(Role::Rank(rank))
                .send(&Order::Commit(self.step));
        }
    }

    fn take(&mut self, process: Process, event: Option<Event>) -> Result<(), BoxError> {
        let mut members = self.members.iter_mut();
        let member = members.find(|member| member.process() == process);

        let Some(event) = event else {
            self.witnesses.remove(&process.0);
            return match member {
                Some(member) => Err(format!("the {:?} has ended by itself", member.role).into()),
                None => Ok(()),
            };
        };

        let witness = self
            .witnesses
            .get_mut(&process.0)
            .expect("it has not ended");
        self.checker.check(witness, &event)?;

        // A party that has been killed has no part in what comes.
        let Some(member) = member else {
            return Ok(());
        };
        if let (Event::Started | Event::Committed { .. }, Role::Rank(rank)) = (&event, member.role)
        {
            self.has_committed[rank] = true;
        }
        match event {
            Event::Named(ids) => member.ids = Some(ids),
            Event::Started | Event::Done => member.owed -= 1,
            _ => {}
        }
        Ok(())
    }
}
