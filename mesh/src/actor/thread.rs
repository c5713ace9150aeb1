//! Runs an actor on a thread of its own, and builds it again after a panic if asked to.
//!
//! The mailbox outlives each actor that is built for it, so a restart keeps the address and the
//! queued mail.

use std::{cell::RefCell, panic::AssertUnwindSafe, sync::Arc};

use actix_mesh_runtime::spawn_system;
use futures_util::FutureExt;
use tokio::sync::oneshot;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    binding::Binding,
    panic,
    pump::Ownership,
    remote::{RemoteActor, attach, open_mailbox},
};
use crate::{BoxError, Cause, Error, mail::Inbox, node::Node};

thread_local! {
    static ACTOR_ENDED: RefCell<Option<CancellationToken>> = const { RefCell::new(None) };
}

/// On the thread of an actor that has one to itself: cancelled when that actor ends, or is built
/// again.
pub(crate) fn end_of_this_threads_actor() -> Option<CancellationToken> {
    ACTOR_ENDED.with_borrow(Clone::clone)
}

/// Sets a new token for [`end_of_this_threads_actor`], which the guard cancels.
fn begin_this_threads_actor() -> DropGuard {
    let ended = CancellationToken::new();
    ACTOR_ENDED.set(Some(ended.clone()));
    ended.drop_guard()
}

/// Returns once `create` has built the actor. Mail sent before that waits for it.
pub(crate) async fn start_on_thread<A: RemoteActor, F: Future<Output = Result<A, BoxError>>>(
    node: &Arc<Node>,
    name: &str,
    restarts: u32,
    create: impl FnMut() -> F + Send + 'static,
) -> Result<(), Error> {
    let inbox = open_mailbox::<A>(node, name)?;
    panic::install_hook();

    let (report, first_build) = oneshot::channel();
    let thread = ActorThread {
        node: node.clone(),
        inbox: inbox.clone(),
        restarts,
    };
    if let Err(error) = spawn_system(name, move || thread.run(create, report)) {
        inbox.end(Cause::Stopped);
        return Err(Error::io("start an actor's thread")(error));
    }

    let reason = match first_build.await {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(reason)) => reason,
        Err(_) => "its thread ended".to_owned(),
    };
    Err(Error::Actor {
        actor: inbox.id.clone(),
        reason,
    })
}

struct ActorThread {
    node: Arc<Node>,
    inbox: Arc<Inbox>,
    /// How many more times the actor may be built again.
    restarts: u32,
}

impl ActorThread {
    /// Builds and runs the actor, again and again if it panics. `report` hears of the first build.
    async fn run<A: RemoteActor, F: Future<Output = Result<A, BoxError>>>(
        mut self,
        mut create: impl FnMut() -> F,
        report: oneshot::Sender<Result<(), String>>,
    ) {
        let id = &self.inbox.id;
        let mut report = Some(report);
        let mut cause = Cause::Stopped;

        loop {
            let _this_actor = begin_this_threads_actor();

            let actor = match self.build(&mut create).await {
                Ok(actor) => actor,
                Err(reason) => {
                    self.inbox.end(cause);
                    if let Some(report) = report {
                        let _ = report.send(Err(reason));
                    } else {
                        tracing::error!(actor = %id, reason, "an actor could not be restarted");
                    }
                    return;
                }
            };

            let ended = self.start(actor);
            if let Some(report) = report.take() {
                let _ = report.send(Ok(()));
            }

            cause = ended.await.unwrap_or(Cause::Stopped);
            if self.restarts == 0 || !matches!(cause, Cause::Panicked(_)) {
                self.inbox.end(cause);
                return;
            }

            self.restarts -= 1;
            let restarts_left = self.restarts;
            tracing::warn!(actor = %id, %cause, restarts_left, "restarting an actor");
        }
    }

    /// Gives the actor, or the text of its constructor's error or panic.
    async fn build<A, F: Future<Output = Result<A, BoxError>>>(
        &self,
        create: impl FnOnce() -> F,
    ) -> Result<A, String> {
        let building = async {
            // `create` deserializes the actor's arguments, which may hold addresses.
            let binding = Binding::to(&self.node);
            let future = create();
            drop(binding);

            future.await.map_err(|error| error.to_string())
        };

        match AssertUnwindSafe(building).catch_unwind().await {
            Ok(built) => built,
            Err(payload) => Err(panic::caught(payload).to_string()),
        }
    }

    /// Starts the actor on the mailbox. Gives the way to hear how it ends.
    fn start(&self, actor: impl RemoteActor) -> oneshot::Receiver<Cause> {
        let (tell, ended) = oneshot::channel();
        let on_end = Box::new(move |cause| {
            let _ = tell.send(cause);
        });

        attach(
            &self.node,
            &self.inbox,
            actor.start(),
            Ownership::Owned,
            on_end,
        );
        ended
    }
}
