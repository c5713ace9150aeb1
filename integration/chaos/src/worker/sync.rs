//! Weight sync: each worker publishes a model, and pulls its peers'.

use std::time::Duration;

use actix_mesh::{BoxError, ProcId};
use actix_tensor_store::{Dtype, Error, Publisher, StateDict, Subscriber, Tensor};

use super::{Shared, owner::Fixtures};
use crate::{
    content::fill,
    history::{Event, Place},
};

const TENSORS: [usize; 5] = [400_000, 16 << 10, 1000, 50_000, 3];

pub struct Subscription(Subscriber, StateDict);

/// Each version changes one tensor, in turn, so that a delta is worth sending.
fn contents(model: &StateDict, seed: u64, version: u64) -> impl Iterator<Item = (&Tensor, u64)> {
    let seed_of =
        move |index: u64| seed + index * 100_000 + (version + index) / TENSORS.len() as u64;
    model.values().zip((0..).map(seed_of))
}

impl Shared {
    fn model(&self) -> Result<StateDict, Error> {
        let tensor = |len: usize| Tensor::new(self.memory(len, self.seed()), Dtype::U8, &[len]);
        TENSORS
            .iter()
            .enumerate()
            .map(|(index, len)| Ok((index.to_string(), tensor(*len)?)))
            .collect()
    }

    pub(super) async fn keep_publishing(&self) -> Result<(), BoxError> {
        let (Fixtures { feed, seed, .. }, model) = (&self.owned.fixtures, self.model()?);
        let train = |version| {
            contents(&model, *seed, version).for_each(|(tensor, seed)| fill(tensor.region(), seed))
        };
        train(0);
        let builder = match self.pick(4) {
            0 => Publisher::builder(feed).direct(),
            1 => Publisher::builder(feed),
            // It has room for two snapshots, so pulls queue.
            2 => Publisher::builder(feed).memory_limit(1 << 20),
            _ => Publisher::builder(feed).deltas(true),
        };
        let publisher = builder.start(&self.proc, &model).await?;
        loop {
            self.pause(40).await;
            let _round = self.rounds.read().await;
            let update = publisher.update()?;
            train(publisher.version() + 1);
            update.commit().await?;
        }
    }

    pub(super) async fn pull(
        &self,
        from: ProcId,
        Fixtures { feed, seed, .. }: &Fixtures,
        subscription: &mut Option<Subscription>,
    ) -> Result<(), BoxError> {
        let Subscription(subscriber, model) = match subscription {
            Some(subscription) => subscription,
            None => {
                let model = self.model()?;
                match Subscriber::builder(feed)
                    .relay(self.pick(2) == 0)
                    .start(&self.proc, &model)
                    .await
                {
                    Ok(subscriber) => subscription.insert(Subscription(subscriber, model)),
                    Err(error) => {
                        self.note(Event::Pulled {
                            from,
                            outcome: Err(error),
                        });
                        return Ok(());
                    }
                }
            }
        };
        // The second often waits for the very next version, which can come as a delta.
        for pull in [subscriber.pull(), subscriber.pull().next()]
            .into_iter()
            .take(1 + self.pick(2))
        {
            let limit = self.choose(&[
                self.short_deadline(),
                Duration::from_millis(200) * self.slowness.min(15),
            ]);
            let request = async {
                self.pause(1).await;
                if let Ok(hold) = subscriber.hold().await
                    && let Some(version) = hold.version()
                {
                    self.pause(1).await;
                    for (tensor, seed) in contents(model, *seed, version) {
                        self.compare(Place::HeldWeights, tensor.region(), seed, 0);
                    }
                }
            };
            let (outcome, ()) = tokio::join!(pull.timeout(limit).into_future(), request);
            let outcome = outcome.map(|pulled| pulled.version());
            // A pull that fails must either leave the last version whole, or name none.
            if let Some(version) = outcome.as_ref().ok().copied().or(subscriber.version()) {
                contents(model, *seed, version).for_each(|(tensor, seed)| {
                    self.compare(Place::Weights, tensor.region(), seed, 0)
                });
            }
            self.note(Event::Pulled { from, outcome });
        }
        Ok(())
    }
}
