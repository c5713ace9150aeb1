//! Runs an actor on a thread of its own, and builds it again after a panic if asked to.

use std::{cell::RefCell, panic::AssertUnwindSafe, sync::Arc};

use actix_mesh_runtime::spawn_system;
use futures_util::FutureExt;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::{
    RemoteActor,
    binding::Binding,
    panic,
    pump::{Pump, interface},
};
use crate::{BoxError, Cause, Error, node::Node};

thread_local!(static ACTOR_ENDED: RefCell<Option<CancellationToken>> = const { RefCell::new(None) });

/// On the thread of an actor that has one to itself: cancelled when that actor ends, or is built again.
pub(crate) fn end_of_this_threads_actor() -> Option<CancellationToken> {
    ACTOR_ENDED.with_borrow(Clone::clone)
}

/// Returns once `create` has built the actor. Mail sent before that waits for it.
pub(crate) async fn start_on_thread<A: RemoteActor, F: Future<Output = Result<A, BoxError>>>(
    node: &Arc<Node>,
    name: &str,
    mut restarts: u32,
    mut create: impl FnMut() -> F + Send + 'static,
) -> Result<(), Error> {
    let (node, inbox) = (node.clone(), node.mailboxes.open(name, interface::<A>())?);
    let (built, first_build) = oneshot::channel();
    let ours = inbox.clone();
    panic::install_hook();
    let spawned = spawn_system(name, move || async move {
        let (mut built, mut cause) = (Some(built), Cause::Stopped);
        loop {
            let this_one_ended = CancellationToken::new();
            ACTOR_ENDED.set(Some(this_one_ended.clone()));
            let _ends = this_one_ended.drop_guard();

            let creating = async {
                let future = {
                    let _binding = Binding::to(&node);
                    create()
                };
                future.await.map_err(|error| error.to_string())
            };
            let created = AssertUnwindSafe(creating).catch_unwind().await;
            let actor = match created
                .unwrap_or_else(|payload| Err(panic::caught(payload).to_string()))
            {
                Ok(actor) => actor,
                Err(reason) => {
                    inbox.end(cause);
                    match built {
                        Some(built) => drop(built.send(Err(reason))),
                        None => {
                            tracing::error!(actor = %inbox.id, reason, "an actor could not be restarted")
                        }
                    }
                    return;
                }
            };
            let (on_end, ended) = oneshot::channel();
            Pump::attach(
                &node,
                &inbox,
                &actor.start(),
                true,
                Box::new(move |cause| drop(on_end.send(cause))),
            );
            built.take().map(|built| built.send(Ok(())));
            cause = ended.await.unwrap_or(Cause::Stopped);
            if restarts == 0 || !matches!(cause, Cause::Panicked(_)) {
                return inbox.end(cause);
            }
            restarts -= 1;
            tracing::warn!(actor = %inbox.id, %cause, restarts_left = restarts, "restarting an actor");
        }
    });
    if let Err(error) = spawned {
        ours.end(Cause::Stopped);
        return Err(Error::io("start an actor's thread")(error));
    }

    let built = first_build
        .await
        .unwrap_or_else(|_| Err("its thread ended".to_owned()));
    built.map_err(|reason| Error::Actor {
        actor: ours.id.clone(),
        reason,
    })
}
