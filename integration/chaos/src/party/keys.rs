//! A party's calls on the store itself: keys, and its status.

use std::time::Duration;

use actix_mesh::BoxError;
use actix_tensor_store::{Dtype, Error, FeedStatus, Tensor, Value};
use tokio::time::sleep;

use super::{
    protocol::{Event, TRAINER_RANKS, key_name},
    shared::Party,
};
use crate::{content::bytes, history::TICK};

/// The length of each value, which is a tensor so that it goes to the store's volume.
const VALUE: usize = 100_001;

/// Whether the store was declared dead during the call, which is then to be made again. With a
/// short liveness limit, a busy machine can cause that at any time.
fn is_interrupted<T>(outcome: &Result<T, Error>) -> bool {
    matches!(outcome, Err(Error::Unreachable { .. }))
}

impl Party {
    pub(super) async fn put(&self, key: u64) -> Result<(), BoxError> {
        let value = Tensor::new(bytes(key, VALUE).to_vec(), Dtype::U8, &[VALUE])?;

        loop {
            let outcome = self.store.put(&key_name(key), value.clone()).await;
            let is_final = !is_interrupted(&outcome);

            self.record(Event::Put { key, outcome });
            if is_final {
                return Ok(());
            }
        }
    }

    pub(super) async fn get(&self, key: u64, limit: Option<Duration>) {
        let store = match limit {
            Some(limit) => self.store.with_timeout(limit),
            None => self.store.clone(),
        };
        let is_right = |value: Value| {
            let found = value.into_tensor().and_then(|tensor| tensor.to_vec().ok());
            found.as_deref() == Some(bytes(key, VALUE))
        };

        loop {
            let outcome = store.get(&key_name(key)).await.map(is_right);
            let is_final = limit.is_some() || !is_interrupted(&outcome);

            self.record(Event::Got {
                key,
                was_hasty: limit.is_some(),
                outcome,
            });
            if is_final {
                return;
            }
        }
    }

    /// Nothing announces a change of the status, so this asks again and again.
    pub(super) async fn await_members(&self, version: u64) -> Result<(), Error> {
        let is_complete = |feed: &FeedStatus| {
            let mut held = feed.subscribers.iter().map(|one| one.version);
            feed.publishers.len() == TRAINER_RANKS
                && feed.version >= Some(version)
                && feed.subscribers.len() == 2
                && held.all(|held| held >= Some(version))
        };

        while !self.store.status().await?.feeds.iter().any(is_complete) {
            sleep(TICK).await;
        }
        Ok(())
    }
}
