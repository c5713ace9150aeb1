//! Tells which puts of the ranks are the same put. It has no I/O, and no clock of its own.
//!
//! Each rank's puts of a key go into *rounds*, one after the other, and a round lands only if every
//! rank's part does. A round that has failed stays open until each rank has entered it. So a rank
//! that is late for a put fails too, and never joins the next one.
//!
//! A rank may pass to a new process, a *successor*, whose count of puts starts again. It skips the
//! rounds that can't be its own. Those began before it started, and either have failed, or were
//! begun by an *established* process: one that had been through a whole round before, and so was a
//! colleague of the predecessor. A waiting round that a new process began may well be the
//! successor's own, as when a whole job restarts.
//!
//! A rank that has lost the store and found it again is no successor, since its own count goes on.
//! Its put meets only one that has the same number (`numbering.rs`), and the lower of two fails.

use std::{
    collections::{HashMap, VecDeque},
    rc::Rc,
    time::Instant,
};

use super::{numbering::Claim, protocol::PutNumber, round::Round};

/// A round that some rank has yet to enter.
pub(super) struct OpenRound {
    pub round: Rc<Round>,
    /// The rank that began it.
    pub first_rank: usize,
    began: Instant,
    /// How many ranks have entered it, or been counted as if they had.
    entered: usize,
    /// Whether the process that began it was established.
    is_by_established: bool,
    /// It was begun by a successor that had just made a waiting put fail. That put may have been
    /// this very one, in which case no other rank will come.
    may_be_repeat: bool,
    /// The different claims of the ranks that have entered it.
    claims: Vec<Claim>,
}

/// The process that has a rank now.
struct Member<P> {
    proc: P,
    /// The number of the round that its first put went into.
    first_round: u64,
    /// The number of the round that its next put goes into.
    next_round: u64,
    is_gone: bool,
}

/// The puts of one key by one group of ranks. `P` names a process.
pub(super) struct Pairing<P> {
    key: String,
    ranks: usize,
    /// By rank. A rank is here from its first put on.
    members: HashMap<usize, Member<P>>,
    /// The oldest comes first. Rounds are numbered in order, from 0.
    open: VecDeque<OpenRound>,
    /// The number of the first open round. Every rank has entered all those before it.
    first_open: u64,
    /// For the next round, unless a rank brings its own.
    next_number: u64,
}

impl<P: PartialEq + Copy> Pairing<P> {
    pub fn new(key: &str, ranks: usize) -> Self {
        Self {
            key: key.to_owned(),
            ranks,
            members: HashMap::new(),
            open: VecDeque::new(),
            first_open: 0,
            next_number: 0,
        }
    }

    /// The round of this rank's next put. Its process has been running since `started`.
    pub fn enter(
        &mut self,
        rank: usize,
        proc: P,
        number: Option<PutNumber>,
        started: Instant,
        now: Instant,
    ) -> Rc<Round> {
        self.forget_repeat();

        let member = self.members.get(&rank);
        let is_known = member.is_some_and(|member| member.proc == proc);
        let mut may_be_repeat = false;
        if !is_known {
            may_be_repeat = self.take_over(rank, proc, started);
        }

        let claim = number.map(|number| Claim::new(number, started, now));
        if let Some(own) = claim
            && let Some(failed) = self.skip_to(rank, own)
        {
            return failed;
        }

        // A rank that has entered all the open rounds begins a new one.
        if self.next_round_of(rank).is_none() {
            self.open.push_back(OpenRound {
                round: Round::new(&self.key, self.ranks),
                first_rank: rank,
                began: now,
                entered: 0,
                is_by_established: self.members[&rank].first_round < self.first_open,
                may_be_repeat,
                claims: Vec::new(),
            });
        }

        self.number_next_round(rank, claim);
        self.advance(rank)
    }

    /// Where a rank has lost the store, fails the rounds before the one of its number. If the
    /// others are past that one, this gives a round that has failed.
    fn skip_to(&mut self, rank: usize, own: Claim) -> Option<Rc<Round>> {
        while let Some(open) = self.next_round_of(rank)
            && let Some(theirs) = open
                .claims
                .iter()
                .find(|theirs| theirs.compare(&own).is_ne())
        {
            let reason = "has gone on to a later put, after one was lost with the store";
            if theirs.compare(&own).is_gt() {
                let failed = Round::new(&self.key, self.ranks);
                failed.abandon(open.first_rank, reason);
                return Some(failed);
            }
            self.advance(rank).abandon(rank, reason);
        }
        None
    }

    /// Gives the rank's next round a number that counts from a landed put, if any rank has one, or
    /// else the one after the last round's.
    fn number_next_round(&mut self, rank: usize, own: Option<Claim>) {
        let index = self.next_index_of(rank);
        let is_last = index + 1 == self.open.len();
        let open = &mut self.open[index];

        if let Some(own) = own
            && !open.claims.iter().any(|claim| claim.repeats(&own))
        {
            open.claims.push(own);
        }

        if let Some(number) = open.claims.iter().find_map(|claim| claim.put.number) {
            open.round.number.set(number);
        } else if open.entered == 0 {
            open.round.number.set(self.next_number);
        }

        if is_last {
            self.next_number = open.round.number.get() + 1;
        }
    }

