//! What an op needs of its member in order to send and receive.
//!
//! An inline message takes up the receiver's memory until it is received. So each sender has a
//! *window* there: it counts what it sends against the window, and the receiver gives *credit* back
//! as it receives. A sender whose window is full doesn't wait, but exposes its data.

use tokio::sync::oneshot;

use super::{
    Member,
    inbox::{Arrival, PostedReceive},
    state::{TagSpace, UnackedSend},
};
use crate::{
    Error, Source,
    context::OpContext,
    wire::{Body, Payload, SendId},
};

/// The inline bytes that one rank may have waiting for receives at another.
const WINDOW: usize = 4 << 20;
/// Credit is given back in packets of at least this much.
const CREDIT_BATCH: usize = WINDOW / 8;
/// What a message counts for beyond its payload, so that empty ones are bounded too.
const MESSAGE_OVERHEAD: usize = 128;

/// An acknowledgement that is yet to come.
pub(crate) struct PendingAck {
    /// What to put on the envelope.
    pub send_id: SendId,
    from: usize,
    reply: oneshot::Receiver<Result<(), Error>>,
}

impl Member {
    /// Takes room for an inline send in the window at `rank`, if there is any.
    pub fn reserve_window(&self, rank: usize, len: usize) -> bool {
        let mut state = self.state.lock();
        let peer = &mut state.peers.by_rank[rank];

        let used = peer.window_used + len + MESSAGE_OVERHEAD;
        if used > WINDOW {
            return false;
        }
        peer.window_used = used;
        true
    }

    /// Frees the room that a send from `rank` took.
    pub fn release_window(&self, rank: usize, payload: &Payload) {
        let Payload::Inline(bytes) = payload else {
            return;
        };

        let mut state = self.state.lock();
        let peer = &mut state.peers.by_rank[rank];

        peer.credit_due += bytes.len() + MESSAGE_OVERHEAD;
        if peer.credit_due >= CREDIT_BATCH {
            self.post(rank, Body::Credit(peer.credit_due));
            peer.credit_due = 0;
        }
    }

    /// Prepares for the acknowledgement of a send to `rank`. Call it before the send is posted.
    pub fn expect_ack(&self, rank: usize) -> Result<PendingAck, Error> {
        let mut state = self.state.lock();
        if let Some(error) = state.peers.gone(rank) {
            return Err(error.clone());
        }

        let send_id = state.new_id();
        let (reply, receiver) = oneshot::channel();
        state
            .unacked
            .insert(send_id, UnackedSend { to: rank, reply });

        Ok(PendingAck {
            send_id,
            from: rank,
            reply: receiver,
        })
    }

    /// Waits for an acknowledgement, and gives the receiver's verdict.
    pub async fn await_ack(&self, ack: PendingAck, ctx: &OpContext) -> Result<(), Error> {
        match ctx.wait(ack.reply, || vec![ack.from]).await {
            Ok(reply) => reply.expect("a send is answered before it is dropped"),
            Err(gave_up) => {
                self.state.lock().unacked.remove(&ack.send_id);
                Err(gave_up)
            }
        }
    }

    /// Waits for a message. The receive takes its place in line when this is first polled.
    pub async fn receive(
        &self,
        space: TagSpace,
        tag: u64,
        source: Source,
        ctx: &OpContext,
    ) -> Result<Arrival, Error> {
        let (id, mut matched) = {
            let mut state = self.state.lock();

            // What a rank sent before it went can still be received.
            if let Some(arrival) = state.inbox(space).take_message(tag, &source) {
                return Ok(arrival);
            }
            if let Some(error) = state.peers.all_gone(&source) {
                return Err(error.clone());
            }

            let id = state.new_id();
            let signal = ctx.signal.clone();
            let (reply, matched) = oneshot::channel();
            let receive = PostedReceive { id, signal, reply };
            state
                .inbox(space)
                .post_receive(tag, source.clone(), receive);

            (id, matched)
        };

        match ctx.wait(&mut matched, || self.awaited_ranks(&source)).await {
            Ok(reply) => reply.expect("a receive is answered before it is dropped"),
            Err(gave_up) => {
                self.state.lock().inbox(space).cancel_receive(tag, id);

                // A message that matched at the last moment must not be lost.
                matched.try_recv().unwrap_or(Err(gave_up))
            }
        }
    }

    /// The ranks to name when a receive from `source` times out.
    fn awaited_ranks(&self, source: &Source) -> Vec<usize> {
        match source.ranks() {
            Some(ranks) => ranks.to_vec(),
            None if self.size() == 1 => vec![self.rank],
            None => self.other_ranks().collect(),
        }
    }
}
