//! A worker as one rank of a trainer that puts its shard of each step.

use std::{ops::Range, time::Duration};

use actix::prelude::*;
use actix_mesh_integration::process::PATIENCE;
use actix_tensor_store::{Dtype, Error, Store, StoreId, Tensor};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::shared::{Shared, Worker};
use crate::history::{Haste, KEY, RANKS, SHARD, shard_seed};

/// Puts each step in turn, and tells how each ended, unless it was dropped or skipped.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Vec<Option<Result<(), Error>>>")]
pub struct PutSteps {
    pub store: StoreId,
    pub rank: usize,
    pub steps: Range<u64>,
    pub haste: Haste,
}

impl Handler<PutSteps> for Worker {
    type Result = ResponseFuture<Vec<Option<Result<(), Error>>>>;

    fn handle(&mut self, order: PutSteps, _: &mut Context<Self>) -> Self::Result {
        let this = self.0.clone();
        Box::pin(async move {
            let store = this.store_client(&order);

            let mut outcomes = Vec::new();
            for step in order.steps {
                outcomes.push(this.put_step(&store, order.rank, step, order.haste).await);
            }
            outcomes
        })
    }
}

impl Shared {
    /// The client must be the same for all of a rank's puts, since it counts them.
    fn store_client(&self, order: &PutSteps) -> Store {
        let connect = || {
            Store::connect(&self.proc, &order.store)
                .and_then(|store| store.with_rank(order.rank, RANKS))
                .expect("the rank exists")
        };
        self.store.borrow_mut().get_or_insert_with(connect).clone()
    }

    /// A hasty put is sometimes skipped, dropped midway, or given too little time.
    async fn put_step(
        &self,
        store: &Store,
        rank: usize,
        step: u64,
        haste: Haste,
    ) -> Option<Result<(), Error>> {
        let memory = self.memory(SHARD, shard_seed(step, rank));
        let shard = Tensor::new(memory, Dtype::U8, &[SHARD])
            .and_then(|shard| shard.shard_of(&[RANKS * SHARD], &[rank * SHARD]))
            .expect("it fits");

        if haste == Haste::Patient {
            return Some(store.with_timeout(PATIENCE / 2).put(KEY, shard).await);
        }

        self.pause(10).await;
        let store = store.with_timeout(Duration::from_millis(50) * self.slowness.min(20));

        match self.pick(12) {
            0 => {
                store.skip_put_batch([KEY]);
                None
            }
            1 => timeout(self.short_deadline(), store.put(KEY, shard))
                .await
                .ok(),
            2 => {
                let hurried = store.with_timeout(self.short_deadline());
                Some(hurried.put(KEY, shard).await)
            }
            _ => Some(store.put(KEY, shard).await),
        }
    }
}
