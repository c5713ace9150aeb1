//! Weight sync: each worker publishes a model, and pulls its peers'.

use std::time::Duration;

use actix_mesh::{BoxError, ProcId};
use actix_tensor_store::{Dtype, Error, Publisher, StateDict, Subscriber, Tensor};

use super::{memory::Fixtures, shared::Shared};
use crate::{
    content::fill,
    history::{Event, Place},
};

/// The sizes of a model's tensors.
const TENSORS: [usize; 5] = [400_000, 16 << 10, 1000, 50_000, 3];

/// A subscriber to one peer, and the tensors that it pulls into.
pub struct Subscription {
    subscriber: Subscriber,
    model: StateDict,
}

/// Each tensor, with the seed of its bytes at `version`.
///
/// Each version changes one tensor, in turn, so that a delta is worth sending.
fn contents(model: &StateDict, seed: u64, version: u64) -> impl Iterator<Item = (&Tensor, u64)> {
    let seed_of =
        move |index: u64| seed + index * 100_000 + (version + index) / TENSORS.len() as u64;
    model.values().zip((0..).map(seed_of))
}

impl Shared {
    fn model(&self) -> Result<StateDict, Error> {
        let mut model = StateDict::default();

        for (index, len) in TENSORS.into_iter().enumerate() {
            let tensor = Tensor::new(self.memory(len, self.seed()), Dtype::U8, &[len])?;
            model.insert(index.to_string(), tensor);
        }
        Ok(model)
    }

    /// Publishes version after version, in a mode that is chosen at random.
    pub(super) async fn keep_publishing(&self) -> Result<(), BoxError> {
        let Fixtures { feed, seed, .. } = &self.owned.fixtures;
        let model = self.model()?;
        let train = |version| {
            for (tensor, seed) in contents(&model, *seed, version) {
                fill(tensor.region(), seed);
            }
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

    /// Pulls once or twice from a peer, and subscribes first if that has not succeeded yet.
    pub(super) async fn pull(
        &self,
        from: ProcId,
        theirs: &Fixtures,
        subscription: &mut Option<Subscription>,
    ) -> Result<(), BoxError> {
        if subscription.is_none() {
            *subscription = self.subscribe(from, theirs).await?;
        }
        let Some(subscription) = subscription else {
            return Ok(());
        };
        let Subscription { subscriber, model } = &*subscription;

        // The second often waits for the very next version, which can come as a delta.
        let pulls = [subscriber.pull(), subscriber.pull().next()];

        for pull in pulls.into_iter().take(1 + self.pick(2)) {
            let longer_deadline = Duration::from_millis(200) * self.slowness.min(15);
            let limit = self.choose(&[self.short_deadline(), longer_deadline]);

            let pulling = pull.timeout(limit).into_future();
            let (outcome, ()) = tokio::join!(pulling, self.use_weights(subscription, theirs.seed));
            let outcome = outcome.map(|pulled| pulled.version());

            // A pull that fails must either leave the last version whole, or name none.
            let named_version = match outcome {
                Ok(version) => Some(version),
                Err(_) => subscriber.version(),
            };
            if let Some(version) = named_version {
                self.compare_model(Place::Weights, model, theirs.seed, version);
            }
            self.record(Event::Pulled { from, outcome });
        }
        Ok(())
    }

    /// `None` if the peer could not be subscribed to, which is recorded as a failed pull.
    async fn subscribe(
        &self,
        from: ProcId,
        theirs: &Fixtures,
    ) -> Result<Option<Subscription>, BoxError> {
        let model = self.model()?;
        let builder = Subscriber::builder(&theirs.feed).relay(self.pick(2) == 0);

        match builder.start(&self.proc, &model).await {
            Ok(subscriber) => Ok(Some(Subscription { subscriber, model })),
            Err(error) => {
                let outcome = Err(error);
                self.record(Event::Pulled { from, outcome });
                Ok(None)
            }
        }
    }

    /// Does as a request to a generator does: it holds the weights, and expects one version.
    async fn use_weights(&self, subscription: &Subscription, seed: u64) {
        self.pause(1).await;

        if let Ok(hold) = subscription.subscriber.hold().await
            && let Some(version) = hold.version()
        {
            self.pause(1).await;
            self.compare_model(Place::HeldWeights, &subscription.model, seed, version);
        }
    }

    fn compare_model(&self, place: Place, model: &StateDict, seed: u64, version: u64) {
        for (tensor, seed) in contents(model, seed, version) {
            self.compare(place, tensor.region(), seed, 0);
        }
    }
}
