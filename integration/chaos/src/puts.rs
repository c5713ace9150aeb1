//! Sharded puts that run through each fault. The store is on the run's own proc, and each worker is
//! one rank.

use std::{ops::Range, time::Instant};

use actix_mesh::{BoxError, Proc, RemoteAddr, Request};
use actix_mesh_integration::process::PATIENCE;
use actix_tensor_store::{Error, Store, Tensor};
use futures_util::future::join_all;

use crate::{
    checker::Checker,
    content::first_wrong,
    history::{Haste, KEY, RANKS, SHARD, shard_seed},
    worker::{PutSteps, Worker},
};

const STEPS_PER_FAULT: u64 = 8;

/// How each of one rank's steps ended. `None` stands for one that it dropped or skipped.
type Outcomes = Vec<Option<Result<(), Error>>>;

pub struct Puts {
    store: Store,
    /// The last step that is known to have landed.
    landed: u64,
    /// The steps of the puts under way, or of the last that were.
    steps: Range<u64>,
    under_way: Vec<Request<Outcomes>>,
}

impl Puts {
    pub async fn start(proc: &Proc) -> Result<Self, BoxError> {
        let store = Store::start(proc, "store").await?;
        store.add_volume(None).await?;

        Ok(Self {
            store,
            landed: 0,
            steps: 0..0,
            under_way: Vec::new(),
        })
    }

    /// Has the ranks put some steps at their own pace. They skip some, drop some and give up on
    /// some.
    pub fn begin(&mut self, workers: &[RemoteAddr<Worker>]) {
        self.send(workers, STEPS_PER_FAULT, Haste::Hasty);
    }

    fn send(&mut self, workers: &[RemoteAddr<Worker>], count: u64, haste: Haste) {
        self.steps = self.steps.end..self.steps.end + count;

        for (rank, worker) in workers.iter().enumerate() {
            let order = PutSteps {
                store: self.store.id(),
                rank,
                steps: self.steps.clone(),
                haste,
            };
            self.under_way.push(worker.send(order).timeout(PATIENCE));
        }
    }

    /// Waits for the ranks that live, and checks that the key has one step, and none before one
    /// that succeeded.
    pub async fn finish(&mut self, checker: &mut Checker) -> Result<Vec<Error>, BoxError> {
        let errors = self.collect_outcomes(checker).await;

        let whole = match self.store.get(KEY).await {
            Ok(value) => value
                .into_tensor()
                .ok_or("S5 is broken: the key has no tensor")?,
            Err(error) => return Err(format!("S5 is broken: {error}, after {errors:?}").into()),
        };

        let steps: Vec<_> = (0..RANKS)
            .map(|rank| self.step_of_shard(&whole, rank))
            .collect();
        if steps[0].is_none() || steps.iter().any(|step| *step != steps[0]) {
            let landed = self.landed;
            let saw = format!("the run saw the steps {steps:?} stored, after {landed} landed");
            return Err(format!("S5 is broken: {saw}").into());
        }
        Ok(errors)
    }

    /// Waits for the puts under way, notes the last that landed, and gives the errors.
    async fn collect_outcomes(&mut self, checker: &mut Checker) -> Vec<Error> {
        let answers = join_all(self.under_way.drain(..)).await;
        let mut errors = Vec::new();

        // A rank that has died gives no answer.
        for outcomes in answers.into_iter().flatten() {
            for (step, outcome) in self.steps.clone().zip(outcomes) {
                match outcome {
                    Some(Ok(())) => {
                        checker.count("shards put");
                        self.landed = self.landed.max(step);
                    }
                    Some(Err(error)) => {
                        checker.count("shards that failed");
                        errors.push(error);
                    }
                    None => checker.count("shards dropped or skipped"),
                }
            }
        }

        errors
    }

    /// The step whose bytes a rank's shard holds, among those that may be stored.
    fn step_of_shard(&self, whole: &Tensor, rank: usize) -> Option<u64> {
        let shard = whole
            .region()
            .slice(rank * SHARD..(rank + 1) * SHARD)
            .ok()?;

        (self.landed..self.steps.end)
            .find(|step| first_wrong(&shard, shard_seed(*step, rank), 0).is_none())
    }

    /// With no fault under way, the ranks' next put must land.
    pub async fn land_one(
        &mut self,
        workers: &[RemoteAddr<Worker>],
        checker: &mut Checker,
    ) -> Result<(), BoxError> {
        let start = Instant::now();

        loop {
            self.send(workers, 1, Haste::Patient);
            let errors = self.finish(checker).await?;
            if self.landed == self.steps.start && errors.is_empty() {
                return Ok(());
            }

            // A verbs link that was cut may take a while to come back.
            let is_from_cut_link =
                |error: &Error| matches!(error, Error::PutFailed { .. }) && checker.links_break;
            if !errors.iter().any(is_from_cut_link) || start.elapsed() > PATIENCE {
                return Err(format!(
                    "S5 is broken: the key is blocked, and the run saw {errors:?}"
                )
                .into());
            }
        }
    }
}
