//! A client's settings, and how it talks to the controller.

use std::{sync::Arc, time::Duration};

use actix_mesh::{Accepts, Fault, RemoteAddr, RemoteMessage, SendError};
use actix_mesh_metrics::{Meter, Metrics};
use actix_mesh_runtime::Deadline;

use super::{
    connection::Connection,
    controller::Controller,
    order::{Access, CallOrder, Permit},
    protocol::{EndLease, Lease},
};
use crate::{
    deadline::{DEFAULT_TIMEOUT, DeadlineExt},
    error::{Error, Result},
    id::fresh_id,
    observe::{GET, PUT, Took},
    progress::Tracker,
    rank::Rank,
    worker::Worker,
};

/// What is inside a [`Store`](crate::Store), whose `with_` methods explain the settings.
#[derive(Clone)]
pub(super) struct Client {
    pub worker: Arc<Worker>,
    pub connection: Arc<Connection>,
    /// All the clones share this, whatever their settings.
    pub order: Arc<CallOrder>,
    pub meters: Arc<Meters>,

    pub rank: Rank,
    pub group: Option<u64>,
    pub step: Option<u64>,
    pub timeout: Duration,
    pub progress: Tracker,
}

pub(super) struct Meters {
    pub puts: Meter,
    pub gets: Meter,
}

impl Client {
    pub fn new(worker: Arc<Worker>, connection: Connection) -> Self {
        let metrics = Metrics::of(&worker.proc);
        let meters = Meters {
            puts: metrics.meter(PUT, &[]),
            gets: metrics.meter(GET, &[]),
        };

        Self {
            worker,
            connection: Arc::new(connection),
            order: Arc::default(),
            meters: Arc::new(meters),
            rank: Rank::ONLY,
            group: None,
            step: None,
            timeout: DEFAULT_TIMEOUT,
            progress: Tracker::default(),
        }
    }

    /// The deadline of a call that begins now.
    pub fn deadline(&self) -> Deadline {
        Deadline::after(self.timeout)
    }

    /// The controller, for a call that is about these keys.
    pub async fn controller(
        &self,
        keys: &[String],
        deadline: Deadline,
    ) -> Result<RemoteAddr<Controller>> {
        let found = self.connection.controller(deadline).await;

        found.map_err(|error| match (error, keys.first()) {
            (Error::Timeout { waiting_for, .. }, Some(key)) => {
                deadline.missed(format!("{key:?} at {waiting_for}"))
            }
            (error, _) => error,
        })
    }

    /// Makes a call that is one message, and is about no key in particular. It is sent only once.
    pub async fn ask<M: RemoteMessage>(&self, message: M) -> Result<M::Result>
    where
        Controller: Accepts<M>,
    {
        self.change(&[], message, self.deadline()).await
    }

    /// Makes a call that changes the store, and so is sent only once.
    pub async fn change<M: RemoteMessage>(
        &self,
        keys: &[String],
        message: M,
        deadline: Deadline,
    ) -> Result<M::Result>
    where
        Controller: Accepts<M>,
    {
        let controller = self.controller(keys, deadline).await?;
        let answer = controller.send(message).timeout(deadline.left()).await;
        answer.map_err(|error| self.unanswered(keys, error, deadline))
    }

    /// Makes a call that changes nothing, and so can be repeated if the store has come back.
    pub async fn query<M: RemoteMessage + Clone>(
        &self,
        keys: &[String],
        message: M,
        deadline: Deadline,
    ) -> Result<M::Result>
    where
        Controller: Accepts<M>,
    {
        let mut controller = self.controller(keys, deadline).await?;
        loop {
            let request = controller.send(message.clone()).timeout(deadline.left());
            match request.await {
                Ok(answer) => return Ok(answer),
                Err(error) => controller = self.successor(keys, error, deadline).await?,
            }
        }
    }

    /// The controller that has taken the place of one that a message has failed to reach. If there
    /// can be none, the result is that failure.
    pub async fn successor(
        &self,
        keys: &[String],
        error: SendError,
        deadline: Deadline,
    ) -> Result<RemoteAddr<Controller>> {
        if self.is_lost(&error) {
            let next = self.controller(keys, deadline).await?;
            if self.worker.proc.cause_of_death(next.id().proc()).is_none() {
                return Ok(next);
            }
        }
        Err(self.unanswered(keys, error, deadline))
    }

    /// Whether a message has failed because its controller has gone, and another may come.
    fn is_lost(&self, error: &SendError) -> bool {
        let has_ended = matches!(error.fault(), Fault::Ended(_) | Fault::NoSuchActor);
        if has_ended && self.connection.locator.home.is_address() {
            self.connection.forget_controller();
            return true;
        }
        self.worker
            .proc
            .cause_of_death(error.actor().proc())
            .is_some()
    }

    /// The error for a failed message about these keys.
    pub fn unanswered(&self, keys: &[String], error: SendError, deadline: Deadline) -> Error {
        let locator = &self.connection.locator;

        match keys.first() {
            Some(key) if locator.home.is_address() && self.is_lost(&error) => {
                locator.unreachable(format!(
                    "it was lost during a call on {key:?}: {}; make the call again",
                    error.fault()
                ))
            }
            Some(key) => deadline.unanswered(&format!("{key:?} at the store's controller"), error),
            None => deadline.unanswered("the store's controller", error),
        }
    }

    /// Waits for this client's earlier calls on the same keys. Later ones wait for the result.
    pub async fn take_turn(
        &self,
        keys: &[String],
        access: Access,
        deadline: Deadline,
    ) -> Result<Permit> {
        let permit = self.order.enqueue(keys.to_vec(), access);
        self.wait_for(&permit, deadline).await?;
        Ok(permit)
    }

    /// Waits until the call that has `permit` may go on.
    pub async fn wait_for(&self, permit: &Permit, deadline: Deadline) -> Result<()> {
        let granted = self.worker.within(deadline, permit.granted()).await?;
        granted.ok_or_else(|| deadline.missed("this client's earlier calls on the same key to end"))
    }

    /// A lease for a put or a get. It begins when the controller gets that call's message.
    pub fn new_lease(
        &self,
        controller: &RemoteAddr<Controller>,
        deadline: Deadline,
    ) -> LeaseGuard<'_> {
        let lease = Lease {
            id: fresh_id(),
            client: self.worker.proc.id(),
            limit: deadline.left(),
        };
        LeaseGuard {
            worker: &self.worker,
            controller: controller.clone(),
            lease,
            took: None,
        }
    }
}

/// Ends a lease when its put or get ends, however that is.
pub(super) struct LeaseGuard<'a> {
    worker: &'a Worker,
    controller: RemoteAddr<Controller>,
    pub lease: Lease,
    /// What the controller is told of a get.
    pub took: Option<Took>,
}

impl Drop for LeaseGuard<'_> {
    fn drop(&mut self) {
        self.worker.tell(&self.controller, || EndLease {
            id: self.lease.id,
            took: self.took,
        });
    }
}
