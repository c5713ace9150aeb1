//! The small actors that answer for a publisher or a subscriber.

use std::sync::Arc;

use actix::{ActorContext, ActorFutureExt, AsyncContext, Context, fut::wrap_future};
use actix_mesh::{Cause, Proc, RemoteActor, RemoteAddr};
use tokio::sync::oneshot;

use crate::{
    error::{Error, Result},
    id::fresh_name,
    worker::Worker,
};

/// An actor on the proc's shared thread, which is stopped when this is dropped.
///
/// It shares the thread with other plugins, so none of its handlers may block or take long.
pub(crate) struct OwnedActor<A: 'static> {
    pub addr: RemoteAddr<A>,
    pub worker: Arc<Worker>,
}

impl<A: RemoteActor + Send> OwnedActor<A> {
    /// Starts `actor`, and exports it under a new name that begins with `role`. With a `$` in front,
    /// a proc that stops doesn't wait for its handlers, which may be waiting for a version.
    pub async fn start(worker: Arc<Worker>, role: &str, actor: A) -> Result<Self> {
        let name = fresh_name(role);
        let (reply, started) = oneshot::channel();

        let owner = worker.clone();
        worker.run_in_system(move || {
            let owned = export(&owner.proc, &name, actor).map(|addr| Self {
                addr,
                worker: owner,
            });
            // If the caller has gone, this drops the actor's owner, and so stops the actor.
            let _ = reply.send(owned);
        })?;

        started
            .await
            .unwrap_or(Err(Error::NotRunning(Cause::LocalStop)))
    }
}

/// Starts `actor` in this thread's actix system, for as long as its address in the mesh lasts.
fn export<A: RemoteActor>(proc: &Proc, name: &str, actor: A) -> Result<RemoteAddr<A>> {
    let mut context = Context::<A>::new();
    let addr = proc.export(name, context.address())?;

    // A proc that stops only lets go of an exported actor, whose callers would go on waiting.
    let ended = wrap_future::<_, A>(addr.ended());
    context.spawn(ended.map(|_, _, context| context.stop()));

    context.run(actor);
    Ok(addr)
}

impl<A> Drop for OwnedActor<A> {
    fn drop(&mut self) {
        let _ = self.worker.detach(self.addr.stop());
    }
}
