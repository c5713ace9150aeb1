//! The serving side of relays: a subscriber offers its own tensors to others of the same layout.
//!
//! It has up to two offers: the pull that is landing, chunk by chunk, and the last whole version
//! that it *holds*. The second lasts until something writes to its memory, so a fetch that breaks
//! off midway leaves a version for newcomers.
//!
//! Other subscribers read the chunks one-sidedly (`relayed.rs`). The actor only tells them which
//! have landed, and the checksum that each had then. Nothing is locked for those readers, and the
//! tensors' owner may change them at any time. What is read from them afterwards fails its
//! checksum, and the reader goes elsewhere.

use std::{sync::Arc, time::Duration};

use actix::{Actor, Context, Handler, Message, ResponseFuture};
use actix_mesh::{ActorId, remote};
use actix_rdma::{Exposure, Handle, Region};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{
    manifest::Manifest,
    protocol::{Holding, SubscriberState},
    request::{Destination, Role},
    route::Target,
};
use crate::{
    error::Result,
    owned_actor::OwnedActor,
    tensor::{DistinctTensors, Tensor, expose_all_unversioned},
    worker::Worker,
};

/// One for each of a destination's tensors.
type Exposures = Arc<Vec<Exposure<Region>>>;

/// A chunk's index, and its checksum.
pub(super) type Landed = (usize, u32);

/// One pull's chunks.
#[derive(Clone)]
struct Offer {
    pull_id: u64,
    /// In the order in which they landed.
    landed: Vec<Landed>,
    /// `None` until the first is about to land.
    exposures: Option<Exposures>,
    /// Of the memory.
    role: Role,
}

/// A whole version, with all that a newcomer needs in place of the trainer's word.
#[derive(Clone)]
pub(super) struct Whole {
    pub holding: Holding,
    pub target: Target,
    pub checksums: Arc<[u32]>,
    pub attachments: Vec<Vec<u8>>,
}

/// The subscriber's pulls write it, and the actor reads it.
#[derive(Default)]
struct RelayState {
    landing: Option<Offer>,
    held: Option<(Offer, Whole)>,
}

impl RelayState {
    fn offers(&self) -> impl Iterator<Item = &Offer> {
        let held = self.held.as_ref().map(|(offer, _)| offer);
        self.landing.iter().chain(held)
    }

    fn exposures_of(&self, tensors: &DistinctTensors) -> Option<Exposures> {
        let mut all = self.offers().filter_map(|offer| offer.exposures.as_ref());
        all.find(|exposures| tensors.are_exposed_by(exposures))
            .cloned()
    }
}

/// A subscriber's end of its relay.
pub(super) struct RelayHandle {
    actor: OwnedActor<Relay>,
    shared: Shared,
}

/// What the handle and the actor both change.
#[derive(Clone)]
struct Shared {
    state: watch::Sender<RelayState>,
    /// What the hub is told.
    report: watch::Sender<SubscriberState>,
}

impl Shared {
    /// Changes the offers. What `change` returns, such as an old offer, is dropped with no lock
    /// held, since the destructors of tensors may be anybody's code.
    fn change<T>(&self, change: impl FnOnce(&mut RelayState) -> T) -> T {
        let mut result = None;
        self.state.send_modify(|state| {
            result = Some(change(state));

            let holding = state.held.as_ref().map(|(_, whole)| whole.holding);
            self.report.send_if_modified(|report| {
                std::mem::replace(&mut report.holding, holding) != holding
            });
        });
        result.expect("the closure has run")
    }
}

impl RelayHandle {
    pub async fn start(
        worker: Arc<Worker>,
        report: watch::Sender<SubscriberState>,
    ) -> Result<Self> {
        let state = watch::Sender::default();
        let shared = Shared { state, report };

        let relay = Relay {
            shared: shared.clone(),
            worker: worker.clone(),
        };
        let actor = OwnedActor::start(worker, "$subscriber", relay).await?;
        Ok(Self { actor, shared })
    }

    /// The actor's id, with its proc's latest incarnation.
    pub fn id(&self) -> ActorId {
        ActorId::new(self.actor.worker.proc.id(), self.actor.addr.id().name())
    }