    /// Gives the rank to a new process, and moves it past the rounds that can't be its own. The
    /// result tells whether that has made a waiting put fail.
    fn take_over(&mut self, rank: usize, proc: P, started: Instant) -> bool {
        let next_round = match self.members.get(&rank) {
            Some(predecessor) => predecessor.next_round,
            None => self.first_open,
        };
        let member = Member {
            proc,
            first_round: next_round,
            next_round,
            is_gone: false,
        };
        self.members.insert(rank, member);

        let mut has_failed_a_put = false;
        while let Some(open) = self.next_round_of(rank)
            && open.began < started
            && (open.round.has_ended() || open.is_by_established)
        {
            has_failed_a_put |= !open.round.has_ended();
            let round = self.advance(rank);
            round.abandon(rank, "was started anew while this put was waiting");
        }

        let member = self.member_mut(rank);
        member.first_round = member.next_round;
        has_failed_a_put
    }

    /// Drops the last round if it may have been a repeat, and has ended with no other rank in it.
    /// The others have made that put already, so it must not count against their next.
    fn forget_repeat(&mut self) {
        let was_repeat = |open: &mut OpenRound| {
            open.may_be_repeat && open.entered == 1 && open.round.has_ended()
        };
        if self.open.pop_back_if(was_repeat).is_none() {
            return;
        }

        let end = self.first_open + self.open.len() as u64;
        for member in self.members.values_mut() {
            member.next_round = member.next_round.min(end);
        }
    }

    fn member_mut(&mut self, rank: usize) -> &mut Member<P> {
        self.members
            .get_mut(&rank)
            .expect("the rank has made a put")
    }

    /// Where the rank's next round is in `open`. It is the length if that round has yet to begin.
    fn next_index_of(&self, rank: usize) -> usize {
        (self.members[&rank].next_round - self.first_open) as usize
    }

    fn next_round_of(&self, rank: usize) -> Option<&OpenRound> {
        self.open.get(self.next_index_of(rank))
    }

    /// Counts the rank into its next round, which must be open, and gives that round.
    fn advance(&mut self, rank: usize) -> Rc<Round> {
        let index = self.next_index_of(rank);
        self.member_mut(rank).next_round += 1;

        let open = &mut self.open[index];
        open.entered += 1;
        let round = open.round.clone();

        // Close the rounds that every rank has now entered.
        while let Some(oldest) = self.open.front()
            && oldest.entered == self.ranks
        {
            self.open.pop_front();
            self.first_open += 1;
        }
        round
    }

    /// Fails the puts that wait for a process which is gone.
    pub fn proc_ended(&mut self, proc: P) {
        let mut ranks = Vec::new();
        for (rank, member) in &mut self.members {
            if member.proc == proc {
                member.is_gone = true;
                ranks.push(*rank);
            }
        }

        // A round that a successor has begun is left for this rank's own successor.
        for rank in ranks {
            while let Some(open) = self.next_round_of(rank)
                && open.is_by_established
            {
                self.advance(rank).abandon(rank, "is gone");
            }
        }
    }

    /// The first round that still waits for some rank to come.
    pub fn waiting(&self) -> Option<&OpenRound> {
        self.open.iter().find(|open| !open.round.has_ended())
    }

    /// Whether every rank has made the same number of puts.
    pub fn is_level(&self) -> bool {
        self.open.is_empty()
    }

    /// Whether every rank's process is gone, so that forgetting this would change nothing.
    pub fn is_over(&self) -> bool {
        let all_came = self.members.len() == self.ranks;
        all_came && self.members.values().all(|member| member.is_gone)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Two ranks, with a clock that ticks at each event. A process is named by the time at which it
    /// started.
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
            self.pairing.enter(rank, proc, None, proc, now)
        }

        fn time_out(&mut self, rank: usize) {
            self.put(rank).abandon(rank, "gave up");
        }

        fn both_meet(&mut self) -> bool {
            let first = self.put(1);
            let second = self.put(0);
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
                    for proc in dead {
                        job.pairing.proc_ended(proc);
                    }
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
        job.pairing.proc_ended(job.procs[1]);
        assert!(waiting.has_ended());
        job.time_out(0);
        job.replace(1);
        assert!(job.both_meet());
    }

    #[test]
    fn a_successor_never_joins_a_put_from_before_its_time() {
        for was_the_same_put in [false, true] {
            let mut job = Job::new();
            job.pairing.proc_ended(job.procs[1]);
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
    fn a_rank_that_knows_of_no_landed_put_goes_by_its_own_count_unless_it_is_a_successor() {
        for (is_successor, landed) in [(false, None), (false, Some(2)), (true, None)] {
            let mut job = Job::new();
            let first_put = job.tick();
            if is_successor {
                job.replace(1);
            }

            // The store is new, and rank 0 has lost one put more with the last.
            let mut pairing = Pairing::new("key", 2);
            let now = job.tick();
            let mut put = |rank: usize, number, index| {
                let proc = job.procs[rank];
                let number = PutNumber {
                    number,
                    index,
                    since_first: now - first_put.max(proc),
                    is_resumed: true,
                };
                pairing.enter(rank, proc, Some(number), proc, now)
            };

            let third = put(0, landed, 3);
            let second = put(1, None, 2);
            assert_eq!(Rc::ptr_eq(&second, &third), is_successor);
            assert_eq!(second.has_ended(), !is_successor);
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
