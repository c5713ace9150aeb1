//! Atomics on remote words.
//!
//! They must be atomic among all users of a word, so a processor applies them, and never a NIC.
//! That is this processor if the word is mapped here, and otherwise the owner's. A request to the
//! owner is a message, and so is never applied twice.

use std::{sync::Arc, time::Duration};

use actix_mesh_runtime::Start;
use tokio_util::sync::CancellationToken;

use super::{
    peer::{Peer, unanswered},
    running::{Canceller, Running},
    service::Apply,
    state::Engine,
};
use crate::{Error, ErrorKind, Handle, memory::Atomic};

impl Engine {
    /// Applies an atomic on this thread, if that needs no waiting. It gives what the word held.
    pub fn apply_now(&self, word: &Handle, op: Atomic) -> Option<Result<u64, Error>> {
        let peer = self.known_peer(word.owner)?;
        let preferred = peer.preferred(&self.base)?;
        if !peer.fences.is_clear() {
            return None;
        }

        let refused = |refusal| {
            let kind = ErrorKind::from(refusal);
            Error::about(kind, word.owner, Some(preferred.transport))
        };
        Some(preferred.channel.apply_now(word, op)?.map_err(refused))
    }

    /// Starts an atomic that may have to wait.
    pub fn apply(
        self: &Arc<Self>,
        word: Handle,
        op: Atomic,
        limit: Option<Duration>,
    ) -> Running<Result<u64, Error>> {
        let limit = limit.unwrap_or(self.context().settings.default_timeout(0));
        let peer = self.peer(word.owner);
        let token = CancellationToken::new();
        let canceller = Canceller {
            token: token.clone(),
            writes_to: vec![peer.fences.clone()],
        };

        let engine = self.clone();
        let applied = async move {
            let mut has_asked_owner = false;
            let result = tokio::select! {
                biased;
                result = engine.apply_anywhere(&peer, &word, op, &mut has_asked_owner) => result,
                reason = peer.interruption(limit, &token) => Err(reason),
            };

            if has_asked_owner && result.is_err() {
                peer.fence_request();
            }
            result.map_err(|kind| Error::about(kind, peer.id, None))
        };
        Running::start(&self.context().runtime, Start::Inline, canceller, applied)
    }

    async fn apply_anywhere(
        &self,
        peer: &Peer,
        word: &Handle,
        op: Atomic,
        has_asked_owner: &mut bool,
    ) -> Result<u64, ErrorKind> {
        peer.check_not_gone()?;
        peer.clear_fences().await?;

        for (index, transport) in self.base.transports.iter().enumerate() {
            if transport.capabilities().maps_memory
                && let Ok(channel) = peer.connect(index, transport).await
            {
                channel.prepare_atomic(word).await;
                if let Some(applied) = channel.apply_now(word, op) {
                    return Ok(applied?);
                }
            }
        }

        *has_asked_owner = true;
        match peer.service.send(Apply(word.clone(), op)).await {
            Ok(applied) => Ok(applied?),
            Err(error) => Err(unanswered(&error)),
        }
    }
}
