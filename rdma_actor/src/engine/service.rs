//! What peers' engines ask of this one in messages. The manager answers through this actor, which never waits for a peer.

use std::sync::Arc;

use actix::{Actor, Context, Handler, Message, MessageResult, ResponseFuture};
use actix_mesh::ProcId;
use serde::{Deserialize, Serialize};

use super::{
    Engine,
    staging::{Borrow, Return},
};
use crate::{Handle, memory::Atomic, table::Refusal, transport::Fence};

pub(crate) const SERVICE: &str = "$rdma";

pub(crate) struct Service(pub Arc<Engine>);

impl Actor for Service {
    type Context = Context<Self>;
}

/// Answered once nothing more can land from what the writer has abandoned. With no fences, it is a ping.
#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "()")]
pub(super) struct Confirm {
    pub writer: ProcId,
    pub fences: Vec<Fence>,
}

impl Handler<Confirm> for Service {
    type Result = ResponseFuture<()>;

    fn handle(
        &mut self,
        Confirm { writer, fences }: Confirm,
        _: &mut Context<Self>,
    ) -> Self::Result {
        let engine = self.0.clone();
        Box::pin(async move {
            for fence in fences {
                if let Fence::Connection(transport, connection) = fence
                    && let Some((_, Ok(backend))) = engine
                        .backends
                        .iter()
                        .find(|(known, _)| *known == transport)
                {
                    backend.fence(writer, connection).await;
                }
            }
        })
    }
}

#[derive(Message, Serialize, Deserialize)]
#[rtype(result = "Result<u64, Refusal>")]
pub(super) struct Apply(pub Handle, pub Atomic);

impl Handler<Apply> for Service {
    type Result = Result<u64, Refusal>;

    fn handle(&mut self, Apply(word, op): Apply, _: &mut Context<Self>) -> Self::Result {
        self.0
            .context
            .table
            .find(word.slot, word.key)?
            .apply(word.offset, op)
    }
}

impl Handler<Borrow> for Service {
    type Result = MessageResult<Borrow>;

    fn handle(&mut self, borrow: Borrow, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.0.lend(borrow))
    }
}

impl Handler<Return> for Service {
    type Result = MessageResult<Return>;

    fn handle(&mut self, returned: Return, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.0.take_back(returned))
    }
}

actix_mesh::remote!(Service: Confirm, Apply, Borrow, Return);
