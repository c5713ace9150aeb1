//! A party as a generator. It takes version after version, and looks at every byte of each.

use std::{rc::Rc, time::Duration};

use actix_mesh::BoxError;
use actix_rdma::Rdma;
use actix_tensor_store::{Error, Pulled, StateDict, Subscriber, SubscriberBuilder};
use tokio::time::timeout;

use super::{
    model,
    protocol::{Event, Step},
    shared::Party,
};

/// How often a follower that gets no version is asked whether it has an error.
const ERROR_POLL: Duration = Duration::from_millis(100);

impl Party {
    /// On one host, subscribers read from each other only while the trainer is away. Some are told
    /// to do so always, as they would between hosts.
    async fn subscriber(&self) -> Result<SubscriberBuilder, Error> {
        let builder = Subscriber::builder(&self.feed().await?);
        Ok(match self.pick(2) {
            0 => builder,
            _ => builder.relay(true),
        })
    }

    pub(super) async fn start_pulling(self: &Rc<Self>) -> Result<(), BoxError> {
        let weights = model::whole(&Rdma::of(&self.proc)?)?;
        let subscriber = self.subscriber().await?.start(&self.proc, &weights).await?;

        self.spawn(async move |party| {
            loop {
                if let Err(error) = party.pull(&subscriber, &weights).await {
                    party.record(Event::SyncFailed(error));
                    return Ok(());
                }
            }
        });
        Ok(())
    }

    /// Takes the next version, in one step or in two. The default deadline outlasts any fault.
    async fn pull(&self, subscriber: &Subscriber, weights: &StateDict) -> Result<(), Error> {
        let pulled = if self.pick(2) == 0 {
            subscriber.pull().next().await?
        } else {
            let fetched = subscriber.fetch().next().await?;
            subscriber.apply().await?;
            fetched
        };

        self.note_version(&pulled, model::step_of(|name| weights[name].to_vec()));
        Ok(())
    }

    pub(super) async fn start_following(self: &Rc<Self>) -> Result<(), BoxError> {
        let follower = self.subscriber().await?.follow(&self.proc).await?;

        self.spawn(async move |party| {
            let mut latest = follower.latest().await?;
            loop {
                let step = model::step_of(|name| latest.bytes(name).map(<[u8]>::to_vec));
                party.note_version(latest.pulled(), step);

                latest = loop {
                    if let Ok(next) = timeout(ERROR_POLL, follower.after(&latest)).await {
                        break next?;
                    }
                    if let Some(error) = follower.error() {
                        party.record(Event::SyncFailed(error));
                    }
                };
            }
        });
        Ok(())
    }

    fn note_version(&self, pulled: &Pulled, outcome: Result<Step, String>) {
        if let Ok(step) = outcome {
            self.held.send_replace(Some(step));
        }

        self.record(Event::Received {
            version: pulled.version(),
            is_from_peers: pulled.relayed_bytes() > 0,
            outcome,
        });
    }

    pub(super) async fn await_step(&self, step: Step) {
        let mut held = self.held.subscribe();
        let _ = held.wait_for(|held| *held >= Some(step)).await;
    }
}
