//! Which controller a client's calls go to, as stores pause, end and start again.

use std::sync::Arc;

use actix_mesh::{ActorId, RemoteAddr};
use actix_mesh_runtime::Deadline;
use parking_lot::Mutex;

use super::{controller::Controller, protocol::IsReady};
use crate::{
    error::Result,
    home::{CONNECT_TIMEOUT, Home, Locator},
    sync::{Feed, Presence},
    worker::Worker,
};

/// The name of the hub that the controller `name` keeps its feeds in.
pub(super) fn hub_name(name: &str) -> String {
    format!("{name}/feeds")
}

pub(super) struct Connection {
    pub locator: Arc<Locator>,
    /// The controller's.
    pub name: String,
    /// The last controller that was ready.
    ready: Mutex<Option<RemoteAddr<Controller>>>,
    /// Lists this proc among the members of a store that has an address. Its heartbeats are also
    /// what notices a store that has silently been replaced.
    presence: Option<Presence>,
}

impl Connection {
    pub fn new(worker: &Arc<Worker>, home: Home, name: &str) -> Result<Self> {
        let locator = Arc::new(Locator::new(&worker.proc, home, false)?);

        let mut presence = None;
        if locator.home.is_address() {
            presence = Some(Presence::start(worker, locator.clone(), hub_name(name))?);
        }

        Ok(Self {
            locator,
            name: name.to_owned(),
            ready: Mutex::default(),
            presence,
        })
    }

    pub fn feed(&self, topic: &str) -> Feed {
        Feed::in_hub(self.locator.home.clone(), hub_name(&self.name), topic)
    }

    /// Has the store list this proc now, and not only at the next heartbeat.
    pub async fn announce(&self, deadline: Deadline) {
        if let Some(presence) = &self.presence {
            presence.announce(deadline).await;
        }
    }

    /// Has the next call ask whether there is a controller that is ready.
    pub fn forget_controller(&self) {
        *self.ready.lock() = None;
    }

    /// Waits for a store that has an address, until it can take puts.
    pub async fn controller(&self, deadline: Deadline) -> Result<RemoteAddr<Controller>> {
        loop {
            self.locator.check_running()?;
            let home = self.locator.find(deadline).await?;
            if let Some(ready) = &*self.ready.lock()
                && ready.id().proc() == home
            {
                return Ok(ready.clone());
            }

            let controller = self.locator.proc.addr(ActorId::new(home, &self.name));
            if !self.locator.home.is_address() || is_ready(&controller, deadline).await {
                *self.ready.lock() = Some(controller.clone());
                return Ok(controller);
            }

            let reason = "a proc listens there, but has no store that answers";
            self.locator.pause(deadline, reason).await?;
        }
    }
}

async fn is_ready(controller: &RemoteAddr<Controller>, deadline: Deadline) -> bool {
    let limit = CONNECT_TIMEOUT.min(deadline.left());
    controller.send(IsReady).timeout(limit).await == Ok(true)
}
