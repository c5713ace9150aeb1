//! A client's settings, and how it talks to the controller.

use std::{sync::Arc, time::Duration};

use actix_mesh::{Accepts, RemoteAddr, RemoteMessage};
use actix_mesh_runtime::Deadline;

use super::{
    controller::Controller,
    order::{Access, CallOrder, Permit},
    protocol::{EndLease, Lease},
};
use crate::{
    deadline::{DEFAULT_TIMEOUT, DeadlineExt},
    error::Result,
    id::fresh_id,
    rank::Rank,
    worker::Worker,
};

/// What is inside a [`Store`](crate::Store), whose `with_` methods explain the settings.
#[derive(Clone)]
pub(super) struct Client {
    pub worker: Arc<Worker>,
    pub controller: RemoteAddr<Controller>,
    /// All the clones share this, whatever their settings.
    pub order: Arc<CallOrder>,

    pub rank: Rank,
    pub group: Option<u64>,
    pub step: Option<u64>,
    pub timeout: Duration,
}

impl Client {
    pub fn new(worker: Arc<Worker>, controller: RemoteAddr<Controller>) -> Self {
        Self {
            worker,
            controller,
            order: Arc::default(),
            rank: Rank::ONLY,
            group: None,
            step: None,
            timeout: DEFAULT_TIMEOUT,
        }
    }

    /// The deadline of a call that begins now.
    pub fn deadline(&self) -> Deadline {
        Deadline::after(self.timeout)
    }

    /// Makes a call that is one message, and is about no key in particular.
    pub async fn ask<M: RemoteMessage>(&self, message: M) -> Result<M::Result>
    where
        Controller: Accepts<M>,
    {
        self.ask_by(message, self.deadline()).await
    }

    /// Makes a call that is one message, after this client's earlier calls on the same keys.
    pub async fn ask_in_order<M: RemoteMessage>(
        &self,
        keys: Vec<String>,
        access: Access,
        message: M,
    ) -> Result<M::Result>
    where
        Controller: Accepts<M>,
    {
        let deadline = self.deadline();
        let permit = self.order.enqueue(keys, access);

        self.wait_for(&permit, deadline).await?;
        self.ask_by(message, deadline).await
    }

    pub async fn ask_by<M: RemoteMessage>(
        &self,
        message: M,
        deadline: Deadline,
    ) -> Result<M::Result>
    where
        Controller: Accepts<M>,
    {
        let answer = self.controller.send(message).timeout(deadline.left()).await;
        answer.map_err(|error| deadline.unanswered("the store's controller", error))
    }

    /// Waits until the call that has `permit` may go on.
    pub async fn wait_for(&self, permit: &Permit, deadline: Deadline) -> Result<()> {
        let granted = self.worker.within(deadline, permit.granted()).await?;
        granted.ok_or_else(|| deadline.missed("this client's earlier calls on the same key to end"))
    }

    /// A lease for a put or a get. It begins when the controller gets that call's message.
    pub fn new_lease(&self, deadline: Deadline) -> LeaseGuard<'_> {
        let lease = Lease {
            id: fresh_id(),
            client: self.worker.proc.id(),
            limit: deadline.left(),
        };
        LeaseGuard {
            client: self,
            lease,
        }
    }
}

/// Ends a lease when its put or get ends, however that is.
pub(super) struct LeaseGuard<'a> {
    client: &'a Client,
    pub lease: Lease,
}

impl Drop for LeaseGuard<'_> {
    fn drop(&mut self) {
        let Client {
            worker, controller, ..
        } = self.client;
        worker.tell(controller, || EndLease(self.lease.id));
    }
}
