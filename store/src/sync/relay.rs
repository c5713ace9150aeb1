//! The serving side of relays: a subscriber offers the chunks of its own pull as they land.
//!
//! Other subscribers read the chunks one-sidedly, from this one's tensors (`chain.rs`). The actor
//! only tells them how far the pull has come, and the checksum that each chunk had when it landed.
//!
//! Nothing is locked for those readers, and the tensors' owner may change them at any time. What
//! is read from them afterwards fails its checksum, and the reader goes elsewhere.

use std::{sync::Arc, time::Duration};

use actix::{Actor, Context, Handler, Message, ResponseFuture};
use actix_mesh::{ActorId, remote};
use actix_rdma::{Exposure, Handle, Region};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::{
    error::Result,
    owned_actor::OwnedActor,
    tensor::{DistinctTensors, expose_all_unversioned},
    worker::Worker,
};

/// What a relay has to offer. The subscriber's pulls write it, and the actor reads it.
#[derive(Default)]
struct RelayState {
    /// The pull that the checksums are from, unless it has failed or is not being relayed.
    pull_id: Option<u64>,
    /// Of the chunks that have landed, which do so in order.
    checksums: Vec<u32>,
    /// One for each tensor, from the first relayed pull on.
    exposures: Vec<Exposure<Region>>,
}

/// A subscriber's end of its relay.
pub(super) struct RelayHandle {
    actor: OwnedActor<Relay>,
    state: watch::Sender<RelayState>,
}

impl RelayHandle {
    pub async fn start(worker: Arc<Worker>) -> Result<Self> {
        let (state, watched) = watch::channel(RelayState::default());
        let actor = OwnedActor::start(worker, "subscriber", Relay { state: watched }).await?;
        Ok(Self { actor, state })
    }

    /// The actor's id, by which the hub knows the subscriber.
    pub fn id(&self) -> &ActorId {
        self.actor.addr.id()
    }

    /// Replaces the last pull by one of which nothing has landed.
    pub fn begin_pull(&self, pull_id: u64) {
        self.state.send_modify(|state| {
            state.pull_id = Some(pull_id);
            state.checksums.clear();
        });
    }

    /// Lets other subscribers read `dest`, unless they can already.
    pub async fn expose(&self, dest: &DistinctTensors) -> Result<()> {
        let is_exposed = dest.are_exposed_by(&self.state.borrow().exposures);
        if is_exposed {
            return Ok(());
        }

        let exposures = expose_all_unversioned(&self.actor.worker.rdma, &dest.tensors).await?;
        self.state.send_modify(|state| state.exposures = exposures);
        Ok(())
    }

    /// Offers the next chunk.
    pub fn chunk_landed(&self, checksum: u32) {
        self.state
            .send_modify(|state| state.checksums.push(checksum));
    }

    /// Tells those who follow this pull that it has nothing more to give.
    pub fn abandon_pull(&self) {
        self.state.send_modify(|state| state.pull_id = None);
    }

    /// Abandons the pull, and lets go of the tensors too. The caller may revoke their exposures.
    pub fn withdraw(&self) -> Vec<Exposure<Region>> {
        let mut exposures = Vec::new();
        self.state.send_modify(|state| {
            state.pull_id = None;
            exposures = std::mem::take(&mut state.exposures);
        });
        exposures
    }

    pub fn has_tensors(&self) -> bool {
        !self.state.borrow().exposures.is_empty()
    }
}

/// The actor that other subscribers ask.
pub(super) struct Relay {
    state: watch::Receiver<RelayState>,
}

impl Actor for Relay {
    type Context = Context<Self>;

    fn stopped(&mut self, _: &mut Context<Self>) {
        // The exposures may be the last owners of a whole model, which takes a while to free.
        // If this thread is itself ending, it has no runtime, and nobody else to hold up.
        if !self.state.borrow().exposures.is_empty()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let (_, empty) = watch::channel(RelayState::default());
            let state = std::mem::replace(&mut self.state, empty);
            runtime.spawn_blocking(move || drop(state));
        }
    }
}

/// Waits for at most `limit` until the chunk number `needed` has landed, and tells what has.
///
/// The answer is `None` if that pull has nothing more to give.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Option<Progress>")]
pub(super) struct AwaitChunk {
    pub pull_id: u64,
    pub needed: usize,
    pub limit: Duration,
    /// How many checksums the asker has already.
    pub known: usize,
    pub wants_handles: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Progress {
    /// Those that the asker didn't have.
    pub checksums: Vec<u32>,
    /// One for each of the relay's tensors.
    pub handles: Option<Vec<Handle>>,
}

impl RelayState {
    fn progress(&self, question: &AwaitChunk) -> Option<Progress> {
        if self.pull_id != Some(question.pull_id) {
            return None;
        }
        let checksums = self.checksums.get(question.known..)?.to_vec();

        // Until a chunk has landed, the exposures may still be those of an earlier pull.
        let sends_handles = question.wants_handles && !self.checksums.is_empty();
        let handles = sends_handles.then(|| self.exposures.iter().map(Exposure::handle).collect());

        Some(Progress { checksums, handles })
    }
}

impl Handler<AwaitChunk> for Relay {
    type Result = ResponseFuture<Option<Progress>>;

    fn handle(&mut self, question: AwaitChunk, _: &mut Context<Self>) -> Self::Result {
        let mut state = self.state.clone();

        Box::pin(async move {
            let has_news = |state: &RelayState| {
                state.pull_id != Some(question.pull_id) || state.checksums.len() > question.needed
            };
            let _ = tokio::time::timeout(question.limit, state.wait_for(has_news)).await;

            let is_subscriber_gone = state.has_changed().is_err();
            if is_subscriber_gone {
                return None;
            }
            state.borrow().progress(&question)
        })
    }
}

remote!(Relay: AwaitChunk);
