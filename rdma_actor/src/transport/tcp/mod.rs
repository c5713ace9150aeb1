//! Transfers over TCP connections of their own, served by the owner's engine.

mod client;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod loans;
mod protocol;
mod server;
mod splice;
mod stream;
mod wire;

use std::sync::Arc;

use actix_mesh::{ProcId, plugin::ProcExt};
use futures_util::future::BoxFuture;

use self::{client::Client, server::Server};
use super::{Backend, Channel, Context, Fences, Started, TransportError};
use crate::table::Entry;

const SERVICE: &str = "rdma-tcp-1";

struct Tcp {
    context: Context,
    server: Arc<Server>,
}

pub(super) async fn start(context: &Context) -> Started {
    let server = Arc::new(Server::new(context));
    let tcp = Tcp {
        context: context.clone(),
        server: server.clone(),
    };
    context
        .proc
        .serve_streams(SERVICE, move |peer, stream| server.accept(peer, stream));
    Ok(Arc::new(tcp))
}

impl Backend for Tcp {
    fn connect(
        &self,
        owner: ProcId,
        fences: Arc<Fences>,
    ) -> BoxFuture<'_, Result<Arc<dyn Channel>, TransportError>> {
        Box::pin(
            async move { Ok(Arc::new(Client::connect(&self.context, owner, fences).await?) as _) },
        )
    }

    fn fence(&self, writer: ProcId, connection: u64) -> BoxFuture<'_, ()> {
        Box::pin(self.server.fence(writer, connection))
    }

    fn holds(&self, entry: &Entry) -> bool {
        self.server.loans.hold(entry)
    }

    fn release<'a>(&'a self, entry: &'a Entry) -> BoxFuture<'a, ()> {
        Box::pin(self.server.loans.recall(entry))
    }
}
