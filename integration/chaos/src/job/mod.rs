//! The second half of the run: weight sync between separate programs (S6), and procs that come
//! back from being declared dead (M5).
//!
//! A *job* is five `party` processes: a served store, a trainer of two ranks and two generators.
//! They start in a random order, and then live through one shuffled deck of `faults`. The next deck
//! gets a new job. Their events go to the `checker` as they come.

mod checker;
mod faults;
mod member;
mod parties;

use std::time::{Duration, Instant};

use actix_mesh::BoxError;

use self::{checker::Checker, parties::Job};
use crate::options::Options;

/// The liveness limits that jobs take in turn. They are short so that silences are cheap. The store
/// passes over a party that has been silent for 3 s, which is after one limit and before the other.
const LIVENESS: [Duration; 2] = [Duration::from_millis(1500), Duration::from_secs(4)];

/// Runs jobs until they have had as many faults as the options ask for.
pub async fn run_and_report(options: &Options) -> Result<(), BoxError> {
    let mut checker = Checker::default();
    let outcome = run(options, &mut checker).await;

    for (what, count) in &checker.counts {
        println!("{count:>9} {what}");
    }
    outcome
}

async fn run(options: &Options, checker: &mut Checker) -> Result<(), BoxError> {
    let start = Instant::now();
    let mut random = fastrand::Rng::with_seed(options.seed);
    let mut injected = 0;

    for liveness in LIVENESS.into_iter().cycle() {
        let mut deck = faults::deck(options.network, &mut random);
        deck.truncate(options.job_faults(deck.len()) - injected);
        if deck.is_empty() {
            break;
        }

        let mut job = Job::new(options, liveness, random.fork(), checker);
        let started = faults::start_all(&mut job).await;
        started.map_err(|error| format!("the start of a job: {error}"))?;

        for fault in deck {
            injected += 1;
            let outcome = faults::inject(&mut job, fault).await;
            outcome.map_err(|error| format!("job fault {injected} ({fault:?}): {error}"))?;
        }
        println!("{injected} job faults in {} s", start.elapsed().as_secs());
    }
    Ok(())
}
