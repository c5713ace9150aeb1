//! Tells which puts of the ranks are the same put. No I/O, and no clock of its own.
//!
//! Each rank's puts of a key go into *rounds*, one after the other, and a round lands only if every rank's part does. A
//! round that has failed stays until each rank has had its turn in it. So a rank that is late for a put fails too, and
//! never joins the next one.
//!
//! A process that takes over a rank skips the rounds that can't be its own: those that began before it did, and have
//! failed or were begun by the colleagues of its predecessor.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap, VecDeque},
    rc::Rc,
    time::Instant,
};

use tokio::sync::watch;

use super::catalog::Items;
use crate::{Error, error::Result, group::absent};

/// One put of all the ranks.
pub(super) struct Round {
    key: String,
    ranks: usize,
    /// By rank.
    parts: RefCell<BTreeMap<usize, Items>>,
    outcome: watch::Sender<Option<Result<()>>>,
}

impl Round {
    pub fn new(key: &str, ranks: usize) -> Rc<Self> {
        Rc::new(Self {
            key: key.to_owned(),
            ranks,
            parts: RefCell::default(),
            outcome: watch::Sender::new(None),
        })
    }

    pub fn has_ended(&self) -> bool {
        self.outcome.borrow().is_some()
    }

    /// The last rank to arrive gets all the parts.
    pub fn arrive(&self, rank: usize, part: Items) -> Option<Vec<Items>> {
        if self.has_ended() {
            return None;
        }
        let mut parts = self.parts.borrow_mut();
        parts.insert(rank, part);
        (parts.len() == self.ranks).then(|| parts.values().cloned().collect())
    }

    /// Only the first outcome counts.
    pub fn end(&self, outcome: Result<()>) {
        if !self.has_ended() {
            self.parts.take();
            self.outcome.send_replace(Some(outcome));
        }
    }

    /// Ends it because of one rank. `reason` goes on from the rank's name.
    pub fn abandon(&self, rank: usize, reason: &str) {
        self.end(Err(Error::PutAbandoned {
            key: self.key.clone(),
            rank,
            reason: reason.to_owned(),
        }));
    }

    pub async fn outcome(&self) -> Result<()> {
        let mut outcomes = self.outcome.subscribe();
        loop {
            if let Some(outcome) = &*outcomes.borrow_and_update() {
                return outcome.clone();
            }
            let _ = outcomes.changed().await;
        }
    }

    /// What `rank` is waiting for.
    pub fn awaited(&self, rank: usize) -> String {
        let parts = self.parts.borrow();
        if !parts.contains_key(&rank) || parts.len() == self.ranks {
            return "a volume to take the put".to_owned();
        }
        let missing = absent(self.ranks, |rank| parts.contains_key(&rank));
        format!("the same put from {missing}")
    }
}

/// A round in which some rank has yet to have its turn.
struct Open {
    round: Rc<Round>,
    began: Instant,
    /// The first rank in it.
    rank: usize,
    turns: usize,
    /// The first rank in it had been through a whole round before.
    is_by_veteran: bool,
    /// Its only rank so far is a successor that made a waiting put fail, which may have been this very one.
    is_doubtful: bool,
}

struct Holder<P> {
    proc: P,
    /// The number of the round that its next put goes into.
    next: u64,
    /// The number of the round that its first put went into.
    first: u64,
    is_gone: bool,
}

/// The puts of one key by one group of ranks. `P` names a process.
pub(super) struct Pairing<P> {
    key: String,
    ranks: usize,
    holders: HashMap<usize, Holder<P>>,
    open: VecDeque<Open>,
    /// The number of the first open round.
    oldest: u64,
}

impl<P: PartialEq + Copy> Pairing<P> {
    pub fn new(key: &str, ranks: usize) -> Self {
        Self {
            key: key.to_owned(),
            ranks,
            holders: HashMap::new(),
            open: VecDeque::new(),
            oldest: 0,
        }
    }

    /// The round of this rank's next put. Its process has been running since `born`.
    pub fn enter(&mut self, rank: usize, proc: P, born: Instant, now: Instant) -> Rc<Round> {
        self.forget_doubtful();
        let mut is_doubtful = false;
        if self
            .holders
            .get(&rank)
            .is_none_or(|holder| holder.proc != proc)
        {
            is_doubtful = self.take_over(rank, proc, born);
        }

        if self.next_of(rank).is_none() {
            self.open.push_back(Open {
                round: Round::new(&self.key, self.ranks),
                began: now,
                rank,
                turns: 0,
                is_by_veteran: self.holders[&rank].first < self.oldest,
                is_doubtful,
            });
        }
        self.take_turn(rank)
    }

    /// Whether that has made a waiting put fail.
    fn take_over(&mut self, rank: usize, proc: P, born: Instant) -> bool {
        let next = self.holders.get(&rank).map_or(self.oldest, |old| old.next);
        let holder = Holder {
            proc,
            next,
            first: u64::MAX,
            is_gone: false,
        };
        self.holders.insert(rank, holder);

        let mut has_ended_one = false;
        while let Some(open) = self.next_of(rank)
            && open.began < born
            && (open.round.has_ended() || open.is_by_veteran)
        {
            has_ended_one |= !open.round.has_ended();
            let round = self.take_turn(rank);
            round.abandon(rank, "was started anew while this put was waiting");
        }
        self.holders
            .entry(rank)
            .and_modify(|holder| holder.first = holder.next);
        has_ended_one
    }

