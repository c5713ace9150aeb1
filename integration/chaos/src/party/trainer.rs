//! A party as one rank of the trainer. The run names each step, as a collective would keep the
//! ranks together.

use actix_mesh::BoxError;
use actix_rdma::Rdma;
use actix_tensor_store::{Publisher, StateDict};

use super::{
    model,
    protocol::{Event, Step, TRAINER_RANKS},
    shared::Party,
};

pub(super) struct Rank {
    publisher: Publisher,
    shards: StateDict,
}

impl Party {
    pub(super) async fn start_training(&self, rank: usize, first: Step) -> Result<(), BoxError> {
        let shards = model::shards(&Rdma::of(&self.proc)?, rank)?;
        model::train(&shards, first)?;

        let publisher = Publisher::builder(&self.feed().await?)
            .rank(rank, TRAINER_RANKS)
            .first_version(first.version)
            .deltas(first.run.is_multiple_of(2))
            .start(&self.proc, &shards)
            .await?;

        self.rank.get_or_init(|| Rank { publisher, shards });
        Ok(())
    }

    pub(super) async fn commit(&self, step: Step) -> Result<(), BoxError> {
        let Rank { publisher, shards } = self.rank.get().ok_or("it is no rank")?;
        model::train(shards, step)?;
        self.pause(40).await;

        let start = self.ticks();
        let outcome = publisher.publish().await;
        self.record(Event::Committed {
            step,
            outcome,
            ticks: self.ticks() - start,
        });
        Ok(())
    }
}
