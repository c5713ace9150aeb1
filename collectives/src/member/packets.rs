//! What a member does with each message from a peer. All of it runs within the mailbox's handlers.

use super::{Member, inbox::Arrival, state::State};
use crate::{
    Error,
    dispatcher::Endpoint,
    wire::{Body, GroupKey, Origin, Payload},
};

impl Endpoint for Member {
    fn deliver(&self, from: Origin, body: Body) {
        if self.left.is_cancelled() {
            return;
        }
        let Some(peer) = self.peers.get(from.rank) else {
            return;
        };

        // A peer's first packet can overtake its answer to our handshake.
        if peer.member.set(from.member).is_ok() {
            self.peers_changed.notify_one();
        }

        self.handle(&mut self.state.lock(), from.rank, body);
    }

    fn empty_pools(&self) {
        self.free_pooled();
    }

    fn accept_handshake(&self, key: &GroupKey, from: Origin) -> bool {
        // Under the lock, a rank that is met is sure to hear of a leave.
        let _state = self.state.lock();

        if *key != self.key || self.left.is_cancelled() {
            return false;
        }
        let Some(peer) = self.peers.get(from.rank) else {
            return false;
        };

        // If the two have met before, the peer is joining a later group of the same key.
        let is_new = peer.member.set(from.member).is_ok();
        self.peers_changed.notify_one();
        is_new
    }
}

impl Member {
    fn handle(&self, state: &mut State, from: usize, body: Body) {
        match body {
            Body::Tagged { tag, envelope } => {
                // An inline send is over as soon as this proc holds the data.
                if let Payload::Inline(_) = envelope.payload {
                    self.post(from, Body::success(envelope.send_id));
                }
                state.tagged.deliver(tag, Arrival { from, envelope });
            }
            Body::CancelSend { tag, send_id } => state.tagged.cancel_message(tag, from, send_id),
            Body::Ack { send_id, result } => {
                if let Some(send) = state.unacked.remove(&send_id) {
                    let _ = send.reply.send(result);
                }
            }
            Body::Credit(bytes) => {
                let peer = &mut state.peers.by_rank[from];
                peer.window_used = peer.window_used.saturating_sub(bytes);
            }

            Body::Part {
                round,
                signature,
                step,
                envelope,
            } => {
                let arrival = Arrival { from, envelope };
                state.rounds.deliver(round, &signature, step, arrival);
            }
            Body::Fail { round, error } => state.rounds.fail(round, error),
            Body::FailFrom { round, error } => state.rounds.fail_from(round, &error),

            Body::Leave { round } => {
                state.mark_gone(from, round, &Error::left_the_group(from));
                self.peers_changed.notify_one();
            }
        }
    }
}
