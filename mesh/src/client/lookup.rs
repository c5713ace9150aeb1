//! Finds an actor by its proc's address and its name, and waits for one that isn't there yet.

use std::{any::type_name, marker::PhantomData, sync::Arc, time::Duration};

use actix_mesh_runtime::Deadline;
use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{matching, recipient::RemoteRecipient};
use crate::{
    ActorId, Cause, Error, Fault, Proc, RemoteMessage, Request,
    actor::Target,
    limits::SERVER_WAIT,
    mail::{DESCRIBE, Description},
    net::parse_address,
};

/// The pause between tries to find an actor.
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(100);
const SHORTEST_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Where an actor is, whichever incarnation of a proc has it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Location {
    /// `host:port`, with the host not resolved.
    pub address: String,
    pub actor: String,
}

impl Location {
    /// One try. It needs the timers of the I/O thread.
    pub async fn find(&self, proc: &Proc) -> Result<(Arc<Target>, Description), Error> {
        // A host that is gone never answers, and its name may have moved to another by now.
        let liveness = proc.node.settings.credentials.liveness;
        let deadline = Deadline::after((liveness / 4).max(SHORTEST_CONNECT_TIMEOUT));
        let Some(peer) = deadline.run(proc.connect(&self.address)).await else {
            let action = format!("connect to {}", self.address);
            return Err(Error::io(action)(std::io::ErrorKind::TimedOut.into()));
        };

        let target = Target::new(proc.node.clone(), ActorId::new(peer?, &self.actor));
        let description = Request::send_built_in(&target, DESCRIBE).await?;
        Ok((target, description))
    }

    /// Keeps trying for `limit`. It needs the timers of the I/O thread.
    async fn wait_for(
        &self,
        proc: &Proc,
        limit: Duration,
    ) -> Result<(ActorId, Description), Error> {
        let deadline = Deadline::after(limit);
        let mut reason = "no answer".to_owned();

        while let Some(tried) = deadline.run(self.find(proc)).await {
            match tried {
                Ok((target, description)) => return Ok((target.id.clone(), description)),
                Err(error) if may_pass(&error) => reason = error.to_string(),
                Err(error) => return Err(error),
            }
            if deadline.run(sleep(RETRY_PAUSE)).await.is_none() {
                break;
            }
        }

        Err(Error::NotFound {
            address: self.address.clone(),
            name: self.actor.clone(),
            limit,
            reason,
        })
    }
}

/// Whether the fault says that the actor is not there now, and not that this proc can't send.
pub(super) fn is_absence(fault: &Fault) -> bool {
    match fault {
        Fault::Ended(Cause::LocalStop | Cause::Forked) => false,
        Fault::Ended(_) | Fault::NoSuchActor => true,
        _ => false,
    }
}

/// Whether a later try to find the actor may do better.
pub(super) fn may_pass(error: &Error) -> bool {
    match error {
        Error::Io { .. } => true,
        Error::Rejected { reason, .. } => reason.is_transient(),
        Error::Send(error) => is_absence(error.fault()),
        _ => false,
    }
}

impl Proc {
    /// Finds the actor that has `name` on the proc at `host:port`, to send it messages of the type
    /// `M`. The actor's own type is not needed.
    ///
    /// If the proc or the actor isn't there yet, this waits for it, 30 s by default.
    ///
    /// # Errors
    ///
    /// - [`Error::NotFound`] if the time runs out.
    /// - [`Error::NoMessage`] if `M` is not plainly one of the actor's messages. Then
    ///   [name](FindRecipient::message) the one that is meant.
    /// - [`Error::Rejected`] if the proc has another secret.
    pub fn recipient<M: RemoteMessage>(
        &self,
        address: impl ToString,
        name: &str,
    ) -> FindRecipient<M> {
        FindRecipient {
            proc: self.borrowed(),
            address: address.to_string(),
            actor: name.to_owned(),
            message: None,
            limit: SERVER_WAIT,
            message_type: PhantomData,
        }
    }
}

/// A lookup about to be made. Await it, on any executor, for a [`RemoteRecipient`].
#[must_use = "nothing is looked up until this is awaited"]
pub struct FindRecipient<M> {
    proc: Proc,
    address: String,
    actor: String,
    message: Option<String>,
    limit: Duration,
    message_type: PhantomData<fn(M)>,
}

impl<M: RemoteMessage> FindRecipient<M> {
    /// How long to wait for the actor.
    pub fn timeout(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Says that `M` stands for the message that the actor's `remote!` lists as `name`.
    pub fn message(self, name: &str) -> Self {
        Self {
            message: Some(name.to_owned()),
            ..self
        }
    }

    async fn find(self) -> Result<RemoteRecipient<M>, Error> {
        let node = self.proc.node.clone();
        node.check_running()?;
        let location = Location {
            address: parse_address("the address", &self.address)?,
            actor: self.actor,
        };

        let sought = location.clone();
        let search = async move { sought.wait_for(&self.proc, self.limit).await };

        // The search ends if its caller stops waiting.
        let abandoned = CancellationToken::new();
        let _waiting = abandoned.clone().drop_guard();
        let found = node.run(abandoned.run_until_cancelled_owned(search)).await;
        let (actor, description) = found.expect("its caller still waits")?;

        let listed = match &self.message {
            Some(name) => matching::by_name(&description, name),
            None => matching::by_type(&description, type_name::<M>()),
        };
        let Some(listed) = listed else {
            let messages = description.messages.iter();
            return Err(Error::NoMessage {
                actor,
                wanted: self.message.unwrap_or_else(|| type_name::<M>().to_owned()),
                takes: messages.map(ToString::to_string).collect(),
            });
        };

        Ok(RemoteRecipient::new(
            &node,
            location,
            actor.proc(),
            &description.name,
            &listed.name,
        ))
    }
}

impl<M: RemoteMessage> IntoFuture for FindRecipient<M> {
    type Output = Result<RemoteRecipient<M>, Error>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        self.find().boxed()
    }
}