    /// Replaces the last pull by one of which nothing has landed. It is about to write to `dest`.
    pub fn begin_pull(&self, pull_id: u64, dest: &Destination) {
        self.shared.change(|state| {
            let offer = Offer {
                pull_id,
                landed: Vec::new(),
                exposures: state.exposures_of(&dest.tensors),
                role: dest.role,
            };

            // Each model has memory of its own, which is not reused while it is the latest.
            let is_overwritten =
                |(held, _): &mut (Offer, _)| held.role == dest.role && dest.role != Role::Model;
            (
                state.landing.replace(offer),
                state.held.take_if(is_overwritten),
            )
        });
    }

    async fn exposures_for(&self, tensors: &DistinctTensors) -> Result<Exposures> {
        let known = self.shared.state.borrow().exposures_of(tensors);
        if let Some(exposures) = known {
            return Ok(exposures);
        }

        let rdma = &self.actor.worker.rdma;
        Ok(Arc::new(
            expose_all_unversioned(rdma, &tensors.tensors).await?,
        ))
    }

    /// Lets other subscribers read what the pull lands in `tensors`.
    pub async fn expose(&self, tensors: &DistinctTensors) -> Result<()> {
        let exposures = self.exposures_for(tensors).await?;

        self.shared.change(|state| {
            let landing = state.landing.as_mut()?;
            landing.exposures.replace(exposures)
        });
        Ok(())
    }

    /// Offers more chunks.
    pub fn chunks_landed(&self, chunks: &[Landed]) {
        self.shared.state.send_modify(|state| {
            if let Some(landing) = &mut state.landing {
                landing.landed.extend_from_slice(chunks);
            }
        });
    }

    /// Tells those who follow this pull that it has nothing more to give.
    pub fn abandon_pull(&self) {
        self.shared.change(|state| state.landing.take());
    }

    /// Offers nothing until the next pull.
    pub fn end_offers(&self) {
        self.shared.change(std::mem::take);
    }

    /// Holds a whole version, which is in `dest`, in place of the last.
    pub async fn hold(&self, whole: Whole, dest: &Destination) -> Result<()> {
        let offer = Offer {
            pull_id: whole.holding.pull_id,
            landed: whole.checksums.iter().copied().enumerate().collect(),
            exposures: Some(self.exposures_for(&dest.tensors).await?),
            role: dest.role,
        };

        self.shared
            .change(|state| state.held.replace((offer, whole)));
        Ok(())
    }

    /// The version that it holds, and the role of its memory.
    pub fn held(&self) -> Option<(Whole, Role)> {
        let state = self.shared.state.borrow();
        let (offer, whole) = state.held.as_ref()?;
        Some((whole.clone(), offer.role))
    }

    pub fn held_tensors(&self) -> Option<Arc<[Tensor]>> {
        self.held().map(|(whole, _)| whole.target.tensors)
    }

    /// Ends the offers that are in the caller's tensors. The caller may revoke their exposures.
    pub fn withdraw(&self) -> Vec<Exposure<Region>> {
        let (landing, held) = self.shared.change(|state| {
            let landing = state.landing.take_if(|offer| offer.role == Role::Live);
            (
                landing,
                state.held.take_if(|(offer, _)| offer.role == Role::Live),
            )
        });

        let offers = landing.into_iter().chain(held.map(|(offer, _)| offer));
        let exposures = offers.filter_map(|offer| Arc::into_inner(offer.exposures?));
        exposures.flatten().collect()
    }

    /// Whether any offer keeps the caller's tensors.
    pub fn has_tensors(&self) -> bool {
        let state = self.shared.state.borrow();
        let mut offers = state.offers();
        offers.any(|offer| offer.role == Role::Live && offer.exposures.is_some())
    }
}

impl Drop for RelayHandle {
    fn drop(&mut self) {
        // In a fork, the lock may be in any state.
        if self.actor.worker.check_not_forked().is_err() {
            return;
        }

        // The offers may be the last owners of a whole model, which takes a while to free.
        let offers = self.shared.change(std::mem::take);
        if offers.offers().any(|offer| offer.exposures.is_some()) {
            self.actor.worker.drop_elsewhere(offers);
        }
    }
}

/// The actor that other subscribers ask.
pub(super) struct Relay {
    shared: Shared,
    worker: Arc<Worker>,
}

impl Actor for Relay {
    type Context = Context<Self>;
}

