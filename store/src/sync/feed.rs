//! The name by which publishers and subscribers reach the same hub.

use std::sync::Arc;

use actix_mesh::{Accepts, ActorId, Proc, ProcId, RemoteAddr, RemoteMessage, plugin::ProcExt};
use actix_mesh_runtime::Deadline;
use serde::{Deserialize, Serialize};

use super::{
    hub::Hub,
    protocol::{RemoveTopic, TopicName},
};
use crate::{
    deadline::{DEFAULT_TIMEOUT, DeadlineExt},
    error::Result,
    home::{Home, Locator},
};

/// Names one stream of versions, in any proc of the mesh. Send it in a message.
///
/// It lasts until it is stopped or its proc ends, so if trainers are to be replaced, start it on
/// another proc. If a proc at the same address then starts a feed of the same name, the publishers
/// and subscribers move there by themselves.
///
/// ```
/// # use actix_tensor_store::Feed;
/// # #[actix::main] async fn main() -> Result<(), actix_mesh::BoxError> {
/// # let proc = actix_mesh::Proc::builder().start().await?;
/// let feed = Feed::start(&proc, "policy").await?;
/// assert_eq!(feed, Feed::at(proc.id(), "policy"));
/// feed.stop(&proc).await;
/// Feed::start(&proc, "policy").await?;
/// # Ok(()) }
/// ```
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Feed {
    home: Home,
    hub: String,
    topic: TopicName,
}

impl Feed {
    /// Starts a feed on `proc`, as the actor `name`. [`Store::feed`](crate::Store::feed) keeps
    /// feeds by name too.
    pub async fn start(proc: &Proc, name: &str) -> Result<Self> {
        let home = proc.downgrade();
        proc.start_actor(name, || async { Ok(Hub::new(home)) })
            .await?;
        Ok(Self::at(proc.id(), name))
    }

    /// The feed that was started on `home` as `name`. Nothing is checked until it is used.
    pub fn at(home: ProcId, name: &str) -> Self {
        Self {
            home: Home::of(home),
            hub: name.to_owned(),
            topic: None,
        }
    }

    /// One of the feeds of a store, which share `hub`.
    pub(crate) fn in_hub(home: Home, hub: String, name: &str) -> Self {
        Self {
            home,
            hub,
            topic: Some(name.to_owned()),
        }
    }

    /// Stops it, from any proc, and frees its name. Nobody can join it afterwards, and pulls that
    /// need it fail. A store's feed forgets its members instead, and starts anew when it is next
    /// used.
    pub async fn stop(&self, proc: &Proc) {
        let Ok(client) = self.client(proc) else {
            return;
        };
        let Ok(hub) = client.hub(Deadline::after(DEFAULT_TIMEOUT)).await else {
            return;
        };

        if self.topic.is_some() {
            let _ = hub.send(RemoveTopic(self.topic.clone())).await;
        } else {
            let _ = hub.stop().await;
        }
    }

    /// What its users call it.
    pub(super) fn name(&self) -> &str {
        self.topic.as_ref().unwrap_or(&self.hub)
    }

    pub(super) fn client(&self, proc: &Proc) -> Result<HubClient> {
        // A store's port is as a rule a random one, which an unrelated store may get next.
        let follows_restarts = self.topic.is_none();

        Ok(HubClient {
            locator: Arc::new(Locator::new(proc, self.home.clone(), follows_restarts)?),
            name: self.hub.clone(),
            topic: self.topic.clone(),
        })
    }
}

/// One member's way to its feed's hub, wherever that is now.
#[derive(Clone)]
pub(super) struct HubClient {
    pub locator: Arc<Locator>,
    /// The hub's.
    pub name: String,
    pub topic: TopicName,
}

impl HubClient {
    pub fn is_attached(&self) -> bool {
        self.locator.home.is_address()
    }

    pub fn hub_on(&self, home: ProcId) -> RemoteAddr<Hub> {
        self.locator.proc.addr(ActorId::new(home, &self.name))
    }

    async fn hub(&self, deadline: Deadline) -> Result<RemoteAddr<Hub>> {
        Ok(self.hub_on(self.locator.find(deadline).await?))
    }

    /// Sends the hub the message that `message` makes for this feed's topic.
    pub async fn ask<M: RemoteMessage>(
        &self,
        message: impl FnOnce(TopicName) -> M,
        deadline: Deadline,
    ) -> Result<M::Result>
    where
        Hub: Accepts<M>,
    {
        let hub = self.hub(deadline).await?;
        let message = message(self.topic.clone());

        let answer = hub.send(message).timeout(deadline.left()).await;
        answer.map_err(|error| deadline.unanswered("the feed", error))
    }
}
