//! The owner's end: hands its files to peers, and watches their leases.

use std::{
    convert::Infallible,
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use actix_mesh::plugin::{Connection, ProcExt};
use parking_lot::RwLock;

use super::socket::{FileSocket, SERVICE};
use crate::{
    memory::{Mapping, sealed_file},
    table::{Entry, Lease, Table},
    transport::contract::Context,
};

/// How many threads of one peer can write at once.
const LEASES_PER_PEER: usize = 64;
/// The first and the longest pause between two looks at the leases on a revoked exposure.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub(super) struct Owner {
    table: Arc<Table>,
    /// One page for each peer whose socket is open.
    lease_pages: RwLock<Vec<Arc<Mapping>>>,
}

impl Owner {
    /// Serves each peer that connects from now on, in a task of the engine's.
    pub fn serve(context: &Context) -> Arc<Self> {
        let owner = Arc::new(Self {
            table: context.table.clone(),
            lease_pages: RwLock::default(),
        });

        let serving = owner.clone();
        let runtime = context.runtime.clone();
        context.proc.serve_streams(SERVICE, move |peer, stream| {
            let owner = serving.clone();
            runtime.spawn(async move {
                if let Err(error) = owner.serve_peer(stream).await {
                    tracing::debug!(%peer, %error, "can't share memory with a peer");
                }
            });
        });

        owner
    }

    /// Ends when the peer has closed its socket.
    async fn serve_peer(&self, stream: Connection) -> io::Result<()> {
        let socket = FileSocket::new(stream.into_unix_socket()?)?;
        socket.peer_of_same_user()?;

        // The page is listed before the peer has it, so that no lease goes unseen.
        let page_size = LEASES_PER_PEER * size_of::<AtomicU64>();
        let lease_file = sealed_file("actix-rdma-leases", page_size)?;
        let page = Arc::new(Mapping::of(&lease_file)?);
        self.lease_pages.write().push(page.clone());

        // Whatever error ends this, only the peer's own close proves that none of its threads is
        // writing.
        let _ = self.send_files(&socket, lease_file).await;
        socket.closed().await;

        let mut pages = self.lease_pages.write();
        pages.retain(|other| !Arc::ptr_eq(other, &page));
        Ok(())
    }

    /// Sends the two files that every peer needs, and then each arena that it asks for.
    async fn send_files(&self, socket: &FileSocket, lease_file: OwnedFd) -> io::Result<Infallible> {
        socket.send(0, Some(self.table.control_file())).await?;
        socket.send(0, Some(lease_file.as_fd())).await?;
        drop(lease_file);

        loop {
            let arena = socket.receive().await?.number;
            let file = self.table.heap.file(arena.into());

            if socket.send(arena, file).await.is_err() {
                // Too many descriptors may be in flight just now. The peer will ask again.
                socket.send(arena, None).await?;
            }
        }
    }

    /// Whether a peer may be writing to the exposure just now.
    pub fn is_leased(&self, entry: &Entry) -> bool {
        if !entry.writable {
            return false;
        }

        let pages = self.lease_pages.read();
        pages
            .iter()
            .any(|page| Lease::is_held(page.words(), entry.index))
    }

    /// Ends once no peer is writing to this revoked exposure. It polls, since writers signal
    /// nothing.
    pub async fn wait_for_leases(&self, entry: &Entry) {
        // A lease lasts for one copy, unless its holder is suspended. So the pauses grow.
        let mut pause = FIRST_PAUSE;
        while self.is_leased(entry) {
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}
