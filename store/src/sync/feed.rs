//! The name by which publishers and subscribers reach the same hub.

use actix_mesh::{Accepts, ActorId, Proc, ProcId, RemoteMessage, plugin::ProcExt};
use actix_mesh_runtime::Deadline;
use serde::{Deserialize, Serialize};

use super::hub::{Hub, RemoveTopic, TopicName};
use crate::{deadline::DeadlineExt, error::Result};

/// Names one stream of versions, in any proc of the mesh. Send it in a message.
///
/// It lasts until it is stopped or its proc ends, so if trainers are to be replaced, start it on
/// another proc.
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
    hub: ActorId,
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
            hub: ActorId::new(home, name),
            topic: None,
        }
    }

    /// One of the feeds of a store, which share `hub`.
    pub(crate) fn in_hub(hub: ActorId, name: &str) -> Self {
        Self {
            hub,
            topic: Some(name.to_owned()),
        }
    }

    /// Stops it, from any proc, and frees its name. Nobody can join it afterwards, and pulls that
    /// need it fail. A store's feed forgets its members instead, and starts anew when it is next
    /// used.
    pub async fn stop(&self, proc: &Proc) {
        let hub = proc.addr::<Hub>(self.hub.clone());

        if self.topic.is_some() {
            let _ = hub.send(RemoveTopic(self.topic.clone())).await;
        } else {
            let _ = hub.stop().await;
        }
    }

    /// Sends the hub the message that `message` makes for this feed's topic.
    pub(super) async fn ask<M: RemoteMessage>(
        &self,
        proc: &Proc,
        message: impl FnOnce(TopicName) -> M,
        deadline: Deadline,
    ) -> Result<M::Result>
    where
        Hub: Accepts<M>,
    {
        let hub = proc.addr::<Hub>(self.hub.clone());
        let message = message(self.topic.clone());

        let answer = hub.send(message).timeout(deadline.left()).await;
        answer.map_err(|error| deadline.unanswered("the feed", error))
    }
}
