//! Transfers over TCP connections of their own, served by the owner's engine.
//!
//! Unlike the other transports, this one needs the owner's threads: they move the bytes between
//! the socket and the exposure. The owner's actors still take no part.
//!
//! A connection does one *exchange* at a time, for one bundle of pieces. Each piece is a request.
//!
//! ```text
//! requester (client)                           owner (server)
//!   <------ the connection's id, once --------
//!
//!   ------- the requests -------------------->   checks each, and notes its exposure's version
//!   ------- the bytes of each write --------->
//!   <------ a status for each request --------
//!   <------ the bytes of each accepted read --
//!   ------- a receipt, if pages were lent --->   checks that the versions are still the same
//!   <------ a last status for each such read -
//! ```
//!
//! The owner pins an exposure only for one copy or one system call that doesn't block, so a stalled
//! peer never holds up an update. The price is that an update or a revocation may come in the
//! middle of a read, which is why a read has a second status.
//!
//! # Lent pages
//!
//! For a large read, the owner doesn't copy its memory into the socket. It *lends* the socket its
//! pages, which the kernel reads at some later time. So only the reader's *receipt* for the bytes
//! shows that the kernel is done with them. Until then the exposure is on *loan*: a revocation
//! waits for the receipt, and resets the connection if that is slow to come. Under TLS nothing is
//! lent, since the bytes must be encrypted. Neither is a write, since its source must be left alone
//! once its op has ended.
//!
//! # Invariants
//!
//! - Once a read is accepted, all its bytes are sent, and all the bytes of any write are received.
//!   Zeros are sent, or bytes thrown away, if need be. So a refusal never breaks the connection.
//! - A read succeeds only if its version held from the request until the last byte had left the
//!   owner's memory.
//! - An exchange that fails or is cancelled closes its connection. If it had a write, it leaves a
//!   fence with the connection's id.
//!
//! [`protocol`] has the bytes, and [`client`] and [`server`] the two ends. Both ends use a
//! [`wire`], which adds buffers to a [`stream`], and lends pages through [`splice`]. [`loans`] is
//! the owner's record of what is lent.

mod client;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzzing;
mod loans;
mod protocol;
mod served;
mod server;
mod splice;
mod stream;
mod wire;

use std::sync::Arc;

use actix_mesh::{ProcId, plugin::ProcExt};
use futures_util::future::BoxFuture;

use self::{client::Client, protocol::SERVICE, server::Server};
use super::{
    contract::{Backend, Channel, Context, Started, TransportError},
    fences::Fences,
};
use crate::table::Entry;

pub(super) async fn start(context: &Context) -> Started {
    let server = Arc::new(Server::new(context));

    let serving = server.clone();
    let accept = move |peer, stream| serving.accept(peer, stream);
    context.proc.serve_streams(SERVICE, accept);

    Ok(Arc::new(Tcp {
        context: context.clone(),
        server,
    }))
}

struct Tcp {
    context: Context,
    server: Arc<Server>,
}

impl Backend for Tcp {
    fn connect(
        &self,
        owner: ProcId,
        fences: Arc<Fences>,
    ) -> BoxFuture<'_, Result<Arc<dyn Channel>, TransportError>> {
        Box::pin(async move {
            let client = Client::connect(&self.context, owner, fences).await?;
            Ok(Arc::new(client) as Arc<dyn Channel>)
        })
    }

    fn fence(&self, writer: ProcId, connection: u64) -> BoxFuture<'_, ()> {
        Box::pin(self.server.fence(writer, connection))
    }

    fn fence_dead_incarnations(&self, writer: ProcId) -> BoxFuture<'_, ()> {
        Box::pin(self.server.fence_dead_incarnations(writer))
    }

    fn holds(&self, entry: &Entry) -> bool {
        self.server.loans.is_lent(entry)
    }

    fn release<'a>(&'a self, entry: &'a Entry) -> BoxFuture<'a, ()> {
        Box::pin(self.server.loans.recall(entry))
    }
}
