//! Atomics. They must be atomic among all users of a word, so a processor applies them: this one if the word is mapped
//! here, or else the owner's. A request is a message, and so is never applied twice.

use std::{sync::Arc, time::Duration};

use tokio_util::sync::CancellationToken;

use super::{
    Engine, Running,
    peer::{Peer, unanswered},
    run::interruption,
    service::Apply,
    task::Start,
};
use crate::{Error, ErrorKind, Handle, Transport, memory::Atomic, transport::Fence};

impl Engine {
    pub fn apply_now(&self, word: &Handle, op: Atomic) -> Option<Result<u64, Error>> {
        let peer = self.peers.read().get(&word.owner).cloned()?;
        let (index, channel) = peer.first_channel().filter(|_| peer.fences.is_clear())?;
        let transport = self.backends[*index].0;
        Some(
            channel
                .apply_now(word, op)?
                .map_err(|refusal| Error::with(refusal.into(), word.owner, Some(transport))),
        )
    }

    pub fn apply(
        self: &Arc<Self>,
        word: Handle,
        op: Atomic,
        limit: Option<Duration>,
    ) -> Running<Result<u64, Error>> {
        let (engine, peer, cancel) = (
            self.clone(),
            self.peer(word.owner),
            CancellationToken::new(),
        );
        let (writes_to, cancelled) = (vec![peer.fences.clone()], cancel.clone());
        let limit = limit.unwrap_or(self.context.settings.default_timeout(0));
        let applied = async move {
            let mut requested = false;
            let result = tokio::select! {
                biased;
                result = engine.apply_anywhere(&peer, &word, op, &mut requested) => result,
                reason = interruption(&peer, limit, &cancelled) => Err(reason),
            };
            if requested && result.is_err() {
                peer.fences.leave(Fence::Request(fastrand::u64(..)));
            }
            result.map_err(|kind| Error::with(kind, peer.id, None))
        };
        Running::start(
            &self.context.runtime,
            Start::Here,
            cancel,
            writes_to,
            Box::pin(applied),
        )
    }

    async fn apply_anywhere(
        &self,
        peer: &Peer,
        word: &Handle,
        op: Atomic,
        requested: &mut bool,
    ) -> Result<u64, ErrorKind> {
        peer.clear_fences().await?;
        let can_map = |(_, (transport, _)): &(_, &(Transport, _))| {
            matches!(transport, Transport::Loopback | Transport::Shm)
        };
        for (index, (_, backend)) in self
            .backends
            .iter()
            .enumerate()
            .filter(can_map)
            .collect::<Vec<_>>()
        {
            if let Ok(channel) = peer.channel(index, backend).await {
                channel.prepare(word).await;
                if let Some(applied) = channel.apply_now(word, op) {
                    return Ok(applied?);
                }
            }
        }
        *requested = true;
        Ok(peer
            .service
            .send(Apply(word.clone(), op))
            .await
            .map_err(|error| unanswered(&error))??)
    }
}