    /// If no other rank came to a doubtful round, they have had their turn at that put already.
    fn forget_doubtful(&mut self) {
        let is_void =
            |open: &mut Open| open.is_doubtful && open.turns == 1 && open.round.has_ended();
        if self.open.pop_back_if(is_void).is_some() {
            let end = self.oldest + self.open.len() as u64;
            for holder in self.holders.values_mut() {
                holder.next = holder.next.min(end);
            }
        }
    }

    fn next_of(&self, rank: usize) -> Option<&Open> {
        self.open
            .get((self.holders[&rank].next - self.oldest) as usize)
    }

    fn take_turn(&mut self, rank: usize) -> Rc<Round> {
        let index = (self.holders[&rank].next - self.oldest) as usize;
        self.holders
            .entry(rank)
            .and_modify(|holder| holder.next += 1);
        self.open[index].turns += 1;
        let round = self.open[index].round.clone();

        while self
            .open
            .pop_front_if(|open| open.turns == self.ranks)
            .is_some()
        {
            self.oldest += 1;
        }
        round
    }

    /// Ends the puts that wait for a process which is gone.
    pub fn mourn(&mut self, proc: P) {
        let mut ranks = Vec::new();
        for (rank, holder) in &mut self.holders {
            if holder.proc == proc {
                holder.is_gone = true;
                ranks.push(*rank);
            }
        }
        for rank in ranks {
            // A round that a successor has begun is for this rank's successor.
            while self.next_of(rank).is_some_and(|open| open.is_by_veteran) {
                self.take_turn(rank).abandon(rank, "is gone");
            }
        }
    }

    /// A round that waits for some rank to come, and a rank that is in it.
    pub fn waiting(&self) -> Option<(&Round, usize)> {
        let open = self.open.iter().find(|open| !open.round.has_ended())?;
        Some((&open.round, open.rank))
    }

    /// Whether every rank has made the same number of puts.
    pub fn is_level(&self) -> bool {
        self.open.is_empty()
    }

    /// Whether forgetting it would change nothing.
    pub fn is_over(&self) -> bool {
        let all_came = self.holders.len() == self.ranks;
        all_came && self.holders.values().all(|holder| holder.is_gone)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Two ranks, with a clock that ticks at each event. A process is named by the time of its birth.
    struct Job {
        pairing: Pairing<Instant>,
        now: Instant,
        procs: [Instant; 2],
    }

    impl Job {
        /// Its ranks have landed one put.
        fn new() -> Self {
            let now = Instant::now();
            let mut job = Self {
                pairing: Pairing::new("key", 2),
                now,
                procs: [now; 2],
            };
            job.replace(1);
            assert!(job.both_meet());
            job
        }

        fn tick(&mut self) -> Instant {
            self.now += Duration::from_secs(1);
            self.now
        }

        fn replace(&mut self, rank: usize) {
            self.procs[rank] = self.tick();
        }

        fn put(&mut self, rank: usize) -> Rc<Round> {
            let (proc, now) = (self.procs[rank], self.tick());
            self.pairing.enter(rank, proc, proc, now)
        }

        fn time_out(&mut self, rank: usize) {
            self.put(rank).abandon(rank, "gave up");
        }

        fn both_meet(&mut self) -> bool {
            let [first, second] = [self.put(1), self.put(0)];
            Rc::ptr_eq(&first, &second) && !first.has_ended()
        }
    }

    #[test]
    fn a_late_rank_fails_each_put_that_the_other_has_given_up() {
        let mut job = Job::new();
        job.time_out(0);
        job.time_out(0);
        let waiting = job.put(0);
        assert!(job.put(1).has_ended() && job.put(1).has_ended());
        assert!(Rc::ptr_eq(&job.put(1), &waiting) && !waiting.has_ended());
    }

    #[test]
    fn a_whole_job_that_restarts_begins_afresh_whenever_the_deaths_are_noticed() {
        for noticed_after in 0..3 {
            let mut job = Job::new();
            let dead = job.procs;
            job.time_out(0);
            let mut rounds = Vec::new();
            for event in 0..3 {
                if event == noticed_after {
                    dead.into_iter().for_each(|proc| job.pairing.mourn(proc));
                }
                if event < 2 {
                    job.replace(event);
                    rounds.push(job.put(event));
                }
            }
            assert!(Rc::ptr_eq(&rounds[0], &rounds[1]) && !rounds[0].has_ended());
            assert!(job.both_meet());
        }
    }

    #[test]
    fn a_death_ends_the_put_that_waits_for_it() {
        let mut job = Job::new();
        let waiting = job.put(0);
        job.pairing.mourn(job.procs[1]);
        assert!(waiting.has_ended());
        job.time_out(0);
        job.replace(1);
        assert!(job.both_meet());
    }

    #[test]
    fn a_successor_never_joins_a_put_from_before_its_time() {
        for was_the_same_put in [false, true] {
            let mut job = Job::new();
            job.pairing.mourn(job.procs[1]);
            let waiting = job.put(0);
            job.replace(1);
            let first = job.put(1);
            assert!(waiting.has_ended() && !first.has_ended());
            if was_the_same_put {
                first.abandon(1, "gave up");
            } else {
                assert!(Rc::ptr_eq(&job.put(0), &first));
            }
            assert!(job.both_meet());
        }
    }

    #[test]
    fn a_successor_can_be_late_too() {
        let mut job = Job::new();
        job.replace(1);
        job.time_out(0);
        assert!(job.put(1).has_ended());
        assert!(job.both_meet());
    }
}