/// Waits for at most `limit` until the chunk number `needed` has landed, and tells which have.
///
/// The answer is `None` if that pull has nothing more to give.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Option<Progress>")]
pub(super) struct AwaitChunk {
    pub pull_id: u64,
    pub needed: usize,
    pub limit: Duration,
    /// How many chunks the asker has heard of already.
    pub known: usize,
    pub wants_handles: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Progress {
    /// Those that the asker had not heard of. Some may be repeats.
    pub landed: Vec<Landed>,
    /// One for each of the relay's tensors.
    pub handles: Option<Vec<Handle>>,
}

impl Offer {
    /// The chunks that the asker may not have heard of.
    fn news(&self, question: &AwaitChunk) -> &[Landed] {
        self.landed.get(question.known..).unwrap_or_default()
    }
}

impl RelayState {
    /// The offer that has the most of a pull. A pull that has been read in one go is only held.
    fn offer(&self, pull_id: u64) -> Option<&Offer> {
        let same_pull = self.offers().filter(|offer| offer.pull_id == pull_id);
        same_pull.reduce(|best, other| {
            if other.landed.len() > best.landed.len() {
                other
            } else {
                best
            }
        })
    }

    fn progress(&self, question: &AwaitChunk) -> Option<Progress> {
        let offer = self.offer(question.pull_id)?;

        // A whole version lists its chunks in another order than the one that they landed in.
        let mut landed = offer.news(question).to_vec();
        let is_needed = |(index, _): &&Landed| *index == question.needed;
        if !landed.iter().any(|chunk| is_needed(&chunk))
            && offer.landed.iter().any(|chunk| is_needed(&chunk))
        {
            landed.clone_from(&offer.landed);
        }

        let exposures = offer.exposures.as_ref().filter(|_| question.wants_handles);
        let handles = exposures.map(|all| all.iter().map(Exposure::handle).collect());
        Some(Progress { landed, handles })
    }
}

impl Handler<AwaitChunk> for Relay {
    type Result = ResponseFuture<Option<Progress>>;

    fn handle(&mut self, question: AwaitChunk, _: &mut Context<Self>) -> Self::Result {
        let mut state = self.shared.state.subscribe();

        Box::pin(async move {
            let has_news = |state: &RelayState| {
                let Some(offer) = state.offer(question.pull_id) else {
                    return true;
                };
                let mut latest_first = offer.landed.iter().rev();
                latest_first.any(|(index, _)| *index == question.needed)
            };
            let _ = tokio::time::timeout(question.limit, state.wait_for(has_news)).await;

            state.borrow().progress(&question)
        })
    }
}

/// Asks what the trainer had said of a version that the relay holds. The answer is `None` if it no
/// longer does, or if its tensors have been changed since.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Option<Description>")]
pub(super) struct DescribeHeld {
    pub pull_id: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Description {
    /// By rank.
    pub manifests: Vec<Arc<Manifest>>,
    pub attachments: Vec<Vec<u8>>,
    /// By chunk. Unlike those of a pull that is landing, the trainer has confirmed them.
    pub checksums: Arc<[u32]>,
}

impl Handler<DescribeHeld> for Relay {
    type Result = ResponseFuture<Option<Description>>;

    fn handle(&mut self, question: DescribeHeld, _: &mut Context<Self>) -> Self::Result {
        let shared = self.shared.clone();
        let worker = self.worker.clone();
        let is_meant = move |(offer, _): &(Offer, Whole)| offer.pull_id == question.pull_id;

        Box::pin(async move {
            let held = shared.state.borrow().held.clone().filter(is_meant);
            let (_, whole) = held?;

            // A reader would find out too, but only after it had spoilt its own weights.
            let target = whole.target.clone();
            let checksums = worker.compute(move || target.checksums()).await;
            if !checksums.is_ok_and(|checksums| *checksums == *whole.checksums) {
                // An apply may have moved the offer to other memory meanwhile.
                let is_checked = |held: &mut (Offer, Whole)| {
                    is_meant(held) && held.1.target.address() == whole.target.address()
                };
                let spoilt = shared.change(|state| state.held.take_if(is_checked));
                worker.drop_elsewhere(spoilt);
                return None;
            }

            Some(Description {
                manifests: whole.target.route.manifests.clone(),
                attachments: whole.attachments,
                checksums: whole.checksums,
            })
        })
    }
}

remote!(Relay: AwaitChunk, DescribeHeld);
