//! Acts on the frames that a link receives.

use std::{mem, sync::Arc};

use parking_lot::MutexGuard;

use super::{
    credit::Credit,
    frame::{Control, Frame, MailHeader, Malformed, Numbered},
    handle::{Inner, Link},
    message::{Body, Outcome},
};
use crate::{
    ActorId, Cause, ProcId, SendError,
    codec::Payload,
    net::{Credentials, Terms},
};

/// The proc, as its links need it. A link calls it with no lock held.
pub(crate) trait Router: Send + Sync + 'static {
    /// The mail that one read has brought. It is in its mailboxes once this is dropped.
    type Batch: Default;

    fn credentials(&self) -> &Credentials;

    /// Takes a message for one of the proc's actors.
    fn deliver(
        &self,
        batch: &mut Self::Batch,
        link: &Arc<Link>,
        header: MailHeader<'_>,
        payload: Payload,
    );

    /// Drops a call whose sender no longer waits, unless it has started.
    fn cancel(&self, link: &Arc<Link>, actor: &str, call: u64);

    /// Reports that `count` of the proc's one-way messages have failed.
    fn report(&self, error: SendError, count: u64);

    /// Takes the news that `peer` has declared this proc dead, and has these `terms` now.
    fn expelled_by(&self, peer: ProcId, terms: Terms);

    /// Takes a link's verdict that its peer is gone. It must end the link.
    fn peer_lost(&self, peer: ProcId, cause: Cause) -> impl Future<Output = ()> + Send;
}

/// Acts on a frame, unless it is a repeat. True if it is the peer's goodbye.
pub(super) fn receive<R: Router>(
    link: &Arc<Link>,
    numbered: Numbered<'_>,
    router: &R,
    batch: &mut R::Batch,
) -> Result<bool, Malformed> {
    if !matches!(numbered.frame, Frame::Mail(..)) {
        // No reply, failure or cancellation may overtake the mail before it.
        drop(mem::take(batch));
    }

    let mut inner = link.inner.lock();
    if inner.ended.is_some() {
        return Ok(false);
    }

    let is_new = inner.state.session.receive(numbered.seq, numbered.ack)?;
    inner.output.note_receipt();
    if !is_new {
        return Ok(false);
    }
    link.schedule_acks(&mut inner);

    match numbered.frame {
        Frame::Ack => {}
        Frame::Mail(header, payload) => {
            drop(inner);
            router.deliver(batch, link, header, payload);
        }
        Frame::Reply(call, payload) => finish_call(inner, call, Ok(Body::Wire(payload))),
        Frame::Control(control) => return Ok(receive_control(link, inner, control, router)),
    }
    Ok(false)
}

/// True if it is the peer's goodbye.
fn receive_control(
    link: &Arc<Link>,
    mut inner: MutexGuard<'_, Inner>,
    control: Control,
    router: &impl Router,
) -> bool {
    match control {
        Control::Failed { call, failure } => finish_call(inner, call, Err(failure)),
        Control::Bounce {
            actor,
            message,
            failure,
        } => {
            drop(inner);
            let actor = ActorId::new(link.peer, &actor);
            router.report(SendError::new(actor, message, failure), 1);
        }
        Control::Cancel { actor, call } => {
            drop(inner);
            router.cancel(link, &actor, call);
        }
        Control::Credit {
            actor,
            bytes,
            one_way,
        } => {
            let bytes = bytes as usize;
            inner
                .state
                .receive_credit(&actor, Credit { bytes, one_way });
            link.start_writing(inner);
        }
        Control::Goodbye => return true,
    }
    false
}

/// Gives a call its outcome. The lock is released first, since this wakes the caller.
#[inline]
fn finish_call(mut inner: MutexGuard<'_, Inner>, call: u64, outcome: Outcome) {
    let caller = inner.state.take_waiter(call);
    drop(inner);

    if let Some(caller) = caller {
        let _ = caller.send(outcome);
    }
}
